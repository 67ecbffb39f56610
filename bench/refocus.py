"""Times the standard focal stack against OpenCV's warpPerspective, in one run on one machine.

OpenCV uses the faster of two threading strategies, and receives precomputed view counts.
Exits with status 1 if a ratio misses its target.
"""

import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import cv2
import numpy as np
from measures import Targets, measure_best_time, time_call

from deep_forest_core.compute.threads import THREAD_COUNT
from deep_forest_core.volume.visibility import compute_homographies
from deep_forest_infer import focal_stack
from deep_forest_sim.config.scene import SceneConfig
from deep_forest_sim.dataset.simulation import simulate_scene

sys.path.append(str(Path(__file__).parents[1] / "test"))
from support.flights import add_pose_noise

POSITION_SIGMA_M = 0.5
ANGLE_SIGMA_DEG = 3.0
REPEAT_COUNT = 4
OPENCV_REPEAT_COUNT = 2
SAMPLED_PLANE_STEP = 25
MIN_NADIR_SPEEDUP = 12
MIN_TILTED_SPEEDUP = 8


def render_with_opencv(flight, grid, view_counts, concurrent_plane_count):
    """Return the focal stack, shaped (plane, row, column, 3)."""
    cv2.setNumThreads(THREAD_COUNT // concurrent_plane_count)
    homographies = [compute_homographies(view, grid) for view in flight]
    stack = np.zeros((*grid.shape, 3), np.float32)
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP

    def render_plane(index):
        warped = np.empty(stack.shape[1:], np.uint8)
        for view, matrices in zip(flight, homographies, strict=True):
            cv2.warpPerspective(view.image, matrices[index], grid.shape[:0:-1], warped, flags)
            cv2.accumulate(warped, stack[index])
        stack[index] *= (np.float32(1 / 255) / view_counts[index])[..., None]

    with ThreadPoolExecutor(concurrent_plane_count) as pool:
        list(pool.map(render_plane, range(len(stack))))
    cv2.setNumThreads(THREAD_COUNT)
    return stack


def select_opencv_strategy(flight, stack):
    """Return the `concurrent_plane_count` that is faster on a sample of the planes of `stack`."""
    planes = slice(None, None, SAMPLED_PLANE_STEP)
    grid = replace(stack.grid, heights=stack.grid.heights[planes])
    render = partial(render_with_opencv, flight, grid, stack.views[planes])
    return min(
        {1, THREAD_COUNT},
        key=lambda count: measure_best_time(render, count, repeat_count=OPENCV_REPEAT_COUNT),
    )


def measure_speedup(label, flight):
    """Print both times and the PSNR between the stacks, and return the ratio of the times."""
    stack = focal_stack(flight)  # also compiles the kernels, or loads them from the cache
    duration_s = measure_best_time(focal_stack, flight, repeat_count=REPEAT_COUNT)
    concurrent_plane_count = select_opencv_strategy(flight, stack)
    opencv_s = np.inf
    for _ in range(OPENCV_REPEAT_COUNT):
        opencv_stack = None  # lets each run reuse the previous run's memory, as ours does
        run_s, opencv_stack = time_call(
            render_with_opencv, flight, stack.grid, stack.views, concurrent_plane_count
        )
        opencv_s = min(opencv_s, run_s)
    errors = stack.mean[::SAMPLED_PLANE_STEP] - opencv_stack[::SAMPLED_PLANE_STEP]
    psnr_db = -10 * np.log10(np.mean(errors**2))
    print(f"{label}: Deep Forest {duration_s:.2f} s, OpenCV {opencv_s:.2f} s, {psnr_db:.1f} dB")
    return opencv_s / duration_s


def main():
    """Run the benchmark, and return the exit code."""
    nadir = simulate_scene(SceneConfig(seed=1_000_000, trees=200)).flight
    tilted = add_pose_noise(nadir, POSITION_SIGMA_M, ANGLE_SIGMA_DEG)
    print(f"81 views, 550 planes, 512 × 512, RGB; {THREAD_COUNT} threads; OpenCV {cv2.__version__}")
    targets = Targets()
    targets.check_at_least("Speed-up", measure_speedup("Nadir grid", nadir), MIN_NADIR_SPEEDUP)
    targets.check_at_least(
        "Speed-up", measure_speedup("Tilted and jittered", tilted), MIN_TILTED_SPEEDUP
    )
    return targets.exit_code


if __name__ == "__main__":
    sys.exit(main())
