"""Builds and samples pairs of image crops whose true pixel correspondences are known.

A sample is a float16 array of shape (crop, row, column, 8). Channels 0 to 2 are a crop of the
source view, and 3 to 5 a crop of the target view. Channels 6 and 7 are the row and column of each
source pixel in the target crop, or -1.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import torch

from deep_forest_core.dataset.labels import open_labels
from deep_forest_core.flight import Flight, View
from deep_forest_infer.imaging.rectification import (
    compute_nadir_rotation,
    compute_rotation_homography,
)
from deep_forest_infer.loader import read_flight
from deep_forest_infer.reconstruction.pyramid import BandWhitening, build_pyramid
from deep_forest_infer.training.augmentation import degrade_images

# Returns the true depth maps of the views of a scene with the specified indices.
type DepthRenderer = Callable[[Path, Sequence[int]], list[np.ndarray]]

CROP_SIZE_PX = 48
# Number of pixels of each crop that are matched in one step.
MATCH_COUNT = 48

_IMAGE_CHANNEL_COUNT = 6
_CHANNEL_COUNT = 8
_MATCH_CHANNELS = slice(_IMAGE_CHANNEL_COUNT, _CHANNEL_COUNT)

_VIEW_PAIRS_PER_SCENE = 8
_NEIGHBOR_COUNT = 24
_DEGRADATION_PROBABILITY = 0.4
# Number of crops from each pair of views at each pyramid level, finest first.
_CROP_COUNTS_BY_LEVEL = (20, 6, 3, 1)
# The context that the patch and the network need around a matched pixel.
_MARGIN_PX = 4
# A point is occluded if the target view shows a height that differs by this many pixel sizes.
_OCCLUSION_TOLERANCE_PX = 4
# Combined with the scene's seed to give an independent random stream.
_PAIR_STREAM = 2

_BATCH_SIZE = 8
_LOG_GAIN_SIGMAS = (0.1, 0.2, 0.2)


def build_pair_sample(
    scene_directory: Path, seed: int, render_true_depths: DepthRenderer
) -> np.ndarray:
    """Return crops of random pairs of neighbouring views, with the scene's true poses."""
    rng = np.random.default_rng([seed, _PAIR_STREAM])
    flight = read_flight(scene_directory, scale=1)
    with open_labels(scene_directory) as labels:
        true_poses = labels.pose.values
    views = [replace(view, pose=pose) for view, pose in zip(flight, true_poses, strict=True)]
    positions = Flight(views).positions
    view_indices = []
    for source_index in rng.integers(len(views), size=_VIEW_PAIRS_PER_SCENE):
        distances = np.linalg.norm(positions - positions[source_index], axis=1)
        view_indices += [source_index, rng.choice(distances.argsort()[1 : _NEIGHBOR_COUNT + 1])]

    depth_maps = render_true_depths(scene_directory, view_indices)
    crops = []
    for start in range(0, len(view_indices), 2):
        view_pair = [views[index] for index in view_indices[start : start + 2]]
        if rng.random() < _DEGRADATION_PROBABILITY:
            view_pair = degrade_images(view_pair, rng)
        crops += _sample_pair_crops(view_pair, depth_maps[start : start + 2], rng)
    return np.array(crops, np.float16).reshape(-1, CROP_SIZE_PX, CROP_SIZE_PX, _CHANNEL_COUNT)


def sample_pair_batch(
    samples: Sequence[np.ndarray], rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Draw random crop pairs, each with a random gain and sign for each band.

    Returns:
        The images, of shape (pair, 2, row, column, 3), and the rows and columns of corresponding
        pixels, of shape (pair, 2, MATCH_COUNT, 2).
    """
    images = []
    matches = []
    for sample_index in rng.integers(len(samples), size=_BATCH_SIZE):
        sample = samples[sample_index]
        crop = torch.from_numpy(np.array(sample[rng.integers(len(sample))])).float().numpy()
        match_map = crop[..., _MATCH_CHANNELS]
        flat_indices = rng.choice(
            np.flatnonzero(match_map[..., 0] >= 0), MATCH_COUNT, replace=False
        )
        source_pixels = np.column_stack(np.divmod(flat_indices, CROP_SIZE_PX))
        target_pixels = match_map[source_pixels[:, 0], source_pixels[:, 1]].astype(int)
        matches.append([source_pixels, target_pixels])

        gains = np.exp(rng.normal(0, _LOG_GAIN_SIGMAS)) * rng.choice([-1, 1], 3)
        # One matrix product selects the image channels and applies the gains.
        gain_matrix = np.eye(_CHANNEL_COUNT, _IMAGE_CHANNEL_COUNT) * np.tile(gains, 2)
        images.append(crop.reshape(-1, _CHANNEL_COUNT) @ gain_matrix.astype(np.float32))
    image_pairs = np.array(images).reshape(-1, CROP_SIZE_PX, CROP_SIZE_PX, 2, 3)
    return image_pairs.transpose(0, 3, 1, 2, 4), np.array(matches)


def _sample_pair_crops(
    view_pair: Sequence[View], depth_maps: Sequence[np.ndarray], rng: np.random.Generator
) -> list[np.ndarray]:
    """Return crops from every pyramid level of one source and one target view."""
    source_view, target_view = view_pair
    source_depth_map, target_depth_map = depth_maps
    whitening = BandWhitening.from_views(view_pair)
    rotation = compute_nadir_rotation(source_view.pose)
    source_depth = np.median(source_depth_map[np.isfinite(source_depth_map)])
    target_depth = source_depth + target_view.position[2] - source_view.position[2]
    # The focal lengths give both pyramids the same ground sample distance.
    source_pyramid, target_pyramid = (
        build_pyramid(
            view,
            whitening,
            rotation,
            view.camera.fx * depth / source_depth,
            len(_CROP_COUNTS_BY_LEVEL),
        )
        for view, depth in ((source_view, source_depth), (target_view, target_depth))
    )

    crops = []
    levels = zip(_CROP_COUNTS_BY_LEVEL, source_pyramid, target_pyramid, strict=True)
    for crop_count, source_level, target_level in levels:
        if min(*source_level.image.shape[:2], *target_level.image.shape[:2]) <= CROP_SIZE_PX:
            break
        match_map = _find_correspondences(
            _unproject_level(source_view, source_depth_map, source_level),
            _unproject_level(target_view, target_depth_map, target_level),
            target_level,
            _OCCLUSION_TOLERANCE_PX * source_depth / source_level.camera.fx,
        )
        matched_pixels = np.argwhere(match_map[..., 0] >= 0)
        if not len(matched_pixels):
            continue
        for center in rng.choice(matched_pixels, crop_count):
            crop = _extract_crop(source_level.image, target_level.image, match_map, center)
            if (crop[..., _MATCH_CHANNELS.start] >= 0).sum() >= 2 * MATCH_COUNT:
                crops.append(crop)
    return crops


def _extract_crop(
    source_image: np.ndarray, target_image: np.ndarray, match_map: np.ndarray, center: np.ndarray
) -> np.ndarray:
    """Return the (row, column, 8) crop around the source pixel `center` and its match."""
    source_origin = _get_crop_origin(source_image, center)
    target_origin = _get_crop_origin(target_image, match_map[tuple(center)])
    source_window, target_window = (
        np.s_[row : row + CROP_SIZE_PX, column : column + CROP_SIZE_PX]
        for row, column in (source_origin, target_origin)
    )
    interior = np.s_[_MARGIN_PX:-_MARGIN_PX, _MARGIN_PX:-_MARGIN_PX]
    crop_matches = np.full((CROP_SIZE_PX, CROP_SIZE_PX, 2), -1)
    crop_matches[interior] = (match_map[source_window] - target_origin)[interior]
    is_outside = (crop_matches < _MARGIN_PX) | (crop_matches >= CROP_SIZE_PX - _MARGIN_PX)
    crop_matches[is_outside.any(axis=2)] = -1
    return np.dstack([source_image[source_window], target_image[target_window], crop_matches])


def _get_crop_origin(image: np.ndarray, center: np.ndarray) -> np.ndarray:
    return (center - CROP_SIZE_PX // 2).clip(0, np.subtract(image.shape[:2], CROP_SIZE_PX))


def _unproject_level(view: View, depth_map: np.ndarray, level: View) -> np.ndarray:
    """Return the (row, column, 3) world point of each pixel of `level`, a nadir image of `view`.

    Pixels that show no surface are NaN.
    """
    rays = _compute_pixel_rays(view, depth_map.shape)
    vertical_depth = np.where(np.isfinite(depth_map), -rays[..., 2] * depth_map, np.nan)
    level_depth = cv2.warpPerspective(
        vertical_depth.astype(np.float32),
        compute_rotation_homography(view.camera, view.pose, level.camera, level.pose[:3, :3]),
        (level.camera.width, level.camera.height),
        flags=cv2.INTER_NEAREST,
        borderValue=np.nan,
    )
    level_rays = _compute_pixel_rays(level, level_depth.shape)
    return np.asarray(level.position + level_rays * level_depth[..., None])


def _compute_pixel_rays(view: View, shape: tuple[int, ...]) -> np.ndarray:
    """Return each pixel's world direction, scaled to unit depth, of shape (row, column, 3)."""
    pixels = np.stack([*np.indices(shape)[::-1], np.ones(shape)], axis=2)
    return np.asarray(pixels @ (view.pose[:3, :3] @ np.linalg.inv(view.camera.matrix)).T)


def _find_correspondences(
    source_points: np.ndarray, target_points: np.ndarray, target_view: View, tolerance_m: float
) -> np.ndarray:
    """Return each source point's row and column in `target_view`, or -1 if it is not visible."""
    projection = target_view.camera.compute_projection(target_view.pose)
    homogeneous = source_points @ projection[:, :3].T + projection[:, 3]
    pixels = homogeneous[..., 1::-1] / homogeneous[..., 2:]
    pixels = np.nan_to_num(pixels, nan=-1).round().astype(int)
    clipped_pixels = pixels.clip(0, np.subtract(target_points.shape[:2], 1))
    target_z = target_points[clipped_pixels[..., 0], clipped_pixels[..., 1], 2]
    is_same_surface = np.abs(target_z - source_points[..., 2]) < tolerance_m
    is_visible = is_same_surface & (clipped_pixels == pixels).all(axis=2)
    return np.where(is_visible[..., None], pixels, -1)
