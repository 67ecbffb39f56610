"""Rectification of views to nadir, and other resampling that keeps the camera model exact.

The image motion of a camera rotation does not depend on depth, so it is removed once for each view.
A horizontal plane then maps between any two rectified views by only a scale and a translation.

A `pose` is a (4, 4) camera-to-world matrix, and a `rotation` is its (3, 3) part.
"""

from dataclasses import replace

import cv2
import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation

from deep_forest_core.camera import Camera, create_pose
from deep_forest_core.flight import View
from deep_forest_infer.imaging.filters import resize_masks, warp_images

# Limit for the rays through an image's corners. Beyond it the rectified image grows too large.
MAX_OFF_NADIR_DEG = 72.0
# A view that exceeds that limit is cropped to this one, where the ground is still well resolved.
_MAX_CROPPED_OFF_NADIR_DEG = 62.0
_MIN_CROPPED_AREA_FRACTION = 0.25
_CROP_STEP_COUNT = 32
_SIZE_TOLERANCE_PX = 0.1  # Keeps rounding error from adding a row or a column.
_MAX_DOWNSCALE_FACTOR = 0.999


def compute_nadir_rotation(pose: np.ndarray) -> np.ndarray:
    """Return the rotation that looks straight down and is closest to that of `pose`."""
    tilt_correction, _ = Rotation.align_vectors([[0, 0, -1]], [pose[:3, 2]])
    return np.asarray(tilt_correction.as_matrix() @ pose[:3, :3])


def is_near_nadir(camera: Camera, pose: np.ndarray) -> bool:
    """Return whether all of the image is within `MAX_OFF_NADIR_DEG` of straight down."""
    rays = camera.compute_corner_rays(pose[:3, :3])
    off_nadir_cosines = -rays[:, 2] / np.linalg.norm(rays, axis=1)
    return bool(off_nadir_cosines.min() > np.cos(np.radians(MAX_OFF_NADIR_DEG)))


def find_nadir_window(camera: Camera, pose: np.ndarray) -> tuple[slice, slice] | None:
    """Return the rows and columns of a view that can be rectified to nadir.

    That is the whole image if `is_near_nadir` holds. From a more oblique image, strips are removed
    on the side that faces the horizon.

    Returns:
        None if less than a quarter of the image remains.
    """
    size = np.array([camera.width, camera.height])
    if is_near_nadir(camera, pose):
        return slice(0, camera.height), slice(0, camera.width)
    pixel_to_ray = pose[:3, :3] @ np.linalg.inv(camera.matrix)
    edges = np.array([(0, 0), size])  # The first and the last x and y, exclusive.
    steps = np.maximum(size // _CROP_STEP_COUNT, 1)
    while np.prod(edges[1] - edges[0]) >= _MIN_CROPPED_AREA_FRACTION * size.prod():
        corners = np.stack([*np.meshgrid(*(edges.T - 0.5)), np.ones((2, 2))], axis=-1)
        rays = corners @ pixel_to_ray.T
        cosines = -rays[..., 2] / np.linalg.norm(rays, axis=-1)
        if cosines.min() > np.cos(np.radians(_MAX_CROPPED_OFF_NADIR_DEG)):
            return slice(*edges[:, 1].tolist()), slice(*edges[:, 0].tolist())
        side_cosines = np.column_stack([cosines.mean(axis=0), cosines.mean(axis=1)])
        side, axis = np.unravel_index(side_cosines.argmin(), side_cosines.shape)
        edges[side, axis] += -steps[axis] if side else steps[axis]
    return None


def crop_to_nadir_cone(view: View) -> View | None:
    """Return `view` cropped to its `find_nadir_window`, or None if it has no such window."""
    window = find_nadir_window(view.camera, view.pose)
    if window is None:
        return None
    image = view.image[window]
    if image.shape == view.image.shape:
        return view
    rows, columns = window
    camera = replace(
        view.camera,
        width=image.shape[1],
        height=image.shape[0],
        cx=view.camera.cx - columns.start,
        cy=view.camera.cy - rows.start,
    )
    mask = None if view.mask is None else view.mask[window].copy()
    return replace(view, image=image.copy(), camera=camera, mask=mask)


def compute_nadir_camera(
    camera: Camera, pose: np.ndarray, rotation: np.ndarray, fx: float, fy: float
) -> Camera:
    """Return the smallest camera that contains a view's image after rectification.

    Args:
        camera: The view's camera.
        pose: The view's pose, for which `is_near_nadir` must hold.
        rotation: The rotation of the rectified camera.
        fx: Its horizontal focal length, in pixels.
        fy: Its vertical focal length, in pixels.
    """
    rays = camera.compute_corner_rays(rotation.T @ pose[:3, :3])
    corners = rays[:, :2] / rays[:, 2:] * (fx, fy)
    width, height = np.ceil(np.ptp(corners, axis=0) - _SIZE_TOLERANCE_PX).astype(int).tolist()
    cx, cy = (-0.5 - corners.min(axis=0)).tolist()
    return Camera(width, height, fx, fy, cx, cy)


def compute_rotation_homography(
    camera: Camera, pose: np.ndarray, target_camera: Camera, target_rotation: np.ndarray
) -> np.ndarray:
    """Return the (3, 3) map from a camera's pixels to those of another at the same position."""
    return np.asarray(
        target_camera.matrix @ target_rotation.T @ pose[:3, :3] @ np.linalg.inv(camera.matrix)
    )


def rectify_view(view: View, camera: Camera, rotation: np.ndarray) -> View:
    """Resample `view` to `camera` with `rotation`, masking the pixels outside the source image."""
    homography = compute_rotation_homography(view.camera, view.pose, camera, rotation)
    return replace(warp_view(view, homography, camera), pose=create_pose(rotation, view.position))


def warp_view(view: View, homography: np.ndarray, camera: Camera) -> View:
    """Resample `view` by a (3, 3) `homography` to the pixels of `camera`; the result has a mask."""
    size = camera.width, camera.height
    mask = np.ones(view.image.shape[:2], np.uint8) if view.mask is None else view.mask.view("u1")
    mask = warp_images(mask[None], homography[None], size, cv2.INTER_NEAREST)[0]
    # Bicubic interpolation limits the total blur, because a bilinear interpolation follows.
    image = view.transform_image(
        lambda bands: warp_images(bands[None], homography[None], size, cv2.INTER_CUBIC)[0]
    )
    if image.dtype.kind == "f":
        image = image.clip(view.image.min(), view.image.max())
    return replace(view, image=image, camera=camera, mask=mask.view(bool))


def compute_downscaled_size(camera: Camera, factor: float) -> tuple[int, int] | None:
    """Return the width and height of `camera` times `factor`, or None if `factor` >= 1."""
    if factor > _MAX_DOWNSCALE_FACTOR:
        return None
    return max(round(camera.width * factor), 1), max(round(camera.height * factor), 1)


def downscale_view(view: View, factor: float) -> View:
    """Scale the width and height of `view` by `factor`, or return it unchanged if `factor` >= 1."""
    size = compute_downscaled_size(view.camera, factor)
    if size is None:
        return view
    image = view.transform_image(
        lambda bands: cv2.resize(bands, size, interpolation=cv2.INTER_AREA)
    )
    mask = None if view.mask is None else resize_masks(view.mask[None], size)[0]
    return replace(view, image=image, camera=view.camera.resize_to(*size), mask=mask)


def limit_view_size(view: View, max_image_size: int | None) -> View:
    """Downscale `view` until no side exceeds `max_image_size` pixels; None means no limit."""
    if not max_image_size:
        return view
    return downscale_view(view, max_image_size / max(view.image.shape[:2]))


def fill_masked_pixels(view: View) -> np.ndarray:
    """Return the image with each masked pixel replaced by the nearest valid one.

    Interpolation then cannot blend masked values into valid pixels.
    """
    if view.mask is None or not view.mask.any():
        return view.image
    nearest_indices = ndimage.distance_transform_edt(
        ~view.mask, return_distances=False, return_indices=True
    )
    return np.asarray(view.image[tuple(nearest_indices)])
