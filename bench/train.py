"""Measures the fraction of a training step spent loading data, and memory against scene count.

The optional arguments are the models to measure. Exits with status 1 if a target is missed.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from measures import Targets, measure_command
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

SCENE_COUNT = 8
STEP_COUNT = 24
MAX_LOADING_FRACTION = 0.10
MAX_MEMORY_GROWTH = 1.10
MODEL_OPTIONS = {"unet": [], "v3b": [], "v4": ["--layers", "200"], "nir": []}


def measure_training(model, scene_directories, output_directory):
    """Return the mean loading fraction of a step, and the peak memory in GB."""
    options = "--model", model, *MODEL_OPTIONS[model], "--steps", STEP_COUNT, "-o", output_directory
    usage = measure_command("train", *scene_directories, *options)
    events = EventAccumulator(str(output_directory / "logs")).Reload().Scalars("loading")
    return np.mean([event.value for event in events]), usage.peak_gb


def main():
    """Run the benchmark, and return the exit code."""
    targets = Targets()
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        seeds = f"1-{SCENE_COUNT}"
        measure_command("generate", "-o", directory, "--seeds", seeds, "--reflectance", "--nir")
        scene_directories = sorted(directory.glob("scene_*"))
        for model in sys.argv[1:] or MODEL_OPTIONS:
            loading, peak_gb = measure_training(model, scene_directories[:1], directory / model)
            targets.check_at_most(f"{model}: loading fraction", loading, MAX_LOADING_FRACTION)
            if model == "v3b":
                _, all_scenes_gb = measure_training(model, scene_directories, directory / "all")
                label = f"{model}: memory with {SCENE_COUNT} scenes / {peak_gb:.2f} GB with one"
                targets.check_at_most(label, all_scenes_gb / peak_gb, MAX_MEMORY_GROWTH)
    return targets.exit_code


if __name__ == "__main__":
    sys.exit(main())
