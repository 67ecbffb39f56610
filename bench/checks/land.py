"""The check that water and roofs, in scenes without any plant, are not mapped as vegetation."""

from typing import NamedTuple

import cv2
import numpy as np

from checks.maps import map_flight, save_canopy_figure
from checks.run import get_scene_label, load_preset
from checks.simulated import REFUSAL_ERRORS, TEST_SEEDS, log_refusal
from checks.table import Row, format_percent
from deep_forest_infer import read_flight
from deep_forest_infer.analysis.observation import divide_or_nan
from deep_forest_sim.dataset.writer import read_scene_config
from deep_forest_sim.forest.generator import generate_stand

# The `land` section of each scene, by set. Open water has no match at all, whereas a shore lets the
# flight be calibrated.
LAND_SCENES = {
    "calm_water": [{"water": 1, "ripples": 0}, {"water": 0.6, "ripples": 0}],
    "rippled_water": [{"water": 1, "ripples": 0.7}, {"water": 0.6, "ripples": 0.7}],
    "roofs": [{"lawn": 1, "buildings": 30}] * 2,
}
MAX_FALSE_COVER = 0.01


class FalseCover(NamedTuple):
    """The vegetation that a treeless scene's volume reports. The surface is its water or roofs.

    Attributes:
        scene_cover: The cover of all known columns, which is the figure of the summary.
        surface_cover: The fraction of the photographed surface that is reported as covered.
        surface_known_fraction: The fraction of the photographed surface that is known.
    """

    scene_cover: float
    surface_cover: float
    surface_known_fraction: float


def generate_land_scenes(run):
    """Return the directories of the scenes without vegetation, by set."""
    preset = load_preset("treeless")
    return {
        name: run.generate_scenes(
            name,
            [
                preset.sample_config(seed, land=land)
                for seed, land in zip(TEST_SEEDS, lands, strict=False)
            ],
        )
        for name, lands in LAND_SCENES.items()
    }


def compute_surface_mask(scene_directory, grid):
    """Return the (y, x) mask of the columns of `grid` that hold a scene's water or buildings."""
    stand = generate_stand(read_scene_config(scene_directory))
    mask = np.zeros(grid.shape[1:], np.uint8)
    if stand.water:
        mask[stand.water.compute_depth(grid.x, grid.y[:, None]) > 0] = 1
    for mesh in (structure.mesh for structure in stand.structures):
        corners = (mesh.vertices[mesh.faces][..., :2] - grid.origin[:2]) // grid.voxel
        for triangle in corners.astype(np.int32):
            cv2.fillConvexPoly(mask, triangle, 1)
    return mask > 0


def measure_false_cover(run, scene_directory):
    """Return the `FalseCover` of a scene, or None if its flight is refused."""
    try:
        flight, structure, _ = map_flight(read_flight(scene_directory, scale=1), run.model)
    except REFUSAL_ERRORS as error:
        log_refusal(scene_directory, error)
        return None
    figure_path = run.result_directory / f"{get_scene_label(scene_directory)}.png"
    save_canopy_figure(flight, {"All views": structure}, figure_path)
    surface_mask = compute_surface_mask(scene_directory, structure.grid)
    surface_covers = structure.cover[surface_mask & structure.photographed_mask]
    return FalseCover(
        divide_or_nan(np.nansum(structure.cover), structure.known_mask.sum()),
        divide_or_nan(np.nansum(surface_covers), surface_covers.size),
        divide_or_nan(np.isfinite(surface_covers).sum(), surface_covers.size),
    )


def describe_false_cover(result):
    """Return a result of `measure_false_cover` as text."""
    return "refused" if result is None else ", ".join(map(format_percent, result))


def check_water_and_roofs(run):
    """Check that scenes of water or buildings have no cover."""
    max_covers = {}
    descriptions = []
    for name, scene_directories in generate_land_scenes(run).items():
        results = run.get_scene_results(measure_false_cover, scene_directories)
        covers = [(result.scene_cover, result.surface_cover) for result in results if result]
        max_covers[name] = np.fmax.reduce(np.ravel(covers), initial=np.nan)
        scene_texts = "; ".join(map(describe_false_cover, results))
        descriptions.append(f"{name.replace('_', ' ').capitalize()}: {scene_texts}.")
    rippled, calm, roofs = (max_covers[name] for name in ("rippled_water", "calm_water", "roofs"))
    return Row(
        "Cover of water, rippled or calm; of roofs",
        f"{format_percent(rippled)}, {format_percent(calm)}; {format_percent(roofs)}",
        "under 1 %",
        [rippled < MAX_FALSE_COVER and calm < MAX_FALSE_COVER, roofs < MAX_FALSE_COVER],
        [
            "Water and roofs have two treeless scenes each; only the second scene of water has a "
            "shore. Each scene gives the cover of all its known columns, the covered fraction of "
            "its photographed water or roofs, and their known fraction. The table has the largest "
            f"cover of either kind. {' '.join(descriptions)}"
        ],
    )
