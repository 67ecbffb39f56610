from types import SimpleNamespace

from deep_forest_infer.model.base import get_training_scenes, was_trained_on


def test_get_training_scenes_assumes_thesis_preset_when_card_has_none():
    model = SimpleNamespace(card={"seeds": [1, 2]})
    assert get_training_scenes(model) == [(1, "thesis"), (2, "thesis")]


def test_was_trained_on_compares_seed_and_preset():
    model = SimpleNamespace(card={"seeds": [1, 2], "presets": ["thesis", "varied"]})
    assert was_trained_on(model, {"seed": 2, "preset": "varied"})
    assert not was_trained_on(model, {"seed": 2, "preset": "thesis"})
