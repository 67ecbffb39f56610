import cv2
import numpy as np
import pytest

from deep_forest_core.camera import NADIR_ROTATION, Camera, create_pose
from deep_forest_core.flight import Flight, View
from deep_forest_core.grid import MetricGrid
from deep_forest_core.volume.dense import Volume
from deep_forest_infer.report.focal_planes import render_focal_planes
from deep_forest_infer.report.plot import write_report
from deep_forest_infer.report.volume_preview import VolumePreview
from deep_forest_sim.render.embedded import EmbeddedRenderer
from support.plots import add_lake, create_plot_volume
from support.scenes import MARKER_POSITION, create_marker_stand


def test_focal_plane_shows_marker_at_its_position():
    camera = Camera.from_fov(256, 256, 50)
    renderer = EmbeddedRenderer(create_marker_stand())

    def render_view(x, y):
        pose = create_pose(NADIR_ROTATION, (x, y, 30))
        image = 255 * renderer.render_image(camera, pose)[..., :3]
        return View("", image.clip(0, 255).astype(np.uint8), camera, pose)

    flight = Flight([render_view(x, y) for x in (-4, 0, 4) for y in (-4, 0, 4)])
    marker_z = MARKER_POSITION[2]
    grid = MetricGrid.from_bounds((-6, -8, marker_z - 0.125, 10, 4, marker_z + 0.125))

    [plane] = render_focal_planes(flight, grid)

    image = cv2.imdecode(np.frombuffer(plane.jpeg_data, np.uint8), cv2.IMREAD_GRAYSCALE)
    row, column = np.argwhere(image > 200).mean(axis=0) + 0.5
    np.testing.assert_allclose((-6 + column * 0.04, 4 - row * 0.04), MARKER_POSITION[:2], atol=0.06)


@pytest.mark.parametrize("max_voxel_count", [10**5, 3000])
def test_volume_preview_is_independent_of_tiling(volume, max_voxel_count):
    untiled_preview = VolumePreview(volume.grid, max_voxel_count=max_voxel_count)
    untiled_preview.add_tile(volume)
    tiled_preview = VolumePreview(volume.grid, max_voxel_count=max_voxel_count)
    for _, tile_grid in volume.grid.iterate_tiles(7.25):
        tiled_preview.add_tile(volume.resample_to_grid(tile_grid))

    assert np.prod(untiled_preview.grid.shape) <= max_voxel_count
    assert untiled_preview.encode_codes() == tiled_preview.encode_codes()
    assert untiled_preview.grid.x[0] == pytest.approx(volume.grid.x[0])


@pytest.mark.parametrize("occupancy", [0, np.nan])
def test_write_report_accepts_empty_volume(tmp_path, flight, occupancy):
    grid = MetricGrid.from_bounds((500, 500, 0, 503, 502, 1))
    Volume(grid, np.full(grid.shape, occupancy), np.zeros(grid.shape)).save(tmp_path / "volume.nc")
    write_report(tmp_path / "volume.nc", tmp_path / "report.html", flight)
    assert "measured from its lowest layer" in (tmp_path / "report.html").read_text("utf-8")


@pytest.mark.parametrize("lake_row_count", [0, 15])
def test_report_warns_of_unknown_columns_and_draws_them(tmp_path, lake_row_count):
    add_lake(create_plot_volume(), lake_row_count).save(tmp_path / "volume.nc")
    write_report(tmp_path / "volume.nc", tmp_path / "report.html")
    html = (tmp_path / "report.html").read_text("utf-8")
    assert f"{100 - 5 * lake_row_count} % of the photographed 200 m² is known" in html
    assert ('<p class="warning"' in html) == bool(lake_row_count)
    assert html.count("%{y:.1f}: unknown") == (2 if lake_row_count else 0)
