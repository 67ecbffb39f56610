from contextlib import closing

from deep_forest_infer.training.worker_pool import WorkerPool


def run_jobs(*statements):
    """Execute each statement in one worker, and return its error or None."""
    errors = []
    with closing(WorkerPool(exec, 1)) as pool:
        for statement in statements:
            pool.submit_job(statement)
            assert not pool.has_capacity
            [result] = pool.collect_results(timeout_s=120)
            assert result.job == statement
            errors.append(result.error)
    return errors


def test_pool_continues_after_exception_and_crash():
    assert run_jobs("raise ValueError('invalid')", "import os; os._exit(3)", "pass") == [
        "ValueError: invalid",
        "the worker process exited with status 3",
        None,
    ]


def test_worker_has_one_thread_and_no_cuda_device(monkeypatch):
    monkeypatch.setenv("NUMBA_NUM_THREADS", "4")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert run_jobs(
        "from deep_forest_core.compute import threads; assert threads.THREAD_COUNT == 1",
        "import os; assert os.environ['CUDA_VISIBLE_DEVICES'] == ''",
    ) == [None, None]
