import numpy as np
import pytest

from deep_forest_core.compute import spill_store
from deep_forest_core.compute.spill_store import SpillStore


def test_store_keeps_array_in_memory_within_budget():
    values = np.arange(10)
    assert SpillStore().store_array(values) is values


def test_spilled_arrays_are_intact_across_files(monkeypatch):
    monkeypatch.setattr(spill_store, "MEMORY_BUDGET_BYTES", 0)
    monkeypatch.setattr(spill_store, "FILE_SIZE_BYTES", 256)
    store = SpillStore()
    originals = [np.arange(size, dtype=np.uint16)[::-1] for size in (1, 32, 33, 500, 7)]
    spilled = [store.store_array(values) for values in originals]
    for actual, expected in zip(
        spill_store.iterate_releasing_pages(spilled, 2), originals, strict=True
    ):
        assert not np.shares_memory(actual, expected)
        np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.fixture
def store_without_disk(monkeypatch, tmp_path):
    monkeypatch.setattr(spill_store, "MEMORY_BUDGET_BYTES", 0)
    monkeypatch.setattr(spill_store.tempfile, "tempdir", str(tmp_path / "missing"))
    return SpillStore()


def test_store_falls_back_to_memory_and_warns_once(store_without_disk, monkeypatch, caplog):
    monkeypatch.setattr(spill_store, "MIN_FREE_MEMORY_BYTES", 0)
    values = np.arange(10)
    assert all(store_without_disk.store_array(values) is values for _ in range(2))
    assert caplog.text.count("data stays in memory") == 1


def test_store_raises_when_disk_and_memory_are_exhausted(store_without_disk, monkeypatch):
    monkeypatch.setattr(spill_store, "MIN_FREE_MEMORY_BYTES", 2**62)
    with pytest.raises(FileNotFoundError):
        store_without_disk.store_array(np.arange(10))
