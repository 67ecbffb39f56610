"""A clock that moves only when a test advances it."""


class FakeClock:
    """A callable that returns the current fake time in seconds."""

    def __init__(self, start_s=1000.0):
        self.time_s = start_s

    def __call__(self):
        return self.time_s

    def advance(self, duration_s):
        """Move the time by `duration_s`."""
        self.time_s += duration_s
