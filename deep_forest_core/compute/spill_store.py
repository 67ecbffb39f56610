"""Storage that spills arrays to temporary files, to bound the memory use of long flights."""

import ctypes
import logging
import mmap
import os
import sys
import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import Field, replace
from typing import Any, ClassVar, Protocol

import numpy as np
import psutil

from deep_forest_core.compute.array_trees import map_arrays

logger = logging.getLogger(__name__)

MEMORY_BUDGET_BYTES = 2**25
"""Each store keeps this many bytes in memory before it starts to spill."""

FILE_SIZE_BYTES = 2**28
"""The size of a temporary file, which exists as long as any array in it."""

MIN_FREE_MEMORY_BYTES = 2**31
"""If the disk is full, arrays stay in memory while at least this much memory is available."""

_ALIGNMENT_BYTES = 64
_memory_maps = weakref.WeakValueDictionary[int, mmap.mmap]()


class MaskedImageRecord(Protocol):
    """A dataclass with an image and an optional mask, such as `View`."""

    __dataclass_fields__: ClassVar[dict[str, Field[Any]]]

    @property
    def image(self) -> np.ndarray:
        """The pixels."""

    @property
    def mask(self) -> np.ndarray | None:
        """The validity of each pixel, or None if all are valid."""


class SpillStore:
    """A thread-safe store that memory-maps the arrays beyond `MEMORY_BUDGET_BYTES`."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._stored_bytes = 0
        self._has_warned = False
        self._free_buffer: np.ndarray = np.empty(0, np.uint8)

    def store_view[Record: MaskedImageRecord](self, view: Record) -> Record:
        """Return a copy of `view` whose image and mask are in the store."""
        mask = None if view.mask is None else self.store_array(view.mask)
        return replace(view, image=self.store_array(view.image), mask=mask)

    def store_tree[Tree](self, tree: Tree) -> Tree:
        """Return a copy of an array tree whose arrays, except the small ones, are in the store."""
        return map_arrays(
            lambda values: self.store_array(values) if values.nbytes >= mmap.PAGESIZE else values,
            tree,
        )

    def store_array(self, values: np.ndarray) -> np.ndarray:
        """Return `values` itself, or an equal array that is mapped from a temporary file.

        Raises:
            OSError: The file cannot be written, and too little memory is available.
        """
        with self._lock:
            self._stored_bytes += values.nbytes
            if self._stored_bytes <= MEMORY_BUDGET_BYTES:
                return values
            try:
                return self._write_array(values)
            except OSError as error:
                self._free_buffer = self._free_buffer[:0]
                if psutil.virtual_memory().available < MIN_FREE_MEMORY_BYTES:
                    raise
                if not self._has_warned:
                    logger.warning(
                        "Cannot write to %s, so data stays in memory: %s.",
                        tempfile.gettempdir(),
                        error,
                    )
                self._has_warned = True
                return values

    def _write_array(self, values: np.ndarray) -> np.ndarray:
        padding = -values.nbytes % _ALIGNMENT_BYTES
        padded_size = values.nbytes + padding
        if padded_size > len(self._free_buffer):
            self._open_file(max(padded_size, FILE_SIZE_BYTES))
        # Writing through the memory map would raise SIGBUS on a full disk, instead of OSError.
        self._file.write(np.ascontiguousarray(values).data)
        self._file.seek(padding, os.SEEK_CUR)
        self._file.flush()
        mapped_bytes = self._free_buffer[: values.nbytes]
        self._free_buffer = self._free_buffer[padded_size:]
        return mapped_bytes.view(values.dtype).reshape(values.shape)

    def _open_file(self, size_bytes: int) -> None:
        self._file = tempfile.TemporaryFile(prefix="deep_forest_")  # noqa: SIM115
        self._file.truncate(size_bytes)
        memory_map = mmap.mmap(self._file.fileno(), 0)
        _memory_maps[id(memory_map)] = memory_map
        self._free_buffer = np.frombuffer(memory_map, np.uint8)


def release_pages() -> None:
    """Evict the pages of all spilled arrays from resident memory. The arrays stay readable."""
    for reference in _memory_maps.valuerefs():
        if (memory_map := reference()) is not None:
            memory_map.madvise(mmap.MADV_DONTNEED)


def release_heap() -> None:
    """Return freed heap memory to the operating system.

    glibc otherwise retains it, in fragments that the next tile or another thread cannot reuse.
    """
    if sys.platform == "linux":
        libc = ctypes.CDLL(None)
        if hasattr(libc, "malloc_trim"):
            libc.malloc_trim(0)


def iterate_releasing_pages[Item](
    items: Iterable[Item], release_interval: int = 16
) -> Iterator[Item]:
    """Yield `items`, and call `release_pages` every `release_interval` items and at the end."""
    for count, item in enumerate(items, 1):
        yield item
        if count % release_interval == 0:
            release_pages()
    release_pages()
