"""Optional checks of robustness: degraded flights, bare ground and disturbed flights."""

import sys
from dataclasses import replace
from functools import partial

import numpy as np
from flights import add_gps_errors

from checks.run import AccuracyRun, load_preset
from checks.simulated import generate_preset_scenes, generate_thesis_scenes, score_scene
from checks.table import Row, format_percent
from deep_forest_core.errors import DeepForestError
from deep_forest_core.flight import Flight
from deep_forest_infer import infer, read_flight
from deep_forest_infer.analysis.observation import divide_or_nan
from deep_forest_infer.evaluation.metrics import Score
from deep_forest_sim.config.scene import SceneConfig

BARE_SEEDS = range(1001, 1005)
HARDER_SEED = 302
THESIS_MODELS = ("v1", "v2", "v3", "v3b")


def subsample_views(flight):
    """Keep every second view in x and y: 25 of 81."""
    return Flight([view for view in flight if not (view.position[:2].round() % 6).any()])


def convert_to_grey(flight):
    """Replace each image with the mean of its bands."""
    return Flight(
        [
            replace(view, image=view.image.mean(axis=2).round().astype(np.uint8), bands=())
            for view in flight
        ]
    )


def measure_case_iou(run, label, case):
    """Return the IoU on one degraded flight, or 0 if the model cannot read its bands."""
    try:
        return run.get_result(f"harder-{label}", partial(score_scene, run, *case)).iou
    except DeepForestError as error:
        print(f"  {label}, {run.model.name}: {error}", file=sys.stderr)
        return 0.0


def check_degraded_flights(run):
    """Check that the model outscores the thesis's on four degraded versions of one scene."""
    [gazebo_scene] = generate_thesis_scenes(run, [HARDER_SEED])
    [leaf_off_scene] = run.generate_scenes(
        "off", [SceneConfig(seed=HARDER_SEED, season="leaf-off")]
    )
    cases = {
        "25 views": (gazebo_scene, subsample_views),
        "GPS-grade poses": (gazebo_scene, partial(add_gps_errors, seed=HARDER_SEED)),
        "leaf-off": (leaf_off_scene,),
        "grey": (gazebo_scene, convert_to_grey),
    }
    peer_runs = [
        AccuracyRun(run.directory, name, recompute=run.recompute) for name in THESIS_MODELS
    ]
    ious, *peer_ious = (
        np.array([measure_case_iou(model_run, label, case) for label, case in cases.items()])
        for model_run in (run, *peer_runs)
    )
    best_peer_ious = np.max(peer_ious, axis=0)
    return Row(
        f"Scene {HARDER_SEED} against the best thesis network, IoU: {'; '.join(cases)}",
        "; ".join(f"{iou:.3f}" for iou in ious),
        "; ".join(f"{iou:.3f}" for iou in best_peer_ious),
        list(ious >= best_peer_ious),
    )


def measure_occupied_fraction(run, scene_directory):
    """Return the fraction of a scene's known voxels that is predicted as occupied."""
    volume = infer(read_flight(scene_directory, scale=1), model=run.model)
    return divide_or_nan(volume.count_occupied_voxels(), np.isfinite(volume.occupancy).sum())


def check_bare_ground(run):
    """Check that the model predicts almost no vegetation in scenes without trees."""
    preset = load_preset("exact")
    scene_configs = [preset.sample_config(seed, trees=0) for seed in BARE_SEEDS]
    scene_directories = run.generate_scenes("bare", scene_configs)
    fraction = np.max(run.get_scene_results(measure_occupied_fraction, scene_directories))
    return Row(
        f"{len(scene_directories)} scenes of bare ground: the largest occupied fraction",
        format_percent(fraction, ".2f"),
        "0.5 %",
        [fraction <= 0.005],
    )


def check_disturbed_flights(run):
    """Check how much IoU small pose errors, wind and changing exposure cost."""
    exact, disturbed = (
        Score.from_scores(run.get_scene_results(score_scene, generate_preset_scenes(run, name)))
        for name in ("exact", "disturbed")
    )
    return Row(
        "`varied` test scenes with RTK poses, wind and changing exposure: decrease of the IoU",
        f"{exact.iou - disturbed.iou:.3f}, to {disturbed.iou:.3f}",
        "at most 0.08",
        [exact.iou - disturbed.iou <= 0.08],
    )
