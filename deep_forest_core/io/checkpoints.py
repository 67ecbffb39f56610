"""Checkpoints: the results of finished tasks, from which an interrupted run continues.

A checkpoint is one LZ4 frame with checksums. It contains a line of JSON, which has the format, its
version and the encoded array tree, and then the arrays in NumPy's format, without pickle.
"""

import hashlib
import json
import logging
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import lz4.frame
import numpy as np

from deep_forest_core.compute.array_trees import decode_tree, encode_tree
from deep_forest_core.compute.spill_store import (
    SpillStore,
    iterate_releasing_pages,
    release_pages,
)
from deep_forest_core.compute.threads import parallel_map
from deep_forest_core.errors import InputError
from deep_forest_core.io.atomic import write_atomically
from deep_forest_core.io.versioning import check_format

logger = logging.getLogger(__name__)

CHECKPOINT_FORMAT = "Deep Forest checkpoint"
CHECKPOINT_FORMAT_VERSION = 1

MIN_FREE_DISK_BYTES = 2**31
"""No checkpoint is written with less free space, which is left for the outputs."""

_MIN_RELEASED_BYTES = 2**20  # Smaller arrays are not worth the system calls of `release_pages`.


def compute_digest(*trees: Any) -> str:
    """Return the hexadecimal SHA-256 of the types and the values of array trees."""

    def hash_array(array: np.ndarray) -> str:
        digest = hashlib.sha256(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        if array.nbytes >= _MIN_RELEASED_BYTES:
            release_pages()
        return f"{array.dtype.str} {array.shape} {digest.hexdigest()}"

    arrays: list[np.ndarray] = []
    document = encode_tree(trees, arrays)
    text = json.dumps([document, parallel_map(hash_array, arrays)])
    return hashlib.sha256(text.encode()).hexdigest()


class CheckpointStore:
    """A directory of array trees by key. A failure to read or write one only costs time.

    Args:
        directory: It is created by the first `save_tree`, and belongs to the store.
    """

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._is_writable = True
        self._has_resumed = False
        self._saved_paths: list[Path] = []
        self._created_directories = [
            path for path in (directory, *directory.parents) if not path.exists()
        ]

    def has_key(self, key: str) -> bool:
        """Return whether a checkpoint exists. It may still prove to be damaged."""
        return self._get_path(key).is_file()

    def save_tree(self, key: str, tree: Any, shared_arrays: Sequence[np.ndarray] = ()) -> None:
        """Write a checkpoint, unless the disk is nearly full.

        Args:
            key: A digest of all that determines `tree`.
            tree: An array tree.
            shared_arrays: Arrays that `load_tree` will receive too, and that are not written.
        """
        if not self._is_writable:
            return
        arrays = list(shared_arrays)
        header = {
            "format": CHECKPOINT_FORMAT,
            "format_version": CHECKPOINT_FORMAT_VERSION,
            "key": key,
            "tree": encode_tree(tree, arrays),
            "array_count": len(arrays) - len(shared_arrays),
        }
        try:
            self._write_file(self._get_path(key), header, arrays[len(shared_arrays) :])
        except OSError as error:
            self._is_writable = False
            logger.warning("No further checkpoints are written: %s.", error)

    def load_tree(
        self,
        key: str,
        shared_arrays: Sequence[np.ndarray] = (),
        spill_store: SpillStore | None = None,
    ) -> Any:
        """Return the tree of `key`, or None if its checkpoint is absent or damaged.

        Args:
            key: As in `save_tree`.
            shared_arrays: As in `save_tree`.
            spill_store: Receives each array as it is read, if the tree may not fit in memory.
        """
        if not self.has_key(key):
            return None
        path = self._get_path(key)
        arrays = list(shared_arrays)
        try:
            with lz4.frame.open(path) as file:
                header = json.loads(file.readline())
                check_format(path, header, CHECKPOINT_FORMAT, CHECKPOINT_FORMAT_VERSION)
                for _ in range(header["array_count"]):
                    array = np.lib.format.read_array(_Stream(file), allow_pickle=False)
                    arrays.append(spill_store.store_array(array) if spill_store else array)
                if file.read() or header["key"] != key:
                    raise ValueError("it has the contents of another file")
            tree = decode_tree(header["tree"], arrays)
        except (OSError, EOFError, RuntimeError, ValueError, LookupError, InputError) as error:
            logger.warning("The checkpoint %s is ignored: %s.", path, error)
            return None
        if not self._has_resumed:
            self._has_resumed = True
            logger.warning("Resuming from the checkpoints in %s.", self._directory)
        return tree

    def remove_saved(self) -> None:
        """Remove what this object has written, including the directories that it has created."""
        with suppress(OSError):
            for path in self._saved_paths:
                path.unlink(missing_ok=True)
            for directory in self._created_directories:
                directory.rmdir()

    def remove_all(self) -> None:
        """Remove the directory, with the checkpoints of earlier runs."""
        shutil.rmtree(self._directory, ignore_errors=True)

    def _get_path(self, key: str) -> Path:
        return self._directory / f"{key}.lz4"

    def _write_file(self, path: Path, header: dict[str, Any], arrays: list[np.ndarray]) -> None:
        path.unlink(missing_ok=True)  # A damaged file would be protected as a foreign one.
        with write_atomically(path, durable=False) as temporary_path:
            size_bytes = sum(array.nbytes for array in arrays)
            if shutil.disk_usage(self._directory).free < MIN_FREE_DISK_BYTES + size_bytes:
                raise OSError("the disk is nearly full")
            with lz4.frame.open(temporary_path, "wb", block_checksum=True) as file:
                file.write(json.dumps(header).encode() + b"\n")
                for array in iterate_releasing_pages(arrays):
                    np.lib.format.write_array(_Stream(file), array, allow_pickle=False)
        self._saved_paths.append(path)


class _Stream:
    """Hides a compressed file's descriptor, which NumPy would otherwise access directly."""

    def __init__(self, file: Any) -> None:
        self.read = file.read
        self.write = file.write
