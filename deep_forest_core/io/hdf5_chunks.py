"""Reads and writes the shuffled, deflated chunks of an HDF5 dataset, bypassing its filters.

zlib-ng and libdeflate produce and read the same format as HDF5's zlib, about five times as fast and
on several threads. A chunk that holds only the fill value is not stored.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import cv2
import h5py
import imagecodecs
import numpy as np
import xarray as xr
from xarray.core import indexing

from deep_forest_core.compute.threads import parallel_map
from deep_forest_core.errors import InputError

COMPRESSION_LEVEL = 1

_FILTERS = [h5py.h5z.FILTER_SHUFFLE, h5py.h5z.FILTER_DEFLATE]


class _Overlap(NamedTuple):
    """The part of a region in the chunk that starts at `offset`, as an index into each of them."""

    offset: tuple[int, ...]
    in_chunk: tuple[slice, ...]
    in_region: tuple[slice, ...]


def has_supported_filters(dataset: h5py.Dataset) -> bool:
    """Return whether `dataset` is shuffled, then deflated, and has no other filter."""
    properties = dataset.id.get_create_plist()
    filters = [properties.get_filter(index)[0] for index in range(properties.get_nfilters())]
    return filters == _FILTERS


def write_region(dataset: h5py.Dataset, start: Sequence[int], values: np.ndarray) -> None:
    """Write `values` from the index `start`, to a region that was not written before.

    `dataset` must satisfy `has_supported_filters`.
    """
    values = values.astype(dataset.dtype, copy=False)
    fill_chunk = np.full(dataset.chunks, dataset.fillvalue)
    fill_bytes = fill_chunk.tobytes()

    def encode_chunk(overlap: _Overlap) -> bytes | None:
        chunk = values[overlap.in_region]
        if chunk.shape != fill_chunk.shape:
            chunk = fill_chunk.copy()
            chunk[overlap.in_chunk] = values[overlap.in_region]
        chunk_bytes = chunk.tobytes()
        return None if chunk_bytes == fill_bytes else _compress_chunk(chunk_bytes, chunk.itemsize)

    dataset_shape = dataset.shape
    overlaps = list(_iterate_overlaps(start, values.shape, fill_chunk.shape))
    for overlap, data in zip(overlaps, parallel_map(encode_chunk, overlaps), strict=True):
        if data is None:
            continue
        stop = np.minimum(np.add(overlap.offset, fill_chunk.shape), dataset_shape)
        part = values[overlap.in_region]
        if part.shape == tuple(stop - overlap.offset):
            dataset.id.write_direct_chunk(overlap.offset, data)
        else:  # HDF5 merges the parts of a chunk that several regions share.
            slices = zip(start, overlap.in_region, strict=True)
            dataset[*(slice(first + span.start, first + span.stop) for first, span in slices)] = (
                part
            )


def create_lazy_array(dataset: h5py.Dataset) -> Any:
    """Return the data of an xarray variable for a dataset that `has_supported_filters`."""
    return indexing.LazilyIndexedArray(_ChunkReader(dataset))


class _ChunkReader(xr.backends.BackendArray):
    def __init__(self, dataset: h5py.Dataset) -> None:
        self.shape, self.dtype = dataset.shape, dataset.dtype
        self._dataset = dataset
        self._chunk_shape = dataset.chunks

    def __getitem__(self, key: Any) -> Any:
        return indexing.explicit_indexing_adapter(
            key, self.shape, indexing.IndexingSupport.BASIC, self._read_region
        )

    @cached_property
    def _is_stored(self) -> np.ndarray:
        """The mask of the stored chunks. HDF5 would scan its index for each single query."""
        is_stored = np.zeros(-(np.negative(self.shape) // self._chunk_shape), bool)

        def mark_chunk(info: Any) -> None:
            is_stored[self._get_chunk_index(info.chunk_offset)] = True

        self._dataset.id.chunk_iter(mark_chunk)
        return is_stored

    def _get_chunk_index(self, offset: Sequence[int]) -> tuple[int, ...]:
        return tuple(first // size for first, size in zip(offset, self._chunk_shape, strict=True))

    def _read_region(self, key: tuple[Any, ...]) -> np.ndarray:
        if not all(isinstance(span, slice) and span.step in (None, 1) for span in key):
            return np.asarray(self._dataset[key])
        ranges = [range(size)[span] for size, span in zip(self.shape, key, strict=True)]
        values = np.empty(list(map(len, ranges)), self.dtype)
        is_stored, fill_value = self._is_stored, self._dataset.fillvalue

        def read_overlap(overlap: _Overlap) -> None:
            if is_stored[self._get_chunk_index(overlap.offset)]:
                values[overlap.in_region] = self._read_chunk(overlap.offset)[overlap.in_chunk]
            else:
                values[overlap.in_region] = fill_value

        start = [span.start for span in ranges]
        parallel_map(read_overlap, _iterate_overlaps(start, values.shape, self._chunk_shape))
        return values

    def _read_chunk(self, offset: tuple[int, ...]) -> np.ndarray:
        skipped_filters, data = self._dataset.id.read_direct_chunk(offset)
        if skipped_filters:
            return np.asarray(self._dataset[*map(slice, offset, np.add(offset, self._chunk_shape))])
        item_size = self.dtype.itemsize
        try:
            data = imagecodecs.deflate_decode(data, out=math.prod(self._chunk_shape) * item_size)
        except imagecodecs.DeflateError as error:
            raise InputError(
                f"{self._dataset.file.filename} is damaged: the chunk of {self._dataset.name[1:]} "
                f"at {offset} cannot be decompressed"
            ) from error
        byte_planes = np.frombuffer(data, np.uint8).reshape(item_size, 1, -1)
        return np.asarray(cv2.merge(list(byte_planes)).view(self.dtype).reshape(self._chunk_shape))


def _compress_chunk(chunk_bytes: bytes, item_size: int) -> bytes:
    byte_planes = cv2.split(np.frombuffer(chunk_bytes, np.uint8).reshape(1, -1, item_size))
    return bytes(imagecodecs.zlibng_encode(b"".join(byte_planes), level=COMPRESSION_LEVEL))


def _iterate_overlaps(
    start: Sequence[int], shape: Sequence[int], chunk_shape: Sequence[int]
) -> Iterator[_Overlap]:
    """Yield the overlap with each chunk of the region of `shape` from the index `start`."""
    axes = []
    for first, size, chunk_size in zip(start, shape, chunk_shape, strict=True):
        offsets = range(first - first % chunk_size, first + size, chunk_size)
        spans = [(max(offset, first), min(offset + chunk_size, first + size)) for offset in offsets]
        axes.append(
            [
                (offset, slice(low - offset, high - offset), slice(low - first, high - first))
                for offset, (low, high) in zip(offsets, spans, strict=True)
            ]
        )
    for parts in itertools.product(*axes):
        yield _Overlap(*zip(*parts, strict=True))
