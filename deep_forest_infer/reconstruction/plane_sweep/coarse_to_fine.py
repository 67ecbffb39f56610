"""One view's depth, from coarse to fine: sweep, align the neighbours, and sweep again."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from deep_forest_core.camera import Camera
from deep_forest_infer.nn.arrays import Array
from deep_forest_infer.reconstruction.base import DEPTH_MAP_COUNT, DepthMap, RayTexture
from deep_forest_infer.reconstruction.plane_sweep import alignment, depth_images
from deep_forest_infer.reconstruction.plane_sweep.batching import Step, Steps
from deep_forest_infer.reconstruction.plane_sweep.constants import MAX_NEIGHBOR_COUNT
from deep_forest_infer.reconstruction.plane_sweep.geometry import (
    NeighborGeometry,
    compute_plane_warps,
)
from deep_forest_infer.reconstruction.plane_sweep.surface import (
    match_surfaces,
    select_surface_neighbors,
)
from deep_forest_infer.reconstruction.plane_sweep.sweep import sweep_planes, undistort_features
from deep_forest_infer.reconstruction.plane_sweep.view_features import ViewFeatures
from deep_forest_infer.reconstruction.thumbnails import PairCorrelations

# The depth range of the coarsest sweep, as multiples of the scene depth.
_MIN_RELATIVE_DEPTH = 0.2
_MAX_RELATIVE_DEPTH = 4.0
# For the finest levels, the nearest plane as a fraction of the depth of the nearest surface.
_NEAR_PLANE_FRACTIONS = (0.9, 0.7)
_FAR_PLANE_FACTOR = 1.15  # Times the depth of the farthest surface.
_MAX_TREE_HEIGHT_M = 42.0  # Hidden ground is searched for this far below the highest surface.
_MIN_CROWN_DEPTH = 0.35  # Unmatched crowns are searched for up to this fraction of the depth.

_PLANE_STEP_PX = 0.9  # Shift of a typical neighbour between consecutive planes.
_MIN_PLANE_COUNT = 24
_MAX_VOTES_PER_PIXEL = MAX_NEIGHBOR_COUNT * 250  # Neighbours times planes.
_PLANE_STEPS_PER_OCTAVE = 8
# A neighbour is resampled if its scale or rotation differs by an amount in this range.
_MIN_RESAMPLED_DISTORTION = 0.02
_MAX_RESAMPLED_DISTORTION = 0.5

_TRUSTED_MEAN_CONFIDENCE = 0.25  # Above it, the poses are used without a thumbnail search.
_SHIFT_TOLERANCE_PX = 5  # Thumbnail pixels by which the poses may be wrong.
_SHIFT_SEARCH_DEPTH_COUNT = 96
_MIN_SHIFT_GAIN = 1.5  # Shifted images must match this many times as well as with the poses.
_NEGLIGIBLE_CORRECTION_PX = 0.2  # A smaller correction is more noise than pose error.

_MIN_SURFACE_PIXELS = 8
_MIN_SURFACE_FRACTION = 0.15
_FINAL_LEVEL = -1  # The `Step.level` of all that follows the finest sweep.


class _AlignmentSchedule(NamedTuple):
    max_iterations: int
    converged_movement_px: float


# For pyramid level 1, level 2, and all coarser levels.
_ALIGNMENT_SCHEDULES = (
    _AlignmentSchedule(1, 0.6),
    _AlignmentSchedule(3, 0.2),
    _AlignmentSchedule(5, 0.2),
)


class DepthRange(NamedTuple):
    """A range of distances below a camera, in metres."""

    near: float
    far: float


class MatchResult(NamedTuple):
    """The fields of a `ViewDepth` that matching determines."""

    depth_maps: list[DepthMap]
    surface: DepthMap
    texture: RayTexture
    depth_range: DepthRange


class _SweepResult(NamedTuple):
    depth: Array  # (row, column) metres
    confidence: Array  # (row, column) from 0 to 1


class _SurfaceDepths(NamedTuple):
    nearest: float
    median: float
    farthest: float


class CoarseToFineMatcher:
    """Single-use matching of one reference view against its neighbours.

    Args:
        reference: The view whose depth is estimated.
        neighbors: Up to `MAX_NEIGHBOR_COUNT` other views.
        scene_depth: The flight's typical depth, in metres.
        poses_refined: Whether the poses are refined, so that only the finest alignment is needed.
    """

    def __init__(
        self,
        reference: ViewFeatures,
        neighbors: Sequence[ViewFeatures],
        scene_depth: float,
        *,
        poses_refined: bool,
    ) -> None:
        self._reference = reference
        self._neighbors = neighbors
        self._typical_depth = scene_depth
        self._poses_refined = poses_refined
        positions = np.array([neighbor.pose[:3, 3] for neighbor in neighbors])
        self._baselines = ((positions - reference.pose[:3, 3]) @ reference.pose[:3, :3]).round(6)
        self._corrections = np.zeros((len(neighbors), 2, 3))
        self._reference_correction = np.zeros((2, 3))

    def estimate_depth(self) -> Steps[MatchResult]:
        """Sweep the pyramid from coarse to fine, and then match the surface with wide windows."""
        coarsest_level = len(self._reference.levels) - 1
        full_range = DepthRange(
            _MIN_RELATIVE_DEPTH * self._typical_depth, _MAX_RELATIVE_DEPTH * self._typical_depth
        )
        depth_range = full_range
        result = yield from self._sweep_coarsest_level(coarsest_level, depth_range)
        results = {}
        for level in reversed(range(coarsest_level)):
            result = yield from self._align_and_sweep(level + 1, result, depth_range)
            results[level + 1] = result
            surface = yield from _measure_surface_depths(level + 1, result, self._typical_depth)
            self._typical_depth = surface.median
            near = depth_range.near
            if level < len(_NEAR_PLANE_FRACTIONS):
                near = max(_NEAR_PLANE_FRACTIONS[level] * surface.nearest, near)
            far = max(surface.nearest + _MAX_TREE_HEIGHT_M, _FAR_PLANE_FACTOR * surface.farthest)
            depth_range = DepthRange(near, min(far, full_range.far))
            result = results[level] = yield from self._sweep_level(level, depth_range)
        near, far = depth_range
        depth_maps = []
        for level, (camera, _) in enumerate(self._reference.levels[:DEPTH_MAP_COUNT]):
            depth_maps.append((yield from self._quantize_result(camera, results.pop(level), far)))
        surface_result = yield from self._match_surface(depth_range)
        camera = self._reference.coarse_texture.camera
        surface_map = yield from self._quantize_result(camera, surface_result, far)
        nearest, surface_count = yield from _read_statistics(
            depth_images.measure_nearest_depths, _FINAL_LEVEL, *surface_result
        )
        if surface_count >= _MIN_SURFACE_PIXELS:
            near = min(near, _NEAR_PLANE_FRACTIONS[0] * float(nearest))
        camera, texture = self._reference.fine_texture
        ray_texture = RayTexture(self._compute_pixel_to_ray(camera), texture)
        return MatchResult(depth_maps, surface_map, ray_texture, DepthRange(near, far))

    def _match_surface(self, depth_range: DepthRange) -> Steps[_SweepResult]:
        """Match with wide windows, also nearer than `depth_range`, which may lack the crowns."""
        indices, weights = select_surface_neighbors(self._baselines[:, :2] / self._typical_depth)
        camera, texture = self._reference.coarse_texture
        neighbors = [self._neighbors[index].coarse_texture for index in indices]
        highest_crown = max(
            self._typical_depth - _MAX_TREE_HEIGHT_M, _MIN_CROWN_DEPTH * self._typical_depth
        )
        surface_range = DepthRange(min(depth_range.near, highest_crown), depth_range.far)
        baseline = np.average(np.linalg.norm(self._baselines[indices, :2], axis=1), weights=weights)
        inverse_depths = _select_inverse_depths(surface_range, camera.fx * baseline, len(indices))
        geometry = NeighborGeometry(
            np.linalg.inv(camera.matrix),
            self._baselines[indices],
            self._corrections[indices],
            np.array([neighbor.camera.matrix for neighbor in neighbors]),
        )
        textures = [neighbor.texture for neighbor in neighbors]
        arguments = texture, textures, weights, compute_plane_warps(geometry, inverse_depths)
        size = texture.shape[:2], len(inverse_depths)
        return (
            yield from _locate_peaks(match_surfaces, arguments, inverse_depths, _FINAL_LEVEL, *size)
        )

    def _sweep_coarsest_level(self, level: int, depth_range: DepthRange) -> Steps[_SweepResult]:
        """Sweep with the poses as they are, unless the thumbnails' shifts match clearly better."""
        unshifted = yield from self._sweep_level(level, depth_range)
        if self._poses_refined:
            return unshifted
        total, unshifted_score, matched_count = yield from _read_statistics(
            depth_images.sum_confidences, level, unshifted.confidence
        )
        if total > _TRUSTED_MEAN_CONFIDENCE * matched_count:
            return unshifted
        self._add_corrections(self._estimate_thumbnail_corrections(level, depth_range))
        shifted = yield from self._sweep_level(level, depth_range)
        _, shifted_score, _ = yield from _read_statistics(
            depth_images.sum_confidences, level, shifted.confidence
        )
        # Adding 1 keeps the ratio of small scores stable.
        if shifted_score + 1 > _MIN_SHIFT_GAIN * (unshifted_score + 1):
            return shifted
        self._reset_corrections()
        return unshifted

    def _estimate_thumbnail_corrections(self, level: int, depth_range: DepthRange) -> np.ndarray:
        """Return (neighbor, 2, 3) corrections that are pure translations."""
        focal_length_px = self._reference.levels[level].camera.fx
        pairs = [(self._reference.thumbnail, neighbor.thumbnail) for neighbor in self._neighbors]
        correlations = PairCorrelations(pairs, focal_length_px * self._baselines[:, :2])
        depths = np.geomspace(depth_range.near, depth_range.far, _SHIFT_SEARCH_DEPTH_COUNT)
        scores = correlations.score_depths(depths, 1) + correlations.score_depths(depths, 3)
        best_depth = depths[scores.sum(axis=1).argmax()]
        shift_errors = correlations.measure_shift_errors(best_depth, _SHIFT_TOLERANCE_PX)
        return np.asarray(shift_errors[..., None] * (0, 0, 1 / focal_length_px))

    def _align_and_sweep(
        self, level: int, result: _SweepResult, depth_range: DepthRange
    ) -> Steps[_SweepResult]:
        """Align the neighbours and sweep again, until the alignment converges."""
        schedule = _ALIGNMENT_SCHEDULES[min(level, len(_ALIGNMENT_SCHEDULES)) - 1]
        iteration_count = 0 if self._poses_refined and level > 1 else schedule.max_iterations
        for _ in range(iteration_count):
            if (yield from self._align_neighbors(level, result)) < schedule.converged_movement_px:
                break
            result = yield from self._sweep_level(level, depth_range)
        if self._measure_movement_px(level, self._corrections) < _NEGLIGIBLE_CORRECTION_PX:
            self._reset_corrections()
        return result

    def _sweep_level(self, level: int, depth_range: DepthRange) -> Steps[_SweepResult]:
        median_baseline = np.median(np.linalg.norm(self._baselines[:, :2], axis=1))
        parallax = self._reference.levels[level].camera.fx * median_baseline
        inverse_depths = _select_inverse_depths(depth_range, parallax, len(self._neighbors))
        warps = compute_plane_warps(self._build_geometry(level), inverse_depths)
        typical_plane = np.abs(inverse_depths - 1 / self._typical_depth).argmin()
        linear_parts = warps[typical_plane, ..., :2].copy()
        distortions = np.abs(linear_parts - np.eye(2)).max(axis=(1, 2))
        neighbor_features = []
        for index, neighbor in enumerate(self._neighbors):
            features = neighbor.levels[level].features
            if _MIN_RESAMPLED_DISTORTION < distortions[index] < _MAX_RESAMPLED_DISTORTION:
                features, resampling = undistort_features(features, linear_parts[index])
                warps[:, index] = np.einsum("ij,pjk->pik", resampling[:, :2], warps[:, index])
                warps[:, index, :, 2] += resampling[:, 2]
            neighbor_features.append(features)
        camera, features = self._reference.levels[level]
        arguments, shape = (features, neighbor_features, warps), (camera.height, camera.width)
        return (yield from _locate_peaks(sweep_planes, arguments, inverse_depths, level, shape))

    def _build_geometry(self, level: int) -> NeighborGeometry:
        pixel_to_ray = np.linalg.inv(self._reference.levels[level].camera.matrix)
        matrices = np.array([neighbor.levels[level].camera.matrix for neighbor in self._neighbors])
        return NeighborGeometry(pixel_to_ray, self._baselines, self._corrections, matrices)

    def _align_neighbors(self, level: int, result: _SweepResult) -> Steps[float]:
        """Update the corrections, and return the pixels by which a typical neighbour moved."""
        camera, features = self._reference.levels[level]
        neighbors = [view.levels[level].features for view in self._neighbors]
        arguments = features, neighbors, *result, self._build_geometry(level)
        (increments_px,) = yield Step(
            alignment.estimate_misalignments,
            arguments,
            level,
            result.depth.shape,
            is_downloaded=True,
        )
        previous_corrections = self._corrections
        self._add_corrections(increments_px[: len(neighbors)] / camera.fx)
        return self._measure_movement_px(level, self._corrections - previous_corrections)

    def _measure_movement_px(self, level: int, corrections: np.ndarray) -> float:
        """Return the mean distance by which `corrections` move a typical pixel."""
        camera = self._reference.levels[level].camera
        typical_ray_px = camera.width / 4, camera.height / 4, camera.fx
        return float(np.linalg.norm(corrections * typical_ray_px, axis=2).mean())

    def _add_corrections(self, increments: np.ndarray) -> None:
        parallax = self._baselines[:, :2] / self._typical_depth
        self._corrections, self._reference_correction = alignment.decompose_corrections(
            self._corrections + increments, parallax
        )

    def _reset_corrections(self) -> None:
        self._corrections = np.zeros_like(self._corrections)
        self._reference_correction = np.zeros_like(self._reference_correction)

    def _compute_pixel_to_ray(self, camera: Camera) -> np.ndarray:
        correction = np.eye(3) + np.pad(self._reference_correction, [(0, 1), (0, 0)])
        return np.asarray(self._reference.pose[:3, :3] @ correction @ np.linalg.inv(camera.matrix))

    def _quantize_result(
        self, camera: Camera, result: _SweepResult, far_depth: float
    ) -> Steps[DepthMap]:
        arguments = *result, far_depth
        codes = yield Step(
            depth_images.quantize_depths, arguments, _FINAL_LEVEL, result.depth.shape
        )
        return DepthMap(self._compute_pixel_to_ray(camera), *codes)


def _select_inverse_depths(
    depth_range: DepthRange, parallax: float, neighbor_count: int
) -> np.ndarray:
    """Return the planes of a sweep, evenly spaced in inverse depth from far to near.

    `parallax` is the focal length in pixels times the typical baseline in metres.
    """
    near, far = depth_range
    inverse_range = 1 / near - 1 / far
    min_step = inverse_range * neighbor_count / _MAX_VOTES_PER_PIXEL
    step = min(max(_PLANE_STEP_PX / parallax, min_step), inverse_range / _MIN_PLANE_COUNT)
    # A quantized step keeps the planes at the same depths when the range changes slightly.
    step = 2 ** (round(_PLANE_STEPS_PER_OCTAVE * np.log2(step)) / _PLANE_STEPS_PER_OCTAVE)
    multiples = np.arange(max(np.floor(1 / far / step), 1), np.ceil(1 / near / step) + 1)
    return np.asarray(step * multiples)


def _locate_peaks(
    find_peaks: Callable[..., tuple[Array, Array]],
    arguments: tuple[Any, ...],
    inverse_depths: np.ndarray,
    level: int,
    shape: Sequence[int],
    values_per_pixel: int = 1,
) -> Steps[_SweepResult]:
    """Run `sweep_planes` or `match_surfaces`, and convert its plane indices to depths."""
    plane_index, confidence = yield Step(find_peaks, arguments, level, shape, values_per_pixel)
    (depth,) = yield Step(
        depth_images.convert_to_depths, (plane_index, inverse_depths), level, shape
    )
    return _SweepResult(depth, confidence)


def _read_statistics(
    function: Callable[..., tuple[Array, ...]], level: int, *images: Array
) -> Steps[tuple[Any, ...]]:
    """Return the results of a `function` of `depth_images` on the host."""
    return (yield Step(function, images, level, images[0].shape, is_downloaded=True))


def _measure_surface_depths(
    level: int, result: _SweepResult, typical_depth: float
) -> Steps[_SurfaceDepths]:
    """Return the range and the median of the depths at which whole patches match."""
    quantiles, surface_count, matched_count = yield from _read_statistics(
        depth_images.measure_patch_depths, level, *result
    )
    if surface_count < _MIN_SURFACE_PIXELS:
        return _SurfaceDepths(0.5 * typical_depth, typical_depth, 2 * typical_depth)
    nearest, median, farthest = quantiles.tolist()
    if surface_count < _MIN_SURFACE_FRACTION * matched_count:
        nearest = min(nearest, 0.6 * median)  # The unmatched pixels may be the crowns.
    return _SurfaceDepths(nearest, median, farthest)
