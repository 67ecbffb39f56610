import hashlib
from pathlib import Path

import numpy as np
import pytest

from deep_forest_core.errors import InsufficientCoverageError
from deep_forest_infer.training import sample_cache
from deep_forest_infer.training.tasks.unet import SampleVariant


@pytest.fixture
def cache_sample(tmp_path, monkeypatch):
    """A function that caches one constant sample of a scene with seed 5, and returns its path."""
    monkeypatch.setattr(sample_cache, "read_description", lambda _: {"seed": 5})

    def cache_constant_sample(value, cache_key):
        [[path]] = sample_cache.cache_scene_samples(
            [Path("scene")],
            lambda *_: np.array(value),
            tmp_path,
            variants=[SampleVariant.AUGMENTED_CELLS],
            cache_key=cache_key,
        )
        return path

    return cache_constant_sample


def test_cache_reuses_sample_with_same_key(cache_sample):
    cache_sample(1, "key")
    assert np.load(cache_sample(2, "key")) == 1


def test_cache_rebuilds_sample_when_key_changes(cache_sample):
    cache_sample(1, "key")
    assert np.load(cache_sample(2, "other key")) == 2


def test_cache_skips_refused_scene_unless_it_is_the_only_one(tmp_path, monkeypatch):
    monkeypatch.setattr(sample_cache, "read_description", lambda path: {"seed": int(path.name)})

    def build_sample(scene_directory, seed, variant):
        if seed == 1:
            raise InsufficientCoverageError("too few views")
        return np.array(seed)

    def cache_scenes(*names):
        return sample_cache.cache_scene_samples(
            list(map(Path, names)), build_sample, tmp_path, variants=["clean"], cache_key=""
        )

    assert [np.load(path) for [path] in cache_scenes("1", "2")] == [2]
    with pytest.raises(InsufficientCoverageError, match="every scene was skipped"):
        cache_scenes("1")


def test_cache_file_name_matches_stored_runs(cache_sample):
    expected = hashlib.sha256(b"[{'seed': 5}, 'key', 'spoiled cells']").hexdigest()[:16]
    assert cache_sample(1, "key").stem == expected
