"""Data-parallel training under torchrun. Without torchrun, the only process is rank 0."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
from torch import distributed
from torch.nn.parallel import DistributedDataParallel

# Long, because the other ranks wait at a barrier while rank 0 generates the scenes.
_PROCESS_GROUP_TIMEOUT = timedelta(hours=24)


@contextmanager
def init_process_group() -> Iterator[None]:
    """Join torchrun's process group for the duration of the context, if there is one."""
    if "WORLD_SIZE" not in os.environ:
        yield
        return
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    distributed.init_process_group(timeout=_PROCESS_GROUP_TIMEOUT)
    try:
        yield
    finally:
        distributed.destroy_process_group()


def get_rank() -> int:
    """Return the index of this process."""
    return distributed.get_rank() if _is_distributed() else 0


def is_rank_zero() -> bool:
    """Return whether this is the process that writes checkpoints, logs and weights."""
    return get_rank() == 0


def get_world_size() -> int:
    """Return the number of processes."""
    return distributed.get_world_size() if _is_distributed() else 1


def wait_at_barrier() -> None:
    """Block until every process has called this function."""
    if _is_distributed():
        distributed.barrier()


@contextmanager
def run_rank_zero_first() -> Iterator[None]:
    """Run the context on rank 0 before the other ranks, which then reuse the files it wrote."""
    if not is_rank_zero():
        wait_at_barrier()
    yield
    if is_rank_zero():
        wait_at_barrier()


def wrap_data_parallel(network: torch.nn.Module) -> torch.nn.Module:
    """Return a module that runs `network` and averages its gradients over all processes."""
    return DistributedDataParallel(network) if _is_distributed() else network


def _is_distributed() -> bool:
    return distributed.is_available() and distributed.is_initialized()
