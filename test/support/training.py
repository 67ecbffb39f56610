"""Scenes and log readers for the training and NIR tests."""

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from deep_forest_infer.training import occupancy, search
from deep_forest_infer.training.tasks import thesis
from deep_forest_sim.dataset.writer import generate_dataset, read_scene_config
from support.scenes import create_scene_config


def reduce_training_cost(monkeypatch):
    """Shrink the crops and the validation sets."""
    monkeypatch.setattr(thesis, "CROP_SIZE_PX", 32)
    monkeypatch.setattr(thesis, "VALIDATION_CROP_SIZE_PX", 32)
    monkeypatch.setattr(thesis, "CONES_PER_SCENE", 1)
    monkeypatch.setattr(occupancy, "VALIDATION_BATCH_COUNT", 2)
    monkeypatch.setattr(search, "TRIAL_VALIDATION_BATCH_COUNT", 1)


def generate_nir_scene(scene_directory, tmp_path_factory):
    """Return a copy of a scene with its true NIR band, generated once for each test process."""
    scene_config = read_scene_config(scene_directory).copy_with(nir=True)
    return generate_dataset([scene_config], tmp_path_factory.getbasetemp() / "nir_scenes")[0]


def generate_small_scenes(tmp_path_factory):
    """Return a training scene (seed 5) and a validation scene (seed 202), each with slab 0."""
    scene_configs = [
        create_scene_config(seed, 30, grid=3, resolution=64, slabs=1) for seed in (5, 202)
    ]
    return generate_dataset(scene_configs, tmp_path_factory.getbasetemp() / "small_scenes")


def generate_test_split_scene(tmp_path_factory):
    """Return a minimal scene with NIR whose seed, 301, is reserved for testing."""
    scene_config = create_scene_config(301, 1, grid=1, resolution=32, slabs=1).copy_with(nir=True)
    return generate_dataset([scene_config], tmp_path_factory.getbasetemp() / "test_split")[0]


def read_logged_values(run_directory, name):
    """Return the values of one scalar in a run's TensorBoard log."""
    events = EventAccumulator(str(run_directory / "logs")).Reload().Scalars(name)
    return [event.value for event in events]
