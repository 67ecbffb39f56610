"""A natural stand: several age cohorts and an understorey, with gaps, an edge and dead trees.

Trees are sampled over the maximum extent and then cropped to the footprint of the flight, so all
flights and seasons of one seed contain the same trees.
"""

import math
from typing import NamedTuple, Self

import numpy as np
from scipy.special import ndtri

from deep_forest_core.errors import LimitExceededError
from deep_forest_sim.config.enums import RandomStream, Season
from deep_forest_sim.config.scene import SceneConfig, WoodlandConfig
from deep_forest_sim.forest.cohorts import (
    LIVE_MESHES_PER_SPECIES,
    WOODLAND_SCALE_RANGE,
    Cohort,
    compute_species_fractions,
    generate_cohorts,
)
from deep_forest_sim.forest.layout import MAX_WOODLAND_HALF_SIZE_M, SceneLayout
from deep_forest_sim.forest.mesh import Mesh
from deep_forest_sim.forest.stand import Stand, Tree
from deep_forest_sim.forest.terrain import NoiseField, TerrainSurface
from deep_forest_sim.forest.textures import generate_woodland_ground_texture
from deep_forest_sim.forest.trees import apply_season
from deep_forest_sim.forest.twigs import replace_leaves_with_twigs

MAX_TREE_COUNT = 100_000
# The margin around the footprint holds the trees that overhang it or cast shadows into it.
_MAX_MARGIN_M = 50.0
_LATTICE_HALF_SIZE_M = MAX_WOODLAND_HALF_SIZE_M + _MAX_MARGIN_M
# The live meshes of each species are followed by one dead mesh.
_DEAD_VARIANT_INDEX = LIVE_MESHES_PER_SPECIES
_MESHES_PER_SPECIES = LIVE_MESHES_PER_SPECIES + 1
_UNDERSTOREY_EDGE_OFFSET_M = 4
_SPECIES_CLUSTERING_STRENGTH = 0.7


class _TreeCandidates(NamedTuple):
    """(candidate,) arrays: positions in metres, and uniform samples from 0 to 1 per attribute."""

    x: np.ndarray
    y: np.ndarray
    presence_sample: np.ndarray
    species_sample: np.ndarray
    variant_sample: np.ndarray
    mortality_sample: np.ndarray
    yaw_sample: np.ndarray
    scale_sample: np.ndarray

    def apply_mask(self, mask: np.ndarray) -> Self:
        return type(self)(*(values[mask] for values in self))


def generate_woodland(
    scene_config: SceneConfig, woodland: WoodlandConfig, layout: SceneLayout
) -> Stand:
    """Generate the part of a woodland that the flight can see.

    Args:
        scene_config: The configuration of the scene.
        woodland: The value of `scene_config.woodland`.
        layout: The layout of `scene_config`.

    Raises:
        InputError: A scan is missing, or has changed since the preset was loaded.
        LimitExceededError: The footprint would contain more than MAX_TREE_COUNT trees.
    """
    sun_elevation = math.radians(scene_config.light.elevation or 90)
    margin = min(
        3 + scene_config.canopy_height * max(0.35, 0.7 / math.tan(sun_elevation)), _MAX_MARGIN_M
    )
    min_xy, max_xy = layout.footprint[0] - margin, layout.footprint[1] + margin
    ground_texture = generate_woodland_ground_texture(
        woodland.ground, scene_config.season, scene_config.create_rng(RandomStream.GROUND_TEXTURE)
    )
    ground = Mesh.from_surfaces(layout.terrain.build_surfaces(min_xy, max_xy), ground_texture)

    cohorts = generate_cohorts(scene_config, woodland, layout.terrain.steepness)
    expected_count = round(sum(cohort.density for cohort in cohorts) * np.prod(max_xy - min_xy))
    if expected_count > MAX_TREE_COUNT:
        raise LimitExceededError(
            f"seed {scene_config.seed}: the flight footprint contains {expected_count:,} trees, "
            f"above the limit of {MAX_TREE_COUNT:,}; reduce the altitude, the flight's extent "
            "or woodland.plant_area_index"
        )

    sampler = _TreeSampler(scene_config, woodland, layout.terrain)
    trees: list[Tree] = []
    meshes: list[Mesh] = []
    for cohort_index, cohort in enumerate(cohorts):
        layout_rng = scene_config.create_rng(RandomStream.LAYOUT, cohort_index)
        candidates = _sample_candidates(cohort.density, min_xy, max_xy, layout_rng)
        trees += sampler.create_trees(candidates, len(meshes), is_canopy=cohort.is_canopy)
        meshes += _create_seasonal_meshes(scene_config, woodland.twigs, cohort, cohort_index)
    return Stand(tuple(trees), tuple(meshes), ground, scene_config.light, natural_light=True)


def _create_seasonal_meshes(
    scene_config: SceneConfig, twig_area_fraction: float, cohort: Cohort, cohort_index: int
) -> list[Mesh]:
    """Return _MESHES_PER_SPECIES meshes for each species: the live ones, then the dead one."""
    rng = scene_config.create_rng(RandomStream.SHAPES, cohort_index)
    meshes = []
    for species, live_meshes in zip(scene_config.growth.values(), cohort.meshes, strict=True):
        is_leafless = scene_config.season is Season.LEAF_OFF and species.leaves.autumn is not None
        meshes += [
            replace_leaves_with_twigs(mesh, twig_area_fraction, rng)
            if is_leafless
            else apply_season(mesh, species, scene_config.season, rng)
            for mesh in live_meshes
        ]
        meshes.append(replace_leaves_with_twigs(live_meshes[0], twig_area_fraction, rng))
    return meshes


def _sample_candidates(
    density: float, min_xy: np.ndarray, max_xy: np.ndarray, rng: np.random.Generator
) -> _TreeCandidates:
    """Sample one candidate per lattice cell, and return those between `min_xy` and `max_xy`."""
    cell_size = density**-0.5
    edges = np.arange(-_LATTICE_HALF_SIZE_M, _LATTICE_HALF_SIZE_M + cell_size, cell_size)
    edges = edges - rng.uniform(0, cell_size)
    samples = rng.random((len(_TreeCandidates._fields), len(edges) ** 2))
    cell_corners = np.reshape(np.meshgrid(edges, edges), (2, -1))
    x, y = cell_corners + (0.05 + 0.9 * samples[:2]) * cell_size
    is_inside = (min_xy[0] < x) & (x < max_xy[0]) & (min_xy[1] < y) & (y < max_xy[1])
    return _TreeCandidates(x, y, *samples[2:]).apply_mask(is_inside)


class _TreeSampler:
    """Converts candidates to trees, using the spatial patterns that all cohorts share."""

    def __init__(
        self, scene_config: SceneConfig, woodland: WoodlandConfig, terrain: TerrainSurface
    ) -> None:
        self._woodland = woodland
        self._terrain = terrain
        self._species_names = list(scene_config.species)
        self._species_fractions = compute_species_fractions(scene_config)
        rng = scene_config.create_rng(RandomStream.LAYOUT)
        patch_size_m = 12 + scene_config.canopy_height
        self._edge_azimuth = rng.uniform(0, 2 * np.pi)
        self._gap_field = NoiseField.from_rng(patch_size_m / 2, 2 * patch_size_m, rng)
        self._understorey_field = NoiseField.from_rng(6, 30, rng)
        self._species_fields = [
            NoiseField.from_rng(patch_size_m, 3 * patch_size_m, rng) for _ in self._species_names
        ]

    def create_trees(
        self, candidates: _TreeCandidates, first_mesh_index: int, *, is_canopy: bool
    ) -> list[Tree]:
        """Return a tree for each candidate outside the gaps and inside the forest edge."""
        stems = candidates.apply_mask(self._compute_presence_mask(candidates, is_canopy=is_canopy))
        if not stems.x.size:
            return []
        species_indices = self._select_species(stems)
        variant_indices = np.where(
            stems.mortality_sample < self._woodland.dead,
            _DEAD_VARIANT_INDEX,
            (stems.variant_sample * LIVE_MESHES_PER_SPECIES).astype(int),
        )
        mesh_indices = first_mesh_index + species_indices * _MESHES_PER_SPECIES + variant_indices
        z = self._terrain.compute_height(stems.x, stems.y)
        yaws = 2 * np.pi * (stems.yaw_sample - 0.5)
        min_scale, max_scale = WOODLAND_SCALE_RANGE
        scales = min_scale + stems.scale_sample * (max_scale - min_scale)
        species_names = [self._species_names[index] for index in species_indices]
        columns = [values.tolist() for values in (mesh_indices, stems.x, stems.y, z, yaws, scales)]
        return list(map(Tree, species_names, *columns))

    def _compute_presence_mask(self, candidates: _TreeCandidates, *, is_canopy: bool) -> np.ndarray:
        """Exclude gaps and open land. The understorey is only thinned in gaps, and ends later."""
        x, y = candidates.x, candidates.y
        mask = self._gap_field(x, y) > ndtri(self._woodland.gaps)
        if not is_canopy:
            mask |= self._understorey_field(x, y) > 2 * candidates.presence_sample - 0.5
        if self._woodland.edge is not None:
            outward_distance = x * np.cos(self._edge_azimuth) + y * np.sin(self._edge_azimuth)
            edge_distance = outward_distance - self._woodland.edge
            max_distance = 0 if is_canopy else _UNDERSTOREY_EDGE_OFFSET_M
            mask &= edge_distance + 2 * self._understorey_field(x, y) < max_distance
        return np.asarray(mask)

    def _select_species(self, stems: _TreeCandidates) -> np.ndarray:
        """Return species indices, with weights that vary in space so that species cluster."""
        log_factors = [
            _SPECIES_CLUSTERING_STRENGTH * field(stems.x, stems.y) for field in self._species_fields
        ]
        weights = self._species_fractions[:, None] * np.exp(log_factors)
        thresholds = stems.species_sample * weights.sum(axis=0)
        return np.asarray((weights.cumsum(axis=0)[:-1] < thresholds).sum(axis=0))
