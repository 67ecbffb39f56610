"""The flights that several benchmarks use."""

from dataclasses import replace

import numpy as np

from deep_forest_core.flight import Flight
from deep_forest_infer.sources.bag.writer import write_bag
from deep_forest_sim.config.scene import SceneConfig
from deep_forest_sim.dataset.simulation import simulate_scene
from deep_forest_sim.render.sensor_model import compute_reported_poses

GPS_ERRORS = {"position_error": 1.0, "angle_error": 2.0}
STANDARD_SCENE = SceneConfig.from_dict({"seed": 303, "survey": {"slabs": 1}})


def simulate_standard_flight():
    """Return the 81 views of scene 303."""
    return simulate_scene(STANDARD_SCENE).flight


def write_standard_bag(directory):
    """Write the 81 views of scene 303, unless the bag exists, and return its path."""
    return _write_missing_bag(STANDARD_SCENE, directory / "standard.mcap")


def write_tenfold_bag(directory):
    """Write 810 views, unless the bag exists, and return its path.

    The thesis plantation is too small for that flight, so it covers a closed woodland of the same
    height.
    """
    scene_config = SceneConfig.from_dict(
        {"seed": 900, "woodland": {"height": 16, "gaps": 0}, "survey": {"slabs": 1}}
    )
    survey = scene_config.survey.copy_with(grid=27, views=810)
    return _write_missing_bag(scene_config.copy_with(survey=survey), directory / "tenfold.mcap")


def add_gps_errors(flight, seed):
    """Return the flight with the pose errors of GPS_ERRORS, drawn from `seed`."""
    scene_config = SceneConfig.from_dict({"seed": seed, "faults": GPS_ERRORS})
    poses = compute_reported_poses(scene_config, np.array([view.pose for view in flight]))
    return Flight([replace(view, pose=pose) for view, pose in zip(flight, poses, strict=True)])


def _write_missing_bag(scene_config, path):
    if not path.exists():
        write_bag(simulate_scene(scene_config).flight, path)
    return path
