"""Assertions and transformations for flights."""

import json
from dataclasses import replace

import numpy as np
from scipy.spatial.transform import Rotation

from deep_forest_core.camera import create_pose
from deep_forest_core.flight import Flight
from deep_forest_core.io.images import encode_png

# The length of the camera axes in the alignment, which is about the distance to the scene.
AXIS_LENGTH_M = 30


def assert_flights_equal(actual, expected, tolerance_m=1e-9):
    """Assert equal images and intrinsics, and positions within `tolerance_m`."""
    rotation_tolerance = max(tolerance_m / 100, 1e-9)
    for view, expected_view in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(view.image, expected_view.image)
        np.testing.assert_allclose(view.position, expected_view.position, rtol=0, atol=tolerance_m)
        np.testing.assert_allclose(
            view.pose[:3, :3], expected_view.pose[:3, :3], rtol=0, atol=rotation_tolerance
        )
        np.testing.assert_allclose(view.camera.matrix, expected_view.camera.matrix)


def add_pose_noise(flight, position_sigma_m, angle_sigma_deg):
    """Return the flight with seeded Gaussian noise on each axis of each pose."""
    rng = np.random.default_rng(0)

    def perturb_pose(pose):
        rotation = Rotation.from_rotvec(rng.normal(0, angle_sigma_deg, 3), degrees=True)
        position = pose[:3, 3] + rng.normal(0, position_sigma_m, 3)
        return create_pose(rotation.as_matrix() @ pose[:3, :3], position)

    return Flight([replace(view, pose=perturb_pose(view.pose)) for view in flight])


def align_flight(flight, reference):
    """Apply the similarity transform that best fits the positions and axes of `reference`."""

    def stack_camera_axes(views):
        return np.vstack([AXIS_LENGTH_M * view.pose[:3, :3].T for view in views])

    source_center = flight.positions.mean(axis=0)
    target_center = reference.positions.mean(axis=0)
    source = flight.positions - source_center
    target = reference.positions - target_center
    scale = np.linalg.norm(target) / np.linalg.norm(source)
    rotation = Rotation.align_vectors(
        [*target, *stack_camera_axes(reference)], [*source * scale, *stack_camera_axes(flight)]
    )[0].as_matrix()
    translation = target_center - rotation @ source_center * scale
    return flight.scale_positions(scale).apply_transform(create_pose(rotation, translation))


def write_aos_directory(flight, directory):
    """Write the flight as AOS does: numbers as strings, and .tiff names for .png files."""
    (directory / "images").mkdir(parents=True)
    entries = []
    for view in flight:
        (directory / "images" / view.name).write_bytes(encode_png(view.image))
        matrix = np.linalg.inv(view.pose)[:3].astype(str).tolist()
        entries.append({"imagefile": view.name.replace(".png", ".tiff"), "M3x4": matrix})
    (directory / "poses.json").write_text(json.dumps({"images": entries}))
    return directory
