"""Single-threaded CPU worker processes, whose failures affect only their current job.

This module imports no numerical library, because those read the environment when they are loaded.
"""

import multiprocessing
import os
import pickle
import signal
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import NamedTuple

_WORKER_ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",
    "MKL_NUM_THREADS": "1",
    "NUMBA_NUM_THREADS": "1",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "OPENCV_FOR_THREADS_NUM": "1",
}


class JobResult[Job](NamedTuple):
    """A finished job, with the description of its error, or None if it succeeded."""

    job: Job
    error: str | None


class WorkerPool[Job]:
    """Runs a function on jobs in processes that start on demand and are replaced after a crash.

    `ProcessPoolExecutor` is not used because one crashed worker fails all of its jobs.

    Args:
        run_job: A picklable function. Its return value is discarded.
        worker_count: The maximum number of concurrent jobs.
    """

    def __init__(self, run_job: Callable[[Job], object], worker_count: int) -> None:
        self._pickled_function = pickle.dumps(run_job)
        self._worker_count = worker_count
        self._processes: dict[Connection, BaseProcess] = {}
        self._running_jobs: dict[Connection, Job] = {}

    @property
    def running_count(self) -> int:
        """The number of jobs whose results have not been collected."""
        return len(self._running_jobs)

    @property
    def has_capacity(self) -> bool:
        """Whether another job can be submitted."""
        return self.running_count < self._worker_count

    def submit_job(self, job: Job) -> None:
        """Start `job` on an idle or new worker."""
        idle_connections = self._processes.keys() - self._running_jobs.keys()
        connection = idle_connections.pop() if idle_connections else self._start_worker()
        self._running_jobs[connection] = job
        with suppress(ConnectionError):  # `collect_results` reports a worker that has exited.
            connection.send(job)

    def collect_results(self, timeout_s: float) -> list[JobResult[Job]]:
        """Return the finished jobs, waiting up to `timeout_s` for the first one."""
        ready_connections = wait(list(self._running_jobs), timeout_s)
        results = []
        for connection in [key for key in self._running_jobs if key in ready_connections]:
            try:
                error = connection.recv()
            except (EOFError, ConnectionError):
                error = f"the worker process exited with status {self._stop_worker(connection)}"
            results.append(JobResult(self._running_jobs.pop(connection), error))
        return results

    def close(self) -> None:
        """Kill all workers, and discard their jobs."""
        for process in self._processes.values():
            process.kill()
        for connection in list(self._processes):
            self._stop_worker(connection)
        self._running_jobs.clear()

    def _start_worker(self) -> Connection:
        context = multiprocessing.get_context("spawn")
        connection, worker_connection = context.Pipe()
        process = context.Process(
            target=_serve_jobs, args=(worker_connection, self._pickled_function), daemon=True
        )
        process.start()
        worker_connection.close()
        self._processes[connection] = process
        return connection

    def _stop_worker(self, connection: Connection) -> int | None:
        """Wait for an exiting worker, and return its exit status."""
        connection.close()
        process = self._processes.pop(connection)
        process.join()
        return process.exitcode


def _serve_jobs(connection: Connection, pickled_function: bytes) -> None:
    """Run jobs until the parent process closes `connection` or exits."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl+C.
    os.environ.update(_WORKER_ENVIRONMENT)
    run_job = pickle.loads(pickled_function)
    with suppress(EOFError, ConnectionError):
        while True:
            job = connection.recv()
            try:
                run_job(job)
            except Exception as error:  # noqa: BLE001 - The parent logs it.
                connection.send(f"{type(error).__name__}: {error}")
            else:
                connection.send(None)
