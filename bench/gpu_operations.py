"""Counts what the CUDA code would ask of a device, on a machine without one.

It uses the tests' simulated device. Triton's interpreter is slow, so mapping gets one batch of
small views, with as many pyramid levels as the standard flight. Casts to bfloat16 are omitted.
"""

import sys
from collections import Counter, defaultdict
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import MagicMock, patch

sys.path.append(str(Path(__file__).parents[1] / "test"))

from flights import STANDARD_SCENE, simulate_standard_flight

from deep_forest_infer import focal_stack, infer
from deep_forest_infer.model.registry import load_model
from deep_forest_infer.model.unet import accumulation, model, terrain
from deep_forest_infer.model.unet.ray_count_grid import RayCountGrid
from deep_forest_infer.reconstruction.plane_sweep.matcher import ViewMatcher
from deep_forest_sim.dataset.simulation import simulate_scene
from support.simulated_device import simulate_device

STAGES = (
    ("Pyramids, textures and features", ViewMatcher, "encode_views"),
    ("Sweeps, alignment and surfaces", ViewMatcher, "match_views"),
    ("Ray counts and evidence", RayCountGrid, "add_view_depths"),
    ("Ray counts and evidence", accumulation, "encode_evidence"),
    ("U-Nets", terrain, "run_unet"),
    ("U-Nets", model, "run_unet"),
    ("The volume", model, "create_volume"),
)


def count_stack_operations():
    """Return the `Counter` of the standard focal stack, whose kernel is counted but not run."""
    flight = simulate_standard_flight()
    with simulate_device() as counts:
        kernel = MagicMock()
        kernel.__getitem__.return_value = lambda *_, **__: counts.update(["launches"])
        with patch("deep_forest_infer.lightfield.kernel_triton.refocus_kernel", kernel):
            focal_stack(flight)
    return counts


def count_mapping_operations():
    """Return a `Counter` for each stage of `unet`, and one for the whole of it."""
    survey = STANDARD_SCENE.survey.copy_with(grid=4, views=16, resolution=128)
    flight = simulate_scene(STANDARD_SCENE.copy_with(survey=survey)).flight
    stage_counts = defaultdict(Counter)

    def count_calls(stage, function):
        def run_counted(*arguments):
            previous_counts = counts.copy()
            result = function(*arguments)
            stage_counts[stage] += counts - previous_counts
            return result

        return run_counted

    with simulate_device() as counts, ExitStack() as stack:
        for stage, owner, name in STAGES:
            stack.enter_context(patch.object(owner, name, count_calls(stage, getattr(owner, name))))
        loaded_model = load_model()
        counts.clear()
        infer(flight, model=loaded_model, refine=False)
    return stage_counts | {f"All of mapping {len(flight)} views": counts}
