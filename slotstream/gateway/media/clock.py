"""Keeps decoded sound at the times where a player would play it."""

# Recorders stamp packets as they arrive, so times waver by this much with nothing missing.
_JITTER_SECONDS = 0.1
# Where a format's times are exact, or just after damage.
_ROUNDING_SECONDS = 0.005
# In a broadcast stream, a longer jump is another clock and not a pause.
_RESET_SECONDS = 60.0
# Sound that outruns the clock gives up at most one frame in this time.
_CATCH_UP_SECONDS = 2.0


class Clock:
    """`position` is the seconds that were played so far, silence included."""

    def __init__(self, container: str, origin: float) -> None:
        self.position = 0.0
        self._usual_slack = _ROUNDING_SECONDS if container == "flac" else _JITTER_SECONDS
        self._slack = self._usual_slack
        self._may_reset = container in ("mpegts", "mpeg")
        self._first_origin = self._origin = origin
        self._lag = 0.0  # of the sound behind the clock, at the last frame
        self._last_skip = 0.0

    def place(self, time: float | None) -> tuple[float, bool] | None:
        """The silence due before a frame, and whether the clock jumped there. None: skip it."""
        if time is None:
            return 0, False
        slack, self._slack = self._slack, self._usual_slack
        if abs(time - self._first_origin - self.position) <= slack:
            self._origin = self._first_origin  # It was only a bad timestamp that moved it.
        lag = time - self._origin - self.position
        jump, self._lag = lag - self._lag, lag
        if jump < -_JITTER_SECONDS or (self._may_reset and self.position and jump > _RESET_SECONDS):
            # Recordings were joined, and play one after the other.
            self._origin, self._lag = time - self.position, 0
        elif lag > slack:
            self._lag = 0
            return lag, jump > slack
        elif lag < -_JITTER_SECONDS and self.position > self._last_skip + _CATCH_UP_SECONDS:
            self._last_skip = self.position
            return None
        return 0, False

    def expect_a_gap(self) -> None:
        self._slack = _ROUNDING_SECONDS
