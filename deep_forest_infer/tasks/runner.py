"""Runs pure tasks in this process or on workers, and skips those that have a checkpoint."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from copy import copy
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from deep_forest_core.compute.spill_store import SpillStore, release_pages
from deep_forest_core.compute.workers import connect_to_scheduler, open_process_pool
from deep_forest_core.io.checkpoints import CheckpointStore, compute_digest
from deep_forest_infer.nn.arrays import download_tree
from deep_forest_infer.options import WorkerOptions

if TYPE_CHECKING:
    from deep_forest_infer.tasks.pools import WorkerPool

# Results are consumed in order, so each worker needs a second task while an earlier one is slow.
_PENDING_TASKS_PER_WORKER = 2


@dataclass(frozen=True)
class Task[Result]:
    """A unit of work.

    Attributes:
        function: A picklable function, whose result depends only on the arguments bound to it.
        key: An array tree that identifies the task within the runner's scope. With a key, the
            result is checkpointed, and must be an array tree other than None.
    """

    function: Callable[[], Result]
    key: Any = None


class _PoolHandle:
    """Keeps a pool open for as long as any caller uses it."""

    def __init__(self, options: WorkerOptions) -> None:
        self._options = options
        self._pool: WorkerPool | None = None
        self._user_count = 0
        self._cleanup = ExitStack()

    @contextmanager
    def open_pool(self) -> Iterator["WorkerPool | None"]:
        if self._options.has_workers and not self._user_count:
            self._pool = self._create_pool()
        self._user_count += 1
        try:
            yield self._pool
        finally:
            self._user_count -= 1
            if not self._user_count:
                self._cleanup.close()

    def _create_pool(self) -> "WorkerPool":
        from deep_forest_infer.tasks.pools import DaskPool, ProcessPool  # They import torch.

        enter_context = self._cleanup.enter_context
        if self._options.scheduler:
            return DaskPool(enter_context(connect_to_scheduler(self._options.scheduler)))
        job_count = self._options.jobs or 1
        return ProcessPool(enter_context(open_process_pool(job_count)), job_count)


class TaskRunner:
    """Runs tasks. Their results depend neither on the workers nor on the checkpoints.

    Args:
        options: Where tasks run; by default in this process.
        checkpoints: Where the results of tasks with a key are saved, and looked up first.

    Attributes:
        options: The argument.
    """

    def __init__(
        self, options: WorkerOptions | None = None, checkpoints: CheckpointStore | None = None
    ) -> None:
        self.options = options or WorkerOptions()
        self._checkpoints = checkpoints
        self._pool_handle = _PoolHandle(self.options)
        self._scope = ""

    @property
    def has_checkpoints(self) -> bool:
        """Whether results are saved."""
        return self._checkpoints is not None

    def create_scope(self, *inputs: Any) -> Self:
        """Return a runner on the same workers, whose keys also depend on these array trees."""
        runner = copy(self)
        if self._checkpoints:
            runner._scope = compute_digest(self._scope, inputs)
        return runner

    @contextmanager
    def keep_workers(self) -> Iterator[None]:
        """Connect to the workers for the whole block, instead of for each `map_tasks`.

        Raises:
            MissingDependencyError: The `cluster` extra is not installed.
            WorkerError: The scheduler is unreachable.
        """
        with self._pool_handle.open_pool():
            yield

    def map_tasks[Result](self, tasks: Iterable[Task[Result]]) -> Iterator[Result]:
        """Yield the results of `tasks` in order. Only a few tasks per worker exist at any time.

        Raises:
            WorkerError: A worker or the cluster has failed.
        """
        with self._pool_handle.open_pool() as pool:
            pending: deque[Callable[[], Result]] = deque()
            for task in tasks:
                pending.append(self._start_task(task, pool))
                del task
                max_count = _PENDING_TASKS_PER_WORKER * pool.count_workers() if pool else 0
                while len(pending) > max_count:
                    yield pending.popleft()()
            while pending:
                yield pending.popleft()()

    def load_result(
        self,
        key: Any,
        shared_arrays: Sequence[np.ndarray] = (),
        spill_store: SpillStore | None = None,
    ) -> Any:
        """Return the saved result of `key`, or None; see `CheckpointStore.load_tree`."""
        if not self._checkpoints or key is None:
            return None
        return self._checkpoints.load_tree(self._hash_key(key), shared_arrays, spill_store)

    def save_result(self, key: Any, result: Any, shared_arrays: Sequence[np.ndarray] = ()) -> None:
        """Save the result of `key`, if there are checkpoints; see `CheckpointStore.save_tree`."""
        if self._checkpoints and key is not None:
            self._checkpoints.save_tree(self._hash_key(key), download_tree(result), shared_arrays)

    def _start_task[Result](
        self, task: Task[Result], pool: "WorkerPool | None"
    ) -> Callable[[], Result]:
        """Return a function that waits for the result. A checkpoint is loaded only by that."""

        def start_function() -> Callable[[], Result]:
            wait_for_result = pool.submit_function(task.function) if pool else task.function
            release_pages()
            return partial(self._finish_task, task.key, wait_for_result)

        def load_or_compute() -> Result:
            result: Result | None = self.load_result(task.key)
            return start_function()() if result is None else result

        if self._checkpoints and self._checkpoints.has_key(self._hash_key(task.key)):
            return load_or_compute
        return start_function()

    def _finish_task[Result](self, key: Any, wait_for_result: Callable[[], Result]) -> Result:
        result = wait_for_result()
        release_pages()
        self.save_result(key, result)
        return result

    def _hash_key(self, key: Any) -> str:
        return compute_digest(self._scope, key)
