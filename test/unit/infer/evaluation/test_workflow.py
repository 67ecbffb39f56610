from types import SimpleNamespace

import pytest

from deep_forest_core.errors import OptionError
from deep_forest_infer.evaluation.options import EvaluationOptions
from deep_forest_infer.evaluation.workflow import select_layers
from deep_forest_infer.model.base import ModelSpec


def create_models(*model_layers):
    return [SimpleNamespace(spec=ModelSpec(layers=layers)) for layers in model_layers]


def test_select_layers_defaults_to_layers_that_all_models_predict():
    models = create_models((200, 300), (), (300, 400))
    assert select_layers(EvaluationOptions(), models) == [300]


def test_select_layers_accepts_any_layers_when_models_are_unrestricted():
    assert select_layers(EvaluationOptions(layers=(9, 2)), create_models(())) == [2, 9]


@pytest.mark.parametrize("values", [{"layers": (250,)}, {"frustum": True}, {"all_slabs": True}])
def test_select_layers_rejects_slabs_that_model_cannot_predict(values):
    with pytest.raises(OptionError, match=r"only in layers \[200, 300\]"):
        select_layers(EvaluationOptions(**values), create_models((200, 300)))
