from types import SimpleNamespace

import pytest

from deep_forest_infer.training import time_budget
from deep_forest_infer.training.time_budget import TimeBudget
from deep_forest_infer.training.trainer import TrainingLoop


@pytest.fixture
def clock(monkeypatch):
    fake_time = SimpleNamespace(now_s=1000.0, monotonic=lambda: fake_time.now_s)
    monkeypatch.setattr(time_budget, "time", fake_time)
    return fake_time


def record_progress(clock, output_directory, *, startup_s=0, max_step_count=None):
    """Run steps of 10 s within a budget of one minute, and return the progress of each."""
    progress_values = []

    def train_step(batch, progress):
        if len(progress_values) == max_step_count:
            raise KeyboardInterrupt
        progress_values.append(progress)
        clock.now_s += 10
        return 1.0

    loop = TrainingLoop(output_directory, {}, TimeBudget(1), {})
    clock.now_s += startup_s
    loop.run_steps(lambda rng: rng.random(1), train_step)
    return progress_values


def test_schedule_spans_time_that_remains_at_first_step(clock, tmp_path):
    assert record_progress(clock, tmp_path, startup_s=20) == pytest.approx([0, 0.25, 0.5, 0.75])


def test_resumed_run_continues_with_remaining_time(clock, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        record_progress(clock, tmp_path, max_step_count=3)
    clock.now_s += 3600
    assert record_progress(clock, tmp_path, startup_s=10) == pytest.approx([0.5, 0.75])
    assert record_progress(clock, tmp_path) == []


def test_run_takes_one_step_when_budget_is_spent_before_it(clock, tmp_path):
    assert record_progress(clock, tmp_path, startup_s=60) == [0]
