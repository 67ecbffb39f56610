"""Clears parts of a woodland for the covers and structures of a `LandConfig`."""

from dataclasses import dataclass, replace

import numpy as np

from deep_forest_sim.config.enums import RandomStream, RoofShape, Season
from deep_forest_sim.config.land import MIN_BUILDING_HEIGHT_M, MIN_BUILDING_WIDTH_M, LandConfig
from deep_forest_sim.config.scene import SceneConfig
from deep_forest_sim.forest.land.ground import Cover, paint_ground
from deep_forest_sim.forest.land.paving import PavingPlan
from deep_forest_sim.forest.land.structures import Footprint, build_building, build_cars
from deep_forest_sim.forest.land.texels import TexelGrid
from deep_forest_sim.forest.layout import SceneLayout
from deep_forest_sim.forest.stand import Stand, Structure, Tree
from deep_forest_sim.forest.terrain import TerrainSurface

_SQUARE_METERS_PER_HECTARE = 10_000
# Buildings and cars stand within the voxel labels, and up to this distance outside them.
_STRUCTURE_MARGIN_M = 15
_PLACEMENT_ATTEMPTS = 8
_MIN_BUILDING_GAP_M = 0.5
_MAX_PAVED_FOOTPRINT_FRACTION = 0.1
_MIN_ROOF_TEXEL_SIZE_M = 0.06
# The renderer indexes texels with float32, which limits their total number to 2 ** 24.
_MAX_ROOF_TEXEL_COUNT = 3_000_000
_CAR_CLEARANCE_M = 2.6
_TRANSIENT_CAR_GROUP_COUNT = 4
# A lower plant is a shrub, of which lawns keep fewer than of trees.
_MAX_SHRUB_HEIGHT_M = 4.5
_SHRUB_RETENTION_RATIO = 0.15


@dataclass(frozen=True, eq=False)
class _Site:
    """The ground on which structures are placed.

    Attributes:
        land: The configuration.
        terrain: The ground surface.
        grid: The texels of `covers`.
        covers: (row, column) `Cover` values.
        paving: The plan of the car parks.
        bounds: (2, 2) minimum and maximum x and y of the structures' centres, in metres.
    """

    land: LandConfig
    terrain: TerrainSurface
    grid: TexelGrid
    covers: np.ndarray
    paving: PavingPlan
    bounds: np.ndarray

    def sample_covers(self, points: np.ndarray) -> np.ndarray:
        """Return the `Cover` at each of the (point, 2) world positions."""
        return self.grid.sample_texture(self.covers, points)


def apply_land_cover(
    scene_config: SceneConfig, land: LandConfig, layout: SceneLayout, stand: Stand
) -> Stand:
    """Return `stand` with the ground texture, buildings and cars of `land`, and fewer trees.

    Args:
        scene_config: The configuration of the scene.
        land: The value of `scene_config.land`.
        layout: The layout of `scene_config`.
        stand: The woodland, which covers the whole ground.
    """
    paving_rng, ground_rng, building_rng, car_rng, tree_rng = (
        scene_config.create_rng(RandomStream.LAND, index) for index in range(5)
    )
    label_bounds = np.column_stack([layout.grid.x[[0, -1]], layout.grid.y[[0, -1]]])
    ground_bounds = stand.ground.bounding_box[:, :2]
    grid = TexelGrid.from_rectangles(ground_bounds, label_bounds)
    paving = PavingPlan.from_rng(land.asphalt, paving_rng)
    texture, covers = paint_ground(
        land,
        layout.terrain,
        grid,
        stand.ground.texture,
        paving.compute_masks(grid),
        ground_rng,
        has_fallen_leaves=scene_config.season is not Season.LEAF_ON,
    )
    uv = grid.compute_uv(stand.ground.vertices).astype(np.float32)
    bounds = (label_bounds + _STRUCTURE_MARGIN_M * np.array([[-1], [1]])).clip(*ground_bounds)
    site = _Site(land, layout.terrain, grid, covers, paving, bounds)
    footprints = _sample_footprints(site, building_rng)
    structures = _create_buildings(site, footprints, building_rng)
    structures += _create_cars(site, footprints, car_rng)
    return replace(
        stand,
        trees=_select_trees(site, footprints, stand, tree_rng),
        ground=replace(stand.ground, uv=uv, texture=texture),
        structures=tuple(structures),
        water=layout.terrain.water,
        has_land_cover=True,
    )


def _sample_footprints(site: _Site, rng: np.random.Generator) -> list[Footprint]:
    """Place each building at the first random position where it fits."""
    land = site.land
    area_m2 = np.prod(site.bounds[1] - site.bounds[0]) * (1 - land.water)
    footprints: list[Footprint] = []
    occupied_points = np.empty((0, 2))
    for _ in range(int(np.ceil(land.buildings * area_m2 / _SQUARE_METERS_PER_HECTARE))):
        for _ in range(_PLACEMENT_ATTEMPTS):
            length = rng.uniform(MIN_BUILDING_WIDTH_M, land.building_width)
            width = max(length * rng.uniform(0.4, 1), MIN_BUILDING_WIDTH_M)
            yaw = site.paving.yaw + rng.choice([0, np.pi / 2, rng.uniform(0, np.pi)])
            footprint = Footprint(rng.uniform(*site.bounds), np.array([length, width]) / 2, yaw)
            points = footprint.list_sample_points()
            if (
                (footprint.compute_distances(occupied_points) > _MIN_BUILDING_GAP_M).all()
                and _is_buildable(site, points)
                and all(other.compute_distances(footprint.center) for other in footprints)
            ):
                footprints.append(footprint)
                occupied_points = np.vstack([occupied_points, points])
                break
    return footprints


def _is_buildable(site: _Site, points: np.ndarray) -> bool:
    """Return whether the ground at `points` is dry, off the roads and level enough."""
    covers = site.sample_covers(points)
    # Where most of the ground is paved, buildings have to stand on it.
    max_paved_fraction = _MAX_PAVED_FOOTPRINT_FRACTION + 2 * site.land.asphalt
    if (covers == Cover.WATER).any() or np.mean(covers == Cover.PAVING) > max_paved_fraction:
        return False
    return bool(np.ptp(site.terrain.compute_height(*points.T)) < site.land.building_height)


def _create_buildings(
    site: _Site, footprints: list[Footprint], rng: np.random.Generator
) -> list[Structure]:
    land = site.land
    total_area_m2 = sum(4 * footprint.half_size.prod() for footprint in footprints)
    texel_size = max(np.sqrt(total_area_m2 / _MAX_ROOF_TEXEL_COUNT), _MIN_ROOF_TEXEL_SIZE_M)
    buildings = []
    for footprint in footprints:
        ground_z = site.terrain.compute_height(*footprint.list_sample_points().T)
        max_height = min(land.building_height, 3 * footprint.half_size[0])
        top_z = ground_z.max() + rng.uniform(MIN_BUILDING_HEIGHT_M, max_height)
        roof = land.roof or list(RoofShape)[rng.integers(len(RoofShape))]
        z_levels = ground_z.min() - site.terrain.roughness, ground_z.max(), top_z
        buildings.append(Structure(build_building(footprint, z_levels, roof, texel_size, rng)))
    return buildings


def _create_cars(
    site: _Site, footprints: list[Footprint], rng: np.random.Generator
) -> list[Structure]:
    """Return the parked cars, and groups of cars that arrive or leave during the flight."""
    centers = site.paving.list_bay_centers(2 * np.abs(site.bounds).max())
    is_occupied = rng.random(len(centers)) < site.land.cars
    is_occupied &= ((site.bounds[0] < centers) & (centers < site.bounds[1])).all(axis=1)
    is_occupied &= site.sample_covers(centers) == Cover.PAVING
    for footprint in footprints:
        is_occupied &= footprint.compute_distances(centers) > _CAR_CLEARANCE_M
    centers = centers[is_occupied]
    if not len(centers):
        return []
    positions = np.column_stack([centers, site.terrain.compute_height(*centers.T)])
    is_transient = rng.random(len(centers)) < site.land.traffic
    groups = is_transient * rng.integers(1, _TRANSIENT_CAR_GROUP_COUNT + 1, len(centers))
    cars = []
    for group in np.unique(groups):
        mesh = build_cars(positions[groups == group], site.paving.yaw, rng)
        change_time = rng.uniform(0.2, 0.8)
        interval = (0.0, change_time) if group % 2 else (change_time, 1.0)
        cars.append(Structure(mesh, interval) if group else Structure(mesh))
    return cars


def _select_trees(
    site: _Site, footprints: list[Footprint], stand: Stand, rng: np.random.Generator
) -> tuple[Tree, ...]:
    """Keep the trees whose stem is on suitable ground, and whose crown touches no building."""
    if not stand.trees:
        return ()
    mesh_radii = np.array([np.hypot(*mesh.vertices.T[:2]).max() for mesh in stand.meshes])
    mesh_heights = np.array([mesh.bounding_box[1, 2] for mesh in stand.meshes])
    mesh_indices = [tree.mesh_index for tree in stand.trees]
    stems, scales = stand.transforms[:, :2, 3], stand.transforms[:, 2, 2]
    is_shrub = mesh_heights[mesh_indices] * scales < _MAX_SHRUB_HEIGHT_M
    lawn_probabilities = site.land.lawn_trees * np.where(is_shrub, _SHRUB_RETENTION_RATIO, 1)
    covers = site.sample_covers(stems)
    is_kept = np.isin(covers, (Cover.LAWN, Cover.SAND))
    is_kept &= rng.random(len(stems)) < lawn_probabilities
    is_kept |= covers == Cover.WOODLAND
    crown_radii = mesh_radii[mesh_indices] * scales
    for footprint in footprints:
        is_kept &= footprint.compute_distances(stems) > crown_radii
    return tuple(stand.trees[index] for index in np.flatnonzero(is_kept))
