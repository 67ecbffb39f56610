"""The form in which a task and its result travel between the client and a worker."""

import io
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Self, override

import cv2
import numpy as np
import torch

from deep_forest_core.compute.spill_store import release_heap
from deep_forest_core.compute.threads import limit_threads
from deep_forest_core.errors import WorkerError
from deep_forest_infer.nn.arrays import download_tree
from deep_forest_infer.nn.devices import select_device
from deep_forest_infer.tasks.code_version import compute_source_digest

_CACHED_NETWORK_COUNT = 4


class _PortablePickler(pickle.Pickler):
    """Sends a network to the receiver's device, and the arrays on a device to its host."""

    @override
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor) and not value.is_cpu:
            return np.asarray, (download_tree(value),)
        if not isinstance(value, torch.nn.Module):
            return NotImplemented
        file = io.BytesIO()
        torch.save(value, file)
        return _load_network, (file.getvalue(),)


@lru_cache(_CACHED_NETWORK_COUNT)
def _load_network(data: bytes) -> Any:
    return torch.load(io.BytesIO(data), select_device(), weights_only=False)


@dataclass(frozen=True)
class Payload:
    """A pickled value, which neither Dask nor multiprocessing inspects.

    Attributes:
        source_digest: The sender's `compute_source_digest`.
        data: The pickle, without the contents of its arrays.
        buffers: Those contents. They share the value's memory, so sending copies nothing.
    """

    source_digest: str
    data: bytes
    buffers: list[np.ndarray]

    @classmethod
    def from_value(cls, value: Any) -> Self:
        """Pickle `value`."""
        file = io.BytesIO()
        buffers: list[pickle.PickleBuffer] = []
        _PortablePickler(file, 5, buffer_callback=buffers.append).dump(value)
        arrays = [np.frombuffer(buffer.raw(), np.uint8) for buffer in buffers]
        return cls(compute_source_digest(), file.getvalue(), arrays)

    def load_value(self) -> Any:
        """Unpickle the value.

        Raises:
            WorkerError: The sender runs other source code.
        """
        if self.source_digest != compute_source_digest():
            raise WorkerError(
                "a worker runs another version of deep_forest; install this one on all workers, "
                "and restart them"
            )
        # A received buffer may be unaligned or read-only, for which Numba would compile again.
        return pickle.loads(self.data, buffers=[buffer.copy() for buffer in self.buffers])


def run_payload(payload: Payload, thread_count: int) -> Payload:
    """Call the pickled function with `thread_count` threads. This is a worker's entry point."""
    function: Callable[[], Any] = payload.load_value()
    torch.set_num_threads(thread_count)
    cv2.setNumThreads(thread_count)
    with limit_threads(thread_count):
        result = function()
    del function
    release_heap()
    return Payload.from_value(result)
