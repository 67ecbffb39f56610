"""Trains and validates any occupancy network through its `TrainingTask`."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from deep_forest_core.dataset.scene import read_description
from deep_forest_core.dataset.splits import check_seed_split
from deep_forest_infer.evaluation.ground_truth import compute_height_profile
from deep_forest_infer.evaluation.metrics import Score
from deep_forest_infer.model.base import OccupancyModel, get_training_scenes
from deep_forest_infer.nn.devices import enable_mixed_precision, select_device
from deep_forest_infer.training import distributed
from deep_forest_infer.training.optimizer import ScheduledOptimizer
from deep_forest_infer.training.sample_cache import cache_scene_samples
from deep_forest_infer.training.task import (
    UNOBSERVED_LABEL,
    ForwardResult,
    IncompatibleWeightsError,
    SamplePaths,
    TrainingTask,
    compute_masked_bce,
)
from deep_forest_infer.training.time_budget import TimeBudget
from deep_forest_infer.training.trainer import (
    DEFAULT_EPOCH_COUNT,
    WEIGHTS_FILE_NAME,
    Batch,
    Metrics,
    TrainingLoop,
    move_to_device,
)

VALIDATION_BATCH_COUNT = 64
# Batch normalization statistics are frozen after this fraction of the run. The statistics of a few
# crops, each at one height, differ greatly from those at inference.
_BATCH_NORM_FREEZE_PROGRESS = 0.6


class SampleSplit(NamedTuple):
    """The cached samples of a run."""

    training: SamplePaths
    validation: SamplePaths


def train_occupancy_model(
    task: TrainingTask,
    training_scenes: Sequence[Path],
    output_directory: Path,
    step_count: int,
    *,
    validation_scenes: Sequence[Path] = (),
    initial_model: OccupancyModel | None = None,
) -> Path:
    """Train a network, or resume the run in `output_directory`.

    Args:
        task: Defines the network, its samples and its losses.
        training_scenes: The scene directories to train on.
        output_directory: Receives the checkpoint, samples, logs and weights.
        step_count: The total number of steps.
        validation_scenes: The scene directories that are scored after each epoch.
        initial_model: Supplies the initial weights. Its scenes and steps are added to the card.

    Returns:
        The path of the weights file, which rank 0 writes.

    Raises:
        OptionError: The scenes violate the dataset split, or the checkpoint has other settings.
        ModelError: `initial_model` has a different architecture, or training diverges.
    """
    trainer = OccupancyTrainer(
        task,
        training_scenes,
        output_directory,
        step_count,
        validation_scenes=validation_scenes,
        initial_model=initial_model,
    )
    samples = cache_task_samples(task, training_scenes, validation_scenes, output_directory)
    trainer.run_epochs(samples, validation_batch_count=VALIDATION_BATCH_COUNT)
    weights_path = output_directory / WEIGHTS_FILE_NAME
    if distributed.is_rank_zero():
        descriptions = [read_description(scene) for scene in training_scenes]
        scene_ids = [(description["seed"], description["preset"]) for description in descriptions]
        card = trainer.build_card(scene_ids, _fit_height_profile(training_scenes))
        task.create_model(trainer.network, card).save(weights_path)
    return weights_path


def cache_task_samples(
    task: TrainingTask,
    training_scenes: Sequence[Path],
    validation_scenes: Sequence[Path],
    output_directory: Path,
) -> SampleSplit:
    """Build the samples of `task` that are not yet cached in `output_directory`."""
    cache_samples = partial(
        cache_scene_samples,
        build_sample=task.build_sample,
        output_directory=output_directory,
        cache_key=task.cache_key,
    )
    return SampleSplit(
        training=cache_samples(training_scenes, variants=task.variants),
        validation=cache_samples(validation_scenes, variants=task.validation_variants),
    )


def run_forward_pass(task: TrainingTask, network: torch.nn.Module, batch: Any) -> ForwardResult:
    """Run `network` on a batch on the device, in mixed precision."""
    with enable_mixed_precision():
        return task.compute_outputs(network, batch)


def compute_total_loss(result: ForwardResult) -> torch.Tensor:
    """Return the occupancy loss plus the auxiliary losses.

    The cross-entropy is not class-weighted, so that the network outputs probabilities.
    """
    is_observed = result.labels != UNOBSERVED_LABEL
    occupancy_loss = compute_masked_bce(result.logits.float(), result.labels == 1, is_observed)
    return sum(result.auxiliary_losses.values(), occupancy_loss)


class OccupancyTrainer:
    """One run of a task.

    Args:
        task: As in `train_occupancy_model`.
        training_scenes: As in `train_occupancy_model`.
        output_directory: As in `train_occupancy_model`.
        duration: The total number of steps, or a wall-clock budget.
        validation_scenes: As in `train_occupancy_model`.
        initial_model: As in `train_occupancy_model`.
        extra_settings: Further plain data that must equal the checkpoint's.
        decay_start_progress: The fraction of the run after which the learning rate decays.

    Attributes:
        network: The network, restored from the checkpoint if there is one.
        loop: The training loop, which holds the validation history.
    """

    def __init__(
        self,
        task: TrainingTask,
        training_scenes: Sequence[Path],
        output_directory: Path,
        duration: int | TimeBudget,
        *,
        validation_scenes: Sequence[Path] = (),
        initial_model: OccupancyModel | None = None,
        extra_settings: dict[str, Any] | None = None,
        decay_start_progress: float = 0.0,
    ) -> None:
        training_descriptions = [read_description(scene) for scene in training_scenes]
        validation_descriptions = [read_description(scene) for scene in validation_scenes]
        training_seeds = [description["seed"] for description in training_descriptions]
        if initial_model is not None:
            training_seeds += initial_model.card["seeds"]
        validation_seeds = [description["seed"] for description in validation_descriptions]
        check_seed_split(training_seeds, validation_seeds)

        torch.manual_seed(0)
        self._task = task
        self._initial_model = initial_model
        self.network = task.create_network().to(select_device())
        self._optimizer = ScheduledOptimizer(self.network, task.learning_rate, decay_start_progress)
        # The keys of the settings and of the components are stored in checkpoints.
        settings = {
            "scenes": training_descriptions,
            **task.checkpoint_settings,
            **(extra_settings or {}),
        }
        if validation_descriptions:
            settings["checks"] = validation_descriptions
        if initial_model is not None:
            self._load_initial_weights(initial_model)
            settings["start"] = initial_model.card
        self.loop = TrainingLoop(
            output_directory,
            settings,
            duration,
            {"network": self.network, "optimiser": self._optimizer},
        )
        self._parallel_network = distributed.wrap_data_parallel(self.network)

    def run_epochs(
        self,
        samples: SampleSplit,
        *,
        validation_batch_count: int,
        epoch_count: int = DEFAULT_EPOCH_COUNT,
        on_validation: Callable[[int, Metrics], None] | None = None,
        before_batch: Callable[[], None] | None = None,
        on_checkpoint: Callable[[Metrics], None] | None = None,
    ) -> None:
        """Run the remaining steps, and validate after each epoch if there are validation samples.

        Args:
            samples: The result of `cache_task_samples`.
            validation_batch_count: The number of batches in each validation.
            epoch_count: The number of validations in the whole run.
            on_validation: Called with the epoch number and its metrics. It can raise to stop.
            before_batch: Called before each training batch is drawn. It can add to `samples`.
            on_checkpoint: Called after each checkpoint, with the logged metrics.
        """

        def validate_epoch(epoch: int) -> Metrics:
            metrics = self._compute_validation_metrics(samples.validation, validation_batch_count)
            if on_validation is not None:
                on_validation(epoch, metrics)
            return metrics

        def sample_batch(rng: np.random.Generator) -> Batch:
            if before_batch is not None:
                before_batch()
            return self._task.sample_batch(samples.training, rng)

        self.loop.run_steps(
            sample_batch if before_batch else partial(self._task.sample_batch, samples.training),
            self._train_step,
            validate_epoch=validate_epoch if samples.validation else None,
            epoch_count=epoch_count,
            use_loader_workers=not self._task.samples_on_device,
            on_checkpoint=on_checkpoint,
        )

    def build_card(
        self, scene_ids: Sequence[tuple[int, str]], height_profile: list[float]
    ) -> dict[str, Any]:
        """Return the training metadata that is stored with the weights.

        Args:
            scene_ids: The seed and the preset of each scene of this run.
            height_profile: The trivial baseline's occupancy of each layer above the ground.
        """
        step_count = self.loop.step
        if self._initial_model is not None:
            earlier_ids = get_training_scenes(self._initial_model)
            scene_ids = list(dict.fromkeys([*scene_ids, *earlier_ids]))
            step_count += self._initial_model.card["steps"]
        return {
            "seeds": [seed for seed, _ in scene_ids],
            "presets": [preset for _, preset in scene_ids],
            "steps": step_count,
            "seconds": round(self.loop.training_time_s),
            "validation": self.loop.validation_history,
            "height_profile": height_profile,
        }

    def _load_initial_weights(self, initial_model: OccupancyModel) -> None:
        try:
            self.network.load_state_dict(initial_model.network.state_dict())
        except RuntimeError as error:
            raise IncompatibleWeightsError.from_model(initial_model) from error

    def _train_step(self, batch: Any, progress: float) -> torch.Tensor:
        self.network.train(progress < _BATCH_NORM_FREEZE_PROGRESS)
        loss = compute_total_loss(run_forward_pass(self._task, self._parallel_network, batch))
        self._optimizer.update_parameters(loss, progress)
        return loss.detach()

    @torch.no_grad()
    def _compute_validation_metrics(self, sample_paths: SamplePaths, batch_count: int) -> Metrics:
        """Score the network. The fixed seed gives every validation the same batches."""
        self.network.eval()
        rng = np.random.default_rng(0)
        scores = []
        losses: dict[str, list[float]] = {}
        for _ in range(batch_count):
            batch = move_to_device(self._task.sample_validation_batch(sample_paths, rng))
            result = run_forward_pass(self._task, self.network, batch)
            is_observed = result.labels != UNOBSERVED_LABEL
            probabilities = result.logits[is_observed].float().sigmoid().cpu().numpy()
            occupied = (result.labels[is_observed] == 1).cpu().numpy()
            scores.append(
                Score.from_probabilities(probabilities, occupied, np.zeros(len(occupied)))
            )
            batch_losses = {"loss": compute_total_loss(result), **result.auxiliary_losses}
            for name, loss in batch_losses.items():
                losses.setdefault(name, []).append(loss.item())
        score = Score.from_scores(scores)
        return {
            "IoU": score.iou,
            "best IoU": score.best_iou,
            "best threshold": score.best_threshold,
            **{name: float(np.mean(values)) for name, values in losses.items()},
        }


def _fit_height_profile(training_scenes: Sequence[Path]) -> list[float]:
    """Fit the baseline to the `thesis` scenes, on which it is then strongest, or else to all."""
    thesis_scenes = [
        scene for scene in training_scenes if read_description(scene)["preset"] == "thesis"
    ]
    return list(compute_height_profile(thesis_scenes or training_scenes).tolist())
