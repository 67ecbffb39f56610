"""Tunes the peer's options on one development scene, by coordinate descent.

Usage: python bench/peer_tuning.py SCENE_DIRECTORY. The results belong in `FLIGHTS` of `peer.py`.
"""

import sys
from functools import cache
from pathlib import Path

import numpy as np
from peer import GRID_MARGIN_M, GROUND_MARGIN_M, score_volumes
from peer_fusion import FusionOptions, count_points, fuse_counts, sample_ground
from peer_stereo import StereoOptions, match_views

from deep_forest_core.volume.dense import OCCUPANCY_THRESHOLD
from deep_forest_infer import read_flight
from deep_forest_infer.evaluation.ground_truth import GroundTruth

STEREO_CANDIDATES = {
    "block_size": (1, 3, 5, 7),
    "smoothness": (2, 4, 8, 16, 32),
    "uniqueness_percent": (0, 5, 10, 20, 30),
    "speckle_size": (0, 15, 50, 150),
    "neighbor_count": (4, 8, 12),
}
OCCUPANCY_CANDIDATES = {
    "min_density": tuple(round(0.001 * 1.4**step, 4) for step in range(15)),
    "fill_depth_m": (0, 0.5, 1, 1.5, 2, 3, 4, 5, 6, 8, 12, 20),
    "fill_base_m": (0, 1, 2, 3, 4, 5, 6, 7, 8, 10, 12),
    "sigma_voxels": (0, 0.5, 0.75, 1, 1.5, 2),
    "min_height_m": (0.25, 0.5, 1, 2, 3, 4),
}
HEIGHT_CANDIDATES = {
    "top_density": (0.005, 0.01, 0.02, 0.035, 0.05, 0.08, 0.12, 0.2),
    "top_sigma_voxels": (0, 0.5, 0.75, 1, 1.5),
}
MIN_STEREO_IOU_GAIN = 0.001  # A smaller gain does not justify the time of more pairs.


def maximize_score(compute_score, options, candidates, pass_count=3, min_gain=0):
    """Step each field of `options` through its `candidates` while `compute_score` improves."""
    compute_score = cache(compute_score)
    for name, values in [*candidates.items()] * pass_count:
        for direction in (1, -1):
            index = values.index(getattr(options, name)) + direction
            while 0 <= index < len(values):
                trial = options._replace(**{name: values[index]})
                if compute_score(options) + min_gain >= compute_score(trial):
                    break
                options, index = trial, index + direction
    return options, compute_score(options)


def tune_peer(flight, z_range, truth):
    """Return the `StereoOptions` and `FusionOptions` with the best IoU and canopy height."""
    grid = truth.grid.crop_to_bounds(truth.bounds.pad_by(GRID_MARGIN_M))
    ground = sample_ground(truth, grid)
    start = np.rint(np.subtract(grid.origin, truth.grid.origin) / grid.voxel).astype(int)[::-1]
    window = tuple(map(slice, start, start + grid.shape))
    scored_mask = truth.scored_mask[window]
    fusion_options = FusionOptions()

    @cache
    def count_matches(stereo_options):
        return count_points(match_views(flight, z_range, stereo_options), grid)

    def tune_occupancy(stereo_options):
        def compute_iou(options):
            volume = fuse_counts(count_matches(stereo_options), grid, ground, options)
            is_occupied = volume.occupancy[scored_mask] > OCCUPANCY_THRESHOLD
            return (is_occupied & truth.occupied).sum() / (is_occupied | truth.occupied).sum()

        nonlocal fusion_options
        fusion_options, iou = maximize_score(compute_iou, fusion_options, OCCUPANCY_CANDIDATES)
        print(f"IoU {iou:.4f}: {stereo_options} {fusion_options}", flush=True)
        return iou

    def score_height(options):
        volume = fuse_counts(count_matches(stereo_options), grid, ground, options)
        return -score_volumes([volume], truth)[0][1]

    stereo_options, _ = maximize_score(
        tune_occupancy,
        StereoOptions(),
        STEREO_CANDIDATES,
        pass_count=1,
        min_gain=MIN_STEREO_IOU_GAIN,
    )
    tune_occupancy(stereo_options)
    return stereo_options, maximize_score(score_height, fusion_options, HEIGHT_CANDIDATES)[0]


def main():
    """Tune with the scene's own poses, and print the options."""
    scene_directory = Path(sys.argv[1])
    truth = GroundTruth.from_scene(scene_directory)
    z_range = (
        truth.ground.min() - GROUND_MARGIN_M,
        np.nanmax(truth.volume.compute_top_heights()) + 1,
    )
    print(*tune_peer(read_flight(scene_directory, scale=1), z_range, truth), sep="\n")


if __name__ == "__main__":
    main()
