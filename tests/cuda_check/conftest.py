from tests.support.toys import toy  # noqa: F401
