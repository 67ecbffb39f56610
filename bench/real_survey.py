"""Measures `deep-forest infer` on the 28 photos of `garfield`, after a run that compiles.

It is skipped without the data. Exits with status 1 if a target is missed.
"""

import resource
import sys
import tempfile

from checks.run import DATA_DIRECTORY
from measures import Targets, measure_command, measure_unit_s

MAX_CPU_UNITS = 11.3  # 170 CPU s where a unit takes 15 s.
MAX_MEMORY_GB = 2


def main():
    """Run the benchmark, and return the exit code."""
    if not DATA_DIRECTORY.is_dir():
        print(f"{DATA_DIRECTORY} does not exist, so the real survey is not measured.")
        return 0
    with tempfile.TemporaryDirectory() as directory:
        warm_up = measure_command(
            "infer", DATA_DIRECTORY / "brighton_beach/images", "-o", directory
        )
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        usage = measure_command("infer", DATA_DIRECTORY / "garfield/rgb", "-o", directory)
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
    system_s = after.ru_stime - before.ru_stime
    cpu_s = after.ru_utime - before.ru_utime + system_s
    print(f"brighton_beach: {warm_up.duration_s:.0f} s, {warm_up.peak_gb:.1f} GB")
    print(f"garfield: {usage.duration_s:.0f} s; {cpu_s:.0f} CPU s, {system_s:.0f} in the kernel")
    targets = Targets()
    targets.check_at_most("CPU time, units", cpu_s / measure_unit_s(), MAX_CPU_UNITS)
    targets.check_at_most("Memory, GB", usage.peak_gb, MAX_MEMORY_GB)
    return targets.exit_code


if __name__ == "__main__":
    sys.exit(main())
