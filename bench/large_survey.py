"""Runs `deep-forest infer` on 500 photos of 20 MP over 20 ha, and on a quarter of that.

The smaller survey is also killed and resumed. The full size needs 40 GB of temporary disk space.
Exits with status 1 if a target is missed.
"""

import argparse
import math
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from measures import Targets, measure_command
from photo_survey import PHOTO_SPACING_M, count_differing_values, write_photos

SIZE_RATIO = 4
WARM_UP_PHOTO_COUNT = 6
MAX_NONLINEARITY = 1.15
MAX_MEMORY_GB = 6
KILL_TIME_FRACTION = 0.7
# A resumed run starts up, decodes the photos and repeats the interrupted task.
MAX_RESUMED_TIME_FRACTION = 0.55
DERIVED_AREA_HA = 1000


def run_until_killed(timeout_s, *arguments):
    """Run `deep-forest`, and send it SIGKILL after `timeout_s`."""
    command = [sys.executable, "-m", "deep_forest_cli", *map(str, arguments)]
    with suppress(subprocess.TimeoutExpired):
        subprocess.run(command, capture_output=True, timeout=timeout_s, check=True)
        raise RuntimeError(f"the command ended before its timeout of {timeout_s:.0f} s")


def main():
    """Run the benchmark, and return the exit code."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photo_count", type=int, nargs="?", default=500)
    large_count = parser.parse_args().photo_count
    small_count = large_count // SIZE_RATIO
    photo_area_ha = math.prod(PHOTO_SPACING_M) / 1e4
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)

        def create_arguments(photo_count, output_name):
            photo_directory = directory / f"photos_{photo_count}"
            if not photo_directory.exists():
                write_photos(photo_directory, photo_count)
            return "infer", photo_directory, "-o", directory / output_name

        def measure_survey(photo_count, output_name):
            usage = measure_command(*create_arguments(photo_count, output_name))
            print(
                f"{photo_count} photos over {photo_count * photo_area_ha:.3g} ha, {output_name}: "
                f"{usage.duration_s:.0f} s, {usage.peak_gb:.2f} GB",
                flush=True,
            )
            return usage

        # The kernels are compiled before any run is timed.
        measure_command(*create_arguments(WARM_UP_PHOTO_COUNT, "warm-up"))
        small = measure_survey(small_count, "small")
        kill_time_s = KILL_TIME_FRACTION * small.duration_s
        run_until_killed(kill_time_s, *create_arguments(small_count, "resumed"))
        resumed = measure_survey(small_count, "resumed")
        difference_count = count_differing_values(directory / "resumed", directory / "small")
        leftover_count = len(list((directory / "resumed").glob(".*")))
        large = measure_survey(large_count, "large")

    derived_h = large.duration_s * DERIVED_AREA_HA / (large_count * photo_area_ha) / 3600
    print(f"Derived for {DERIVED_AREA_HA:,} ha on this machine: {derived_h:.1f} h")
    targets = Targets()
    nonlinearity = (large.duration_s / large_count) / (small.duration_s / small_count)
    targets.check_at_most("Time for each hectare, large over small", nonlinearity, MAX_NONLINEARITY)
    peak_gb = max(usage.peak_gb for usage in (small, resumed, large))
    targets.check_at_most("Memory, GB", peak_gb, MAX_MEMORY_GB)
    targets.check_at_most(
        f"Time after a kill at {KILL_TIME_FRACTION:.0%}, as a fraction of a whole run",
        resumed.duration_s / small.duration_s,
        MAX_RESUMED_TIME_FRACTION,
    )
    targets.check_at_most("Values that the kill has changed", difference_count, 0)
    targets.check_at_most("Temporary directories left", leftover_count, 0)
    return targets.exit_code


if __name__ == "__main__":
    sys.exit(main())
