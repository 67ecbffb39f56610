import numpy as np
import pytest

from deep_forest_core.volume.tiled import TiledVolume
from deep_forest_infer.export.source import ExportSource
from deep_forest_infer.export.viewer import build_point_cloud
from support.cli import run_cli


@pytest.fixture(autouse=True)
def require_open3d():
    pytest.importorskip("open3d")


def test_point_cloud_holds_occupied_voxels_and_unknown_columns(volume, volume_file):
    source = ExportSource(TiledVolume.load(volume_file))
    points = np.asarray(build_point_cloud(source, 0.5).points) + volume.grid.origin
    expected_points = volume.get_occupied_points()[:, :3]
    np.testing.assert_allclose(points[: len(expected_points)], expected_points)
    assert len(points) == len(expected_points) + source.structure.unknown_mask.sum()


def test_view_reports_error_without_display(volume_file, monkeypatch):
    monkeypatch.delenv("DISPLAY", raising=False)
    monkeypatch.delenv("WAYLAND_DISPLAY", raising=False)
    assert "could not open a window" in run_cli("view", volume_file).stderr
