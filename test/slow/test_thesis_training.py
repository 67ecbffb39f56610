"""Training of the thesis's networks, the hyperparameter search and the dataset split."""

from unittest.mock import Mock

import numpy as np
import pytest
import torch

from deep_forest_core.errors import OptionError
from deep_forest_infer import read_flight
from deep_forest_infer.model.registry import load_model
from deep_forest_infer.model.thesis.input import build_stack_for_grid
from deep_forest_infer.model.thesis.spec import ThesisModelSpec
from deep_forest_infer.training import occupancy, search
from deep_forest_infer.training.occupancy import train_occupancy_model
from deep_forest_infer.training.options import SearchOptions
from deep_forest_infer.training.scenes import SceneSplit
from deep_forest_infer.training.task import (
    UNOBSERVED_LABEL,
    IncompatibleWeightsError,
    compute_masked_bce,
)
from deep_forest_infer.training.tasks import thesis
from deep_forest_infer.training.tasks.unet import UNetTask
from deep_forest_sim.dataset.writer import generate_dataset
from support.cli import run_cli
from support.scenes import create_scene_config
from support.training import (
    generate_small_scenes,
    generate_test_split_scene,
    read_logged_values,
    reduce_training_cost,
)

pytestmark = pytest.mark.xdist_group("thesis_training")

V1_TASK = thesis.WindowTask.from_name("v1", batch_size=1)
# Layer 0 is nearly empty, and layer 274 lies in the crowns.
V4_LAYERS = (0, 274)
V4_TASK = thesis.ConeTask(ThesisModelSpec("v4", layers=V4_LAYERS))


@pytest.fixture(scope="module", autouse=True)
def _reduce_training_cost():
    with pytest.MonkeyPatch.context() as monkeypatch:
        reduce_training_cost(monkeypatch)
        yield


@pytest.fixture(scope="module")
def training_scene(tmp_path_factory):
    return generate_small_scenes(tmp_path_factory)[0]


@pytest.fixture(scope="module")
def validation_scene(tmp_path_factory):
    return generate_small_scenes(tmp_path_factory)[1]


@pytest.fixture(scope="module")
def test_split_scene(tmp_path_factory):
    return generate_test_split_scene(tmp_path_factory)


@pytest.fixture(scope="module")
def finetuned_v1_path(training_scene, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("v1")
    return train_occupancy_model(
        V1_TASK, [training_scene], output_directory, 1, initial_model=load_model("v1")
    )


@pytest.fixture(scope="module")
def v4_scenes(tmp_path_factory):
    scene_configs = [
        create_scene_config(seed, 200, grid=3, resolution=64, slabs=3).copy_with(reflectance=True)
        for seed in (5, 202)
    ]
    training_scene, validation_scene = generate_dataset(
        scene_configs, tmp_path_factory.mktemp("v4_scenes")
    )
    return SceneSplit([training_scene], [validation_scene])


@pytest.fixture(scope="module")
def v4_path(v4_scenes, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("v4")
    return train_occupancy_model(
        V4_TASK, v4_scenes.training, output_directory, 8, validation_scenes=v4_scenes.validation
    )


@pytest.fixture(scope="module")
def v4_validation_result(v4_path, v4_scenes):
    """The saved network's outputs on 128 cones of each layer of the validation scene."""
    samples = occupancy.cache_task_samples(V4_TASK, [], v4_scenes.validation, v4_path.parent)
    rng = np.random.default_rng(1)
    batches = [V4_TASK.sample_validation_batch(samples.validation, rng) for _ in range(16)]
    network = load_model(v4_path).network.cpu().eval()
    with torch.no_grad():
        return V4_TASK.compute_outputs(network, torch.as_tensor(np.concatenate(batches, axis=1)))


@pytest.fixture(scope="module")
def run_search(training_scene, validation_scene, tmp_path_factory):
    """A function that runs the search command, always in the same output directory."""
    output_directory = tmp_path_factory.getbasetemp() / "search"
    arguments = [training_scene, "--validate", validation_scene, "-o", output_directory]
    return lambda *options: run_cli("search", *arguments, "--model", "v3b", *options)


@pytest.fixture(scope="module")
def search_tables(run_search):
    """The printed rows after one complete trial, and after resuming for one pruned trial."""
    results = [run_search("--trials", 1, "--crops", 3)]
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(search.optuna.Trial, "should_prune", lambda _: True)
        results.append(run_search("--trials", 2, "--crops", 3))
    assert [result.returncode for result in results] == [0, 0], results
    return [[line.split() for line in result.stdout.splitlines()[1:]] for result in results]


def test_training_starts_from_initial_weights(finetuned_v1_path):
    actual = load_model(finetuned_v1_path).network.exit.weight
    torch.testing.assert_close(actual, load_model("v1").network.exit.weight, atol=1e-3, rtol=0)


def test_card_includes_scenes_and_steps_of_initial_weights(finetuned_v1_path):
    card = load_model(finetuned_v1_path).card
    initial_card = load_model("v1").card
    assert sorted(card["seeds"]) == sorted(initial_card["seeds"])
    assert card["steps"] == initial_card["steps"] + 1


def test_training_rejects_checkpoint_with_other_initial_weights(finetuned_v1_path, training_scene):
    with pytest.raises(OptionError, match="other scenes, steps or settings"):
        train_occupancy_model(V1_TASK, [training_scene], finetuned_v1_path.parent, 1)


def test_training_rejects_initial_weights_of_other_architecture(training_scene, tmp_path):
    with pytest.raises(IncompatibleWeightsError, match="'unet' have a different architecture"):
        train_occupancy_model(V1_TASK, [training_scene], tmp_path, 1, initial_model=load_model())


def test_v4_weights_store_architecture(v4_path):
    assert load_model(v4_path).architecture == V4_TASK.architecture


def test_v4_card_matches_logged_validation_losses(v4_path):
    expected = [metrics["loss"] for metrics in load_model(v4_path).card["validation"]]
    assert read_logged_values(v4_path.parent, "validation/loss") == pytest.approx(expected)


def test_v4_training_reduces_validation_loss(v4_path):
    losses = [metrics["loss"] for metrics in load_model(v4_path).card["validation"]]
    assert losses[-1] < min(0.7, 0.8 * losses[0])


def test_v4_beats_best_constant_prediction(v4_validation_result):
    labels = v4_validation_result.labels
    is_observed = labels != UNOBSERVED_LABEL
    occupied_fraction = labels[is_observed].mean()
    assert 0.1 < occupied_fraction < 0.9
    constant_logits = occupied_fraction.logit().expand_as(labels)
    constant_loss = compute_masked_bce(constant_logits, labels == 1, is_observed)
    loss = compute_masked_bce(v4_validation_result.logits, labels == 1, is_observed)
    assert loss < 0.8 * constant_loss


def test_v4_stack_contains_input_planes_of_its_layers(v4_path, v4_scenes):
    architecture = load_model(v4_path).architecture
    stack = build_stack_for_grid(read_flight(v4_scenes.validation[0]), architecture)
    assert tuple(architecture.find_predictable_slabs(stack.planes)) == V4_LAYERS


def test_search_keeps_finished_trials_when_resumed(search_tables, tmp_path_factory):
    first_table, resumed_table = search_tables
    assert resumed_table[:1] == first_table
    csv_path = tmp_path_factory.getbasetemp() / "search" / "trials.csv"
    assert len(csv_path.read_text().splitlines()) == 3


def test_search_ranks_pruned_trial_last(search_tables):
    epoch_counts = [row[2] for row in search_tables[1]]
    assert epoch_counts == ["4", "1"]


def test_search_samples_new_parameters_when_resumed(search_tables):
    complete_trial, pruned_trial = search_tables[1]
    assert complete_trial[3:] != pruned_trial[3:]


@pytest.mark.usefixtures("search_tables")
def test_search_rejects_study_with_other_settings(run_search):
    assert "other settings" in run_search("--trials", 3, "--crops", 6).stderr


def test_training_rejects_test_scene(test_split_scene, tmp_path):
    task = UNetTask.from_model(load_model())
    with pytest.raises(OptionError, match=r"\[301\] are reserved for validation and testing"):
        train_occupancy_model(task, [test_split_scene], tmp_path, 1)


def test_search_rejects_validation_scene_in_training_set(
    training_scene, validation_scene, tmp_path
):
    options = SearchOptions(
        scenes=(training_scene, validation_scene),
        validation_scenes=(validation_scene,),
        output_directory=tmp_path,
    )
    simulator = Mock(**{"generate_scenes.return_value": []})
    with pytest.raises(OptionError, match=r"\[202\] are reserved for validation and testing"):
        search.search_hyperparameters(options, simulator)


def test_validation_rejects_training_and_test_scenes(
    training_scene, validation_scene, test_split_scene, tmp_path
):
    task = UNetTask.from_model(load_model())
    scenes = [test_split_scene, training_scene, validation_scene]
    with pytest.raises(OptionError, match=r"\[5, 301\] are training or test seeds"):
        train_occupancy_model(task, [training_scene], tmp_path, 1, validation_scenes=scenes)
