"""An interrupted `infer` continues from its checkpoints, and never from stale ones."""

from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest

from deep_forest_cli.commands.infer import CHECKPOINT_DIRECTORY_NAME
from deep_forest_core.io.checkpoints import CheckpointStore
from deep_forest_core.volume.dense import Volume
from deep_forest_infer import pipeline
from deep_forest_infer.model import tiling
from deep_forest_infer.options import MappingOptions
from deep_forest_infer.sources.bag.writer import write_bag
from deep_forest_infer.tasks.runner import TaskRunner
from support.cli import run_cli
from support.synthetic_flights import create_plane_flight

pytestmark = pytest.mark.xdist_group("resume")


@pytest.fixture(scope="module")
def plane_flight():
    return create_plane_flight(30, grid_size=5)


@pytest.fixture
def run_infer(plane_flight, tmp_path, monkeypatch):
    """Return a function that runs the command, and returns its result and its checkpoint count."""
    monkeypatch.setattr(tiling, "MAX_TILE_VOXELS", 300_000)
    write_bag(plane_flight, tmp_path / "flight.mcap")
    save_tree = CheckpointStore.save_tree

    def run_command(output_name, *options, max_checkpoint_count=None):
        keys = []

        def save_and_interrupt(store, key, *arguments):
            save_tree(store, key, *arguments)
            keys.append(key)
            if len(keys) == max_checkpoint_count:
                raise KeyboardInterrupt

        monkeypatch.setattr(CheckpointStore, "save_tree", save_and_interrupt)
        arguments = tmp_path / "flight.mcap", "-o", tmp_path / output_name, "--no-report", *options
        return run_cli("infer", *arguments), len(keys)

    return run_command


def test_interrupted_command_does_each_task_once_and_gives_same_volume(run_infer, tmp_path):
    _, total_count = run_infer("expected")
    assert total_count >= 6  # The poses, two batches of views, the terrain and two tiles.
    # The first run ends between the batches of views, and the second before the last tile.
    for count in (2, total_count - 3):
        assert run_infer("actual", max_checkpoint_count=count)[0].returncode == 130
    result, count = run_infer("actual")
    assert (result.returncode, count) == (0, 1)
    assert "Resuming from the checkpoints" in result.stderr
    assert [path.name for path in (tmp_path / "actual").iterdir()] == ["volume.nc"]
    actual, expected = (
        Volume.load(tmp_path / name / "volume.nc") for name in ("actual", "expected")
    )
    np.testing.assert_equal(actual.arrays, expected.arrays)
    np.testing.assert_equal(actual.attributes, expected.attributes)


def test_rejected_input_leaves_only_earlier_checkpoints(run_infer, tmp_path):
    run_infer("out", max_checkpoint_count=1)
    result, count = run_infer("out", "--bounds", 900, 900, 0, 901, 901, 1)
    assert result.returncode == 1
    assert count > 1
    assert len(list((tmp_path / "out" / CHECKPOINT_DIRECTORY_NAME).iterdir())) == 1


def test_poses_are_restored_only_for_same_flight_options_and_code(
    plane_flight, tmp_path, monkeypatch
):
    def resample_views(flight, *, refine):
        views = [replace(view, image=view.image[::-1].copy()) for view in flight]
        return replace(flight, views=views, is_refined=True)

    prepare_flight = Mock(side_effect=resample_views)
    monkeypatch.setattr(pipeline, "prepare_flight", prepare_flight)

    def validate_poses(flight, **options):
        runner = TaskRunner(checkpoints=CheckpointStore(tmp_path))
        mapping_pipeline = pipeline.MappingPipeline(MappingOptions(**options), runner=runner)
        mapping_pipeline.add_views(flight)
        return mapping_pipeline.validate_poses()

    expected, actual = validate_poses(plane_flight), validate_poses(plane_flight)
    assert prepare_flight.call_count == 1
    assert actual.is_refined
    np.testing.assert_equal([view.image for view in actual], [view.image for view in expected])

    *views, last_view = plane_flight
    image = last_view.image.copy()
    image[5, 5] = image[70, 70]
    validate_poses(replace(plane_flight, views=[*views, replace(last_view, image=image)]))
    validate_poses(plane_flight, refine=False)
    monkeypatch.setattr("deep_forest_infer.tasks.code_version.compute_source_digest", lambda: "new")
    validate_poses(plane_flight)
    assert prepare_flight.call_count == 4
