"""Flights that are built from arrays, without the simulator."""

import cv2
import numpy as np
from hypothesis import strategies as st
from scipy import ndimage
from scipy.spatial.transform import Rotation

from deep_forest_core.camera import NADIR_ROTATION, Camera, create_pose
from deep_forest_core.flight import Flight, View

SEEDS = st.integers(0, 10**6)
BAND_COUNTS = st.sampled_from([1, 2, 3, 5])
PIXEL_DTYPES = st.sampled_from([np.uint8, np.uint16, np.float32])

TEXTURE_SIZE_PX = 1024
TEXELS_PER_METER = 10


def create_random_flight(
    seed,
    band_count,
    dtype=np.uint8,
    *,
    tilt_sigma_deg=0.0,
    altitude_sigma_m=0.0,
    vary_cameras=False,
    blur_sigma_px=0.0,
):
    """Return six views of unrelated noise, from random poses about 30 m high."""
    rng = np.random.default_rng(seed)
    common_size = rng.integers(20, 150, 2)
    views = []
    for index in range(6):
        width, height = (rng.integers(40, 150, 2) if vary_cameras else common_size).tolist()
        camera = Camera.from_fov(width, height, 50)
        if vary_cameras:
            fx, fy = max(width, height) * rng.uniform(0.9, 1.3, 2)
            camera = Camera(width, height, fx, fy, *rng.uniform(0.4, 0.6, 2) * (width, height))
        noise = rng.random((height, width, band_count))
        image = ndimage.gaussian_filter(noise, (blur_sigma_px, blur_sigma_px, 0))
        image = (image - image.min()) / np.ptp(image)
        image = (image * (1 if dtype == np.float32 else np.iinfo(dtype).max)).astype(dtype)
        angles_deg = rng.normal(0, (tilt_sigma_deg, tilt_sigma_deg, 10 * tilt_sigma_deg))
        rotation = Rotation.from_rotvec(angles_deg, degrees=True).as_matrix() @ NADIR_ROTATION
        pose = create_pose(rotation, rng.normal((0, 0, 30), (3, 3, altitude_sigma_m)))
        views.append(View(f"{index}.png", image, camera, pose))
    return Flight(views)


def create_plane_flight(altitude_m, *, grid_size=4, spacing_m=2.5, image_size_px=128, seed=0):
    """Return a serpentine grid of nadir views of a textured plane at z = 0."""
    noise = np.random.default_rng(seed).normal(size=(TEXTURE_SIZE_PX,) * 2).astype(np.float32)
    texture = sum(sigma * cv2.GaussianBlur(noise, (0, 0), sigma) for sigma in (1.5, 4))
    texture = (128 + 40 * texture / texture.std()).clip(0, 255).astype(np.uint8)
    camera = Camera.from_fov(image_size_px, image_size_px, 50)
    texels_per_pixel = TEXELS_PER_METER * altitude_m / camera.fx
    views = []
    for row in range(grid_size):
        for column in range(grid_size)[:: -1 if row % 2 else 1]:
            x, y = column * spacing_m, row * spacing_m
            left = TEXTURE_SIZE_PX / 2 + TEXELS_PER_METER * x - texels_per_pixel * camera.cx
            top = TEXTURE_SIZE_PX / 2 - TEXELS_PER_METER * y - texels_per_pixel * camera.cy
            image = cv2.warpAffine(
                texture,
                np.array([[texels_per_pixel, 0, left], [0, texels_per_pixel, top]]),
                (image_size_px, image_size_px),
                flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
            )
            pose = create_pose(NADIR_ROTATION, (x, y, altitude_m))
            views.append(View(f"{len(views)}.png", image, camera, pose))
    return Flight(views)
