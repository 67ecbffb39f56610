"""Training of the NIR generator."""

from dataclasses import replace

import pytest
import torch

from deep_forest_core.errors import OptionError
from deep_forest_infer.nir.networks import CompactGenerator
from deep_forest_infer.nir.predictor import load_nir_predictor
from deep_forest_infer.training import trainer
from deep_forest_infer.training.tasks import nir, nir_pairs
from support.training import generate_nir_scene, generate_test_split_scene

pytestmark = pytest.mark.xdist_group("nir")

HELD_OUT_PREFIX = "view_00"
HELD_OUT_VIEW_COUNT = 10


@pytest.fixture(scope="module", autouse=True)
def _reduce_training_cost():
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(trainer, "CHECKPOINT_INTERVAL_STEPS", 10)
        monkeypatch.setattr(nir_pairs, "CROP_SIZE_PX", 32)
        yield


@pytest.fixture(scope="module")
def nir_scene_directory(scene_directory, tmp_path_factory):
    return generate_nir_scene(scene_directory, tmp_path_factory)


@pytest.fixture(scope="module")
def predictor(nir_scene_directory, tmp_path_factory):
    """The result of an uninterrupted run."""
    return train_predictor(nir_scene_directory, tmp_path_factory.mktemp("uninterrupted"))


@pytest.fixture(scope="module")
def resumed_run(nir_scene_directory, tmp_path_factory):
    """The directory and predictor of an interrupted and resumed run, and the samples it read."""
    output_directory = tmp_path_factory.mktemp("resumed")
    read_paths = []

    def record_and_interrupt(sample_path, *arguments):
        read_paths.append(sample_path)
        if len(read_paths) == 150:
            raise KeyboardInterrupt
        return nir_pairs.sample_crops(sample_path, *arguments)

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(nir, "sample_crops", record_and_interrupt)
        with pytest.raises(KeyboardInterrupt):
            train_predictor(nir_scene_directory, output_directory)
        return output_directory, train_predictor(nir_scene_directory, output_directory), read_paths


def train_predictor(scene_directory, output_directory):
    weights_path = nir.train_nir_generator(
        [scene_directory], output_directory, 60, held_out_prefixes=[HELD_OUT_PREFIX]
    )
    return load_nir_predictor(weights_path)


def test_nir_training_halves_held_out_error(predictor, nir_scene_directory):
    held_out_pairs = nir_pairs.find_image_pairs([nir_scene_directory])[:HELD_OUT_VIEW_COUNT]
    torch.manual_seed(0)
    untrained = replace(predictor, network=CompactGenerator())
    untrained_errors = nir_pairs.compute_nir_errors(untrained.predict_nir, held_out_pairs)
    errors = predictor.card["held_out"][HELD_OUT_PREFIX]["network"]
    assert errors["mean absolute"] < 0.5 * untrained_errors["mean absolute"]


def test_nir_training_resumes_to_same_weights(predictor, resumed_run):
    _, resumed, _ = resumed_run
    torch.testing.assert_close(resumed.network.state_dict(), predictor.network.state_dict())


def test_nir_training_does_not_read_held_out_images(nir_scene_directory, resumed_run):
    output_directory, _, read_paths = resumed_run
    training_pairs = nir_pairs.find_image_pairs([nir_scene_directory])[HELD_OUT_VIEW_COUNT:]
    allowed_paths = {nir_pairs.cache_pair_sample(pair, output_directory) for pair in training_pairs}
    assert set(read_paths) <= allowed_paths


@pytest.mark.parametrize(
    ("prefix", "message"), [("chico", "no image name starts with"), ("view", "match every image")]
)
def test_nir_training_rejects_invalid_prefix(nir_scene_directory, tmp_path, prefix, message):
    with pytest.raises(OptionError, match=message):
        nir.train_nir_generator([nir_scene_directory], tmp_path, 1, held_out_prefixes=[prefix])


def test_nir_training_rejects_test_scene(tmp_path, tmp_path_factory):
    with pytest.raises(OptionError, match="for validation and testing"):
        nir.train_nir_generator([generate_test_split_scene(tmp_path_factory)], tmp_path, 1)
