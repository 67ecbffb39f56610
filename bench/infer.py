"""Times the standard flight to a volume with both models, and with the thesis's v3b chain.

Each method runs in its own process. Exits with status 1 if a target is missed.
"""

import sys
import tempfile
from pathlib import Path

from measures import (
    Targets,
    measure_best_time,
    measure_command,
    measure_in_new_process,
    measure_unit_s,
    time_call,
)

REPEAT_COUNT = 2  # The first run may compile the kernels.
MIN_SPEEDUP = 30
# The limits of time in units, and of memory in GB.
LIMITS_BY_MODEL = {"unet": (0.3, 3), "volumetric": (3, 4)}
TIMED_SLAB_STEP = 10


def time_model(scene_directory, model_name):
    """Return the best time in seconds to read and map the scene."""
    from deep_forest_infer import infer, read_flight

    return measure_best_time(
        lambda: infer(read_flight(scene_directory), model=model_name), repeat_count=REPEAT_COUNT
    )


def time_thesis_chain(scene_directory):
    """Return the seconds for all 550 slabs, with the network timed on every tenth slab."""
    import numpy as np

    from deep_forest_infer import read_flight
    from deep_forest_infer.model.registry import load_model
    from deep_forest_infer.model.thesis.input import build_stack_for_slabs

    model = load_model("v3b")
    slabs = np.arange(550)
    stack_s, stack = time_call(
        lambda: build_stack_for_slabs(read_flight(scene_directory), model.architecture, slabs)
    )
    model.predict_stack(stack, slabs[:2])  # warm-up
    network_s = measure_best_time(model.predict_stack, stack, slabs[::TIMED_SLAB_STEP])
    return stack_s + TIMED_SLAB_STEP * network_s


def main():
    """Run the benchmark, and return the exit code."""
    with tempfile.TemporaryDirectory() as directory:
        scene_directory = Path(directory, "scene_0303")
        measure_command("generate", "-o", directory, "--seeds", 303)
        usages = {
            name: measure_in_new_process(time_model, scene_directory, name)
            for name in LIMITS_BY_MODEL
        }
        command = min(
            measure_command("infer", scene_directory, "-o", directory) for _ in range(REPEAT_COUNT)
        )
        thesis = measure_in_new_process(time_thesis_chain, scene_directory)
    unit_s = measure_unit_s()
    print(f"One unit: {unit_s:.1f} s; v3b chain: {thesis.duration_s:.0f} s")
    print(f"deep-forest infer, including start-up and output: {command.duration_s:.1f} s")
    targets = Targets()
    for name, (max_units, max_memory_gb) in LIMITS_BY_MODEL.items():
        duration_s, peak_gb = usages[name]
        print(f"infer() with {name}: {duration_s:.1f} s")
        targets.check_at_most("  Time, units", duration_s / unit_s, max_units)
        targets.check_at_most("  Memory, GB", peak_gb, max_memory_gb)
    speedup = thesis.duration_s / usages["unet"].duration_s
    targets.check_at_least("Speed-up of unet over the v3b chain", speedup, MIN_SPEEDUP)
    return targets.exit_code


if __name__ == "__main__":
    sys.exit(main())
