"""The error of a service that cannot start."""


class StartupError(Exception):
    """Its message is one line that names the cause and, where it can, what to do."""
