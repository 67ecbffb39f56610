"""The wall-clock budget of a run, which takes the role of its step count."""

import time

_SECONDS_PER_MINUTE = 60


class TimeBudget:
    """A duration that starts with the constructor, and continues from a checkpoint.

    Args:
        minutes: The duration of the whole run, including the generation of scenes.
    """

    def __init__(self, minutes: float) -> None:
        self.minutes = minutes
        self._start_time = time.monotonic()
        self._progress = 0.0
        self._last_used_fraction: float | None = None

    def measure_used_fraction(self) -> float:
        """Return the elapsed time as a fraction of the budget. It exceeds 1 after the deadline."""
        return (time.monotonic() - self._start_time) / (self.minutes * _SECONDS_PER_MINUTE)

    def measure_progress(self) -> float:
        """Return the completed fraction of the learning rate schedule, from 0 to 1.

        The rest of the schedule spans the time from the first call to the deadline, so that
        waiting for the first samples does not skip the warm-up.
        """
        used_fraction = self.measure_used_fraction()
        if self._last_used_fraction is not None:
            if used_fraction >= 1:
                self._progress = 1.0
            else:
                remaining_ratio = (1 - used_fraction) / (1 - self._last_used_fraction)
                self._progress = 1 - (1 - self._progress) * remaining_ratio
        self._last_used_fraction = used_fraction
        return self._progress

    def state_dict(self) -> dict[str, float]:
        """Return the elapsed time and the progress."""
        return {"elapsed_s": time.monotonic() - self._start_time, "progress": self._progress}

    def load_state_dict(self, state: dict[str, float]) -> None:
        """Restore the result of `state_dict`."""
        self._start_time = time.monotonic() - state["elapsed_s"]
        self._progress = state["progress"]
