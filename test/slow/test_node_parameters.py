"""`read_parameters` with a real rclpy node."""

from enum import StrEnum
from pathlib import Path

import pytest
from pydantic import Field

from deep_forest_core.errors import OptionError
from deep_forest_core.options import OptionsModel

pytestmark = pytest.mark.ros


class Mode(StrEnum):
    FAST = "fast"
    EXACT = "exact"


class ExampleParameters(OptionsModel):
    count: int = Field(3, ge=1, le=10, description="A count")
    spacing: float = Field(1.5, gt=0)
    name: str = "flight"
    refine: bool = True
    mode: Mode = Mode.FAST
    output: Path | None = None


@pytest.fixture
def create_node():
    import rclpy
    from rclpy.parameter import Parameter

    context = rclpy.Context()
    rclpy.init(context=context, signal_handler_options=rclpy.SignalHandlerOptions.NO)
    nodes = []

    def create_node_with_overrides(**values):
        overrides = [Parameter(name, value=value) for name, value in values.items()]
        nodes.append(rclpy.create_node("example", context=context, parameter_overrides=overrides))
        return nodes[-1]

    yield create_node_with_overrides
    for node in nodes:
        node.destroy_node()
    context.shutdown()


@pytest.fixture
def parameters():
    from deep_forest_core.nodes import parameters

    return parameters


def test_read_parameters_returns_defaults_without_overrides(create_node, parameters):
    assert parameters.read_parameters(create_node(), ExampleParameters) == ExampleParameters()


def test_read_parameters_converts_integers_and_strings(create_node, parameters):
    node = create_node(spacing=2, name=2027, output=2028, mode="exact")
    expected = ExampleParameters(spacing=2.0, name="2027", output=Path("2028"), mode=Mode.EXACT)
    assert parameters.read_parameters(node, ExampleParameters) == expected


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"count": 11}, "count must be between 1 and 10, got 11"),
        ({"count": 2.0}, "count must be an integer, got 2.0"),
        ({"spacing": 0}, "spacing must be > 0, got 0.0"),
        ({"refine": "yes"}, "refine must be true or false, got 'yes'"),
        ({"mode": "slow"}, "mode must be 'fast' or 'exact', got 'slow'"),
    ],
)
def test_invalid_parameter_is_rejected_on_read_and_on_set(
    create_node, parameters, overrides, message
):
    with pytest.raises(OptionError, match=message):
        parameters.read_parameters(create_node(**overrides), ExampleParameters)
    [(name, value)] = overrides.items()
    with pytest.raises(OptionError, match=message):
        parameters.validate_parameter(ExampleParameters, name, value)


def test_descriptors_have_description_and_range(create_node, parameters):
    node = create_node()
    parameters.read_parameters(node, ExampleParameters)
    count = node.describe_parameter("count")
    [count_range] = count.integer_range
    assert (count.description, count_range.from_value, count_range.to_value) == ("A count", 1, 10)
    assert node.describe_parameter("spacing").floating_point_range[0].from_value == 0


@pytest.mark.parametrize(("read_only", "expected_count"), [(True, 3), (False, 5)])
def test_parameter_changes_only_when_not_read_only(
    create_node, parameters, read_only, expected_count
):
    from rclpy.parameter import Parameter

    node = create_node()
    parameters.read_parameters(node, ExampleParameters, read_only=read_only)
    node.set_parameters([Parameter("count", value=5)])
    assert parameters.read_parameters(node, ExampleParameters).count == expected_count
