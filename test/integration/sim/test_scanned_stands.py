"""Presets that plant lidar scans."""

import shutil

import numpy as np
import pytest

from deep_forest_core.errors import DeepForestError, InputError
from deep_forest_sim.config.presets import Preset
from deep_forest_sim.config.scans import resolve_scans
from deep_forest_sim.config.species import read_bundled_species
from deep_forest_sim.dataset.writer import read_scene_config
from deep_forest_sim.forest.generator import generate_stand
from deep_forest_sim.forest.scanned_trees import build_scanned_tree_mesh
from deep_forest_sim.scans.segmentation import read_scanned_trees
from support.cli import run_cli
from support.scans import sample_tree_points, write_scan

SMALL_SCENE = """
species: {oak: 1}
woodland: {plant_area_index: 1, understorey: 0, gaps: 0, dead: 0, slope: 15}
survey: {grid: 1, resolution: 64, clearance: 8, slabs: 2}
"""


@pytest.fixture
def write_preset(tmp_path):
    """Write two scans and other files, and return a function that writes a preset beside them."""
    write_scan(tmp_path / "scans/short.LAZ", sample_tree_points(8))
    write_scan(tmp_path / "scans/north/tall.las", sample_tree_points(14))
    (tmp_path / "scans/LICENSE").write_text("MIT")
    (tmp_path / "scans/._short.laz").write_text("macOS metadata")

    def write_file(trees="{scans: scans}"):
        path = tmp_path / "forest.yaml"
        path.write_text(f"trees: {trees}{SMALL_SCENE}")
        return path

    return write_file


@pytest.mark.parametrize(
    ("trees", "expected_names"),
    [
        ("{scans: scans}", ["north/tall.las", "short.LAZ"]),
        ("{scans: scans, include: tall.las}", ["north/tall.las"]),
        ("{scans: scans, exclude: [north/*]}", ["short.LAZ"]),
        ("{one_of: [5, {scans: scans/north}], weights: [0, 1]}", ["tall.las"]),
    ],
)
def test_preset_selects_scans_relative_to_its_file(write_preset, trees, expected_names):
    assert list(Preset.load(write_preset(trees)).sample_config(1).trees.files) == expected_names


@pytest.mark.parametrize(
    ("trees", "message"),
    [
        ("{scans: missing}", "directory not found"),
        ("{scans: [1, 2]}", "invalid value for scans: expected the path of a directory"),
        ("{scans: scans, count: 3}", "unknown key count; valid keys are scans, include, exclude"),
        ("{scans: scans, exclude: tal.las}", "the pattern 'tal.las' matches no scan"),
        ("{scans: scans, exclude: '*'}", "select no scan"),
        ("401", "invalid value for trees: expected an integer from 0 to 400"),
        ("scans", "invalid value for trees: .* or {scans: DIRECTORY}"),
    ],
)
def test_preset_is_rejected_with_invalid_trees(write_preset, trees, message):
    with pytest.raises(DeepForestError, match=message):
        Preset.load(write_preset(trees))


def test_stand_has_scanned_heights_and_requested_plant_area(write_preset):
    scene_config = Preset.load(write_preset()).sample_config(1)
    stand = generate_stand(scene_config)
    meshes = [stand.meshes[tree.mesh_index] for tree in stand.trees]
    scales = np.array([tree.scale for tree in stand.trees])
    heights = scales * [mesh.bounding_box[1, 2] for mesh in meshes]
    is_tall = heights > 11
    assert heights[is_tall].mean() == pytest.approx(14, rel=0.04)
    assert heights[~is_tall].mean() == pytest.approx(8, rel=0.04)
    assert heights.max() <= scene_config.canopy_height + 0.01
    ground_area = np.prod(np.ptp(stand.transforms[:, :2, 3], axis=0))
    plant_area = scales**2 @ [mesh.plant_area.sum() for mesh in meshes]
    assert plant_area / ground_area == pytest.approx(1, rel=0.2)


def test_scanned_leaf_area_is_independent_of_leaf_size(write_preset, tmp_path):
    scans = resolve_scans({"scans": "scans"}, tmp_path)
    (tree,) = read_scanned_trees(tmp_path / "scans/short.LAZ", scans.files["short.LAZ"].sha256)
    large, small = (
        build_scanned_tree_mesh(tree, read_bundled_species("oak"), size, np.random.default_rng(0))
        for size in (1, 0.25)
    )
    assert small.leaf_count == pytest.approx(16 * large.leaf_count, rel=0.01)
    assert small.plant_area.sum() == pytest.approx(large.plant_area.sum(), rel=0.05)


def test_airborne_scan_without_stem_points_is_given_a_stem(write_preset, tmp_path):
    points = sample_tree_points(12)
    crown = points[points[:, 2] > 9.5]
    classes = np.repeat([1, 2], len(crown))
    write_scan(tmp_path / "air/crown.laz", np.concatenate([crown, crown * (1, 1, 0)]), classes)
    scene_config = Preset.load(write_preset("{scans: air}")).sample_config(1, season="leaf-off")
    for mesh in generate_stand(scene_config).meshes:
        assert mesh.bounding_box[0, 2] <= 0
        assert mesh.bounding_box[1, 2] > 9


def test_stand_is_rejected_when_scan_changes_after_preset_is_loaded(write_preset, tmp_path):
    scene_config = Preset.load(write_preset()).sample_config(1)
    read_scanned_trees.cache_clear()  # A worker on another machine has no cached scans.
    write_scan(tmp_path / "scans/short.LAZ", sample_tree_points(9))
    with pytest.raises(InputError, match=r"short\.LAZ: the scan has changed"):
        generate_stand(scene_config)


def test_generate_notices_changed_scan_and_scene_opens_without_scans(write_preset, tmp_path):
    output_directory = tmp_path / "scenes"
    arguments = "generate", "-o", output_directory, "--seeds", 1, "--preset", write_preset()
    expected_config = Preset.load(write_preset()).sample_config(1)
    assert run_cli(*arguments).returncode == 0
    assert run_cli(*arguments).returncode == 0

    write_scan(tmp_path / "scans/short.LAZ", sample_tree_points(8, seed=1))
    result = run_cli(*arguments)
    assert result.returncode != 0
    assert "trees.files.short.LAZ.sha256" in result.stderr

    shutil.rmtree(tmp_path / "scans")
    (scene_directory,) = output_directory.glob("scene_*")
    assert read_scene_config(scene_directory) == expected_config
    assert run_cli("sheet", output_directory, "-o", tmp_path / "sheet.png").returncode == 0


def test_real_scans_are_split_into_trees_of_documented_heights(shared_data):
    directory = shared_data / "lidar"
    scans = resolve_scans({"scans": str(directory), "exclude": "pc_tree_buttress.laz"}, directory)
    for name, file in scans.files.items():
        trees = read_scanned_trees(directory / name, file.sha256)
        assert (len(trees) > 5) if name.startswith("treeiso") else (len(trees) == 1)
        assert all(17 < tree.height < 26 for tree in trees)
