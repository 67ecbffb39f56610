"""The HTML report of one forest plot's volume."""

import math
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from deep_forest_core.diagnostics import Diagnostics
from deep_forest_core.errors import InsufficientCoverageError
from deep_forest_core.flight import Flight
from deep_forest_core.grid import MetricGrid
from deep_forest_core.volume.dense import Volume
from deep_forest_core.volume.tiled import TiledVolume
from deep_forest_infer.analysis.heights import (
    compute_vegetation_height,
    get_canopy_height,
    resample_with_statistics,
)
from deep_forest_infer.analysis.structure import (
    OBSERVED_LABEL,
    ForestStructure,
    format_metric_rows,
)
from deep_forest_infer.evaluation.ground_truth import GroundTruth
from deep_forest_infer.evaluation.metrics import Score
from deep_forest_infer.ortho.geometry import GeometryBuilder
from deep_forest_infer.ortho.preview import render_ortho_preview
from deep_forest_infer.report.charts import (
    compute_display_offset,
    format_axis_titles,
)
from deep_forest_infer.report.colors import INFERRED_COLOR, OBSERVED_COLOR, format_css_color
from deep_forest_infer.report.focal_planes import render_focal_planes
from deep_forest_infer.report.forest_view import encode_forest_view
from deep_forest_infer.report.overlays import (
    PLOT_LAYER,
    TREE_LAYER,
    create_plot_overlay,
    create_tree_overlays,
    describe_plot_intervals,
    find_small_volume_trees,
    format_plot_table,
    read_layer,
)
from deep_forest_infer.report.overview import (
    create_overview_charts,
    encode_overview,
    read_orthophoto,
)
from deep_forest_infer.report.page import encode_base64, write_page
from deep_forest_infer.report.quality import describe_quality
from deep_forest_infer.report.structure_charts import (
    MAP_WINDOW_M,
    create_canopy_chart_rows,
    create_coverage_charts,
    create_profile_charts,
)
from deep_forest_infer.report.volume_preview import MAX_OCCUPANCY_CODE, UNKNOWN_CODE, VolumePreview
from deep_forest_infer.report.voxel_sample import MIN_SAMPLED_OCCUPANCY

PREDICTION_LABEL = "Prediction"
TRUTH_LABEL = "Ground truth"
MAX_CACHED_VOXEL_COUNT = 12_000_000


def get_report_path(volume_path: Path) -> Path:
    """Return the path of a volume's report, such as report_2.html for volume_2.nc."""
    return volume_path.with_name(volume_path.stem.replace("volume", "report") + ".html")


def write_report(
    source: str | Path,
    target: str | Path,
    flight: Flight | None = None,
    scene_directory: Path | None = None,
    *,
    ortho: str | Path | None = None,
    plots: str | Path | None = None,
    trees: str | Path | None = None,
) -> ForestStructure:
    """Write a volume's report as one HTML file that opens offline.

    Args:
        source: A `volume.nc`, its directory, or a scene's `labels.nc`.
        target: The output file.
        flight: The mapped flight, in the volume's frame. It adds the orthophoto, the focal planes,
            the flight path and, for a small volume, the trees.
        scene_directory: A simulated scene in the volume's frame. It adds the ground truth and the
            score against it.
        ortho: A GeoTIFF orthophoto in any CRS, to show instead of one rendered from `flight`.
        plots: A polygon file. The GeoPackage of `deep-forest metrics` also adds its table.
        trees: A polygon file of crowns, such as the GeoPackage of `deep-forest trees`.

    Returns:
        The volume's forest structure.

    Raises:
        InputError: An input is not of its expected format, or does not overlap the volume.
    """
    volume = TiledVolume.load(source)
    crs = volume.attributes.get("crs")
    plot_layer = read_layer(plots, PLOT_LAYER, volume.grid, crs) if plots else None
    tree_layer = read_layer(trees, TREE_LAYER, volume.grid, crs) if trees else None
    orthophoto = read_orthophoto(ortho, volume.grid, crs) if ortho else None
    truth = None
    if scene_directory:
        truth = GroundTruth.from_scene(scene_directory, ("plant_area_density", "ground"))
    volume = _cache_small_volume(volume)
    with ThreadPoolExecutor(1) as executor:
        detection = (
            executor.submit(find_small_volume_trees, volume) if flight and not trees else None
        )
        geometry_builder = GeometryBuilder(volume.grid) if flight and not ortho else None
        previews, score = _summarize_tiles(volume, truth, geometry_builder)
        if flight and geometry_builder:
            with suppress(InsufficientCoverageError):  # The maps then show that nothing is known.
                orthophoto = render_ortho_preview(flight, geometry_builder.build_geometry())
        tree_layer = detection.result() if detection else tree_layer
    structures = {label: preview.structure for label, preview in previews.items()}
    structure = structures[PREDICTION_LABEL]
    quality = describe_quality(structure, volume.attributes, flight=flight, score=score)
    summary_rows = format_metric_rows(structures.values())
    if truth:
        summary_rows[OBSERVED_LABEL][1] = "shown where the prediction is known"
    overlays = [
        *(create_tree_overlays(tree_layer, volume.grid) if tree_layer else []),
        *([create_plot_overlay(plot_layer, volume.grid)] if plot_layer else []),
    ]
    overview_charts = create_overview_charts(previews[PREDICTION_LABEL], orthophoto)
    plot_headers, plot_rows = format_plot_table(plot_layer) if plot_layer else ([], [])
    sample = previews[PREDICTION_LABEL].voxel_sample
    write_page(
        "report.html.jinja",
        Path(target),
        title=volume.attributes.get("input", Path(source).name),
        warning=structure.observation.format_warning(),
        summary_rows=summary_rows,
        summary_headers=list(structures) if truth else [],
        quality_rows={label: [description] for label, description in quality.items()},
        overlays=overlays,
        overview_names=list(overview_charts),
        panel_labels=list(previews),
        has_visibility=sample.has_visibility,
        sampled_fraction=sample.sampled_fraction,
        observed_color=format_css_color(OBSERVED_COLOR),
        inferred_color=format_css_color(INFERRED_COLOR),
        plot_headers=plot_headers,
        plot_rows=plot_rows,
        interval_description=describe_plot_intervals(plot_layer) if plot_layer else "",
        plot_count=len(plot_layer or ()),
        preview={
            "overview": encode_overview(overview_charts, overlays),
            **_build_forest_view_data(previews, orthophoto),
            **_build_focal_plane_data(previews, flight),
        },
        map_window_m=MAP_WINDOW_M,
        canopy_chart_rows=create_canopy_chart_rows(structures),
        coverage_charts=create_coverage_charts(structure, flight),
        profile_charts=create_profile_charts(structures),
        settings_rows=_format_settings_rows(volume),
    )
    return structure


def _cache_small_volume(volume: TiledVolume) -> TiledVolume:
    """Read a small volume into memory, because tree detection iterates over its tiles too."""
    if math.prod(volume.grid.shape) > MAX_CACHED_VOXEL_COUNT:
        return volume
    tiles = list(volume.tiles)
    return replace(volume, tile_factory=lambda: tiles)


def _summarize_tiles(
    volume: TiledVolume, truth: GroundTruth | None, geometry_builder: GeometryBuilder | None
) -> tuple[dict[str, VolumePreview], Score | None]:
    """Read the tiles once, also for `geometry_builder`, and return the previews and the score."""
    previews = {PREDICTION_LABEL: VolumePreview(volume.grid)}
    if truth:
        previews[TRUTH_LABEL] = VolumePreview(volume.grid)
    scored_tiles = []
    for tile in volume.tiles:
        previews[PREDICTION_LABEL].add_tile(tile)
        if geometry_builder:
            geometry_builder.add_tile(tile)
        if truth and truth.volume.grid.crop_to_footprint(tile.grid):
            previews[TRUTH_LABEL].add_tile(_resample_truth_to_tile(truth, tile))
            scored_tiles.append(Volume(tile.grid, tile.occupancy, tile.views))
    score = _score_tiles(scored_tiles, volume.grid, truth) if truth and scored_tiles else None
    return previews, score


def _resample_truth_to_tile(truth: GroundTruth, tile: Volume) -> Volume:
    """Return the ground truth on the tile's grid, unknown wherever the tile is unknown."""
    truth_volume = replace(truth.volume, ground=truth.ground)
    fine_grid = truth_volume.grid.crop_to_footprint(tile.grid) or truth_volume.grid
    truth_tile = resample_with_statistics(truth_volume.resample_to_grid(fine_grid), tile.grid)
    known_mask = np.isfinite(get_canopy_height(tile)) & ~np.isnan(truth_tile.occupancy).all(axis=0)
    return replace(
        truth_tile,
        views=tile.views,
        occupancy=np.where(np.isnan(tile.occupancy), np.float32(np.nan), truth_tile.occupancy),
        canopy_height=np.where(known_mask, compute_vegetation_height(truth_tile), np.nan),
    )


def _score_tiles(tiles: Sequence[Volume], volume_grid: MetricGrid, truth: GroundTruth) -> Score:
    scored_grid = volume_grid.crop_to_footprint(truth.volume.grid) or volume_grid
    cropped_tiles = [
        tile.resample_to_grid(cropped_grid)
        for tile in tiles
        if (cropped_grid := tile.grid.crop_to_footprint(scored_grid))
    ]
    return truth.score_prediction(TiledVolume(scored_grid, {}, lambda: cropped_tiles).to_volume())


def _describe_grid(grid: MetricGrid, volume_grid: MetricGrid) -> dict[str, Any]:
    """Return `grid` as JSON data, in the displayed coordinates of `volume_grid`."""
    return {
        "origin": np.subtract(grid.origin, (*compute_display_offset(volume_grid), 0)).tolist(),
        "shape": grid.shape,
        "voxel": grid.voxel,
        "axisTitles": format_axis_titles(volume_grid),
        "minCode": round(MIN_SAMPLED_OCCUPANCY * MAX_OCCUPANCY_CODE),
        "maxCode": MAX_OCCUPANCY_CODE,
        "unknownCode": UNKNOWN_CODE,
    }


def _build_forest_view_data(
    previews: Mapping[str, VolumePreview], orthophoto: np.ndarray | None
) -> dict[str, Any]:
    """Return the JSON data from which forest_view.js draws the 3D view."""
    grid = previews[PREDICTION_LABEL].structure.grid
    return {
        "grid": _describe_grid(grid, grid),
        "visibilityColors": {"observedColor": OBSERVED_COLOR, "inferredColor": INFERRED_COLOR},
        "forestViews": [encode_forest_view(preview, orthophoto) for preview in previews.values()],
    }


def _build_focal_plane_data(
    previews: Mapping[str, VolumePreview], flight: Flight | None
) -> dict[str, Any]:
    """Return the JSON data from which report.js draws the focal planes."""
    prediction = previews[PREDICTION_LABEL]
    focal_planes = render_focal_planes(flight, prediction.grid) if flight else []
    layer_indices = [plane.layer_index for plane in focal_planes]
    return {
        "planeGrid": _describe_grid(prediction.grid, prediction.structure.grid),
        "encodedPlanes": {
            label: preview.encode_codes(layer_indices) for label, preview in previews.items()
        },
        "focalPlanes": [
            {
                "layerIndex": plane.layer_index,
                "imageUrl": f"data:image/jpeg;base64,{encode_base64(plane.jpeg_data)}",
            }
            for plane in focal_planes
        ],
    }


def _format_settings_rows(volume: TiledVolume) -> dict[str, list[str]]:
    bounds = " ".join(f"{edge:.10g}" for edge in volume.grid.bounds.to_tuple())
    settings = volume.attributes | {"voxel": volume.grid.voxel, "bounds": bounds}
    diagnostics = Diagnostics.from_attributes(settings).attributes  # Shown under Quality.
    return {name: [str(value)] for name, value in settings.items() if name not in diagnostics}
