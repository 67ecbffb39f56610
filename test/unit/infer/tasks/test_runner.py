"""The task runner's order, bounds and checkpoints, and the payloads that it sends."""

import gc
import weakref
from dataclasses import replace
from functools import partial
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from deep_forest_core.errors import OptionError, WorkerError
from deep_forest_core.io.checkpoints import CheckpointStore
from deep_forest_infer.options import MappingOptions, WorkerOptions
from deep_forest_infer.tasks import pools
from deep_forest_infer.tasks.code_version import compute_environment_digest
from deep_forest_infer.tasks.runner import Task, TaskRunner
from deep_forest_infer.tasks.transport import Payload


def run_squares(runner, count):
    """Return the squares below `count`, and the numbers whose task has run."""
    square = Mock(side_effect=lambda number: number**2)
    tasks = (Task(partial(square, number), key=number) for number in range(count))
    return list(runner.map_tasks(tasks)), [call.args[0] for call in square.call_args_list]


@pytest.fixture
def runner(tmp_path):
    return TaskRunner(checkpoints=CheckpointStore(tmp_path))


def test_map_tasks_runs_only_tasks_without_checkpoint(runner):
    assert run_squares(runner, 2) == ([0, 1], [0, 1])
    assert run_squares(runner, 4) == ([0, 1, 4, 9], [2, 3])


def test_map_tasks_runs_task_again_if_its_checkpoint_is_damaged(runner, tmp_path):
    run_squares(runner, 3)
    for path in tmp_path.iterdir():
        path.write_bytes(path.read_bytes()[:-5])
    assert run_squares(runner, 3) == ([0, 1, 4], [0, 1, 2])
    assert run_squares(runner, 3) == ([0, 1, 4], [])


def test_checkpoints_are_shared_only_by_equal_scopes(runner):
    run_squares(runner.create_scope(np.zeros(2)), 1)
    assert run_squares(runner.create_scope(np.zeros(2)), 1)[1] == []
    assert run_squares(runner.create_scope(np.ones(2)), 1)[1] == [0]
    assert run_squares(runner.create_scope("outer").create_scope(np.zeros(2)), 1)[1] == [0]


def test_map_tasks_saves_no_task_without_key(runner, tmp_path):
    assert list(runner.map_tasks([Task(lambda: 1)])) == [1]
    assert not list(tmp_path.iterdir())


def test_map_tasks_frees_arrays_without_garbage_collection(runner):
    references = []

    def create_array():
        values = np.zeros(4)
        references.append(weakref.ref(values))
        return values

    gc.disable()
    try:
        for _ in runner.map_tasks(
            Task(create_array, (index, create_array())) for index in range(3)
        ):
            pass
        del _
        assert [reference() for reference in references] == [None] * 6
    finally:
        gc.enable()


def test_map_tasks_submits_few_tasks_ahead(monkeypatch):
    submit_function = Mock(side_effect=lambda function: function)
    monkeypatch.setattr(pools.ProcessPool, "submit_function", submit_function)
    results = TaskRunner(WorkerOptions(jobs=3)).map_tasks(Task(int) for _ in range(100))
    next(results)
    assert 3 < submit_function.call_count <= 7
    assert len(list(results)) == 99


def test_payload_shares_arrays_and_restores_them_with_network():
    values = np.arange(1000)
    network = torch.nn.Linear(2, 2)
    payload = Payload.from_value((values, network))
    assert np.shares_memory(payload.buffers[0], values)
    loaded_values, loaded_network = payload.load_value()
    np.testing.assert_array_equal(loaded_values, values)
    assert compute_environment_digest(loaded_network) == compute_environment_digest(network)


def test_payload_from_other_source_code_is_rejected():
    with pytest.raises(WorkerError, match="another version of deep_forest"):
        replace(Payload.from_value(1), source_digest="other").load_value()


def test_environment_digest_depends_on_weights():
    network = torch.nn.Linear(2, 2)
    digest = compute_environment_digest(network)
    network.bias.data += 1e-3
    assert compute_environment_digest(network) != digest


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"jobs": 0}, "jobs"),
        ({"scheduler": ""}, "scheduler"),
        ({"jobs": 2, "scheduler": "a"}, "one"),
    ],
)
def test_worker_options_reject_invalid_values(values, message):
    with pytest.raises(OptionError, match=message):
        WorkerOptions(**values)


def test_worker_options_are_not_mapping_options():
    assert not WorkerOptions.model_fields.keys() & MappingOptions.model_fields.keys()
