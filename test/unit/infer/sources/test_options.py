"""Validation of the reading options, and their command-line form."""

import argparse
import math
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from deep_forest_core.errors import OptionError
from deep_forest_infer.poses.autopilots import Autopilot
from deep_forest_infer.poses.topics import TopicRole
from deep_forest_infer.sources.cli_options import add_read_options, get_read_options
from deep_forest_infer.sources.options import ReadOptions, StreamOptions


@pytest.fixture
def parser():
    parser = argparse.ArgumentParser()
    add_read_options(parser)
    return parser


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"max_gap": -1.0}, r"max_gap must be >= 0 s, got -1\.0"),
        ({"max_gap": math.nan}, "max_gap must be"),
        ({"spacing": math.inf}, "spacing must be"),
        ({"time_offset": 1e11}, "time_offset must be"),
        ({"scale": 0}, "scale must be > 0"),
        ({"altitude": math.nan}, "altitude must be"),
        ({"scale": 1, "altitude": 30}, "mutually exclusive"),
        ({"mount": [1, 2]}, "mount must be six numbers"),
        ({"mount": "0 0 0 0 down 0"}, "mount must be six numbers"),
        ({"mount": [0, 0, 0, 0, math.nan, 0]}, "mount must be six numbers"),
        ({"autopilot": "dji"}, "mavros.*got 'dji'"),
        ({"topics": {"camera": "/image"}}, "topics .*got 'camera'"),
        ({"field_of_view": None}, "unknown option 'field_of_view'"),
    ],
)
def test_read_options_reject_invalid_value(options, expected_message):
    with pytest.raises(OptionError, match=expected_message):
        ReadOptions(**options)


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("calibration", "camera.yaml", Path("camera.yaml")),
        ("autopilot", "px4", Autopilot.PX4),
        ("topics", {"image": "/left"}, {TopicRole.IMAGE: "/left"}),
        ("mount", np.arange(6), (0, 1, 2, 3, 4, 5)),
        ("scale", np.float32(0.5), 0.5),
        ("max_gap", math.inf, math.inf),
    ],
)
def test_read_options_convert_value(name, value, expected):
    assert getattr(ReadOptions(**{name: value}), name) == expected


def test_read_options_use_defaults_for_none():
    assert ReadOptions(**dict.fromkeys(ReadOptions.model_fields)) == ReadOptions()


def test_stream_options_read_empty_strings_as_unset():
    assert StreamOptions(autopilot="", mount="", calibration="") == StreamOptions()


@given(st.tuples(*[st.floats(-360, 360)] * 6), st.sampled_from([" ", ",", ", "]))
def test_mount_string_round_trips(mount, separator):
    assert StreamOptions(mount=separator.join(map(str, mount))).mount == mount


def test_get_read_options_is_empty_without_arguments(parser):
    assert get_read_options(parser.parse_args([])) == {}


def test_get_read_options_returns_passed_arguments(parser):
    arguments = ["--spacing", "0", "--local", "--gps-topic", "/fix"]
    arguments += ["--mount", "0", "0", "0", "0", "90", "0"]
    assert get_read_options(parser.parse_args(arguments)) == {
        "spacing": 0,
        "local": True,
        "mount": [0, 0, 0, 0, 90, 0],
        "topics": {"fix": "/fix"},
    }


def test_every_user_option_has_command_line_argument(parser):
    destinations = vars(parser.parse_args([]))
    assert ReadOptions.model_fields.keys() - destinations.keys() == {"topics", "max_image_size"}


def test_help_shows_model_defaults(parser):
    help_text = " ".join(parser.format_help().split())
    assert f"(default: {ReadOptions().max_gap})" in help_text
