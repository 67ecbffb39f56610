"""Fine-tunes the default model for a wall-clock budget, on scenes that are generated meanwhile."""

import copy
import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

from deep_forest_core.compute.threads import THREAD_COUNT
from deep_forest_core.dataset.scene import read_description
from deep_forest_core.dataset.splits import check_seed_split
from deep_forest_core.errors import InputError, OptionError
from deep_forest_infer.model.base import OccupancyModel
from deep_forest_infer.nn.devices import select_device
from deep_forest_infer.training import distributed, occupancy
from deep_forest_infer.training.optimizer import ScheduledOptimizer
from deep_forest_infer.training.options import TrainingOptions
from deep_forest_infer.training.sample_cache import save_sample
from deep_forest_infer.training.sample_stream import SampleStream, SceneSource
from deep_forest_infer.training.scenes import Simulator, collect_occupancy_scenes
from deep_forest_infer.training.tasks.unet import UNetTask
from deep_forest_infer.training.time_budget import TimeBudget
from deep_forest_infer.training.trainer import WEIGHTS_FILE_NAME, Metrics

logger = logging.getLogger(__name__)

# No scene is started after this fraction of the budget, so that the last ones are trained on at the
# peak learning rate.
_LAST_SCENE_START_FRACTION = 0.72
_DECAY_START_PROGRESS = 0.78
# Fast steps on fewer scenes would erase what the initial weights have learnt. With few workers, the
# steps are slow and waiting is long. Training starts regardless after _MAX_WAIT_FRACTION.
_MIN_SCENE_COUNT = 12
_MIN_SCENES_PER_WORKER = 3
_MAX_WAIT_FRACTION = 0.3
_POLL_TIMEOUT_S = 0.5


def train_for_time_budget(
    task: UNetTask,
    initial_model: OccupancyModel,
    options: TrainingOptions,
    simulator: Simulator,
    budget: TimeBudget,
) -> Path:
    """Train until `budget` is spent, or resume the run in `options.output_directory`.

    Returns:
        The path of the weights file, which is also written with every checkpoint.

    Raises:
        OptionError: The run uses torchrun, its scenes violate the dataset split, or the checkpoint
            has other settings.
        InputError: No scene was built within the budget.
        ModelError: Training diverges.
    """
    if distributed.get_world_size() > 1:
        raise OptionError("--minutes does not support several processes; use --steps")
    output_directory = options.output_directory
    weights_path = output_directory / WEIGHTS_FILE_NAME
    scenes = collect_occupancy_scenes(
        options.model_copy(update={"seeds": ()}), options.model, simulator
    )
    check_seed_split(options.seeds, [read_description(path)["seed"] for path in scenes.validation])
    trainer = occupancy.OccupancyTrainer(
        task,
        scenes.training,
        output_directory,
        budget,
        validation_scenes=scenes.validation,
        initial_model=initial_model,
        extra_settings={"seeds": list(options.seeds), "scans": str(options.scans)},
        decay_start_progress=_DECAY_START_PROGRESS,
    )
    # One core launches the GPU's kernels. On a CPU, the network gets half of the cores.
    network_thread_count = 1 if select_device().type == "cuda" else max(THREAD_COUNT // 2, 1)
    worker_count = max(THREAD_COUNT - network_thread_count, 1)
    sources: list[SceneSource] = [*scenes.training, *options.seeds]
    stream = SampleStream(task, simulator, sources, output_directory, worker_count)

    def update_samples(timeout_s: float = 0) -> None:
        if stream.scene_ids and budget.measure_used_fraction() > _LAST_SCENE_START_FRACTION:
            stream.cancel_pending_scenes()
        stream.poll_workers(timeout_s)
        if stream.is_finished and torch.get_num_threads() != THREAD_COUNT:
            torch.set_num_threads(THREAD_COUNT)

    def save_weights() -> None:
        # The scenes are deleted, so the height profile baseline remains that of the initial model.
        card = trainer.build_card(stream.scene_ids, initial_model.card["height_profile"])
        task.create_model(trainer.network, card).save(weights_path)

    def record_checkpoint(metrics: Metrics) -> None:
        save_weights()
        logger.info(
            "%.0f %% of the time, step %d, %d scenes: %s",
            100 * budget.measure_used_fraction(),
            trainer.loop.step,
            len(stream.scene_ids),
            ", ".join(f"{name} {value:.3g}" for name, value in metrics.items()),
        )

    with closing(stream), _configure_torch(network_thread_count):
        update_samples()
        _run_dummy_step(task, trainer.network)
        logger.info("Training on %s; %d workers build the samples.", select_device(), worker_count)
        samples = occupancy.cache_task_samples(task, [], scenes.validation, output_directory)
        min_scene_count = min(_MIN_SCENE_COUNT, _MIN_SCENES_PER_WORKER * worker_count)
        while not _can_start_training(stream, budget, min_scene_count):
            update_samples(_POLL_TIMEOUT_S)
        trainer.run_epochs(
            samples._replace(training=stream.sample_paths),
            validation_batch_count=occupancy.VALIDATION_BATCH_COUNT,
            before_batch=update_samples,
            on_checkpoint=record_checkpoint,
        )
        save_weights()
    return weights_path


def _can_start_training(stream: SampleStream, budget: TimeBudget, min_scene_count: int) -> bool:
    """Return whether enough scenes are ready, and raise InputError if none will be."""
    used_fraction = budget.measure_used_fraction()
    if stream.scene_ids:
        is_wait_over = stream.is_finished or used_fraction > _MAX_WAIT_FRACTION
        return is_wait_over or len(stream.scene_ids) >= min_scene_count
    if stream.is_finished:
        raise InputError("every training scene was skipped")
    if used_fraction >= 1:
        raise InputError(f"no scene was built within --minutes {budget.minutes:g}; increase it")
    return False


def _run_dummy_step(task: UNetTask, network: torch.nn.Module) -> None:
    """Train a copy of `network` for one step, so that a device error does not wait for scenes."""
    network = copy.deepcopy(network)
    with TemporaryDirectory() as directory:
        sample_path = Path(directory, "dummy.npy")
        save_sample(task.build_dummy_sample(), sample_path)
        batch = task.sample_batch([[sample_path] * len(task.variants)], np.random.default_rng(0))
    loss = occupancy.compute_total_loss(occupancy.run_forward_pass(task, network, batch))
    ScheduledOptimizer(network).update_parameters(loss, 0)
    loss.item()  # Waits for the device.


@contextmanager
def _configure_torch(thread_count: int) -> Iterator[None]:
    """Limit torch's threads, and let cuDNN select its algorithms by timing them."""
    previous_thread_count = torch.get_num_threads()
    previous_benchmark = torch.backends.cudnn.benchmark
    torch.set_num_threads(thread_count)
    torch.backends.cudnn.benchmark = True
    try:
        yield
    finally:
        torch.set_num_threads(previous_thread_count)
        torch.backends.cudnn.benchmark = previous_benchmark
