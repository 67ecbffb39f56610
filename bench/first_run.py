"""Measures how much longer `deep-forest infer` takes while no kernel is cached.

The flight that needs pose refinement is skipped without ../shared/data. Exits with status 1 if a
target is missed.
"""

import os
import sys
import tempfile
from pathlib import Path
from unittest import mock

from flights import write_standard_bag
from measures import Targets, measure_command, measure_unit_s

REAL_FLIGHT = Path(__file__).parents[2] / "shared/data/brighton_beach"
MAX_EXTRA_UNITS = 2


def measure_two_runs(source):
    """Return the wall times in seconds of a run with an empty kernel cache, and of the next."""
    with (
        tempfile.TemporaryDirectory() as directory,
        mock.patch.dict(os.environ, NUMBA_CACHE_DIR=f"{directory}/cache"),
    ):
        return [
            measure_command("infer", source, "-o", f"{directory}/{name}").duration_s
            for name in ("first", "second")
        ]


def main(temporary_directory):
    """Run the benchmark, and return the exit code."""
    targets = Targets()
    unit_s = measure_unit_s()
    for source in (write_standard_bag(temporary_directory), REAL_FLIGHT):
        if not source.exists():
            print(f"{source.stem}: skipped, because {source} does not exist")
            continue
        first_s, second_s = measure_two_runs(source)
        print(f"{source.stem}: {first_s:.1f} s, then {second_s:.1f} s; a unit is {unit_s:.1f} s")
        extra_units = (first_s - second_s) / unit_s
        targets.check_at_most(
            f"{source.stem}: first run's extra units", extra_units, MAX_EXTRA_UNITS
        )
    return targets.exit_code


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        sys.exit(main(Path(directory)))
