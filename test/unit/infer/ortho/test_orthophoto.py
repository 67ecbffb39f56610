"""A flight over a striped ground, part of which an opaque horizontal crown hides."""

from dataclasses import replace

import numpy as np
import pytest
import rasterio

from deep_forest_core.camera import NADIR_ROTATION, Camera, create_pose
from deep_forest_core.errors import (
    InputError,
    InsufficientCoverageError,
    LimitExceededError,
    OptionError,
)
from deep_forest_core.flight import Flight, View
from deep_forest_core.frames import WorldFrame
from deep_forest_core.grid import MetricGrid
from deep_forest_core.io.geotiff import RasterGrid
from deep_forest_core.volume.dense import Volume
from deep_forest_core.volume.tiled import TiledVolume
from deep_forest_infer.ortho import renderer, workflow
from deep_forest_infer.ortho.colors import read_ortho_rgba
from deep_forest_infer.ortho.geometry import SceneGeometry
from deep_forest_infer.ortho.poses import calibrate_like_volume, select_read_options
from deep_forest_infer.ortho.preview import render_ortho_preview
from deep_forest_infer.ortho.workflow import write_orthophoto

CRS = "EPSG:32633"
ORIGIN = np.array([450_000.0, 5_353_000.0, 400.0])
ALTITUDE_M = 30
CROWN_HEIGHT_M = 10.125
CROWN_COLOR = (20, 200, 30)
CAMERA = Camera.from_fov(128, 128, 60)


def is_in_crown(x, y):
    return (x > 4) & (x < 7) & (y > 8) & (y < 12)


def compute_ground_color(x, y):
    return np.dstack([150 + 60 * np.sin(x), 60 + 0 * x, 120 + 60 * np.cos(0.7 * y)])


def render_view(x, y):
    rows, columns = np.indices((CAMERA.height, CAMERA.width))
    slopes = (columns - CAMERA.cx) / CAMERA.fx, (CAMERA.cy - rows) / CAMERA.fy
    image = compute_ground_color(x + ALTITUDE_M * slopes[0], y + ALTITUDE_M * slopes[1])
    depth_m = ALTITUDE_M - CROWN_HEIGHT_M
    image[is_in_crown(x + depth_m * slopes[0], y + depth_m * slopes[1])] = CROWN_COLOR
    pose = create_pose(NADIR_ROTATION, np.add(ORIGIN, (x, y, ALTITUDE_M)))
    return View(f"{x}_{y}", image.round().astype(np.uint8), CAMERA, pose)


@pytest.fixture(scope="module")
def flight():
    views = [render_view(x, y) for x in (-2, 8, 18) for y in (-2, 8, 18)]
    return Flight(views, WorldFrame(CRS), pose_error_deg=0.0)


@pytest.fixture(scope="module")
def volume():
    grid = MetricGrid(tuple(ORIGIN), (48, 64, 64))
    crown_mask = is_in_crown(grid.x - ORIGIN[0], grid.y[:, None] - ORIGIN[1])
    occupancy = np.zeros(grid.shape, np.float32)
    occupancy[33:41, crown_mask] = 1
    return Volume(
        grid,
        occupancy,
        np.full(grid.shape, 9, np.uint16),
        {"crs": CRS, "model": "unet"},
        plant_area_density=7 * occupancy,
        ground=np.full(grid.shape[1:], ORIGIN[2], np.float32),
        canopy_height=crown_mask * np.float32(CROWN_HEIGHT_M),
    )


def write_and_read(flight, volume, path, **options):
    """Return the (row, column, band) values, and the x and y of the pixels from `ORIGIN`."""
    write_orthophoto(flight, volume, path, **{"resolution": 0.125} | options)
    with rasterio.open(path) as dataset:
        x, y = np.reshape(dataset.xy(*np.indices(dataset.shape)), (2, *dataset.shape))
        return np.moveaxis(dataset.read(), 0, -1), x - ORIGIN[0], y - ORIGIN[1]


def test_canopy_orthophoto_shows_the_crown_once_and_in_position(flight, volume, tmp_path):
    values, x, y = write_and_read(flight, volume, tmp_path / "ortho.tif")
    errors = np.abs(values[..., :3] - compute_ground_color(x, y)).max(axis=2)
    # The nearest view sees the crown in front of this ground, up to 2 m to its west.
    is_clear = (x < 3.5) | (x > 7.5) | (y < 7.5) | (y > 12.5)
    assert errors[is_clear].mean() < 1.5
    assert (errors[is_clear] > 30).mean() < 0.002
    assert (values[(abs(x - 5.5) < 1) & (abs(y - 10) < 1.5)] == (*CROWN_COLOR, 255)).all()
    with rasterio.open(tmp_path / "ortho.tif") as dataset:
        assert dataset.crs.to_string() == CRS
        assert dataset.tags(ns="IMAGE_STRUCTURE")["LAYOUT"] == "COG"
        assert [item.name for item in dataset.colorinterp] == ["red", "green", "blue", "alpha"]
        assert (dataset.tags()["model"], dataset.tags()["surface"]) == ("unet", "canopy")


def test_floor_orthophoto_shows_the_ground_below_the_crown(flight, volume, tmp_path):
    values, x, y = write_and_read(flight, volume, tmp_path / "floor.tif", below=1)
    errors = np.abs(values[..., :3] - compute_ground_color(x, y))
    assert errors[is_in_crown(x, y)].mean() < 2
    observed_shares = values[..., 3] / 255
    assert observed_shares[is_in_crown(x, y)].mean() < 0.95 < observed_shares[96, 96]


@pytest.mark.parametrize("below", [None, 0])
def test_orthophoto_does_not_depend_on_the_window_size(
    flight, volume, tmp_path, monkeypatch, below
):
    expected, *_ = write_and_read(flight, volume, tmp_path / "a.tif", below=below)
    monkeypatch.setattr(renderer, "MAX_WINDOW_SIZE_PX", 64)
    actual, *_ = write_and_read(flight, volume, tmp_path / "a.tif", below=below)
    assert np.abs(actual[..., :3].astype(int) - expected[..., :3]).mean() < 0.1


@pytest.mark.parametrize(("band_count", "dtype"), [(1, np.uint16), (5, np.uint16), (2, np.float32)])
def test_orthophoto_keeps_every_band_and_its_type(flight, volume, tmp_path, band_count, dtype):
    expected = (np.arange(1, band_count + 1) * (1000 if dtype is np.uint16 else 0.125)).astype(
        dtype
    )
    image = np.tile(expected, (CAMERA.height, CAMERA.width, 1))
    flight = replace(flight, views=[replace(view, image=image, bands=()) for view in flight])
    for below in (None, 0):
        values, *_ = write_and_read(flight, volume, tmp_path / "a.tif", below=below, resolution=1)
        assert values.dtype == dtype
        np.testing.assert_allclose(values[3, 3, :band_count], expected, 1e-4)
    grid = RasterGrid.from_columns(volume.grid)
    assert read_ortho_rgba(tmp_path / "a.tif", grid, CRS)[..., 3].all()


def test_orthophoto_is_transparent_where_nothing_was_mapped(flight, volume, tmp_path):
    views, canopy_height = volume.views.copy(), volume.canopy_height.copy()
    views[..., 48:], canopy_height[:, 40:] = 0, np.nan
    volume = replace(volume, views=views, canopy_height=canopy_height)
    values, x, _ = write_and_read(flight, volume, tmp_path / "ortho.tif")
    np.testing.assert_array_equal(values[..., 3] > 0, x < 12)


def test_preview_and_file_reader_agree_and_are_north_up(flight, volume, tmp_path):
    tiles = TiledVolume(volume.grid, volume.attributes, lambda: [volume])
    preview = render_ortho_preview(flight, SceneGeometry.from_volume(tiles), max_size_px=32)
    write_orthophoto(flight, volume, tmp_path / "ortho.tif")
    colors = read_ortho_rgba(tmp_path / "ortho.tif", RasterGrid.from_columns(volume.grid, 0.5), CRS)
    assert preview[12, 11].tolist() == colors[12, 11].tolist() == [*CROWN_COLOR, 255]
    assert np.median(np.abs(preview.astype(int) - colors)) <= 1


def test_write_orthophoto_rejects_bad_input_and_writes_nothing(
    flight, volume, tmp_path, monkeypatch
):
    path = tmp_path / "ortho.tif"
    with pytest.raises(OptionError, match="below must be between 0 and 100 m"):
        write_orthophoto(flight, volume, path, below=-1)
    with pytest.raises(OptionError, match=r"got ortho\.png"):
        write_orthophoto(flight, volume, path.with_suffix(".png"))
    with pytest.raises(InputError, match="the flight has the CRS none"):
        write_orthophoto(replace(flight, frame=WorldFrame()), volume, path)
    distant_flight = flight.apply_transform(create_pose(np.eye(3), (500, 0, 0)))
    for below in (None, 0):
        with pytest.raises(InsufficientCoverageError, match="no view"):
            write_orthophoto(distant_flight, volume, path, below=below)
    monkeypatch.setattr(workflow, "MAX_PIXEL_COUNT", 100)
    with pytest.raises(LimitExceededError, match="256 pixels"):
        write_orthophoto(flight, volume, path, resolution=1)
    assert not list(tmp_path.iterdir())


def test_calibrate_like_volume_warns_of_other_poses(flight, caplog):
    calibrate_like_volume(flight, {"crs": CRS, "pose_error": 0.0})
    assert not caplog.text
    calibrate_like_volume(flight, {"crs": CRS, "pose_error": 0.3})
    assert "pose_error is 0 instead of 0.3" in caplog.text


def test_select_read_options_restores_the_stored_options():
    attributes = {"fov": np.float64(50), "scale": 2.0, "local": "True", "topics": "{'image': '/a'}"}
    options = select_read_options(attributes | {"model": "unet"}, {"altitude": 30.0})
    assert (options.fov, options.scale, options.altitude, options.local) == (50, None, 30, True)
    assert list(options.topics.values()) == ["/a"]
