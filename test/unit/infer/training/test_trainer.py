import math

import pytest

from deep_forest_core.errors import OptionError
from deep_forest_infer.training.trainer import TrainingDivergedError, TrainingLoop


def sample_batch(rng):
    return rng.random(1)


def test_loop_validates_after_each_epoch(tmp_path):
    loop = TrainingLoop(tmp_path, {}, 10, {})
    loop.run_steps(
        sample_batch, lambda *_: 1.0, validate_epoch=lambda epoch: {"epoch": epoch}, epoch_count=3
    )
    assert loop.validation_history == [
        {"step": 4, "epoch": 1},
        {"step": 7, "epoch": 2},
        {"step": 10, "epoch": 3},
    ]


def test_loop_repeats_same_batches_after_last_checkpoint_when_resumed(tmp_path):
    batches = []

    def train_step(batch, progress):
        batches.append((batch.item(), progress))
        if len(batches) == 4:
            raise KeyboardInterrupt
        return 1.0

    with pytest.raises(KeyboardInterrupt):
        TrainingLoop(tmp_path, {}, 4, {}).run_steps(sample_batch, train_step, epoch_count=2)
    TrainingLoop(tmp_path, {}, 4, {}).run_steps(sample_batch, train_step, epoch_count=2)
    assert batches[4:] == batches[2:4]


def test_loop_raises_when_loss_is_not_finite(tmp_path):
    with pytest.raises(TrainingDivergedError, match="at step 1"):
        TrainingLoop(tmp_path, {}, 4, {}).run_steps(sample_batch, lambda *_: math.nan)


def test_loop_rejects_checkpoint_with_other_settings(tmp_path):
    TrainingLoop(tmp_path, {"rate": 0.1}, 4, {})
    with pytest.raises(OptionError, match="other scenes, steps or settings"):
        TrainingLoop(tmp_path, {"rate": 0.2}, 4, {})
