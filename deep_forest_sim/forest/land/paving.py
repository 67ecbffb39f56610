"""The plan of the roads, footpaths and car parks."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from deep_forest_sim.forest.land.texels import TexelGrid, upsample_field
from deep_forest_sim.forest.terrain import NoiseField

# A parking bay, across and along its car.
BAY_SIZE_M = (2.6, 5.0)
# The period of two rows of bays and one aisle.
_ROW_PERIOD_M = 17.0
# Each block of this many bays by this many row periods is either a car park or not.
_BLOCK_SIZE_M = (16 * BAY_SIZE_M[0], 2 * _ROW_PERIOD_M)
_BLOCK_TABLE_SIZE = 32
_ROAD_WAVELENGTH_RANGE_M = (150, 400)
_PATH_WAVELENGTH_RANGE_M = (60, 200)
# The fraction of the ground that the roads cover, approximately.
_ROAD_FRACTION = 0.05
_LINE_WIDTH_M = 0.15
_DASH_PERIOD_M = 7.0


class PavingMasks(NamedTuple):
    """(row, column) masks of the texels of the ground."""

    asphalt: np.ndarray
    footpath: np.ndarray
    markings: np.ndarray


@dataclass(frozen=True, eq=False)
class PavingPlan:
    """Car parks on a rotated lattice of blocks, and roads along the contours of noise fields.

    Attributes:
        yaw: The rotation of the lattice, in radians. Buildings are aligned with it too.
        offset: (2,) lattice coordinates of the world origin, in metres.
        is_car_park: A square table of blocks, which repeats.
        road_field: The roads follow its zero contour.
        path_field: The footpaths follow its zero contour.
        road_width: The width of a road, in metres; 0 omits roads and footpaths.
    """

    yaw: float
    offset: np.ndarray
    is_car_park: np.ndarray
    road_field: NoiseField
    path_field: NoiseField
    road_width: float

    @classmethod
    def from_rng(cls, asphalt_fraction: float, rng: np.random.Generator) -> Self:
        """Sample a plan that paves about `asphalt_fraction` of the ground."""
        car_park_fraction = (asphalt_fraction - _ROAD_FRACTION) / (1 - _ROAD_FRACTION)
        return cls(
            rng.uniform(0, 2 * np.pi),
            rng.uniform(0, _BLOCK_SIZE_M),
            rng.random((_BLOCK_TABLE_SIZE, _BLOCK_TABLE_SIZE)) < car_park_fraction,
            NoiseField.from_rng(*_ROAD_WAVELENGTH_RANGE_M, rng),
            NoiseField.from_rng(*_PATH_WAVELENGTH_RANGE_M, rng),
            rng.uniform(3.5, 9) if asphalt_fraction else 0.0,
        )

    def compute_masks(self, grid: TexelGrid) -> PavingMasks:
        """Rasterise the plan."""
        x, y = grid.compute_centers()
        cos, sin = np.float32(np.cos(self.yaw)), np.float32(np.sin(self.yaw))
        along = cos * x + (sin * y + np.float32(self.offset[0]))
        across = cos * y - (sin * x - np.float32(self.offset[1]))
        is_car_park = self._is_in_car_park(along, across)
        row_distance = _compute_periodic_distance(across - _ROW_PERIOD_M / 2, _ROW_PERIOD_M)
        line_distance = np.minimum(_compute_periodic_distance(along, BAY_SIZE_M[0]), row_distance)
        is_bay_line = (line_distance < _LINE_WIDTH_M / 2) & (row_distance < BAY_SIZE_M[1])

        road_distance = _compute_contour_distance(self.road_field, grid)
        is_road = road_distance < self.road_width / 2
        is_dash = _compute_periodic_distance(along, _DASH_PERIOD_M) < _DASH_PERIOD_M / 4
        is_road_line = is_dash & (road_distance < _LINE_WIDTH_M / 2)
        is_road_line |= np.abs(road_distance - 0.45 * self.road_width) < _LINE_WIDTH_M / 2
        is_asphalt = is_road | is_car_park
        is_footpath = _compute_contour_distance(self.path_field, grid) < self.road_width / 6
        is_marking = np.where(is_car_park, is_bay_line, is_road_line & is_road)
        return PavingMasks(is_asphalt, is_footpath & ~is_asphalt, is_marking)

    def list_bay_centers(self, radius: float) -> np.ndarray:
        """Return the (bay, 2) world positions of the bays within about `radius` metres."""
        bay_count, row_count = int(radius / BAY_SIZE_M[0]), int(radius / _ROW_PERIOD_M) + 2
        row_axes = (np.arange(-row_count, row_count) + 0.5) * _ROW_PERIOD_M
        along, across = np.meshgrid(
            (np.arange(-bay_count, bay_count) + 0.5) * BAY_SIZE_M[0],
            np.concatenate([row_axes - BAY_SIZE_M[1] / 2, row_axes + BAY_SIZE_M[1] / 2]),
        )
        centers = np.dstack([along, across])[self._is_in_car_park(along, across)] - self.offset
        return np.asarray(centers @ create_rotation(self.yaw).T)

    def _is_in_car_park(self, along: np.ndarray, across: np.ndarray) -> np.ndarray:
        columns, rows = (
            np.floor(values / size).astype(np.int16) % _BLOCK_TABLE_SIZE
            for values, size in zip((along, across), _BLOCK_SIZE_M, strict=True)
        )
        return np.asarray(self.is_car_park[rows, columns])


def create_rotation(yaw: float) -> np.ndarray:
    """Return the (2, 2) matrix of an anticlockwise rotation by `yaw` radians."""
    return np.array([[np.cos(yaw), -np.sin(yaw)], [np.sin(yaw), np.cos(yaw)]])


def _compute_periodic_distance(values: np.ndarray, period: float) -> np.ndarray:
    """Return the distance of `values` from the nearest multiple of `period`."""
    return np.asarray(np.abs(values - np.rint(values / period) * period))


def _compute_contour_distance(field: NoiseField, grid: TexelGrid) -> np.ndarray:
    """Return the first-order distance of each texel from the zero contour of `field`, in metres."""
    x, y = grid.compute_lattice()
    values = field(x, y)
    slopes = np.hypot(*np.gradient(values, y.ravel(), x.ravel()))
    return np.asarray(np.abs(upsample_field(values)) / upsample_field(slopes + 1e-9))
