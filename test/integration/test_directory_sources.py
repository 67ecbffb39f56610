"""Reading of COLMAP, OpenSfM, AOS and thesis directories."""

import shutil
from dataclasses import replace

import numpy as np
import pycolmap
import pytest
from scipy.spatial.transform import Rotation

from deep_forest_core.camera import NADIR_ROTATION, create_pose
from deep_forest_core.errors import DeepForestError, InputError, OptionError
from deep_forest_core.flight import Flight, View
from deep_forest_core.frames import Z_FLIP
from deep_forest_infer import read_flight
from deep_forest_sim.forest.layout import SceneLayout
from support import bags, directories
from support.cli import run_cli
from support.directories import assert_poses_close
from support.flights import assert_flights_equal, write_aos_directory
from support.scenes import create_scene_config

UNALIGNED_MODEL_SCALE = 0.07


@pytest.fixture
def scene_copy(scene_directory, tmp_path):
    return shutil.copytree(scene_directory, tmp_path / "forêt 1")


@pytest.fixture
def unaligned_model_directory(flight, tmp_path):
    """A COLMAP model with an arbitrary rotation and scale, whose photos have GPS tags."""
    rotation = Rotation.from_euler("xyz", (140, 25, 70), degrees=True).as_matrix()
    model = flight.scale_positions(UNALIGNED_MODEL_SCALE)
    directories.write_colmap_model(
        model.apply_transform(create_pose(rotation, (1, 2, 3))), tmp_path
    )
    for view in flight:
        path = (tmp_path / "images" / view.name).with_suffix(".jpg")
        directories.write_photo(path, view.image, view.position)
    return tmp_path


def test_scene_flight_has_poses_and_camera_of_its_config(flight):
    scene_config = create_scene_config(900, grid=5, resolution=256)
    expected_poses = SceneLayout.from_config(scene_config).poses
    np.testing.assert_allclose([view.pose for view in flight], expected_poses, atol=1e-9)
    assert flight.views[0].camera == scene_config.survey.camera


def test_scene_files_follow_colmap_conventions(scene_directory):
    principal_point = (scene_directory / "sparse/0/cameras.txt").read_text().split()[-2:]
    assert principal_point == ["128.0", "128.0"]
    fields = (scene_directory / "sparse/0/images.txt").read_text().split()
    np.testing.assert_allclose(np.abs(np.array(fields[1:5], float)), [0, 1, 0, 0], atol=1e-12)
    assert np.array(fields[5:8], float) == pytest.approx([6, -6, 35])


TEXT_EDITS = {
    "windows": lambda text: f"\ufeff# saved on Windows\n{text}".replace("\n", "\r\n"),
    "no_point_lines": lambda text: text.replace("\n\n", "\n"),
    "with_points": lambda text: text.replace("\n\n", "\n1.5 2.5 -1 3 4 7 5 6 8 1 2 -1\n"),
    "tabs_and_other_suffix": lambda text: text.replace(".png", ".JPG").replace(" ", "\t"),
}


@pytest.mark.parametrize("edit_text", TEXT_EDITS.values(), ids=TEXT_EDITS)
def test_colmap_source_reads_edited_text_model(scene_copy, flight, edit_text):
    path = scene_copy / "sparse/0/images.txt"
    path.write_bytes(edit_text(path.read_text()).encode())
    assert_flights_equal(read_flight(scene_copy), flight)


def write_binary_model(scene_directory, directory):
    shutil.copytree(scene_directory / "images", directory / "images")
    (directory / "sparse/0").mkdir(parents=True)
    pycolmap.Reconstruction(scene_directory / "sparse/0").write_binary(directory / "sparse/0")


def test_colmap_binary_model_equals_text_model(scene_directory, flight, tmp_path):
    write_binary_model(scene_directory, tmp_path)
    assert_flights_equal(read_flight(tmp_path), flight)


def test_colmap_source_reports_truncated_binary_model(scene_directory, tmp_path):
    write_binary_model(scene_directory, tmp_path)
    path = tmp_path / "sparse/0/images.bin"
    path.write_bytes(path.read_bytes()[:-50])
    with pytest.raises(InputError, match=r"images\.bin.*truncated"):
        read_flight(tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "expected_message"),
    [
        ("images/view_003.png", None, "no 'view_003.png'"),
        ("images/view_003.png", b"", "view_003.png: not a readable image"),
        ("sparse/0/images.txt", None, "has no poses"),
        ("sparse/0/images.txt", b"", "list no images"),
        ("sparse/0/images.txt", b"1 0 1 0 0 nan 0 0 1 view_000.png", "line 1: a pose needs"),
        ("sparse/0/images.txt", b"1 0 1 0 0 0 0 0 2 view_000.png", "camera 2 is not in"),
        ("sparse/0/images.txt", b"1 1 0 0 0 0 0 0 1 view_000.png", "--scale"),
        ("sparse/0/cameras.txt", b"1 FOV 256 256 270 270 128 128 0.1", "image_undistorter"),
        ("sparse/0/cameras.txt", b"1 PINHOLE 256 256 270 128", "takes 4 parameters"),
        ("sparse/0/images.bin", b"", "cameras.bin"),
        ("sparse/0/cameras.txt", b"1 PINHOLE 512 512 549 549 256 256", "512 × 512"),
    ],
)
def test_read_flight_names_cause_when_scene_file_is_invalid(
    scene_copy, name, content, expected_message
):
    (scene_copy / name).unlink(missing_ok=True)
    if content is not None:
        (scene_copy / name).write_bytes(content)
    with pytest.raises((DeepForestError, OSError), match=expected_message):
        read_flight(scene_copy)


def test_unaligned_model_is_georeferenced_by_gps_tags(unaligned_model_directory, flight):
    expected = flight.apply_transform(bags.compute_home_to_utm())
    assert_poses_close(read_flight(unaligned_model_directory), expected)


def test_unaligned_model_requires_scale_when_local(unaligned_model_directory):
    with pytest.raises(OptionError, match="--scale"):
        read_flight(unaligned_model_directory, local=True)


def test_unaligned_model_is_rotated_to_z_up_with_scale(unaligned_model_directory, flight):
    actual = read_flight(unaligned_model_directory, scale=1 / UNALIGNED_MODEL_SCALE)
    np.testing.assert_allclose([view.pose[2, 2] for view in actual], -1)
    first_view_alignment = flight.views[0].pose @ np.linalg.inv(actual.views[0].pose)
    assert_poses_close(actual.apply_transform(first_view_alignment), flight)


@pytest.mark.parametrize("subdirectory", ["", "opensfm"])
@pytest.mark.parametrize("has_utm_offset", [False, True])
def test_opensfm_reconstruction_is_georeferenced(
    scene_directory, flight, tmp_path, has_utm_offset, subdirectory
):
    shutil.copytree(scene_directory / "images", tmp_path / "images")
    expected = flight.apply_transform(bags.compute_home_to_utm())
    stored_flight = flight
    if has_utm_offset:
        (tmp_path / "odm_georeferencing").mkdir()
        (tmp_path / "odm_georeferencing/coords.txt").write_text("WGS84 UTM 33N\n449000 5353000\n")
        stored_flight = expected.apply_transform(create_pose(np.eye(3), (-449_000, -5_353_000, 0)))
    directories.write_opensfm_reconstruction(stored_flight, tmp_path)
    actual = read_flight(tmp_path / subdirectory)
    assert actual.frame.crs == bags.HOME_CRS
    assert_flights_equal(actual, expected, 0.01)


def test_aos_source_requires_fov_and_scale(flight, tmp_path):
    with pytest.raises(OptionError, match=r"--fov DEG.*--scale"):
        read_flight(write_aos_directory(flight, tmp_path))


def test_aos_poses_with_z_down_are_flipped_and_scaled(flight, tmp_path):
    directory = write_aos_directory(flight.scale_positions(0.5).apply_transform(Z_FLIP), tmp_path)
    actual = read_flight(directory, fov=50, scale=2)
    assert actual.frame.is_z_flipped
    assert_flights_equal(actual, flight)


def test_altitude_determines_scale(flight, tmp_path):
    directory = write_aos_directory(flight.scale_positions(0.013), tmp_path)
    actual = read_flight(directory, fov=50, altitude=35)
    np.testing.assert_allclose(actual.positions, flight.positions, rtol=0.02, atol=1e-6)


def test_aos_source_merges_one_pose_file_per_band(flight, tmp_path):
    for band_index, band_name in enumerate(("RED", "GRE")):
        views = [
            View(view.name, view.image[..., band_index], view.camera, view.pose)
            for view in flight.views[:5]
        ]
        write_aos_directory(Flight(views), tmp_path / band_name)
        (tmp_path / band_name / "poses.json").rename(tmp_path / f"poses_{band_name}.json")
    actual = read_flight(tmp_path, fov=50, scale=1)
    assert actual.views[0].bands == ("red", "green")
    assert np.abs(actual.views[3].image - flight.views[3].image[..., :2].astype(int)).mean() < 1


@pytest.mark.parametrize(
    ("quarter_turn_count", "expected_up_xy"), [(0, (0, 1)), (1, (1, 0)), (2, (0, -1))]
)
def test_thesis_source_estimates_yaw_from_images(
    flight, tmp_path, quarter_turn_count, expected_up_xy
):
    directories.write_thesis_scene(flight, tmp_path, quarter_turn_count)
    actual = read_flight(tmp_path)
    np.testing.assert_allclose(actual.positions, flight.positions, atol=1e-9)
    np.testing.assert_allclose(-actual.views[0].pose[:2, 1], expected_up_xy, atol=1e-9)


def test_inspect_summary_fits_24_lines(scene_directory):
    result = run_cli("inspect", scene_directory)
    assert result.returncode == 0
    assert len(result.stdout.splitlines()) <= 24
    for label in ("Views:", "Tilt:", "Overlap:", "Pose error:"):
        assert label in result.stdout


def test_inspect_fails_with_cause_when_camera_is_stationary(flight, tmp_path):
    pose = create_pose(NADIR_ROTATION, (0, 0, 0))
    write_aos_directory(Flight([replace(view, pose=pose) for view in flight]), tmp_path)
    result = run_cli("inspect", tmp_path, "--fov", 50, "--scale", 1)
    assert "24: hovering" in result.stdout
    assert result.returncode == 1
    assert "for parallax" in result.stderr
