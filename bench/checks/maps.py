"""Maps a flight to its forest structure, and draws the canopy height beside an orthomosaic."""

from typing import NamedTuple

import cv2
import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure

from deep_forest_core.flight import Flight
from deep_forest_core.volume.dense import OCCUPANCY_THRESHOLD
from deep_forest_infer import infer_tiles
from deep_forest_infer.analysis.structure import ForestStructure
from deep_forest_infer.imaging.rectification import downscale_view

UNKNOWN_COLOR = "#e040c0"
_MIN_COLOR_RANGE_M = 10
_CONTRAST_PERCENTILES = (0.5, 99.5)


class FlightMaps(NamedTuple):
    """The maps of a flight.

    Attributes:
        flight: The views as they were mapped.
        structure: The volume's forest structure.
        vegetated_mask: The (y, x) mask of the columns with an occupied voxel.
    """

    flight: Flight
    structure: ForestStructure
    vegetated_mask: np.ndarray


def map_flight(flight, model, **options):
    """Return the `FlightMaps` of `infer_tiles` with `options`, holding one tile at a time."""
    volume = infer_tiles(flight, model=model, **options)
    structure = ForestStructure(volume.grid)
    vegetated_mask = np.zeros(volume.grid.shape[1:], bool)
    for tile in volume.tiles:
        structure.add_tile(tile)
        window = volume.grid.get_slices(tile.grid)[1:]
        vegetated_mask[window] = (tile.occupancy > OCCUPANCY_THRESHOLD).any(axis=0)
    return FlightMaps(volume.flight, structure, vegetated_mask)


def render_orthomosaic(flight, structure):
    """Return the (y, x, 3) colours from 0 to 1 of the ground, each from the nearest view.

    The predicted canopy is not used, so its errors cannot distort the image.
    """
    grid = structure.grid
    is_ground_known = np.isfinite(structure.ground)
    median_z = np.median(structure.ground[is_ground_known]) if is_ground_known.any() else None
    default_z = grid.bounds.center.z if median_z is None else float(median_z)
    x, y = np.meshgrid(grid.x, grid.y)
    points = np.dstack([x, y, np.where(is_ground_known, structure.ground, default_z), 1 + 0 * x])
    mosaic = np.full((*x.shape, 3), np.nan, np.float32)
    min_distances = np.full(x.shape, np.inf)
    for view in flight:
        view = downscale_view(view, abs(view.position[2] - default_z) / grid.voxel / view.camera.fx)
        projected = points @ view.camera.compute_projection(view.pose).T
        pixels = (projected[..., :2] / projected[..., 2:]).astype(np.float32)
        mask = np.ones(view.image.shape[:2], bool) if view.mask is None else view.mask
        is_visible = cv2.remap(mask.astype(np.uint8), pixels, None, cv2.INTER_NEAREST) > 0
        distances = np.hypot(x - view.position[0], y - view.position[1])
        is_nearest = is_visible & (projected[..., 2] > 0) & (distances < min_distances)
        image = view.image[..., :3] if len(view.bands) >= 3 else view.image[..., [0, 0, 0]]
        colors = cv2.remap(image, pixels, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
        mosaic[is_nearest] = colors[is_nearest]
        min_distances[is_nearest] = distances[is_nearest]
    low, high = np.nanpercentile(mosaic, _CONTRAST_PERCENTILES)
    return np.nan_to_num((mosaic - low) / max(high - low, 1e-6), nan=1).clip(0, 1)


def save_canopy_figure(flight, structures_by_title, path, boxes=()):
    """Save the orthomosaic on the first structure's grid, and the canopy height of each structure.

    Args:
        flight: The calibrated views.
        structures_by_title: The structures, in the frame of `flight`.
        path: The PNG file.
        boxes: Rectangles (x0, y0, x1, y1) to outline, in metres.
    """
    structures = list(structures_by_title.values())
    figure = Figure(figsize=(7 * (1 + len(structures)), 7), layout="constrained")
    mosaic_axes, *height_axes = figure.subplots(1, 1 + len(structures), sharex=True, sharey=True)
    max_height_m = max(
        np.nanmax(structure.canopy_height, initial=_MIN_COLOR_RANGE_M) for structure in structures
    )

    def draw_map(axes, grid, values, **style):
        x0, y0, _, x1, y1, _ = grid.bounds.to_tuple()
        return axes.imshow(
            values, extent=(x0, x1, y0, y1), origin="lower", interpolation="nearest", **style
        )

    draw_map(mosaic_axes, structures[0].grid, render_orthomosaic(flight, structures[0]))
    mosaic_axes.set(title=f"{path.stem}: orthomosaic", xlabel="x (m)", ylabel="y (m)")
    for axes, (title, structure) in zip(height_axes, structures_by_title.items(), strict=True):
        grid = structure.grid
        image = draw_map(axes, grid, structure.canopy_height, vmin=0, vmax=max_height_m)
        unknown_values = np.where(structure.unknown_mask, 0, np.nan)
        draw_map(axes, grid, unknown_values, cmap=ListedColormap([UNKNOWN_COLOR]), vmin=0, vmax=1)
        axes.set(title=f"{title}: {structure.observation.format_area()}", xlabel="x (m)")
    for axes in (mosaic_axes, *height_axes):
        for x0, y0, x1, y1 in boxes:
            axes.plot([x0, x1, x1, x0, x0], [y0, y0, y1, y1, y0], color="red", linewidth=1)
    figure.colorbar(
        image, ax=height_axes, label="canopy height (m); magenta is unknown", shrink=0.8
    )
    figure.savefig(path, dpi=100)
