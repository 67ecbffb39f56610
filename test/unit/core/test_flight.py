import numpy as np
import pytest

from deep_forest_core.camera import NADIR_ROTATION, Camera, create_pose
from deep_forest_core.errors import InputError, OptionError
from deep_forest_core.flight import Flight, View
from deep_forest_core.frames import LOCAL_FRAME, WorldFrame

CAMERA = Camera.from_fov(4, 4, 50)


def create_flight(rotation=NADIR_ROTATION):
    image = np.zeros((4, 4), np.uint8)
    return Flight(
        [
            View(f"images/{index}.png", image, CAMERA, create_pose(rotation, (index, 2, 30)))
            for index in range(3)
        ]
    )


@pytest.mark.parametrize(
    ("shape", "pose", "message"),
    [
        ((4, 5), np.eye(4), "5 × 4 px"),
        ((4, 4), create_pose(NADIR_ROTATION, (0, np.nan, 0)), "not finite"),
        ((4, 4), create_pose(-NADIR_ROTATION, (0, 0, 0)), "not a rotation"),
    ],
)
def test_view_error_names_view_and_cause(shape, pose, message):
    with pytest.raises(InputError, match=f"a.png: .*{message}"):
        View("a.png", np.zeros(shape, np.uint8), CAMERA, pose)


def test_view_masks_non_finite_pixels():
    image = np.ones((4, 4))
    image[1, 2] = np.nan
    view = View("a.tif", image, CAMERA, np.eye(4))
    np.testing.assert_array_equal(view.mask, np.isfinite(image))
    np.testing.assert_array_equal(view.image[..., 0], np.nan_to_num(image))


@pytest.mark.parametrize("name", ["images/1.png", "1.png", "1"])
def test_find_view_accepts_path_file_name_or_stem(name):
    assert create_flight().find_view(name).name == "images/1.png"


def test_find_view_rejects_unknown_name():
    with pytest.raises(OptionError, match="no single view is named '7'"):
        create_flight().find_view("7")


def test_convert_to_z_up_keeps_z_up_flight():
    flight = create_flight()
    assert flight.convert_to_z_up() is flight


def test_convert_to_z_up_flips_z_down_flight():
    flight = create_flight(np.eye(3)).convert_to_z_up()
    assert flight.frame.is_z_flipped
    assert flight.positions[1].tolist() == [1, -2, -30]


def test_frame_maps_flipped_georeferenced_flight_back_to_input():
    original = create_flight(np.eye(3))
    quarter_turn = np.array([[0.0, -1, 0], [1, 0, 0], [0, 0, 1]])
    georeference = WorldFrame("EPSG:32615", create_pose(quarter_turn, (576_400, 5_188_700, 160)))
    flight = original.convert_to_z_up().convert_to_frame(georeference)
    assert (flight.frame.crs, flight.frame.is_z_flipped) == ("EPSG:32615", True)
    np.testing.assert_allclose(
        flight.frame.transform_to_input(flight.positions), original.positions
    )


def test_local_georeference_is_nearest_whole_kilometre():
    georeference = WorldFrame("EPSG:32615", create_pose(np.eye(3), (576_400, 5_188_700, 160)))
    local = create_flight().convert_to_frame(georeference).create_local_georeference()
    assert local.input_to_world[:3, 3].tolist() == [576_000, 5_189_000, 0]


def test_local_georeference_is_identity_without_crs():
    assert create_flight().create_local_georeference() is LOCAL_FRAME
