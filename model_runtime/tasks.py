"""How long a service has been computing, for its statistics and to tell that it hangs."""

import time


class Activity:
    """A context manager around each piece of work. Other threads may read it."""

    def __init__(self) -> None:
        self.busy_seconds = 0.0
        self.last_seconds = 0.0
        self._since: float | None = None

    @property
    def current_seconds(self) -> float:
        since = self._since
        return 0.0 if since is None else time.monotonic() - since

    def __enter__(self) -> None:
        self._since = time.monotonic()

    def __exit__(self, *_: object) -> None:
        self.last_seconds = self.current_seconds
        self.busy_seconds += self.last_seconds
        self._since = None
