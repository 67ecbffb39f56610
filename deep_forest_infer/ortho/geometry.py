"""The surface that an orthophoto shows, and the vegetation that occludes it."""

from dataclasses import dataclass

import cv2
import numpy as np
from scipy import ndimage

from deep_forest_core.compute.spill_store import SpillStore
from deep_forest_core.errors import InsufficientCoverageError
from deep_forest_core.grid import Bounds, MetricGrid
from deep_forest_core.volume.dense import OCCUPANCY_THRESHOLD, Volume
from deep_forest_core.volume.tiled import TiledVolume
from deep_forest_infer.analysis.heights import get_canopy_height, get_ground_height
from deep_forest_infer.ortho.kernel import UNKNOWN_CODE, accumulate_extinction

LEAF_PROJECTION = 0.5  # The shadow area per leaf area, for randomly oriented leaves.
EXTINCTION_PER_CODE = 1 / 64  # Per metre.
# A volume without plant area density has this density in a certainly occupied voxel, in m²/m³.
OCCUPIED_DENSITY = 2.0
# Vegetation this close above the surface belongs to it, and does not occlude it.
SURFACE_THICKNESS_M = 0.5


@dataclass(frozen=True, eq=False)
class Occluders:
    """The vegetation in a region.

    Attributes:
        grid: The region, with the volume's full height.
        codes: (z, y, x) uint8 extinction in units of `EXTINCTION_PER_CODE`, or `UNKNOWN_CODE`.
        unknown_codes: (z,) mean code of each layer of the volume, assumed for unknown voxels.
    """

    grid: MetricGrid
    codes: np.ndarray
    unknown_codes: np.ndarray

    def compute_optical_depths(self, points: np.ndarray, camera: np.ndarray) -> np.ndarray:
        """Return -ln of the probability that `camera` (3,) sees each of the (n, 3) `points`."""
        origin, voxel = np.array(self.grid.origin), self.grid.voxel
        starts = (points - origin + (0, 0, SURFACE_THICKNESS_M)) / voxel
        totals = accumulate_extinction(
            self.codes, self.unknown_codes, starts, (camera - origin) / voxel
        )
        return np.asarray(totals * np.float32(EXTINCTION_PER_CODE * voxel))


@dataclass(frozen=True, eq=False)
class SceneGeometry:
    """What an orthophoto needs of a volume: six bytes for each column, and one for each voxel.

    Attributes:
        grid: The volume's grid.
        surface: (y, x) float32 z of the surface. An unknown column has its nearest neighbour's.
        known_mask: (y, x) mask of the columns whose surface is known.
        photographed_mask: (y, x) mask of the columns that the orthophoto covers.
        code_tiles: The subgrid and the `Occluders.codes` of each tile, spilled to disk if large.
        unknown_codes: As in `Occluders`.
    """

    grid: MetricGrid
    surface: np.ndarray
    known_mask: np.ndarray
    photographed_mask: np.ndarray
    code_tiles: list[tuple[MetricGrid, np.ndarray]]
    unknown_codes: np.ndarray

    @staticmethod
    def from_volume(volume: TiledVolume, below: float | None = None) -> "SceneGeometry":
        """Read the tiles of `volume` once. See `GeometryBuilder` for `below` and the errors."""
        builder = GeometryBuilder(volume.grid, below)
        for tile in volume.tiles:
            builder.add_tile(tile)
        return builder.build_geometry()

    def sample_surface(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return the (row, column, 3) surface points at the (column,) `x` and the (row,) `y`."""
        indices = np.meshgrid(*self._convert_to_indices(x, y), indexing="ij")
        z = ndimage.map_coordinates(self.surface, indices, order=1, mode="nearest")
        return np.dstack([*np.meshgrid(x, y), z])

    def sample_mask(self, mask: np.ndarray, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return a (y, x) `mask` of the grid at the (column,) `x` and the (row,) `y`."""
        rows, columns = (
            indices.round().astype(int).clip(0, size - 1)
            for indices, size in zip(self._convert_to_indices(x, y), mask.shape, strict=True)
        )
        return mask[np.ix_(rows, columns)]

    def collect_occluders(self, bounds: Bounds) -> Occluders:
        """Return the vegetation in the columns of `bounds`, which must overlap the grid."""
        region = self.grid.crop_to_bounds(bounds.with_z_range(-np.inf, np.inf))
        assert region is not None
        codes = np.full(region.shape, UNKNOWN_CODE, np.uint8)
        for tile_grid, tile_codes in self.code_tiles:
            if tile_grid.bounds.intersects(region.bounds) and (
                overlap := region.crop_to_footprint(tile_grid)
            ):
                codes[region.get_slices(overlap)] = tile_codes[tile_grid.get_slices(overlap)]
        return Occluders(region, codes, self.unknown_codes)

    def _convert_to_indices(self, x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the fractional row indices of `y`, and the column indices of `x`."""
        origin_x, origin_y, _ = self.grid.origin
        return (y - origin_y) / self.grid.voxel - 0.5, (x - origin_x) / self.grid.voxel - 0.5


class GeometryBuilder:
    """Accumulates the `SceneGeometry` of a volume, one tile at a time.

    Args:
        grid: The volume's grid.
        below: The surface is the highest vegetation up to this height above the ground, in metres,
            or else the ground. With None, it is the top of the canopy.
    """

    def __init__(self, grid: MetricGrid, below: float | None = None) -> None:
        self._grid = grid
        self._below = below
        self._surface = np.full(grid.shape[1:], np.nan, np.float32)
        self._photographed_mask = np.zeros(grid.shape[1:], bool)
        self._code_sums, self._known_counts = np.zeros((2, grid.shape[0]))
        self._code_tiles: list[tuple[MetricGrid, np.ndarray]] = []
        self._spill_store = SpillStore()

    def add_tile(self, tile: Volume) -> None:
        """Accumulate a tile that spans the grid's full height and overlaps no earlier tile."""
        window = self._grid.get_slices(tile.grid)[1:]
        self._surface[window] = _compute_surface(tile, self._below)
        self._photographed_mask[window] = tile.compute_photographed_mask()
        codes = _encode_extinction(tile)
        if codes.min() == UNKNOWN_CODE:
            return
        has_surface = np.isfinite(self._surface[window])
        for layer, layer_codes in enumerate(codes):
            is_known = (layer_codes != UNKNOWN_CODE) & has_surface
            self._code_sums[layer] += cv2.sumElems(layer_codes * is_known)[0]
            self._known_counts[layer] += np.count_nonzero(is_known)
        self._code_tiles.append((tile.grid, self._spill_store.store_array(codes)))

    def build_geometry(self) -> SceneGeometry:
        """Return the geometry of the tiles that were added.

        Raises:
            InsufficientCoverageError: No column has a known surface.
        """
        known_mask = np.isfinite(self._surface)
        if not known_mask.any():
            raise InsufficientCoverageError("no column of the volume has a known height")
        nearest_indices = ndimage.distance_transform_edt(
            ~known_mask, return_distances=False, return_indices=True
        )
        return SceneGeometry(
            self._grid,
            # The median removes single voxels, each of which would displace a patch of pixels.
            cv2.medianBlur(self._surface[tuple(nearest_indices)], 3),
            known_mask,
            self._photographed_mask,
            self._code_tiles,
            unknown_codes=self._code_sums / self._known_counts.clip(1),
        )


def _compute_surface(tile: Volume, below: float | None) -> np.ndarray:
    """Return the (y, x) z of the surface that `GeometryBuilder` defines, or NaN."""
    ground = get_ground_height(tile)
    if below is None:
        return np.asarray(ground + get_canopy_height(tile))
    heights = tile.grid.heights.astype(np.float32)[:, None, None]
    is_low_plant = (tile.occupancy > OCCUPANCY_THRESHOLD) & (heights <= ground + below)
    return np.asarray(np.maximum(ground, np.where(is_low_plant, heights, -np.inf).max(axis=0)))


def _encode_extinction(tile: Volume) -> np.ndarray:
    density = tile.plant_area_density
    if density is None:
        density = tile.occupancy * OCCUPIED_DENSITY
    codes = np.empty(density.shape, np.uint8)
    for layer, values in enumerate(density):  # The temporary arrays of one layer stay in the cache.
        values = (values * (LEAF_PROJECTION / EXTINCTION_PER_CODE) + 0.5).clip(0, UNKNOWN_CODE - 1)
        codes[layer] = np.fmin(values, UNKNOWN_CODE)  # Replaces NaN.
    return codes
