"""Compares flights over one stand with and without leaves."""

import csv
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import xarray as xr

from deep_forest_core.grid import MetricGrid
from deep_forest_core.volume.dense import Volume
from deep_forest_sim.config.scene import SceneConfig
from deep_forest_sim.dataset.writer import generate_dataset
from support.browser import open_page
from support.cli import run_cli

pytestmark = pytest.mark.xdist_group("compare_seasons")


class Comparison(NamedTuple):
    scene_directories: list[Path]
    output_directory: Path
    stdout: str
    dataset: xr.Dataset
    gain_m3: np.ndarray
    loss_m3: np.ndarray


@pytest.fixture(scope="module")
def comparison(tmp_path_factory):
    directory = tmp_path_factory.mktemp("seasons")
    survey = {"grid": 6, "resolution": 320, "slabs": 1}
    scene_directories = []
    for season, name in (("leaf-on", "summer"), ("leaf-off", "<b>winter")):
        scene_config = SceneConfig(seed=903, trees=100, season=season, survey=survey)
        scene_directories += generate_dataset([scene_config], directory / name)
    stdout = run_cli("compare", *scene_directories, "-o", directory).stdout
    rows = list(csv.DictReader((directory / "comparison.csv").read_text().splitlines()))
    return Comparison(
        scene_directories,
        directory,
        stdout,
        xr.load_dataset(directory / "comparison.nc"),
        gain_m3=np.array([float(row["gain_m3"]) for row in rows]),
        loss_m3=np.array([float(row["loss_m3"]) for row in rows]),
    )


def test_compare_applies_no_shift_to_aligned_flights(comparison):
    assert "Shifted" not in comparison.stdout
    assert not comparison.dataset["shift"].values.any()


def test_netcdf_names_flights_by_relative_path(comparison):
    expected = ["summer/scene_0903", "<b>winter/scene_0903"]
    assert comparison.dataset.flight.values.tolist() == expected


def test_netcdf_loss_equals_csv_loss(comparison):
    loss_m3 = (comparison.dataset.change[0].values == -1).sum() * 0.25**3
    assert loss_m3 == pytest.approx(comparison.loss_m3.sum(), 1e-4)


def test_loss_matches_true_leaf_fall(comparison):
    codes = comparison.dataset.change[0].values
    origin = tuple(float(comparison.dataset[axis][0]) - 0.125 for axis in "xyz")
    grid = MetricGrid(origin, codes.shape)
    summer, winter = (
        Volume.load(directory / "labels.nc").resample_to_grid(grid).occupancy > 0.5
        for directory in comparison.scene_directories
    )
    true_loss = summer & ~winter & ~np.isnan(codes)
    true_peak_height_m = grid.heights[true_loss.sum(axis=(1, 2)).argmax()]

    assert comparison.loss_m3.sum() > 5 * comparison.gain_m3.sum()
    assert true_loss[codes == -1].mean() > 4 * true_loss[codes == 0].mean()
    assert comparison.loss_m3.argmax() + 0.5 == pytest.approx(true_peak_height_m, abs=2.5)


@pytest.mark.chromium
def test_page_shows_loss_and_escaped_flight_name(comparison):
    with open_page(comparison.output_directory / "comparison.html") as page:
        assert f"{comparison.loss_m3.sum():,.0f} m³ lost" in page.inner_text("body")
        assert "<b>winter/scene_0903: canopy" in page.locator(".gtitle").nth(1).text_content()
