import pytest

from deep_forest_core.errors import ModelError
from deep_forest_core.io.volume_schema import VOLUME_VARIABLES
from deep_forest_infer.model.registry import read_model_spec


@pytest.mark.parametrize("name", ["unet", "v1", "v2", "v3", "v3b"])
def test_read_model_spec_describes_shipped_model(name):
    spec = read_model_spec(name)
    assert spec.needs_nir == (name in ("v2", "v3"))
    assert spec.supports_terrain == spec.is_incremental == (name == "unet")
    assert set(spec.output_variables) <= set(VOLUME_VARIABLES)


def test_read_model_spec_rejects_unknown_name():
    with pytest.raises(ModelError, match="v9"):
        read_model_spec("v9")
