"""Times the standard flight on CUDA. Exits with status 1 if a target is missed.

Without a GPU, it counts launches, transfers and synchronizations instead. `--rehearse` runs the
timed steps on a tiny flight, with CPU tensors and Triton's interpreter.
"""

import os
import sys
from unittest.mock import patch

import numpy as np
import torch
from flights import STANDARD_SCENE
from measures import Targets, measure_best_time

from deep_forest_core.grid import FrustumGrid
from deep_forest_core.slabs import select_slab_heights
from deep_forest_infer import focal_stack, infer
from deep_forest_infer.lightfield.kernel_cuda import render_planes, upload_views
from deep_forest_infer.lightfield.refocus import compute_view_homographies
from deep_forest_infer.nn import cuda
from deep_forest_sim.dataset.simulation import simulate_scene


def measure_best_ms(function, repeat_count):
    """Return the best time in milliseconds, after one warm-up call."""

    def run_synchronized():
        function()
        if cuda.find_cuda_device():
            torch.cuda.synchronize()

    run_synchronized()
    return 1000 * measure_best_time(run_synchronized, repeat_count=repeat_count)


def print_operation_counts():
    """Print what the focal stack and mapping would ask of a device."""
    from gpu_operations import count_mapping_operations, count_stack_operations

    print("No CUDA device is available, so the GPU times are not measured.")
    stage_counts = {"The focal stack": count_stack_operations(), **count_mapping_operations()}
    for stage, counts in stage_counts.items():
        print(f"{stage}: {', '.join(f'{count} {name}' for name, count in sorted(counts.items()))}")


def main(is_rehearsal):
    """Run the benchmark, and return the exit code."""
    device = cuda.find_cuda_device()
    if not (device or is_rehearsal):
        print_operation_counts()
        return 0
    survey = STANDARD_SCENE.survey
    if is_rehearsal:
        survey = survey.copy_with(grid=3, views=9, resolution=128)
    flight = simulate_scene(STANDARD_SCENE.copy_with(survey=survey)).flight
    repeat_count = 1 if is_rehearsal else 5
    heights = select_slab_heights(2) if is_rehearsal else select_slab_heights()
    reference = flight.find_central_view()
    grid = FrustumGrid(reference.camera, reference.pose, heights)
    device_views = upload_views(flight.views, device or "cpu")
    homographies = compute_view_homographies(flight.views, grid)

    def render_stack():
        return render_planes(device_views, homographies, grid.shape[1:], with_variance=False)

    triton_stack_ms = measure_best_ms(render_stack, repeat_count)
    with patch.object(cuda, "is_triton_available", lambda: False):
        torch_stack_ms = measure_best_ms(render_stack, repeat_count)
        torch_volume_ms = measure_best_ms(lambda: infer(flight), 1)
    with patch.object(cuda, "find_cuda_device", lambda: None):
        cpu_stack = focal_stack(flight, heights).mean
    mean_error = np.abs(render_stack().mean.cpu().numpy() - cpu_stack).mean()
    public_stack_ms = measure_best_ms(lambda: focal_stack(flight, heights), repeat_count)
    volume_ms = measure_best_ms(lambda: infer(flight), repeat_count)
    volumetric_ms = measure_best_ms(lambda: infer(flight, model="volumetric"), 1)

    print(f"Triton is {'used' if cuda.is_triton_available() else 'not available'}.")
    print(f"Without Triton: stack {torch_stack_ms:.0f} ms, volume {torch_volume_ms:.0f} ms")
    targets = Targets()
    targets.check_at_most("Mean difference from the CPU stack", mean_error, 1e-3)
    targets.check_at_most("Stack on the device, ms", triton_stack_ms, 25)
    targets.check_at_least("Speed-up over grid_sample", torch_stack_ms / triton_stack_ms, 10)
    targets.check_at_most("focal_stack(), including transfers, ms", public_stack_ms, 150)
    targets.check_at_most("Flight to volume with unet, ms", volume_ms, 300)
    targets.check_at_most("The same with volumetric, ms", volumetric_ms, 3000)
    return 0 if is_rehearsal else targets.exit_code


if __name__ == "__main__":
    if "--rehearse" in sys.argv:
        os.environ["TRITON_INTERPRET"] = "1"
    sys.exit(main("--rehearse" in sys.argv))
