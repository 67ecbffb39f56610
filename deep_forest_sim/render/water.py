"""The view-dependent light of a water surface: reflections, ripples, foam and sun glare."""

from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np

from deep_forest_core.camera import Camera
from deep_forest_sim.config.enums import RandomStream
from deep_forest_sim.config.scene import LightConfig, SceneConfig
from deep_forest_sim.forest.land.texels import generate_fractal_noise
from deep_forest_sim.forest.mesh import normalize_vectors
from deep_forest_sim.forest.srgb import SRGB_TO_LINEAR, encode_srgb
from deep_forest_sim.forest.terrain import CoverRegion

_NOISE_SIZE = 768
# The standard deviation of the surface slope at `ripples` of 0 and of 1.
_SLOPE_SIGMA_RANGE = (0.0005, 0.16)
# The red, green, blue and NIR radiance of the clear sky and of clouds.
_SKY_COLOR = np.array([0.3, 0.45, 0.8, 0.15], np.float32)
_CLOUD_COLOR = np.array([1.3, 1.3, 1.35, 1.0], np.float32)
_CLOUD_TEXELS_PER_TANGENT = 200
_GLARE_INTENSITY = 2.0
_FOAM_RADIANCE = 0.5
# The shore is evaluated at this fraction of the image resolution, and interpolated.
_SHORE_DOWNSAMPLING = 4
_MIN_RAY_DESCENT = 0.02


@dataclass(frozen=True, eq=False)
class WaterState:
    """The water surface at z = 0 and the sky above it, during one view.

    Attributes:
        ripples: The value of `land.ripples`.
        slopes: (row, column, 2) float32 surface gradients, which differ in every view.
        world_to_slopes: (2, 2) map from x and y to the texels of `slopes`, which repeat.
        clouds: (row, column) float32 noise over the directions of the sky.
        reflectance: The reflectance at normal incidence. It exceeds the physical 0.02 by the
            unknown brightness of the sky relative to the ground.
        glare_width: The angular standard deviation of the sun's reflection, in radians.
    """

    ripples: float
    slopes: np.ndarray
    world_to_slopes: np.ndarray
    clouds: np.ndarray
    reflectance: float
    glare_width: float

    @classmethod
    def from_config(cls, scene_config: SceneConfig, view_index: int) -> Self:
        """Sample the state. Only the phases of the ripples depend on `view_index`."""
        ripples = scene_config.land.ripples if scene_config.land else 0.0
        rng = scene_config.create_rng(RandomStream.WATER)
        heading, texel_size_m = rng.uniform(0, np.pi), 0.025 * 6 ** rng.random()
        cos, sin = np.cos(heading), np.sin(heading)
        crest_elongation = rng.uniform(1, 3)
        world_to_slopes = np.array([[cos, sin], [-sin, cos]]) / [[1], [crest_elongation]]
        max_wavelength = rng.uniform(4, 24)
        view_rng = scene_config.create_rng(RandomStream.WATER, view_index)
        slopes = cv2.merge(
            [generate_fractal_noise(_NOISE_SIZE, (1.5, max_wavelength), 0, view_rng) for _ in "xy"]
        )
        return cls(
            ripples,
            slopes * np.float32(np.interp(ripples, (0, 1), _SLOPE_SIGMA_RANGE)),
            world_to_slopes / texel_size_m,
            generate_fractal_noise(_NOISE_SIZE, (3, 96), 0.9, rng),
            0.02 * 6 ** rng.random(),
            rng.uniform(0.03, 0.12),
        )


def compute_water_mask(water: CoverRegion, camera: Camera, pose: np.ndarray) -> np.ndarray:
    """Return the (row, column) mask of the pixels whose rays meet z = 0 inside `water`."""
    coarse_camera = camera.resize_to(
        camera.width // _SHORE_DOWNSAMPLING, camera.height // _SHORE_DOWNSAMPLING
    )
    points = _intersect_surface(_compute_rays(coarse_camera, pose), pose)
    depth = water.compute_depth(points[..., 0], points[..., 1])
    return np.asarray(cv2.resize(depth, (camera.width, camera.height)) > 0)


def add_reflections(
    image: np.ndarray,
    water_mask: np.ndarray,
    mirror_image: np.ndarray,
    camera: Camera,
    pose: np.ndarray,
    state: WaterState,
    light: LightConfig,
) -> None:
    """Add the light that the surface reflects to the water pixels of `image`, in place.

    Args:
        image: (row, column, band) uint8 sRGB, which shows the body of the water.
        water_mask: (row, column) mask of the visible water.
        mirror_image: (row, column, band + 1) float32 linear radiance of the reflected trees and
            buildings, followed by their opacity.
        camera: The intrinsics.
        pose: (4, 4) camera-to-world matrix.
        state: The ripples and the sky.
        light: The sun position and the cloud cover.
    """
    band_count = image.shape[2]
    rays = _compute_rays(camera, pose)
    slopes = _sample_repeating(
        state.slopes, _intersect_surface(rays, pose) @ state.world_to_slopes.T
    )
    normals = normalize_vectors(np.dstack([-slopes, np.ones(water_mask.shape, np.float32)]))
    cosines = -np.einsum("ijk,ijk->ij", rays, normals)[..., None]
    reflected_rays = rays + 2 * cosines * normals

    tangents = reflected_rays[..., :2] / reflected_rays[..., 2:].clip(0.1, None)
    clouds = _sample_repeating(state.clouds, tangents * _CLOUD_TEXELS_PER_TANGENT)[..., None]
    cloud_fraction = (0.6 * clouds + 2 * light.cloud - 0.2).clip(0, 1) * (1 + 0.15 * clouds)
    sky = (_SKY_COLOR + cloud_fraction * (_CLOUD_COLOR - _SKY_COLOR))[..., :band_count]

    # A ripple displaces the mirror image by a fraction of the angle by which it deflects the ray.
    pixels = np.dstack(np.meshgrid(np.arange(camera.width), np.arange(camera.height)))
    mirror = _sample_repeating(mirror_image, pixels + 0.3 * camera.fx * slopes)
    opacity = mirror[..., -1:]
    fresnel = state.reflectance + (1 - state.reflectance) * (1 - cosines.clip(0, 1)) ** 5
    sun = light.sun_direction.astype(np.float32)
    glare = np.exp((reflected_rays @ sun - 1) / state.glare_width**2)[..., None]
    foam = (slopes[..., :1] / _SLOPE_SIGMA_RANGE[1] - 2).clip(0, 1) * _FOAM_RADIANCE

    radiance = SRGB_TO_LINEAR[image] * (1 - 1.5 * slopes[..., :1]) + foam
    radiance += fresnel * (sky + opacity * (mirror[..., :-1] - sky))
    radiance += _GLARE_INTENSITY * (1 - light.cloud) * glare * (1 - opacity)
    np.copyto(image, encode_srgb(radiance), where=water_mask[..., None])


def _compute_rays(camera: Camera, pose: np.ndarray) -> np.ndarray:
    """Return the (row, column, 3) float32 unit direction of each pixel."""
    column_step, row_step, origin = (pose[:3, :3] @ np.linalg.inv(camera.matrix)).T
    row_rays = np.arange(camera.height)[:, None, None] * row_step + origin
    column_rays = np.arange(camera.width)[:, None] * column_step
    return normalize_vectors(row_rays.astype(np.float32) + column_rays.astype(np.float32))


def _intersect_surface(rays: np.ndarray, pose: np.ndarray) -> np.ndarray:
    """Return the (row, column, 2) x and y at which `rays` reach z = 0."""
    position = pose[:3, 3].astype(np.float32)
    distances = position[2] / np.maximum(-rays[..., 2:], _MIN_RAY_DESCENT)
    return np.asarray(position[:2] + rays[..., :2] * distances)


def _sample_repeating(texture: np.ndarray, texels: np.ndarray) -> np.ndarray:
    """Interpolate `texture`, mirrored at its borders, at (row, column, 2) `texels`."""
    return cv2.remap(
        texture, texels.astype(np.float32), None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT
    )
