"""SIFT correspondences between pairs of views. Matching tolerates gross pose errors."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import cv2
import numpy as np
from scipy.spatial import KDTree

from deep_forest_core.compute.spill_store import release_pages
from deep_forest_core.compute.threads import parallel_map
from deep_forest_core.flight import View
from deep_forest_infer.imaging.rectification import (
    compute_nadir_camera,
    compute_nadir_rotation,
    crop_to_nadir_cone,
    downscale_view,
    rectify_view,
    warp_view,
)
from deep_forest_infer.poses.refinement.upright_matching import (
    MAX_UPRIGHT_DISTANCE_RATIO,
    compute_heading_rad,
    find_supported_matches,
    orient_keypoints,
    rotate_to_heading,
)

# A small image is upscaled, because a leaf of a few pixels gives no keypoint.
_MIN_UPSCALE_FACTOR = 1.2
_MAX_UPSCALE_FACTOR = 2
_MAX_UNRECTIFIED_TILT_DEG = 20.0  # SIFT does not match more oblique views of other headings.
_MASK_EROSION_SIZE_PX = 9
_LOW_PASS_BLOCK_SIZE_PX = 8
_DESCRIPTOR_LENGTH = 128

_MAX_DISTANCE_RATIO = 0.85  # Lowe's ratio test.
_MIN_CORRESPONDENCE_COUNT = 15
_MIN_DISPLACEMENT_PX = 1.5
_SIMILARITY_TOLERANCE = 0.1  # As a fraction of the focal length.
_RANSAC_CONFIDENCE = 0.999
_RANSAC_MAX_ITERATIONS = 300

# A view is on another strip if the flight path to it is this many times the direct distance.
_MIN_DETOUR_RATIO = 2.1
_MAX_STRIP_DISTANCE = 6.5  # In median distances between consecutive views.

type ViewPair = tuple[int, int]  # The indices of two views.


class SiftConfig(NamedTuple):
    """How keypoints are detected and matched.

    Attributes:
        pixel_count: The size to which images are resized.
        max_keypoint_count: The limit for one image.
        epipolar_tolerance_px: How far a match may lie from its epipolar line, after resizing.
        is_upright: Whether to rely on the views' headings instead; see `upright_matching`.
    """

    pixel_count: int
    max_keypoint_count: int
    epipolar_tolerance_px: float = 1.5
    is_upright: bool = False


FAST_SIFT_CONFIG = SiftConfig(70_000, 700)
DENSE_SIFT_CONFIG = SiftConfig(200_000, 2000)
# A rolling shutter bends the epipolar lines. Bundle adjustment removes the false matches.
CALIBRATION_SIFT_CONFIG = SiftConfig(350_000, 2000, 5.0)
# The strongest keypoints of a crown are single leaves, which do not match over a wide baseline.
EXHAUSTIVE_SIFT_CONFIG = CALIBRATION_SIFT_CONFIG._replace(max_keypoint_count=6000)
UPRIGHT_SIFT_CONFIG = SiftConfig(250_000, 4000, is_upright=True)


class Keypoints(NamedTuple):
    """The keypoints of one view.

    Attributes:
        rays: (keypoint, 2) normalized image coordinates: x and y at a depth of 1.
        nadir_rays: The same in the rectified image of an oblique view; otherwise equal to `rays`.
            Those of upright keypoints are rotated to the world's heading.
        descriptors: (keypoint, 128) uint8.
        focal_length_px: The focal length of the resized image.
    """

    rays: np.ndarray
    nadir_rays: np.ndarray
    descriptors: np.ndarray
    focal_length_px: float


@dataclass(frozen=True, eq=False)
class MatchGraph:
    """The correspondences of a flight.

    Attributes:
        poses: (view, 4, 4) camera-to-world matrices.
        keypoints: By view index, for the views of the candidate pairs.
        correspondences: (correspondence, 2) keypoint indices, for each pair that has any.
        candidate_pair_count: Number of pairs that were tried.
    """

    poses: np.ndarray
    keypoints: dict[int, Keypoints]
    correspondences: dict[ViewPair, np.ndarray]
    candidate_pair_count: int

    @classmethod
    def from_neighbors(
        cls,
        views: Sequence[View],
        sift_config: SiftConfig,
        neighbor_count: int,
        scene_depth: float = 0.0,
    ) -> Self:
        """Match each view with the next, with some of other strips, and with the most overlapping.

        Those are the `neighbor_count` views whose optical axes are nearest at `scene_depth` metres.
        """
        positions = np.array([view.position for view in views])
        axes = np.array([view.pose[:3, 2] * _is_oblique(view) for view in views])
        centers = positions + scene_depth * axes / np.abs(axes[:, 2:]).clip(0.5) * (1, 1, 0)
        ranks = list(range(1, min(neighbor_count + 1, len(views)) + 1))
        _, nearest_indices = KDTree(centers).query(centers, ranks)
        pairs = set()
        for index, partners in enumerate(nearest_indices.tolist()):
            if index < len(views) - 1:
                partners.append(index + 1)
                partners += find_cross_strip_views(index, positions)[: neighbor_count // 2]
            pairs |= {
                (min(index, partner), max(index, partner))
                for partner in partners
                if partner != index
            }
        return cls.from_pairs(views, sift_config, pairs)

    @classmethod
    def from_pairs(
        cls, views: Sequence[View], sift_config: SiftConfig, pairs: Iterable[ViewPair]
    ) -> Self:
        """Match the `pairs` of indices into `views`."""
        pairs = sorted(set(pairs))
        indices = sorted({index for pair in pairs for index in pair})

        def detect_in_view(index: int) -> Keypoints:
            release_pages()
            return detect_keypoints(views[index], sift_config)

        detections = parallel_map(detect_in_view, indices, description="Detecting keypoints")
        keypoints = dict(zip(indices, detections, strict=True))
        matches_by_pair = parallel_map(
            lambda pair: match_keypoints(keypoints[pair[0]], keypoints[pair[1]], sift_config),
            pairs,
            description="Matching keypoints",
        )
        correspondences = {
            pair: matches
            for pair, matches in zip(pairs, matches_by_pair, strict=True)
            if len(matches)
        }
        return cls(np.array([view.pose for view in views]), keypoints, correspondences, len(pairs))

    def compute_world_rays(self, pair: ViewPair) -> list[np.ndarray]:
        """Return, for each view of `pair`, its (correspondence, 3) rays in the world frame."""
        world_rays = []
        for index, keypoint_indices in zip(pair, self.correspondences[pair].T, strict=True):
            rays = self.keypoints[index].rays[keypoint_indices]
            camera_rays = np.column_stack([rays, np.ones(len(rays))])
            world_rays.append(camera_rays @ self.poses[index, :3, :3].T)
        return world_rays


def detect_keypoints(view: View, sift_config: SiftConfig) -> Keypoints:
    """Detect SIFT keypoints in the unmasked part of `view`, after normalizing its contrast."""
    rotation = view.pose[:3, :3]
    view = _resize_view(_rectify_oblique_view(view), sift_config.pixel_count)
    camera = view.camera
    mask = None
    if view.mask is not None:
        mask = cv2.erode(view.mask.view("u1"), np.ones((_MASK_EROSION_SIZE_PX,) * 2))
    detector = cv2.SIFT_create(
        nfeatures=sift_config.max_keypoint_count,
        nOctaveLayers=3,
        contrastThreshold=0.02,
        edgeThreshold=10,
        sigma=1.6,
        descriptorType=cv2.CV_8U,
        enable_precise_upscale=True,
    )
    image = _normalize_contrast(view.image)
    heading_rad = compute_heading_rad(view.pose)
    if sift_config.is_upright:
        points = orient_keypoints(detector.detect(image, mask), heading_rad)
        points, descriptors = detector.compute(image, points) if points else (points, None)
    else:
        points, descriptors = detector.detectAndCompute(image, mask)
    if not points or descriptors is None:
        descriptors = np.empty((0, _DESCRIPTOR_LENGTH), np.uint8)
    pixels = np.reshape([point.pt for point in points], (-1, 2))
    nadir_rays = (pixels - (camera.cx, camera.cy)) / (camera.fx, camera.fy)
    rays = np.column_stack([nadir_rays, np.ones(len(pixels))]) @ view.pose[:3, :3].T @ rotation
    if sift_config.is_upright:
        nadir_rays = rotate_to_heading(nadir_rays, heading_rad)
    return Keypoints(rays[:, :2] / rays[:, 2:], nadir_rays, descriptors, camera.fx)


def match_keypoints(first: Keypoints, second: Keypoints, sift_config: SiftConfig) -> np.ndarray:
    """Return the (correspondence, 2) indices of the matches that fit one epipolar geometry.

    The result is empty if fewer than 15 do. Upright matches must fit their neighbours instead.
    """
    no_matches = np.empty((0, 2), int)
    if min(len(first.rays), len(second.rays)) < _MIN_CORRESPONDENCE_COUNT:
        return no_matches
    if sift_config.is_upright:
        matches = _match_descriptors(first, second, MAX_UPRIGHT_DISTANCE_RATIO)
        rays = first.nadir_rays[matches[:, 0]], second.nadir_rays[matches[:, 1]]
        return np.asarray(matches[find_supported_matches(*rays)])
    matches = _match_descriptors(first, second, _MAX_DISTANCE_RATIO)
    if len(matches) < _MIN_CORRESPONDENCE_COUNT:
        return no_matches
    first_points = first.nadir_rays[matches[:, 0]] * first.focal_length_px
    second_points = second.nadir_rays[matches[:, 1]] * first.focal_length_px
    # Downward views differ by little more than a similarity transform, which few false matches fit.
    _, similarity_mask = cv2.estimateAffinePartial2D(
        first_points,
        second_points,
        ransacReprojThreshold=_SIMILARITY_TOLERANCE * first.focal_length_px,
    )
    fits_similarity = similarity_mask.ravel() > 0
    if fits_similarity.sum() < _MIN_CORRESPONDENCE_COUNT:
        return no_matches
    _, epipolar_mask = cv2.findFundamentalMat(
        first_points[fits_similarity],
        second_points[fits_similarity],
        cv2.FM_RANSAC,
        sift_config.epipolar_tolerance_px,
        _RANSAC_CONFIDENCE,
        _RANSAC_MAX_ITERATIONS,
    )
    if epipolar_mask is None or epipolar_mask.sum() < _MIN_CORRESPONDENCE_COUNT:
        return no_matches
    return np.asarray(matches[fits_similarity][epipolar_mask.ravel() > 0])


def find_cross_strip_views(index: int, positions: np.ndarray) -> list[int]:
    """Return the indices of the nearby views on other strips than view `index`, nearest first.

    `positions` is (view, 3), in flight order.
    """
    step_lengths = np.linalg.norm(np.diff(positions, axis=0, prepend=positions[:1]), axis=1)
    path_lengths = np.abs(step_lengths.cumsum() - step_lengths[: index + 1].sum())
    distances = np.linalg.norm(positions - positions[index], axis=1).round(6)
    is_on_other_strip = path_lengths > _MIN_DETOUR_RATIO * distances + 1e-6
    is_nearby = distances < _MAX_STRIP_DISTANCE * np.median(step_lengths)
    candidates = np.flatnonzero(is_on_other_strip & is_nearby)
    return list(candidates[np.argsort(distances[candidates], kind="stable")].tolist())


def _is_oblique(view: View) -> bool:
    return bool(-view.pose[2, 2] < math.cos(math.radians(_MAX_UNRECTIFIED_TILT_DEG)))


def _rectify_oblique_view(view: View) -> View:
    """Return an oblique view as if it looked straight down, and any other view itself."""
    cropped = crop_to_nadir_cone(view) if _is_oblique(view) else None
    if cropped is None:
        return view
    rotation = compute_nadir_rotation(view.pose)
    focal_length_px = view.camera.fx * view.pose[2, 2] ** 2  # About the centre's resolution.
    camera = compute_nadir_camera(
        cropped.camera, view.pose, rotation, focal_length_px, focal_length_px
    )
    return rectify_view(cropped, camera, rotation)


def _resize_view(view: View, pixel_count: int) -> View:
    height, width = view.image.shape[:2]
    factor = min(math.sqrt(pixel_count / (height * width)), _MAX_UPSCALE_FACTOR)
    if factor <= _MIN_UPSCALE_FACTOR:
        return downscale_view(view, factor)
    camera = view.camera.resize_to(round(width * factor), round(height * factor))
    return warp_view(view, camera.matrix @ np.linalg.inv(view.camera.matrix), camera)


def _normalize_contrast(image: np.ndarray) -> np.ndarray:
    """Return uint8 brightness of even contrast, so shade and faint thermal images get keypoints."""
    brightness = np.einsum("ijk->ij", image, dtype=np.float32, casting="same_kind") / image.shape[2]
    brightness -= _apply_low_pass(brightness)
    power = _apply_low_pass(brightness * brightness)
    standardized = brightness / np.sqrt(power + 0.2 * power.mean() + 1e-30)
    return np.asarray(cv2.convertScaleAbs(standardized.clip(-3, 3), alpha=42, beta=128))


def _apply_low_pass(image: np.ndarray) -> np.ndarray:
    size = image.shape[::-1]
    block_size = [max(side // _LOW_PASS_BLOCK_SIZE_PX, 1) for side in size]
    blocks = cv2.resize(image, block_size, interpolation=cv2.INTER_AREA)
    return np.asarray(cv2.resize(cv2.GaussianBlur(blocks, (0, 0), 2), size))


def _match_descriptors(first: Keypoints, second: Keypoints, max_ratio: float) -> np.ndarray:
    """Return the (match, 2) indices of mutual nearest neighbours that pass the ratio test."""
    similarity = cv2.gemm(
        _convert_to_root_sift(first.descriptors),
        _convert_to_root_sift(second.descriptors),
        1,
        None,
        0,
        flags=cv2.GEMM_2_T,
    )
    first_indices = np.arange(len(similarity))
    second_indices = similarity.argmax(axis=1)
    best_similarity = similarity[first_indices, second_indices]
    is_mutual = best_similarity >= similarity.max(axis=0)[second_indices]
    similarity[first_indices, second_indices] = 0
    is_distinct = 1 - best_similarity < max_ratio**2 * (1 - similarity.max(axis=1))
    # Dust and the sensor's fixed pattern stay at the same pixels.
    displacement = np.linalg.norm(first.rays - second.rays[second_indices], axis=1)
    has_moved = displacement * first.focal_length_px > _MIN_DISPLACEMENT_PX
    matches = np.column_stack([first_indices, second_indices])
    return np.asarray(matches[is_mutual & is_distinct & has_moved])


def _convert_to_root_sift(descriptors: np.ndarray) -> np.ndarray:
    totals = descriptors.sum(axis=1, keepdims=True, dtype=np.float32)
    return np.asarray(np.sqrt(descriptors / np.maximum(totals, 1)))
