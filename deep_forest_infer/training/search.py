"""The thesis's search over the 3D U-Net's batch size, learning rate, width and depth."""

import csv
import math
import shutil
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from tabulate import tabulate

from deep_forest_core.dataset.scene import read_description
from deep_forest_core.dataset.splits import check_seed_split
from deep_forest_core.errors import OptionError, require_extra
from deep_forest_core.io.atomic import write_atomically
from deep_forest_infer.training.occupancy import OccupancyTrainer, SampleSplit, cache_task_samples
from deep_forest_infer.training.options import SearchOptions
from deep_forest_infer.training.scenes import SceneSplit, Simulator, collect_occupancy_scenes
from deep_forest_infer.training.tasks.thesis import CROPS_PER_BATCH_ELEMENT, WindowTask
from deep_forest_infer.training.trainer import CHECKPOINT_FILE_NAME, Metrics

with require_extra("train"):
    import optuna
    from optuna.storages.journal import JournalFileBackend
    from optuna.trial import FrozenTrial, TrialState

TRIAL_VALIDATION_BATCH_COUNT = 16
_EPOCH_COUNT = 4
# Trials train on every tenth scene.
_SCENE_STRIDE = 10
_OBJECTIVE_METRIC = "best IoU"
_PRINTED_TRIAL_COUNT = 10
# These names are stored in the study and are columns of trials.csv.
_PARAMETER_NAMES = ("batch", "rate", "features", "depth")
_COLUMN_NAMES = ("trial", "IoU", "epochs", *_PARAMETER_NAMES)


def search_hyperparameters(options: SearchOptions, simulator: Simulator) -> str:
    """Run trials until `options.trials` have finished, and write them all to trials.csv.

    An existing search in `options.output_directory` is resumed.

    Returns:
        A text table of the ten best trials.

    Raises:
        OptionError: The scenes violate the dataset split, or the stored search has other settings.
    """
    all_scenes = collect_occupancy_scenes(options, options.model, simulator)
    check_seed_split(_read_seeds(all_scenes.training), _read_seeds(all_scenes.validation))
    scenes = SceneSplit(all_scenes.training[::_SCENE_STRIDE], all_scenes.validation)
    settings: dict[str, object] = {
        "model": options.model.value,
        "crops": options.crops,
        "scenes": [read_description(scene) for scene in (*scenes.training, *scenes.validation)],
    }
    study = _open_study(options.output_directory, settings)
    samples = cache_task_samples(
        WindowTask.from_name(options.model),
        scenes.training,
        scenes.validation,
        options.output_directory,
    )
    objective = partial(_run_trial, options, scenes, samples)
    while (finished_count := len(_get_finished_trials(study))) < options.trials:
        # A new seed for each trial prevents a resumed search from repeating its first trials.
        study.sampler = optuna.samplers.TPESampler(seed=finished_count)
        study.optimize(objective, 1)

    rows = _format_trial_rows(_get_finished_trials(study))
    with (
        write_atomically(options.output_directory / "trials.csv") as temporary_path,
        temporary_path.open("w", newline="") as file,
    ):
        csv.writer(file).writerows([_COLUMN_NAMES, *rows])
    return tabulate(
        rows[:_PRINTED_TRIAL_COUNT],
        headers=_COLUMN_NAMES,
        tablefmt="plain",
        disable_numparse=True,
        stralign="right",
    )


def _run_trial(
    options: SearchOptions, scenes: SceneSplit, samples: SampleSplit, trial: optuna.Trial
) -> float:
    """Train with the parameters that `trial` suggests, and return the final validation score."""
    batch_size = trial.suggest_categorical("batch", [1, 2, 4])
    task = WindowTask.from_name(
        options.model,
        batch_size=batch_size,
        learning_rate=trial.suggest_float("rate", 1e-5, 1e-3, log=True),
        features=trial.suggest_categorical("features", [16, 32]),
        depth=trial.suggest_int("depth", 2, 4),
    )

    def report_epoch(epoch: int, metrics: Metrics) -> None:
        trial.report(_get_objective(metrics), epoch)
        if epoch < _EPOCH_COUNT and trial.should_prune():
            raise optuna.TrialPruned

    trial_directory = _get_trial_directory(options.output_directory, trial.number)
    steps_per_epoch = math.ceil(options.crops / (batch_size * CROPS_PER_BATCH_ELEMENT))
    trainer = OccupancyTrainer(
        task,
        scenes.training,
        trial_directory,
        _EPOCH_COUNT * steps_per_epoch,
        validation_scenes=scenes.validation,
    )
    try:
        trainer.run_epochs(
            samples,
            validation_batch_count=TRIAL_VALIDATION_BATCH_COUNT,
            epoch_count=_EPOCH_COUNT,
            on_validation=report_epoch,
        )
    finally:
        (trial_directory / CHECKPOINT_FILE_NAME).unlink()
    return _get_objective(trainer.loop.validation_history[-1])


def _get_objective(metrics: Metrics) -> float:
    """Return the score, or 0 if it is undefined. Optuna would count a NaN as a failed trial."""
    score = metrics[_OBJECTIVE_METRIC]
    return 0.0 if math.isnan(score) else score


def _open_study(output_directory: Path, settings: dict[str, object]) -> optuna.Study:
    """Create or load the study, and discard the trials that a killed process left running."""
    output_directory.mkdir(parents=True, exist_ok=True)
    journal = JournalFileBackend(str(output_directory / "study.log"))
    study = optuna.create_study(
        storage=optuna.storages.JournalStorage(journal),
        pruner=optuna.pruners.MedianPruner(),
        study_name="search",
        direction="maximize",
        load_if_exists=True,
    )
    if not study.user_attrs:
        study.set_user_attr("settings", settings)
    if study.user_attrs["settings"] != settings:
        raise OptionError(
            f"{output_directory} contains a search with other settings; "
            "choose another output directory"
        )
    for trial in study.get_trials(states=[TrialState.RUNNING]):
        study.tell(trial.number, state=TrialState.FAIL)
        trial_directory = _get_trial_directory(output_directory, trial.number)
        if trial_directory.exists():
            shutil.rmtree(trial_directory)
    return study


def _read_seeds(scene_directories: Sequence[Path]) -> list[int]:
    return [read_description(directory)["seed"] for directory in scene_directories]


def _get_trial_directory(output_directory: Path, trial_number: int) -> Path:
    return output_directory / f"trial_{trial_number:03d}"


def _get_finished_trials(study: optuna.Study) -> list[FrozenTrial]:
    return study.get_trials(states=[TrialState.COMPLETE, TrialState.PRUNED])


def _format_trial_rows(trials: Sequence[FrozenTrial]) -> list[list[str]]:
    """Return one row for each trial, by descending score, with pruned trials last."""
    ranked_trials = sorted(
        trials, key=lambda trial: (trial.state != TrialState.COMPLETE, -(trial.value or 0))
    )
    return [
        [
            str(trial.number),
            f"{trial.value:.4f}",
            str(trial.last_step),
            *(f"{trial.params[name]:.3g}" for name in _PARAMETER_NAMES),
        ]
        for trial in ranked_trials
    ]
