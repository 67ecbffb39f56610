"""The peer's dense stage: OpenCV's semi-global matching on rectified pairs of views."""

import math
from typing import NamedTuple

import cv2
import numpy as np
from peer_sparse import select_pairs

from deep_forest_core.camera import Camera
from deep_forest_core.compute.threads import THREAD_COUNT, parallel_map
from deep_forest_core.io.images import convert_to_rgb8
from deep_forest_infer.imaging.rectification import compute_rotation_homography

_DISPARITY_COUNT_STEP = 16  # OpenCV requires a multiple of this.


class StereoOptions(NamedTuple):
    """The pair selection, and the parameters of `cv2.StereoSGBM`.

    Attributes:
        neighbor_count: The number of views that each view is matched with.
        block_size: The side of the matching window, in pixels.
        smoothness: The penalty P1 for each pixel and band of the window. P2 is four times that.
        uniqueness_percent: The margin by which the best cost must be lower than the second best.
        speckle_size: Regions of fewer pixels are discarded.
    """

    neighbor_count: int = 4
    block_size: int = 3
    smoothness: int = 8
    uniqueness_percent: int = 10
    speckle_size: int = 50


def match_views(flight, z_range, options):
    """Return the (point, 3) float32 world coordinates of all matches between the two `z_range`."""

    def match_indices(indices):
        return _match_pair(*(flight.views[index] for index in indices), z_range, options)

    cv2.setNumThreads(1)  # The pairs run in parallel instead.
    clouds = parallel_map(match_indices, select_pairs(flight, options.neighbor_count))
    cv2.setNumThreads(THREAD_COUNT)
    return np.concatenate(clouds)


def _match_pair(left, right, z_range, options):
    rotation = _compute_rectifying_rotation(left, right)
    focal_length = left.camera.fx
    disparity_scale = focal_length * np.linalg.norm(right.position - left.position)
    left_rays, right_rays = (
        view.camera.compute_corner_rays(rotation.T @ view.pose[:3, :3]) for view in (left, right)
    )
    left_corners, right_corners = (
        focal_length * rays[:, :2] / rays[:, 2:] for rays in (left_rays, right_rays)
    )
    ray_slopes = (left_rays / left_rays[:, 2:]) @ rotation[2]
    disparities = disparity_scale * ray_slopes[:, None] / (np.array(z_range) - left.position[2])
    min_disparity = math.floor(disparities.min())
    step_count = math.ceil((disparities.max() - min_disparity) / _DISPARITY_COUNT_STEP)
    disparity_count = step_count * _DISPARITY_COUNT_STEP
    # Only the overlap is matched. OpenCV gives no result in the first `disparity_count` columns.
    right_corners[:, 0] += min_disparity
    margin = np.array([disparity_count, 0])
    start = np.maximum(left_corners.min(axis=0), right_corners.min(axis=0)) - margin
    stop = np.minimum(left_corners.max(axis=0), right_corners.max(axis=0) + margin)
    width, height = np.ceil(stop - start).astype(int).tolist()
    cx, cy = -start
    left_camera = Camera(width, height, focal_length, focal_length, cx, cy)
    right_camera = Camera(width, height, focal_length, focal_length, cx + min_disparity, cy)
    left_image, left_mask = _rectify_image(left, left_camera, rotation)
    right_image, right_mask = _rectify_image(right, right_camera, rotation)

    fixed_point = _create_matcher(disparity_count, options).compute(left_image, right_image)
    rows, columns = np.nonzero((fixed_point > 0) & left_mask)
    disparity = fixed_point[rows, columns] / np.float32(cv2.STEREO_MATCHER_DISP_SCALE)
    is_matched = right_mask[rows, columns - disparity.astype(int)]
    pixels = np.stack([columns, rows, np.ones_like(rows)], axis=1, dtype=np.float32)
    pixel_to_ray = (rotation @ np.linalg.inv(left_camera.matrix)).astype(np.float32)
    depths = np.float32(disparity_scale) / (disparity[is_matched] + min_disparity)
    return left.position.astype(np.float32) + pixels[is_matched] @ pixel_to_ray.T * depths[:, None]


def _compute_rectifying_rotation(left, right):
    """Return the camera-to-world rotation with x along the baseline, and z near both views'."""
    x_axis = right.position - left.position
    y_axis = np.cross(left.pose[:3, 2] + right.pose[:3, 2], x_axis)
    axes = np.column_stack([x_axis, y_axis, np.cross(x_axis, y_axis)])
    return axes / np.linalg.norm(axes, axis=0)


def _rectify_image(view, camera, rotation):
    """Return the 8-bit RGB image of `view` in the rectified `camera`, and its valid pixels."""
    homography = compute_rotation_homography(view.camera, view.pose, camera, rotation)
    size = camera.width, camera.height
    image = cv2.warpPerspective(convert_to_rgb8(view.image), homography, size)
    mask = np.ones(view.image.shape[:2], np.uint8)
    return image, cv2.warpPerspective(mask, homography, size, flags=cv2.INTER_NEAREST).view(bool)


def _create_matcher(disparity_count, options):
    small_step_penalty = options.smoothness * 3 * options.block_size**2
    return cv2.StereoSGBM.create(
        numDisparities=disparity_count,
        blockSize=options.block_size,
        P1=small_step_penalty,
        P2=4 * small_step_penalty,
        disp12MaxDiff=1,  # The left-right check, in pixels.
        uniquenessRatio=options.uniqueness_percent,
        speckleWindowSize=options.speckle_size,
        speckleRange=2,
        mode=cv2.STEREO_SGBM_MODE_SGBM_3WAY,
    )
