"""The workers that run tasks: processes on this machine, or a Dask cluster."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Executor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from functools import partial
from typing import Any, Protocol

from deep_forest_core.compute.threads import THREAD_COUNT
from deep_forest_core.compute.workers import KILLED_WORKER_MESSAGE
from deep_forest_core.errors import DeepForestError, WorkerError
from deep_forest_infer.tasks.transport import Payload, run_payload

logger = logging.getLogger(__name__)

MAX_ATTEMPT_COUNT = 4
"""A task that is lost this often is assumed to be what kills its workers."""

_POLL_INTERVAL_S = 0.5
_PAUSE_TIMEOUT_S = 3600  # For any worker to accept data again.


class WorkerPool(Protocol):
    """Runs picklable functions without arguments. All failures are raised as `DeepForestError`."""

    def count_workers(self) -> int:
        """Return the number of functions that can run at once."""

    def submit_function[Result](self, function: Callable[[], Result]) -> Callable[[], Result]:
        """Start `function`, and return a function that waits for its result."""


class ProcessPool:
    """A `WorkerPool` of `job_count` processes of `executor`, which share this machine's cores."""

    def __init__(self, executor: Executor, job_count: int) -> None:
        self._executor = executor
        self._job_count = job_count

    def count_workers(self) -> int:
        """Return the number of processes."""
        return self._job_count

    def submit_function(self, function: Callable[[], Any]) -> Callable[[], Any]:
        """Start `function`, and return a function that waits for its result."""
        thread_count = max(THREAD_COUNT // self._job_count, 1)
        with self._convert_errors():
            future = self._executor.submit(run_payload, Payload.from_value(function), thread_count)

        def wait_for_result() -> Any:
            with self._convert_errors():
                return future.result().load_value()

        return wait_for_result

    @contextmanager
    def _convert_errors(self) -> Iterator[None]:
        try:
            yield
        except BrokenProcessPool:
            raise WorkerError(KILLED_WORKER_MESSAGE) from None


class DaskPool:
    """A `WorkerPool` of the worker threads of a `distributed.Client`.

    Arguments are scattered instead of being embedded in the task graph, so neither the client nor
    the scheduler accumulates them. They are lost with their worker, and then sent again.
    """

    def __init__(self, client: Any) -> None:
        self._client = client
        self._worker_addresses: dict[Any, str] = {}  # By unfinished future.

    def count_workers(self) -> int:
        """Return the number of worker threads."""
        with self._convert_errors():
            return int(sum(self._client.nthreads().values()))

    def submit_function(self, function: Callable[[], Any]) -> Callable[[], Any]:
        """Start `function`, and return a function that waits for its result."""
        with self._convert_errors():
            return partial(self._wait_for_result, function, self._send_function(function))

    def _wait_for_result(self, function: Callable[[], Any], future: Any) -> Any:
        with self._convert_errors():
            for attempt in range(1, MAX_ATTEMPT_COUNT + 1):
                try:
                    return future.result().load_value()
                except CancelledError:
                    if attempt < MAX_ATTEMPT_COUNT:
                        logger.info("A task was lost with its worker, and is sent again.")
                        future = self._send_function(function)
        raise WorkerError(
            f"a task was lost with its worker {MAX_ATTEMPT_COUNT} times; "
            "if memory ran out, start fewer workers on each machine"
        )

    def _send_function(self, function: Callable[[], Any]) -> Any:
        payload = Payload.from_value(function)
        address = self._select_worker()
        try:
            (argument,) = self._client.scatter([payload], workers=[address], hash=False)
        except (OSError, KeyError):  # That worker has just failed, or is paused for lack of memory.
            self._select_worker()
            (argument,) = self._client.scatter([payload], timeout=_PAUSE_TIMEOUT_S, hash=False)
        future = self._client.submit(run_payload, argument, 1, pure=False)
        self._worker_addresses[future] = address
        return future

    def _select_worker(self) -> str:
        """Wait for a worker, and return the one with the fewest unfinished tasks per thread."""
        while not (thread_counts := self._client.nthreads()):
            time.sleep(_POLL_INTERVAL_S)
        self._worker_addresses = {
            future: address
            for future, address in self._worker_addresses.items()
            if not future.done()
        }
        task_counts = Counter(self._worker_addresses.values())
        return str(min(thread_counts, key=lambda name: task_counts[name] / thread_counts[name]))

    @contextmanager
    def _convert_errors(self) -> Iterator[None]:
        try:
            yield
        except DeepForestError:
            raise
        except Exception as error:  # Any exception of a worker, or the loss of the scheduler.
            raise WorkerError(f"the cluster failed with {error!r}") from error
