"""Training of the default model and its matching features."""

import itertools
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest
import torch

from deep_forest_cli.main import run_command
from deep_forest_core.errors import ModelError, OptionError
from deep_forest_infer import infer
from deep_forest_infer.model.registry import load_model
from deep_forest_infer.nn.devices import select_device
from deep_forest_infer.training import occupancy, time_budget, trainer
from deep_forest_infer.training.task import UNOBSERVED_LABEL
from deep_forest_infer.training.tasks import unet
from deep_forest_infer.training.tasks.unet_samples import LABEL_CHANNEL, MAX_SAMPLE_VOXELS
from deep_forest_sim.config.presets import Preset
from deep_forest_sim.dataset.writer import generate_dataset
from support.cli import run_cli
from support.training import generate_small_scenes, read_logged_values

pytestmark = pytest.mark.xdist_group("unet_training")

STEP_COUNT = 40
CHECKPOINT_INTERVAL_STEPS = 5


class TrainingRun(NamedTuple):
    output_directory: Path
    weights_path: Path
    losses: list[float]


@pytest.fixture(scope="module", autouse=True)
def _reduce_training_cost():
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(unet, "VOXEL_CROP_SHAPE", (32, 16, 16))
        monkeypatch.setattr(unet, "CELL_CROP_SHAPE", (32, 8, 8))
        monkeypatch.setattr(trainer, "CHECKPOINT_INTERVAL_STEPS", CHECKPOINT_INTERVAL_STEPS)
        yield


@pytest.fixture(scope="module")
def task():
    return unet.UNetTask.from_model(load_model())


@pytest.fixture(scope="module")
def complete_run(task, scene_directory, tmp_path_factory):
    return train_with_recorded_losses(task, scene_directory, tmp_path_factory.mktemp("complete"))


def train_with_recorded_losses(task, scene_directory, output_directory, *, interrupt_after=None):
    losses = []
    compute_total_loss = occupancy.compute_total_loss

    def record_loss(result):
        if len(losses) == interrupt_after:
            raise KeyboardInterrupt
        loss = compute_total_loss(result)
        losses.append(loss.item())
        return loss

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(occupancy, "compute_total_loss", record_loss)
        weights_path = occupancy.train_occupancy_model(
            task, [scene_directory], output_directory, STEP_COUNT
        )
    return TrainingRun(output_directory, weights_path, losses)


def test_training_reduces_loss(complete_run, task, scene_directory):
    samples = occupancy.cache_task_samples(
        task, [scene_directory], [], complete_run.output_directory
    )
    # Both networks get the same batches, because the loss differs greatly between crops.
    rng = np.random.default_rng(1)
    batches = [task.sample_batch(samples.training, rng) for _ in range(20)]
    torch.manual_seed(0)
    initial_network = task.create_network().to(select_device())

    @torch.no_grad()
    def sum_losses(network):
        results = (occupancy.run_forward_pass(task, network, batch) for batch in batches)
        return sum(map(occupancy.compute_total_loss, results))

    trained_network = load_model(complete_run.weights_path).network
    assert sum_losses(trained_network) < 0.9 * sum_losses(initial_network)


def test_training_logs_mean_loss_of_each_checkpoint_interval(complete_run):
    expected = np.mean(complete_run.losses[-CHECKPOINT_INTERVAL_STEPS:])
    assert read_logged_values(complete_run.output_directory, "loss")[-1] == pytest.approx(expected)


def test_training_resumes_to_same_weights(complete_run, task, scene_directory, tmp_path):
    (tmp_path / "samples").symlink_to(complete_run.output_directory / "samples")
    with pytest.raises(KeyboardInterrupt):
        train_with_recorded_losses(task, scene_directory, tmp_path, interrupt_after=7)

    resumed_run = train_with_recorded_losses(task, scene_directory, tmp_path)

    assert len(resumed_run.losses) == STEP_COUNT - CHECKPOINT_INTERVAL_STEPS
    torch.testing.assert_close(
        load_model(resumed_run.weights_path).network.state_dict(),
        load_model(complete_run.weights_path).network.state_dict(),
    )


def test_training_rejects_checkpoint_with_other_step_count(complete_run, task, scene_directory):
    with pytest.raises(OptionError, match="other scenes, steps or settings"):
        occupancy.train_occupancy_model(
            task, [scene_directory], complete_run.output_directory, STEP_COUNT + 1
        )


def test_train_command_trains_features_and_writes_usable_model(scene_directory, flight, tmp_path):
    result = run_cli("train", scene_directory, "-o", tmp_path, "--steps", 24)
    assert result.returncode == 0, result.stderr
    feature_losses = read_logged_values(tmp_path / "features", "loss")
    assert feature_losses[-1] < feature_losses[0]
    volume = infer(flight, model=tmp_path / "weights.safetensors", bounds=(-4, -4, 0, 4, 4, 8))
    assert np.isfinite(volume.plant_area_density).all()


def test_train_command_with_minutes_skips_invalid_scene_and_resumes(
    tmp_path, tmp_path_factory, monkeypatch, capsys
):
    scene_directory, _ = generate_small_scenes(tmp_path_factory)
    invalid_scene = tmp_path / "without_images"
    invalid_scene.mkdir()
    description = (scene_directory / "scene.yaml").read_text()
    (invalid_scene / "scene.yaml").write_text(description.replace("seed: 5", "seed: 6"))
    # The clock advances by 10 s with each forward pass, of which the first is the dummy step.
    clock = SimpleNamespace(now_s=0, monotonic=lambda: clock.now_s)
    monkeypatch.setattr(time_budget, "time", clock)
    compute_total_loss = occupancy.compute_total_loss
    pass_numbers = itertools.count(1)

    def advance_clock(result):
        if next(pass_numbers) == 4:
            raise KeyboardInterrupt
        clock.now_s += 10
        return compute_total_loss(result)

    monkeypatch.setattr(occupancy, "compute_total_loss", advance_clock)
    options = ["--minutes", "1.5", "--batch", "2", "--initial-weights", "unet"]
    arguments = ["train", str(scene_directory), str(invalid_scene), "-o", str(tmp_path / "run")]
    weights_path = tmp_path / "run/weights.safetensors"
    initial_card = load_model().card

    assert run_command([*arguments, *options]) == 130
    assert f"Skipped scene {invalid_scene}" in capsys.readouterr().err
    assert load_model(weights_path).card["steps"] == initial_card["steps"] + 2

    assert run_command([*arguments, *options]) == 0
    card = load_model(weights_path).card
    assert card["steps"] == initial_card["steps"] + 7
    assert card["batch"] == 2
    scene_ids = set(zip(card["seeds"], card["presets"], strict=True))
    initial_ids = zip(initial_card["seeds"], initial_card["presets"], strict=True)
    assert scene_ids == {(5, "thesis"), *initial_ids}


def test_train_command_rejects_missing_scans_before_generating_scenes(tmp_path):
    result = run_cli("train", "--seeds", 1, "-o", tmp_path, "--scans", tmp_path / "missing")
    assert "directory not found" in result.stderr
    assert not (tmp_path / "scenes").exists()


def test_train_command_rejects_thesis_weights_before_generating_scenes(tmp_path):
    result = run_cli("train", "--seeds", 1, "-o", tmp_path, "--initial-weights", "v1")
    assert "'v1' have a different architecture" in result.stderr
    assert not (tmp_path / "scenes").exists()


def test_voxel_sample_stays_within_labels_of_woodland(task, tmp_path):
    scene_config = Preset.load("varied").sample_config(
        3,
        species={"oak": 1},
        woodland={"height": 20, "slope": 20},
        survey={"grid": 3, "resolution": 128, "fov": 80, "clearance": 30, "tilt": 15, "slabs": 1},
    )
    [scene_directory] = generate_dataset([scene_config], tmp_path)
    labels = task.build_sample(scene_directory, 3, unet.SampleVariant.VOXELS)[..., LABEL_CHANNEL]
    assert labels.size <= MAX_SAMPLE_VOXELS
    assert max(labels.shape[1:]) <= 52 * 4 + 1
    assert set(np.unique(labels)) == {0, 1, UNOBSERVED_LABEL}


def test_load_model_rejects_pickled_checkpoint(tmp_path):
    torch.save({"weight": torch.zeros(1)}, tmp_path / "model.pt")
    with pytest.raises(ModelError, match="no usable weights"):
        load_model(tmp_path / "model.pt")
