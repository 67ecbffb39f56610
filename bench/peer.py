"""Compares `unet` with what a user would run instead: COLMAP, then OpenCV's semi-global matching.

Both start from a flight in memory, and are scored by `evaluate`'s code on the same samples. The
peer has two advantages: it receives the true ground, and its options are tuned for each kind of
flight, by `peer_tuning.py` on another seed. Exits with status 1 if a target is missed.
"""

import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from measures import Targets, measure_best_time, measure_command, time_call
from peer_fusion import FusionOptions, count_points, fuse_counts, sample_ground
from peer_sparse import reconstruct_sparse
from peer_stereo import StereoOptions, match_views

from deep_forest_core.grid import MetricGrid
from deep_forest_infer import infer, read_flight
from deep_forest_infer.evaluation.baselines.photogrammetry import import_pycolmap
from deep_forest_infer.evaluation.ground_truth import GroundTruth

MIN_SPEEDUP = 2
# The depth range ends this far above a high percentile of the sparse points, which have outliers.
TOP_PERCENTILE = 99.5
TOP_MARGIN_M = 3
GROUND_MARGIN_M = 1
GRID_MARGIN_M = 2
MIN_TREE_HEIGHT_M = 2


class BenchmarkFlight(NamedTuple):
    """A simulated scene, and the peer's options for its preset."""

    label: str
    preset: str | Path
    seed: int
    stereo_options: StereoOptions
    fusion_options: FusionOptions


# The options are tuned on seed 1101 with 200 trees, and on seed 1102.
FLIGHTS = (
    BenchmarkFlight(
        "Standard flight",
        "thesis",
        303,
        StereoOptions(block_size=1, smoothness=4),
        FusionOptions(
            sigma_voxels=0, min_density=0.0405, fill_depth_m=20, min_height_m=2, top_density=0.035
        ),
    ),
    BenchmarkFlight(
        "Sparse flight",
        Path(__file__).parent / "presets" / "sparse.yaml",
        1001,
        StereoOptions(speckle_size=15),
        FusionOptions(sigma_voxels=0.5, min_density=0.0405, fill_depth_m=12, fill_base_m=5),
    ),
)


def run_dense_stages(flight, z_range, truth, case):
    """Return the peer's volume, and the seconds of its matching and of its fusion."""

    def fuse_points(points):

        grid = MetricGrid.from_snapped_bounds(truth.bounds.pad_by(GRID_MARGIN_M))
        counts = count_points(points, grid)
        return fuse_counts(counts, grid, sample_ground(truth, grid), case.fusion_options)

    matching_s, points = time_call(match_views, flight, z_range, case.stereo_options)
    fusion_s, volume = time_call(fuse_points, points)
    return volume, matching_s, fusion_s


def score_volumes(volumes, truth):
    """Return the IoU and the canopy height error of each volume.

    The error is the median over the columns with trees in which all volumes have a height.
    """
    volumes = [volume.resample_to_grid(truth.grid) for volume in volumes]
    is_excluded = np.isnan([volume.canopy_height for volume in volumes]).any(axis=0)
    is_excluded |= ~(truth.volume.compute_top_heights() - truth.ground > MIN_TREE_HEIGHT_M)
    scores = [
        truth.score_prediction(
            replace(volume, canopy_height=np.where(is_excluded, np.nan, volume.canopy_height))
        )
        for volume in volumes
    ]
    return [(score.iou, score.structure_errors.canopy_height) for score in scores]


def compare_methods(case, scene_directory, targets):
    """Run both methods on one scene, print their results, and return their volumes."""
    flight = read_flight(scene_directory, scale=1)
    truth = GroundTruth.from_scene(scene_directory)
    unet_volume = infer(flight, model="unet")  # also compiles the kernels, or loads them
    unet_s = measure_best_time(lambda: infer(flight, model="unet"))

    sparse_s, (posed_flight, points) = time_call(reconstruct_sparse, flight)
    z_range = (
        truth.ground.min() - GROUND_MARGIN_M,
        np.percentile(points[:, 2], TOP_PERCENTILE) + TOP_MARGIN_M,
    )
    peer_volume, matching_s, fusion_s = run_dense_stages(posed_flight, z_range, truth, case)
    dense_volume, *dense_durations_s = run_dense_stages(flight, z_range, truth, case)
    peer_s = sparse_s + matching_s + fusion_s

    volumes = {"unet": unet_volume, "peer": peer_volume, "peer with the given poses": dense_volume}
    durations_s = unet_s, peer_s, sum(dense_durations_s)
    scores = score_volumes(volumes.values(), truth)
    print(f"{case.label}: {len(flight)} views, of which COLMAP registered {len(posed_flight)}")
    for name, duration_s, (iou, error_m) in zip(volumes, durations_s, scores, strict=True):
        print(f"  {name}: {duration_s:.1f} s, IoU {iou:.3f}, canopy height error {error_m:.2f} m")
    print(f"  peer: sparse {sparse_s:.1f} s, matching {matching_s:.1f} s, fusion {fusion_s:.1f} s")
    (unet_iou, unet_error_m), *peer_scores = scores
    peer_ious, peer_errors_m = zip(*peer_scores, strict=True)
    targets.check_at_least("Speed-up", peer_s / unet_s, MIN_SPEEDUP)
    targets.check_at_least("IoU above the better peer's", unet_iou - max(peer_ious), 0)
    targets.check_at_least(
        "Canopy height error below the better peer's, m", min(peer_errors_m) - unet_error_m, 0
    )
    return volumes


def main():
    """Run the benchmark, and return the exit code."""
    import_pycolmap()  # The import is not timed.
    targets = Targets()
    with tempfile.TemporaryDirectory() as directory:
        for case in FLIGHTS:
            measure_command(
                "generate", "-o", directory, "--preset", case.preset, "--seeds", case.seed
            )
            compare_methods(case, Path(directory, f"scene_{case.seed:04d}"), targets)
    return targets.exit_code


if __name__ == "__main__":
    sys.exit(main())
