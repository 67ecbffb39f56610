"""The age cohorts of a woodland: their heights, tree meshes and stem densities."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from deep_forest_sim.config.enums import RandomStream
from deep_forest_sim.config.scans import ScanConfig
from deep_forest_sim.config.scene import SceneConfig, WoodlandConfig
from deep_forest_sim.config.species import SpeciesConfig
from deep_forest_sim.forest.mesh import Mesh
from deep_forest_sim.forest.scanned_trees import build_scanned_tree_mesh, iterate_scanned_trees
from deep_forest_sim.forest.stand import PLOT_SIZE_M
from deep_forest_sim.forest.trees import generate_tree_mesh
from deep_forest_sim.scans.segmentation import ScannedTree

LIVE_MESHES_PER_SPECIES = 2
# The range of the factor by which each woodland tree scales its mesh.
WOODLAND_SCALE_RANGE = (0.8, 1.0)
_MAX_STEMS_PER_M2 = 1.0
# For each canopy cohort: its height reduction at `ages` = 1, and its fraction of the canopy area.
_CANOPY_COHORTS = ((0.0, 0.42), (0.2, 0.28), (0.42, 0.19), (0.62, 0.11))
# For each understorey cohort: its height in metres, and its fraction of the understorey area.
_UNDERSTOREY_COHORTS = ((4.0, 0.7), (1.6, 0.3))
# Crown lift and understorey height are reduced in proportion for trees below this height.
_REFERENCE_HEIGHT_M = 20
# The plant area index at which a crown has the foliage density of its species file.
_REFERENCE_PLANT_AREA_INDEX = 16
# The sRGB colours at a `pale_bark` of 1.
_PALE_BARK_COLOR = (196, 190, 180)
_PALE_TWIG_COLOR = (172, 158, 150)


class _CohortSpec(NamedTuple):
    """The height in metres and the fraction of the stand's plant area of a cohort."""

    height: float
    area_fraction: float
    is_canopy: bool


@dataclass(frozen=True, eq=False)
class Cohort:
    """The trees of one height class.

    Attributes:
        is_canopy: Whether the cohort belongs to the canopy instead of the understorey.
        meshes: LIVE_MESHES_PER_SPECIES meshes in leaf for each species.
        density: The number of stems per square metre.
    """

    is_canopy: bool
    meshes: list[list[Mesh]]
    density: float


def generate_cohorts(
    scene_config: SceneConfig, woodland: WoodlandConfig, terrain_steepness: float
) -> list[Cohort]:
    """Generate the canopy cohorts, tallest first, followed by the understorey cohorts.

    The densities produce `scene_config.trees` canopy trees per plot if that is a count, and
    otherwise `woodland.plant_area_index`. If it names scans, they are the canopy trees.

    Args:
        scene_config: Provides the species and the random streams.
        woodland: The value of `scene_config.woodland`.
        terrain_steepness: The rise per metre that the lowest shoots must clear.

    Raises:
        InputError: A scan is missing, or has changed since the preset was loaded.
    """
    if scene_config.trees == 0:
        return []
    scanned_trees = None
    if isinstance(scene_config.trees, ScanConfig):
        rng = scene_config.create_rng(RandomStream.SHAPES)
        scanned_trees = iterate_scanned_trees(scene_config.trees, rng)
    specs = _list_cohort_specs(woodland, scene_config.canopy_height)
    cohort_meshes = [
        _generate_cohort_meshes(
            scene_config, woodland, spec, index, terrain_steepness, scanned_trees
        )
        for index, spec in enumerate(specs)
    ]
    densities = []
    for spec, species_meshes in zip(specs, cohort_meshes, strict=True):
        tree_area = _compute_mean_tree_area(scene_config, species_meshes)
        densities.append(woodland.plant_area_index * spec.area_fraction / tree_area)
    density_factor = 1.0
    if isinstance(scene_config.trees, int):
        canopy_density = sum(densities[: len(_CANOPY_COHORTS)])
        density_factor = scene_config.trees / PLOT_SIZE_M**2 / canopy_density
    return [
        Cohort(spec.is_canopy, meshes, min(float(density * density_factor), _MAX_STEMS_PER_M2))
        for spec, meshes, density in zip(specs, cohort_meshes, densities, strict=True)
    ]


def compute_species_fractions(scene_config: SceneConfig) -> np.ndarray:
    """Return the (species,) fractions of the stem count, which sum to 1."""
    weights = list(scene_config.species.values())
    return np.array(weights) / sum(weights)


def _list_cohort_specs(woodland: WoodlandConfig, canopy_height: float) -> list[_CohortSpec]:
    specs = []
    for height_reduction, fraction in _CANOPY_COHORTS:
        height = canopy_height * (1 - woodland.ages * height_reduction)
        specs.append(_CohortSpec(height, fraction * (1 - woodland.understorey), is_canopy=True))
    if woodland.understorey:
        height_factor = min(1, 0.3 + canopy_height / _REFERENCE_HEIGHT_M)
        specs += [
            _CohortSpec(height * height_factor, fraction * woodland.understorey, is_canopy=False)
            for height, fraction in _UNDERSTOREY_COHORTS
        ]
    return specs


def _generate_cohort_meshes(
    scene_config: SceneConfig,
    woodland: WoodlandConfig,
    spec: _CohortSpec,
    cohort_index: int,
    terrain_steepness: float,
    scanned_trees: Iterator[ScannedTree] | None,
) -> list[list[Mesh]]:
    # A higher plant area index gives denser crowns as well as more trees.
    foliage_factor = (woodland.plant_area_index / _REFERENCE_PLANT_AREA_INDEX) ** 0.5
    crown_lift = 0.0
    if spec.is_canopy:
        crown_lift = woodland.crown_lift * min(spec.height / _REFERENCE_HEIGHT_M, 1)
    species_meshes = []
    for species_index, species in enumerate(scene_config.growth.values()):
        # All cohorts use the same stream, so that a species has one colour in the whole stand.
        color_rng = scene_config.create_rng(RandomStream.SHAPES, 0, species_index)
        tinted_species = _lighten_bark(_perturb_leaf_color(species, color_rng), woodland.pale_bark)
        scaled_species = tinted_species.scale_to_height(
            spec.height,
            foliage_factor=foliage_factor,
            leaf_size_factor=woodland.leaf_size,
            crown_lift=crown_lift,
        )
        rng = scene_config.create_rng(RandomStream.SHAPES, cohort_index, species_index, 0)
        meshes = [
            build_scanned_tree_mesh(next(scanned_trees), tinted_species, woodland.leaf_size, rng)
            if scanned_trees and spec.is_canopy
            else generate_tree_mesh(scaled_species, rng)
            for _ in range(LIVE_MESHES_PER_SPECIES)
        ]
        for mesh in meshes:
            _raise_above_slope(mesh, terrain_steepness)
        species_meshes.append(meshes)
    return species_meshes


def _perturb_leaf_color(species: SpeciesConfig, rng: np.random.Generator) -> SpeciesConfig:
    """Tint and desaturate the leaves, to model the soil, the weather and the time of year."""
    color = np.array(species.leaves.colour) * rng.normal(1, (0.07, 0.02, 0.1))
    color += rng.uniform(0, 0.35) * (color.mean() - color)
    return species.copy_with(leaves=species.leaves.copy_with(colour=tuple(color.clip(1, 255))))


def _lighten_bark(species: SpeciesConfig, fraction: float) -> SpeciesConfig:
    """Blend the bark towards pale grey by `fraction`, to model dry bark and lichen."""

    def blend_color(color: tuple[int, ...], target: tuple[int, ...]) -> tuple[float, ...]:
        return tuple(np.add(color, fraction * np.subtract(target, color)))

    bark = species.bark.copy_with(
        colour=blend_color(species.bark.colour, _PALE_BARK_COLOR),
        marks=blend_color(species.bark.marks, _PALE_TWIG_COLOR),
        twig=blend_color(species.bark.twig, _PALE_TWIG_COLOR),
    )
    return species.copy_with(bark=bark)


def _raise_above_slope(mesh: Mesh, steepness: float) -> None:
    """Raise the vertices in place, so that the shoots clear the uphill ground at any yaw."""
    x, y, z = mesh.vertices.T
    top_z = z.max()
    min_z = np.minimum(steepness * (np.hypot(x, y) - 0.5), 0.8 * top_z)
    # Heights are compressed above min_z, because clipping alone would flatten the foliage. Near
    # the axis min_z is negative, which extends the base of the trunk into the ground.
    z += np.where(min_z > 0, min_z * (1 - z / top_z) ** 2, min_z * (z < 0.05))
    np.maximum(z, min_z, out=z)


def _compute_mean_tree_area(scene_config: SceneConfig, species_meshes: list[list[Mesh]]) -> float:
    """Return the expected plant area of one scaled tree in leaf, in m²."""
    areas = [np.mean([mesh.plant_area.sum() for mesh in meshes]) for meshes in species_meshes]
    mean_squared_scale = np.mean(np.square(WOODLAND_SCALE_RANGE))
    return compute_species_fractions(scene_config) @ areas * mean_squared_scale
