"""Checks on simulated scenes, whose seeds and scans are never trained on."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from checks.maps import map_flight
from checks.run import DATA_DIRECTORY, get_scene_label, load_preset
from checks.table import Row, format_metres, format_percent
from deep_forest_core.dataset.labels import open_labels
from deep_forest_core.errors import InsufficientCoverageError, PoseValidationError
from deep_forest_core.volume.dense import Volume
from deep_forest_infer import read_flight
from deep_forest_infer.analysis.heights import compute_vegetation_height
from deep_forest_infer.analysis.observation import Observation, divide_or_nan
from deep_forest_infer.analysis.structure import COVER_HEIGHT_M
from deep_forest_infer.evaluation.ground_truth import GroundTruth
from deep_forest_infer.evaluation.metrics import Score, StructureErrors
from deep_forest_infer.mapping import infer_native_grid
from deep_forest_sim.config.scans import resolve_scans
from deep_forest_sim.config.scene import SceneConfig

TEST_SEEDS = range(1001, 1021)
THESIS_SEEDS = (301, 302, 303)
TEST_SCANS = ("buttressed_tree_2_pc.laz", "pc_tree_uav.laz", "tree_1_pc.laz", "LPine1_demo.laz")
REFUSAL_ERRORS = (InsufficientCoverageError, PoseValidationError)
SUBCANOPY_DEPTH_M = 5
COARSE_CELL_SIZE_M = 1.0
VERTICAL_MARGIN_M = 5  # Around the labels, for the vertical error of GPS.


class HeightMaps(NamedTuple):
    """The canopy heights of one scene, as (y, x) maps on the labels' grid, in metres.

    Attributes:
        truth: The true height.
        predicted: The predicted height, which is NaN where it is unknown.
        aligned: `predicted`, moved by the negative of the flight's mean position error.
        cell_size: The number of columns along the side of a cell of `COARSE_CELL_SIZE_M`.
        observation: How much of the labelled area the volume knows.
    """

    truth: np.ndarray
    predicted: np.ndarray
    aligned: np.ndarray
    cell_size: int
    observation: Observation


def generate_preset_scenes(run, name):
    """Return the directories of a preset's scenes with `TEST_SEEDS`."""
    preset = load_preset(name)
    return run.generate_scenes(name, [preset.sample_config(seed) for seed in TEST_SEEDS])


def generate_mapping_scenes(run):
    """Return the directories of the mapping flights with a rolling shutter and GPS poses."""
    return generate_preset_scenes(run, "rolling_shutter")


def generate_scan_scenes(run):
    """Return the directory of one scene for each of `TEST_SCANS`."""
    preset = load_preset("scanned")
    selections = ({"scans": str(DATA_DIRECTORY / "lidar"), "include": name} for name in TEST_SCANS)
    scene_configs = [
        preset.sample_config(seed, trees=resolve_scans(selection, Path()))
        for seed, selection in zip(TEST_SEEDS, selections, strict=False)
    ]
    return run.generate_scenes("scanned", scene_configs)


def generate_thesis_scenes(run, seeds=THESIS_SEEDS):
    """Return the directories of the thesis's test scenes, which Gazebo renders."""
    configs = [SceneConfig(seed=seed, renderer="gazebo", slabs_from="geometry") for seed in seeds]
    return run.generate_scenes("test", configs)


def generate_varied_scenes(run):
    """Return the directories of the `varied` scenes with exact poses, and of the thesis's."""
    return generate_preset_scenes(run, "exact"), generate_thesis_scenes(run)


def log_refusal(scene_directory, error):
    """Print why the pipeline refused a scene's flight."""
    print(f"  {get_scene_label(scene_directory)} was refused: {error}", file=sys.stderr)


def score_scene(run, scene_directory, transform_flight=lambda flight: flight):
    """Return the model's score on a scene. A refused flight scores as an empty volume."""
    truth = GroundTruth.from_scene(scene_directory)
    flight = transform_flight(read_flight(scene_directory, scale=1))
    try:
        prediction = infer_native_grid(flight, model=run.model, bounds=truth.bounds)
    except REFUSAL_ERRORS as error:
        log_refusal(scene_directory, error)
        empty = np.zeros(len(truth.occupied))
        score = Score.from_probabilities(empty, truth.occupied, truth.canopy_depth)
        errors = StructureErrors(plant_area_index=-1.0 if truth.occupied.any() else np.nan)
        return replace(score, structure_errors=errors)
    score = truth.score_prediction(prediction)
    print(f"  {get_scene_label(scene_directory)}: IoU {score.iou:.3f}", file=sys.stderr)
    return score


def measure_canopy_heights(run, scene_directory):
    """Return the `HeightMaps` of a scene, or None if its flight is refused."""
    labels = Volume.load(scene_directory / "labels.nc", ["ground"])
    flight = read_flight(scene_directory, scale=1)
    bounds = labels.grid.bounds.pad_by((0, 0, VERTICAL_MARGIN_M))
    try:
        structure = map_flight(flight, run.model, bounds=bounds).structure
    except REFUSAL_ERRORS as error:
        log_refusal(scene_directory, error)
        return None
    with open_labels(scene_directory) as dataset:
        true_positions = dataset.pose.values[:, :3, 3]
    offset_x, offset_y, _ = flight.positions.mean(axis=0) - true_positions.mean(axis=0)
    shift = np.round(np.array([-offset_y, -offset_x]) / labels.grid.voxel)
    return HeightMaps(
        truth=compute_vegetation_height(labels).astype(np.float32),
        predicted=structure.canopy_height,
        aligned=ndimage.shift(structure.canopy_height, shift, order=0, cval=np.nan),
        cell_size=round(COARSE_CELL_SIZE_M / labels.grid.voxel),
        observation=structure.observation,
    )


def pool_maximum(heights, cell_size):
    """Return the maximum of each whole square cell of a map. It is NaN if any column is NaN."""
    row_count, column_count = np.array(heights.shape) // cell_size
    cropped = heights[: row_count * cell_size, : column_count * cell_size]
    return cropped.reshape(row_count, cell_size, column_count, cell_size).max(axis=(1, 3))


def compute_pooled_rmse(map_pairs):
    """Return the RMSE over the known columns of all (predicted, true) height maps, in metres."""
    errors = np.concatenate([[], *((predicted - truth).ravel() for predicted, truth in map_pairs)])
    return divide_or_nan(np.nansum(errors**2), np.isfinite(errors).sum()) ** 0.5


def compute_cover_error(predicted, truth):
    """Return the predicted minus the true cover of the known columns, as a fraction."""
    is_known = np.isfinite(predicted)
    predicted_count, true_count = (
        np.count_nonzero(heights[is_known] > COVER_HEIGHT_M) for heights in (predicted, truth)
    )
    return divide_or_nan(predicted_count - true_count, is_known.sum())


def check_mapping_flights(run):
    """Check the canopy height and the cover of sparse flights with a real camera's errors."""
    results = run.get_scene_results(measure_canopy_heights, generate_mapping_scenes(run))
    scenes = [maps for maps in results if maps and maps.observation.known_area_m2]
    refused_count = len(results) - len(scenes)

    def compute_rmses(field_name):
        pairs = [(getattr(maps, field_name), maps.truth) for maps in scenes]
        coarse_pairs = [
            [pool_maximum(heights, maps.cell_size) for heights in pair]
            for pair, maps in zip(pairs, scenes, strict=True)
        ]
        return compute_pooled_rmse(pairs), compute_pooled_rmse(coarse_pairs)

    rmse_m, coarse_rmse_m = compute_rmses("predicted")
    aligned_rmse_m, aligned_coarse_rmse_m = compute_rmses("aligned")
    cover_errors = [abs(compute_cover_error(maps.predicted, maps.truth)) for maps in scenes]
    cover_error_points = 100 * divide_or_nan(sum(cover_errors), len(scenes))
    known_fraction = divide_or_nan(
        sum(maps.observation.known_area_m2 for maps in scenes),
        sum(maps.observation.photographed_area_m2 for maps in scenes),
    )
    return Row(
        f"{len(results)} unseen `mapping` scenes with a rolling shutter and GPS poses: canopy "
        "height RMSE; cover error",
        f"{format_metres(rmse_m)}; {cover_error_points:.1f} points "
        f"({format_percent(known_fraction)} known, {refused_count} refused)",
        "1 m; 3 points",
        [rmse_m <= 1 and not refused_count, cover_error_points <= 3 and not refused_count],
        [
            "`mapping`: the RMSE pools the known 25 cm columns, and the cover error is the scenes' "
            "mean absolute error in those columns. A scene with no known column counts as refused. "
            f"On a canopy height model of 1 m maxima, the RMSE is {format_metres(coarse_rmse_m)}. "
            "After removing each flight's mean GPS offset, which the images cannot reveal, it is "
            f"{format_metres(aligned_rmse_m)} at 25 cm and {format_metres(aligned_coarse_rmse_m)} "
            "at 1 m."
        ],
    )


def check_scanned_trees(run):
    """Check the plant area of stands of scanned trees that were not trained on."""
    scores = run.get_scene_results(score_scene, generate_scan_scenes(run))
    errors = np.array([score.structure_errors.plant_area_index for score in scores])
    mean_error = float(np.abs(errors).mean())
    signed_errors = ", ".join(format_percent(error, "+.0f") for error in errors)
    return Row(
        "Scanned trees that were not trained on: plant area error",
        f"{format_percent(mean_error)} ({signed_errors})",
        "within 20 %",
        [mean_error <= 0.2],
        [
            f"Scanned trees: the mean absolute error of {len(scores)} stands, each of one scan. "
            "Unknown voxels add no plant area. Their pooled IoU is "
            f"{Score.from_scores(scores).iou:.3f}."
        ],
    )


def describe_score(score):
    """Return the supporting figures of a pooled score as one clause."""
    errors = score.structure_errors
    deep_iou = score.compute_confusion(min_depth_m=SUBCANOPY_DEPTH_M).iou
    return (
        f"IoU {score.best_iou:.3f} at the best threshold of {score.best_threshold:.2f}, "
        f"volume error {format_percent(score.volume_error, '+.1f')}, calibration error "
        f"{score.calibration_error:.3f}, IoU {deep_iou:.3f} more than {SUBCANOPY_DEPTH_M} m below "
        f"the canopy surface, and {format_percent(score.air_occupied_fraction)} of the air "
        f"occupied. The median errors are {format_percent(errors.plant_area_index)} in plant area, "
        f"{format_metres(errors.canopy_height)} in canopy height and "
        f"{format_metres(errors.ground)} in the ground"
    )


def check_varied_forests(run):
    """Check the IoU on `varied` scenes with exact poses, and on the thesis's test scenes."""
    varied_directories, thesis_directories = generate_varied_scenes(run)
    scores = run.get_scene_results(score_scene, [*thesis_directories, *varied_directories])
    thesis_scores = scores[: len(thesis_directories)]
    thesis = Score.from_scores(thesis_scores)
    varied = Score.from_scores(scores[len(thesis_directories) :])
    thesis_ious = ", ".join(f"{score.iou:.3f}" for score in thesis_scores)
    return Row(
        f"{len(varied_directories)} `varied` test scenes: pooled IoU; scenes 301 to 303",
        f"{varied.iou:.3f}; {thesis.iou:.3f}",
        "0.48; 0.69",
        [varied.iou >= 0.48, thesis.iou >= 0.69],
        [
            f"`varied`, with exact poses and unknown voxels as empty: {describe_score(varied)}.",
            f"Scenes 301 to 303: IoU {thesis_ious}; {describe_score(thesis)}.",
        ],
    )
