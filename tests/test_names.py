"""A class name means one thing in the whole product, so that a search for it finds that thing."""

import ast
from collections import defaultdict

from tests.test_families import PACKAGES, ROOT


def defined_twice(sources):
    """Maps each class name with several definitions to their files. `_Job` counts as `Job`."""
    homes = defaultdict(list)
    for path, source in sources.items():
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.ClassDef):
                homes[node.name.lstrip("_")].append(path)
    return {name: paths for name, paths in homes.items() if len(paths) > 1}


def test_a_second_definition_is_noticed():
    sources = {"a.py": "class Job: ...\nclass Row: ...", "b.py": "def f():\n    class _Job: ..."}
    assert defined_twice(sources) == {"Job": ["a.py", "b.py"]}


def test_no_class_name_is_defined_twice():
    paths = [path for package in PACKAGES for path in (ROOT / package).rglob("*.py")]
    assert paths
    assert defined_twice({str(path.relative_to(ROOT)): path.read_text() for path in paths}) == {}
