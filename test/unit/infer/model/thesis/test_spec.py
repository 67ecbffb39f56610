import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from deep_forest_core.errors import OptionError
from deep_forest_infer.model.thesis.spec import ThesisModelSpec


@given(st.sampled_from(["v1", "v2", "v3"]), st.integers(-40, 600), st.integers(1, 30))
def test_find_predictable_slabs_inverts_get_input_planes(name, first_slab, slab_count):
    architecture = ThesisModelSpec(name)
    slabs = first_slab + 5 * np.arange(slab_count)
    planes = architecture.get_input_planes(slabs)
    assert np.ptp(planes, axis=1).max() + 1 == (1 if name == "v1" else 16)
    np.testing.assert_array_equal(architecture.find_predictable_slabs(np.unique(planes)), slabs)


@pytest.mark.parametrize(
    ("name", "layers", "message"),
    [
        ("v5", (), "one of v1"),
        ("v4", (), "needs --layers"),
        ("v1", (200,), "only to v4"),
        ("v4", (550,), "from 0 to 549"),
    ],
)
def test_thesis_spec_rejects_invalid_architecture(name, layers, message):
    with pytest.raises(OptionError, match=message):
        ThesisModelSpec(name, layers=layers)
