import pytest

from deep_forest_core.errors import (
    InputError,
    MissingDependencyError,
    prefix_errors,
    require_extra,
    wrap_parse_errors,
)


class LineError(InputError):
    def __init__(self, line_number, reason):
        super().__init__(f"line {line_number} is {reason}")
        self.line_number = line_number


def test_prefix_errors_keeps_subtype_and_attributes():
    with (
        pytest.raises(LineError, match=r"^a\.txt: line 3 is empty$") as info,
        prefix_errors("a.txt"),
    ):
        raise LineError(3, "empty")
    assert info.value.line_number == 3


def test_prefix_errors_converts_listed_type():
    with pytest.raises(InputError, match=r"^a\.txt: invalid"), prefix_errors("a.txt", ValueError):
        int("x")


def test_prefix_errors_propagates_unlisted_type():
    with pytest.raises(ValueError, match=r"^invalid literal"), prefix_errors("a.txt"):
        int("x")


def test_wrap_parse_errors_names_missing_key():
    with pytest.raises(InputError, match="poses: missing key 'x'"), wrap_parse_errors("poses"):
        raise KeyError("x")


def test_require_extra_names_extra_to_install():
    with pytest.raises(MissingDependencyError, match="`geo` extra"), require_extra("geo"):
        raise ImportError("No module named 'pyproj'")
