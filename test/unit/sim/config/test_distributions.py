"""The ranges and choices of presets."""

from hypothesis import given
from hypothesis import strategies as st

from deep_forest_sim.config.distributions import (
    UniformRange,
    WeightedChoice,
    list_boundary_samples,
    sample_values,
)

PROBABILITIES = st.floats(0, 1, exclude_max=True)


@given(PROBABILITIES, st.booleans(), st.booleans())
def test_range_quantile_stays_within_limits(probability, is_logarithmic, is_integer):
    value = UniformRange("key", 3, 17, is_logarithmic, is_integer).compute_quantile(probability)
    assert 3 <= value <= 17
    assert isinstance(value, int) or not is_integer


@given(PROBABILITIES)
def test_choice_never_selects_option_with_zero_weight(probability):
    choice = WeightedChoice("key", ["a", "b", "c", "d"], [0, 1, 2, 0], {})
    assert choice.select_option(probability) in ("b", "c")


def test_sample_values_merges_common_values_into_option():
    choice = WeightedChoice("key", [{"views": 4, "fov": 30}], [1], {"fov": 60})
    assert sample_values({"survey": choice}, 0) == {"survey": {"views": 4, "fov": 60}}


def test_boundary_samples_contain_every_limit_and_option():
    choice = WeightedChoice("a", [None, UniformRange("a/1", 1, 2, False, False)], [1, 1], {})
    samples = list_boundary_samples({"a": choice, "b": UniformRange("b", 5, 6, False, True)})
    assert {sample["a"] for sample in samples} == {None, 1, 2}
    assert {sample["b"] for sample in samples} == {5, 6}
