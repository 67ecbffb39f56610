"""Timing, peak memory and target checks that the benchmarks share."""

import multiprocessing
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple


class Usage(NamedTuple):
    """The wall time and the peak resident memory of a run."""

    duration_s: float
    peak_gb: float


def time_call(function, *arguments, **options):
    """Call `function`, and return the wall time in seconds and its result."""
    start = time.perf_counter()
    result = function(*arguments, **options)
    return time.perf_counter() - start, result


def measure_best_time(function, *arguments, repeat_count=1):
    """Return the shortest wall time in seconds of `repeat_count` calls."""
    return min(time_call(function, *arguments)[0] for _ in range(repeat_count))


def measure_unit_s():
    """Return the time unit of the targets: OpenCV's wall time for the standard focal stack."""
    return measure_in_new_process(_time_opencv_stack).duration_s


def _time_opencv_stack():
    """Return the time in seconds of the faster threading strategy."""
    from flights import simulate_standard_flight
    from refocus import render_with_opencv, select_opencv_strategy

    from deep_forest_infer import focal_stack

    flight = simulate_standard_flight()
    stack = focal_stack(flight)
    plane_count = select_opencv_strategy(flight, stack)
    return measure_best_time(
        render_with_opencv, flight, stack.grid, stack.views, plane_count, repeat_count=2
    )


def read_peak_memory_gb(pid="self"):
    """Return the peak resident memory of a process; getrusage would include its parent's peak."""
    peak = Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2]
    return int(peak.split()[0]) * 1024 / 1e9 if peak else 0.0


def measure_command(*arguments):
    """Run `deep-forest` with `arguments`, and return its `Usage`."""
    command = [sys.executable, "-m", "deep_forest_cli", *map(str, arguments)]
    start = time.perf_counter()
    peak_gb = 0.0
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            peak_gb = max(peak_gb, read_peak_memory_gb(process.pid))
            time.sleep(0.01)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return Usage(time.perf_counter() - start, peak_gb)


def measure_in_new_process(benchmark, *arguments):
    """Return the `Usage` of `benchmark`, which returns its own duration in seconds."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(_measure_usage, (benchmark, *arguments))


def _measure_usage(benchmark, *arguments):
    return Usage(benchmark(*arguments), read_peak_memory_gb())


class Targets:
    """Prints each measurement beside its target. `exit_code` is 1 once a target is missed."""

    def __init__(self):
        self.exit_code = 0

    def check_at_most(self, label, value, maximum):
        """Record whether `value` is at most `maximum`."""
        self._record_result(label, value, f"at most {maximum:g}", value <= maximum)

    def check_at_least(self, label, value, minimum):
        """Record whether `value` is at least `minimum`."""
        self._record_result(label, value, f"at least {minimum:g}", value >= minimum)

    def _record_result(self, label, value, target, is_met):
        if not is_met:
            self.exit_code = 1
        print(f"{label}: {value:.4g} (target: {target}){'' if is_met else ' MISSED'}", flush=True)
