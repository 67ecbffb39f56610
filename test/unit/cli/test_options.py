import argparse
from pathlib import Path

import pytest

from deep_forest_cli.commands.compare import derive_input_names
from deep_forest_cli.main import build_parser
from deep_forest_cli.options import parse_int_ranges, parse_positive_int
from deep_forest_infer.options import MappingOptions


def test_parse_int_ranges_expands_ranges_without_duplicates():
    assert parse_int_ranges("0, 3-5,4") == [0, 3, 4, 5]


@pytest.mark.parametrize("text", ["0", "-1", "1.5", "many"])
def test_parse_positive_int_rejects_other_values(text):
    with pytest.raises(argparse.ArgumentTypeError, match="expected an integer >= 1"):
        parse_positive_int(text)


@pytest.mark.parametrize("name", sorted(MappingOptions.model_fields.keys() - {"refine"}))
def test_infer_defaults_equal_mapping_options(name):
    arguments = build_parser().parse_args(["infer", "flight", "-o", "out"])
    assert getattr(arguments, name) == getattr(MappingOptions(), name)


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        (["plot/spring/volume.nc", "plot/autumn"], ["spring", "autumn"]),
        (["a/scene", "b/scene"], ["a/scene", "b/scene"]),
        (["a", "b", "a"], ["a (1)", "b", "a (3)"]),
    ],
)
def test_derive_input_names_returns_unique_relative_paths(paths, expected):
    assert derive_input_names([Path(path) for path in paths]) == expected
