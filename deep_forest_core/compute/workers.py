"""Worker processes on this machine, and the connection to a Dask cluster."""

import logging
import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing.connection import Connection
from typing import Any

from deep_forest_core.errors import WorkerError, require_extra

logger = logging.getLogger(__name__)

KILLED_WORKER_MESSAGE = "a worker process was killed; if memory ran out, reduce --jobs"

_SCHEDULER_TIMEOUT_S = 10


@contextmanager
def open_process_pool(job_count: int) -> Iterator[ProcessPoolExecutor]:
    """Yield a pool whose workers exit with the block or with this process, even within a task."""
    # The start method is explicit, because the default differs between Python versions and "fork"
    # would copy the locks of other threads.
    context = multiprocessing.get_context("spawn")
    shutdown_reader, shutdown_writer = context.Pipe(duplex=False)
    with (
        shutdown_reader,
        ProcessPoolExecutor(job_count, context, _initialize_worker, (shutdown_reader,)) as pool,
        shutdown_writer,  # It closes first, so the pool does not wait for running tasks.
    ):
        yield pool


@contextmanager
def connect_to_scheduler(address: str) -> Iterator[Any]:
    """Yield a `distributed.Client` of the Dask scheduler at `address`.

    Raises:
        MissingDependencyError: The `cluster` extra is not installed.
        WorkerError: The scheduler is unreachable.
    """
    with require_extra("cluster"):
        import distributed
    # The client's failures are reported as WorkerError, so its log would duplicate them.
    logging.getLogger("distributed.client").setLevel(logging.CRITICAL)
    try:
        # A Client that fails to resolve the address hangs at interpreter exit.
        distributed.comm.resolve_address(address)
        client = distributed.Client(address, timeout=_SCHEDULER_TIMEOUT_S, set_as_default=False)
    except (OSError, ValueError) as error:
        raise WorkerError(f"cannot connect to a Dask scheduler at {address}: {error}") from error
    with client:
        if not client.nthreads():
            logger.warning("The scheduler has no workers yet; waiting for one.")
        yield client


def _initialize_worker(shutdown_reader: Connection) -> None:
    """Exit this worker when the pipe closes, which happens however the parent terminates."""

    def exit_on_pipe_close() -> None:
        shutdown_reader.poll(None)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C.
    threading.Thread(target=exit_on_pipe_close, daemon=True).start()
