"""Trains the plane sweep's matching features with a differentiable version of its votes."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch.nn.functional import leaky_relu, softplus

from deep_forest_core.dataset.scene import read_description
from deep_forest_core.dataset.splits import check_training_seeds
from deep_forest_infer.nn.devices import enable_mixed_precision, select_device
from deep_forest_infer.reconstruction.plane_sweep.constants import MAX_PIXEL_COST, VOTE_THRESHOLD
from deep_forest_infer.reconstruction.plane_sweep.features import (
    MAX_FEATURE_MAGNITUDE,
    FeatureNetwork,
    compute_local_contrast,
)
from deep_forest_infer.training import distributed
from deep_forest_infer.training.optimizer import ScheduledOptimizer
from deep_forest_infer.training.sample_cache import cache_scene_samples
from deep_forest_infer.training.tasks.feature_pairs import (
    CROP_SIZE_PX,
    MATCH_COUNT,
    DepthRenderer,
    build_pair_sample,
    sample_pair_batch,
)
from deep_forest_infer.training.trainer import TrainingLoop

_MAX_SCENE_COUNT = 35
_MAX_STEP_COUNT = 3000
_LEARNING_RATE = 5e-3
# With more wind displacement, the true depth map does not match every image.
_MAX_WIND_M = 0.02

# A pixel's score is a weighted mean of five votes, at these (row, column) offsets.
_VOTE_OFFSETS = ((0, 0), (-1, 0), (1, 0), (0, -1), (0, 1))
_VOTE_WEIGHTS = torch.tensor([4.0, 3, 3, 3, 3])
_VOTE_WEIGHT_SUM = 16
# Each vote blurs the costs of the same cross of pixels, so a score reads this patch.
_PATCH_OFFSETS = sorted(
    {
        (vote_row + row, vote_column + column)
        for vote_row, vote_column in _VOTE_OFFSETS
        for row, column in _VOTE_OFFSETS
    }
)
_PATCH_RADIUS_PX = 2
_BLUR_WEIGHT_BY_DISTANCE = {0: 1 / 2, 1: 1 / 8}
# The weight of each patch pixel in each vote, of shape (patch pixel, vote).
_BLUR_WEIGHTS = torch.tensor(
    [
        [
            _BLUR_WEIGHT_BY_DISTANCE.get(abs(row - vote_row) + abs(column - vote_column), 0)
            for vote_row, vote_column in _VOTE_OFFSETS
        ]
        for row, column in _PATCH_OFFSETS
    ]
)
# The gradient of a cost above MAX_PIXEL_COST, where the plane sweep saturates.
_SATURATED_COST_SLOPE = 0.03

# Number of candidate target pixels for each match, including the true one.
_CANDIDATE_COUNT = 32
# The last candidates lie at these offsets from the true target pixel.
_NEARBY_CANDIDATE_OFFSETS = torch.tensor(
    [(0, 2), (2, 0), (0, -2), (-2, 0), (3, 3), (-3, 3), (3, -3), (-3, -3)]
)


def train_feature_network(
    scene_directories: Sequence[Path],
    output_directory: Path,
    step_count: int,
    render_true_depths: DepthRenderer,
) -> FeatureNetwork:
    """Train the matching features, or resume the run in `output_directory`.

    Args:
        scene_directories: The candidate scenes. The first 35 without wind are used, or the first
            35 if all have wind.
        output_directory: Receives the checkpoint, samples and logs.
        step_count: The number of steps, which is limited to 3,000.
        render_true_depths: Supplies the depth maps from which correspondences are derived.

    Returns:
        The network, with its weights rounded to float16 as in a weights file.

    Raises:
        OptionError: A scene is reserved for validation or testing, or the checkpoint has other
            settings.
    """
    descriptions = {scene: read_description(scene) for scene in scene_directories}
    check_training_seeds(description["seed"] for description in descriptions.values())
    windless_scenes = [
        scene
        for scene in scene_directories
        if descriptions[scene].get("faults", {}).get("wind", 0) <= _MAX_WIND_M
    ]
    scenes = (windless_scenes or scene_directories)[:_MAX_SCENE_COUNT]

    torch.manual_seed(0)
    network = FeatureNetwork().to(select_device())
    optimizer = ScheduledOptimizer(network, _LEARNING_RATE)
    parallel_network = distributed.wrap_data_parallel(network)
    loop = TrainingLoop(
        output_directory,
        {"scenes": [descriptions[scene] for scene in scenes]},
        min(step_count, _MAX_STEP_COUNT),
        {"network": network, "optimiser": optimizer},
    )
    sample_paths = cache_scene_samples(
        scenes,
        lambda scene, seed, _: build_pair_sample(scene, seed, render_true_depths),
        output_directory,
        variants=["pairs"],
        cache_key="",
    )

    def train_step(batch: list[torch.Tensor], progress: float) -> float:
        image_pairs, matches = batch
        with enable_mixed_precision():
            pair_contrast = compute_local_contrast(image_pairs).mean(dim=1)
            features = parallel_network(
                image_pairs.flatten(0, 1), pair_contrast.repeat_interleave(2, 0)
            )
        loss = _compute_matching_loss(features, matches)
        optimizer.update_parameters(loss, progress)
        return loss.item()

    samples = [np.load(path, mmap_mode="r") for [path] in sample_paths]
    loop.run_steps(partial(sample_pair_batch, samples), train_step)
    return network.half().float()


def _compute_matching_loss(features: torch.Tensor, matches: torch.Tensor) -> torch.Tensor:
    """Return the cross-entropy with which the votes select each pixel's true displacement.

    The other candidates are mostly the displacements of other pixels in the crop. They represent
    the planes that compete in the sweep, onto which the edge of a leaf would otherwise spread.

    Args:
        features: Of shape (pair * 2, row, column, feature).
        matches: Rows and columns of shape (pair, 2, match, 2).
    """
    clamped_features = features.clamp(-MAX_FEATURE_MAGNITUDE, MAX_FEATURE_MAGNITUDE)
    source_features, target_features = (
        clamped_features.flatten(1, 2).unflatten(0, (-1, 2)).unbind(1)
    )
    source_pixels, target_pixels = matches.unbind(1)
    candidates = _select_candidates(source_pixels, target_pixels)

    source_patches = _gather_patches(source_features, source_pixels)[:, :, None]
    costs = (source_patches - _gather_patches(target_features, candidates)).abs().sum(dim=-1)
    costs = MAX_PIXEL_COST - leaky_relu(MAX_PIXEL_COST - costs, _SATURATED_COST_SLOPE)
    votes = softplus(VOTE_THRESHOLD - costs @ _BLUR_WEIGHTS.to(costs), beta=1)
    scores = votes @ _VOTE_WEIGHTS.to(votes) / _VOTE_WEIGHT_SUM

    # A candidate within one pixel of the true match is not a negative example.
    is_ambiguous = (candidates - target_pixels[:, :, None]).abs().amax(dim=-1) <= 1
    is_ambiguous[..., 0] = False
    return -scores.masked_fill(is_ambiguous, -torch.inf).log_softmax(dim=-1)[..., 0].mean()


def _select_candidates(source_pixels: torch.Tensor, target_pixels: torch.Tensor) -> torch.Tensor:
    """Return target pixels of shape (pair, match, candidate, 2). Candidate 0 is the true match."""
    match_indices = (
        torch.arange(MATCH_COUNT)[:, None] + torch.arange(_CANDIDATE_COUNT)
    ) % MATCH_COUNT
    displacements = (target_pixels - source_pixels)[:, match_indices]
    candidates = source_pixels[:, :, None] + displacements
    nearby_offsets = _NEARBY_CANDIDATE_OFFSETS.to(target_pixels)
    candidates[:, :, -len(nearby_offsets) :] = target_pixels[:, :, None] + nearby_offsets
    return candidates.clamp(_PATCH_RADIUS_PX, CROP_SIZE_PX - 1 - _PATCH_RADIUS_PX)


def _gather_patches(features: torch.Tensor, pixels: torch.Tensor) -> torch.Tensor:
    """Gather the patch around each pixel.

    Args:
        features: Of shape (pair, row * column, feature).
        pixels: Rows and columns of shape (pair, ..., 2).

    Returns:
        Features of shape (pair, ..., patch pixel, feature).
    """
    patch_pixels = pixels[..., None, :] + torch.tensor(_PATCH_OFFSETS).to(pixels)
    indices = patch_pixels[..., 0] * CROP_SIZE_PX + patch_pixels[..., 1]
    pair_indices = torch.arange(len(indices)).to(indices).reshape(-1, *[1] * (indices.ndim - 1))
    flat_indices = (indices + pair_indices * CROP_SIZE_PX**2).ravel()
    return features.flatten(0, 1).index_select(0, flat_indices).unflatten(0, indices.shape)
