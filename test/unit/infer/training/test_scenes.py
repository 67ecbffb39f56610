from pathlib import Path
from unittest.mock import Mock, call

import pytest

from deep_forest_infer.training.options import TrainingOptions
from deep_forest_infer.training.scenes import SceneType, collect_occupancy_scenes


def record_generated_scenes(**values):
    options = TrainingOptions(seeds=(1, 2), output_directory="run", **values)
    simulator = Mock(**{"generate_scenes.return_value": []})
    collect_occupancy_scenes(options, options.model, simulator)
    return simulator.generate_scenes.call_args_list


@pytest.mark.parametrize(
    ("model", "training_type", "validation_type"),
    [
        ("unet", SceneType.MIXED, SceneType.THESIS),
        ("v3", SceneType.THESIS, SceneType.THESIS),
        ("v4", SceneType.THESIS_WITH_REFLECTANCE, SceneType.THESIS_WITH_REFLECTANCE),
    ],
)
def test_collect_scenes_generates_types_that_model_needs(model, training_type, validation_type):
    assert record_generated_scenes(model=model, validation_scenes=()) == [
        call(training_type, (1, 2), Path("run/scenes")),
        call(validation_type, (202, 204, 205), Path("run/validation")),
    ]


def test_collect_scenes_generates_no_validation_scenes_by_default():
    assert record_generated_scenes() == [call(SceneType.MIXED, (1, 2), Path("run/scenes"))]
