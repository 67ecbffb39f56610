"""A checkpoint is returned exactly or not at all, and a failed write stops no run."""

import numpy as np
import pytest

from deep_forest_core.io import checkpoints
from deep_forest_core.io.checkpoints import CheckpointStore, compute_digest

VALUES = np.random.default_rng(0).normal(size=(6, 8))


@pytest.fixture
def directory(tmp_path):
    return tmp_path / "out" / "checkpoints"


@pytest.fixture
def store(directory):
    store = CheckpointStore(directory)
    store.save_tree("key", [VALUES[:, ::2], "text"])
    return store


def test_load_tree_returns_writable_copy_in_new_store(store, directory):
    values, text = CheckpointStore(directory).load_tree("key")
    np.testing.assert_array_equal(values, VALUES[:, ::2])
    assert values.flags.writeable
    assert text == "text"
    assert store.load_tree("other") is None


def test_shared_arrays_are_not_written(store, directory):
    store.save_tree("shared", [VALUES], [VALUES])
    assert (directory / "shared.lz4").stat().st_size < VALUES.nbytes
    assert store.load_tree("shared", [VALUES])[0] is VALUES


def test_load_tree_ignores_every_truncation(store, directory):
    path = directory / "key.lz4"
    data = path.read_bytes()
    for size in range(len(data)):
        path.write_bytes(data[:size])
        assert store.load_tree("key") is None
    store.save_tree("key", 1)
    assert store.load_tree("key") == 1


def test_load_tree_ignores_every_corrupt_byte(store, directory):
    path = directory / "key.lz4"
    data = path.read_bytes()
    for index, value in enumerate(data):
        path.write_bytes(data[:index] + bytes([value ^ 1]) + data[index + 1 :])
        assert store.load_tree("key") is None


def test_load_tree_ignores_renamed_file(store, directory):
    (directory / "key.lz4").rename(directory / "other.lz4")
    assert store.load_tree("other") is None


def test_load_tree_ignores_later_format_version(store, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "CHECKPOINT_FORMAT_VERSION", 2)
        store.save_tree("key", 1)
    assert store.load_tree("key") is None
    assert "format version 2" in caplog.text


def test_save_tree_warns_once_and_keeps_earlier_files_if_disk_is_full(store, monkeypatch, caplog):
    monkeypatch.setattr(checkpoints, "MIN_FREE_DISK_BYTES", 2**80)
    for key in ("second", "third"):
        store.save_tree(key, 1)
        assert not store.has_key(key)
    assert caplog.text.count("the disk is nearly full") == 1
    assert store.has_key("key")


def test_remove_saved_keeps_checkpoints_of_earlier_run(store, directory, tmp_path):
    later_store = CheckpointStore(directory)
    later_store.save_tree("later", 1)
    later_store.remove_saved()
    assert [path.name for path in directory.iterdir()] == ["key.lz4"]
    store.remove_saved()
    assert not list(tmp_path.iterdir())


def test_compute_digest_depends_on_values_shape_and_dtype_but_not_on_layout():
    variants = [VALUES, VALUES + 1e-12, VALUES.reshape(8, 6), VALUES.view(np.int64), [VALUES]]
    assert len({compute_digest(variant) for variant in variants}) == len(variants)
    assert compute_digest(np.asfortranarray(VALUES)) == compute_digest(VALUES)
