import math
from typing import Literal

import pytest
from pydantic import Field, field_validator, model_validator

from deep_forest_core.errors import OptionError
from deep_forest_core.options import OptionsModel


class GridOptions(OptionsModel):
    voxel: float = Field(0.25, gt=0, json_schema_extra={"unit": "m"})


class ExampleOptions(OptionsModel):
    max_gap: float = Field(1.0, ge=0, le=86_400, description="Gap", json_schema_extra={"unit": "s"})
    min_gap: float = 0.0
    mode: Literal["fast", "exact"] = "fast"
    name: str = "flight"
    grid: GridOptions = GridOptions()

    @field_validator("name")
    @classmethod
    def check_name(cls, name):
        if not name.islower():
            raise ValueError("must be lowercase")
        return name

    @model_validator(mode="after")
    def check_gaps(self):
        if self.min_gap > self.max_gap:
            raise ValueError("min_gap must not exceed max_gap")
        return self


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({"max_gap": -1.0}, "max_gap must be between 0 and 86400 s, got -1.0"),
        ({"grid": {"voxel": 0}}, "grid.voxel must be > 0 m, got 0"),
        ({"min_gap": math.nan}, "min_gap must be a finite number, got nan"),
        ({"mode": "slow"}, "mode must be 'fast' or 'exact', got 'slow'"),
        ({"name": "A"}, "name must be lowercase, got 'A'"),
        ({"min_gap": 2}, "min_gap must not exceed max_gap"),
        ({"gap": 1}, "unknown option 'gap'; the options are max_gap, min_gap, mode, name, grid"),
    ],
)
@pytest.mark.parametrize(
    "create_options", [lambda values: ExampleOptions(**values), ExampleOptions.model_validate]
)
def test_invalid_option_raises_one_line_error(create_options, values, expected):
    with pytest.raises(OptionError) as info:
        create_options(values)
    assert str(info.value) == expected


def test_model_exposes_default_and_description():
    assert ExampleOptions.get_default("max_gap") == 1.0
    assert ExampleOptions.get_description("max_gap") == "Gap"


def test_replace_fields_keeps_other_values():
    options = ExampleOptions(name="survey").replace_fields(max_gap=5)
    assert options == ExampleOptions(name="survey", max_gap=5)


def test_replace_fields_validates_changes():
    with pytest.raises(OptionError, match="max_gap must be"):
        ExampleOptions().replace_fields(max_gap=-1)


def test_check_field_ignores_constraints_between_fields():
    ExampleOptions.check_field("min_gap", 2)
    with pytest.raises(OptionError, match="max_gap must be"):
        ExampleOptions.check_field("max_gap", -1)
