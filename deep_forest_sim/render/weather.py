"""The conditions that change from view to view: the sun, the clouds and the time."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from deep_forest_sim.config.enums import RandomStream
from deep_forest_sim.config.scene import LightConfig, SceneConfig
from deep_forest_sim.forest.terrain import CoverRegion

# Each position of the sun costs one shadow map.
_MAX_SUN_POSITION_COUNT = 4
# The change of the sun's elevation per degree of azimuth, as in mid-morning at mid-latitudes.
_ELEVATION_PER_AZIMUTH = 0.3
_ELEVATION_RANGE_DEG = (5, 90)
_CLOUD_WAVELENGTH_RANGE_M = (30, 250)
_CLOUD_STEP_RANGE_M = (4, 30)
_CLOUD_GRID_SIZE = 160
_CLOUD_CELL_SIZE_M = 4.0
_CLOUD_EDGE_WIDTH = 0.5
_MIN_CLOUD_TRANSMITTANCE = 0.1


@dataclass(frozen=True, eq=False)
class CloudShadows:
    """The fraction of the sunlight that passes the clouds.

    Attributes:
        world_to_grid: (4, 4) float32 transform to cell coordinates, along the sunlight.
        transmittance: (2, y, x) float32 fractions with equal layers; a single cell is a clear sky.
    """

    world_to_grid: np.ndarray
    transmittance: np.ndarray

    @classmethod
    def create_clear(cls) -> Self:
        """Return a sky without cloud shadows."""
        return cls(np.eye(4, dtype=np.float32), np.ones((1, 1, 1), np.float32))

    @classmethod
    def from_rng(cls, light: LightConfig, view_index: int, rng: np.random.Generator) -> Self:
        """Sample the clouds and their velocity from `rng`, and move them to `view_index`."""
        region = CoverRegion.from_rng(light.cloud_shadows, _CLOUD_WAVELENGTH_RANGE_M, rng)
        heading, step = rng.uniform(0, 2 * np.pi), rng.uniform(*_CLOUD_STEP_RANGE_M)
        shift_x, shift_y = view_index * step * np.array([np.cos(heading), np.sin(heading)])
        offsets = (np.arange(_CLOUD_GRID_SIZE) - _CLOUD_GRID_SIZE / 2) * _CLOUD_CELL_SIZE_M
        depth = region.compute_depth(offsets + shift_x, offsets[:, None] + shift_y)
        transmittance = (0.5 - depth / _CLOUD_EDGE_WIDTH).clip(_MIN_CLOUD_TRANSMITTANCE, 1)
        sun = light.sun_direction
        world_to_grid = np.zeros((4, 4), np.float32)
        world_to_grid[:2, :3] = np.column_stack([np.eye(2), -sun[:2] / sun[2]]) / _CLOUD_CELL_SIZE_M
        world_to_grid[:2, 3] = _CLOUD_GRID_SIZE / 2
        return cls(world_to_grid, np.array([transmittance] * 2, np.float32))


@dataclass(frozen=True, eq=False)
class ViewConditions:
    """The state of a scene while one view is taken.

    Attributes:
        light: The sun position and the cloud cover.
        cloud_shadows: The shadows of single clouds.
        progress: The elapsed fraction of the flight, from 0 to 1.
    """

    light: LightConfig
    cloud_shadows: CloudShadows
    progress: float = 0.0

    @classmethod
    def from_config(cls, scene_config: SceneConfig, view_index: int) -> Self:
        """Compute the conditions of a view. `scene_config.light` is that of the start."""
        light = scene_config.light
        line_indices = scene_config.survey.compute_line_indices()
        line_index, last_line_index = int(line_indices[view_index]), int(line_indices[-1])
        progress = view_index / max(len(line_indices) - 1, 1)

        step_count = min(last_line_index, _MAX_SUN_POSITION_COUNT - 1)
        step_index = round(line_index / max(last_line_index, 1) * step_count)
        sun_change = light.sun_change * step_index / max(step_count, 1)
        elevation = (light.elevation or 90) + _ELEVATION_PER_AZIMUTH * sun_change
        jump = scene_config.create_rng(RandomStream.WEATHER, line_index).standard_normal()
        cloud = light.cloud + light.cloud_change * progress + light.cloud_jump * jump
        light = light.copy_with(
            azimuth=(light.azimuth or 0) + sun_change,
            elevation=float(np.clip(elevation, *_ELEVATION_RANGE_DEG)),
            cloud=float(np.clip(cloud, 0, 1)),
        )
        if not light.cloud_shadows:
            return cls(light, CloudShadows.create_clear(), progress)
        cloud_rng = scene_config.create_rng(RandomStream.WEATHER)
        return cls(light, CloudShadows.from_rng(light, view_index, cloud_rng), progress)
