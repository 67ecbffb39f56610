"""Thread parallelism for kernels that release the GIL."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar

from deep_forest_core.progress import track_progress


def _count_available_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


THREAD_COUNT = int(os.environ.get("NUMBA_NUM_THREADS") or _count_available_cores())
"""`NUMBA_NUM_THREADS` if it is set, or else the number of cores available to the process."""

_thread_limit = ContextVar("thread_limit", default=THREAD_COUNT)


@contextmanager
def limit_threads(count: int) -> Iterator[None]:
    """Limit `parallel_map` to `count` threads when the current thread calls it."""
    token = _thread_limit.set(count)
    try:
        yield
    finally:
        _thread_limit.reset(token)


def get_thread_limit() -> int:
    """Return the number of threads that the current thread may use."""
    return _thread_limit.get()


def parallel_map[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], *, description: str = ""
) -> list[Result]:
    """Apply `function` to `items` in a thread pool, and return the results in order.

    With a `description`, the work has a progress bar.
    """
    items = list(items)

    def collect_results(results: Iterable[Result]) -> list[Result]:
        return list(track_progress(results, description, len(items)) if description else results)

    thread_count = get_thread_limit()
    if thread_count == 1 or len(items) == 1:
        return collect_results(map(function, items))
    with ThreadPoolExecutor(thread_count) as pool:
        return collect_results(pool.map(function, items))
