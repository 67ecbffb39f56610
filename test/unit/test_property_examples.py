"""Property tests draw the same examples in every run, whichever tests the worker ran before."""

import importlib
import sys

from hypothesis import given, settings
from hypothesis import strategies as st


def draw_examples():
    examples = []

    @settings(max_examples=200)
    @given(st.integers(0, 10**6))
    def record_example(value):
        examples.append(value)

    record_example()
    return examples


def test_examples_do_not_depend_on_imported_modules(tmp_path, monkeypatch):
    expected = draw_examples()
    (tmp_path / "literals.py").write_text(f"VALUES = {list(range(1000, 1100))}")
    monkeypatch.syspath_prepend(tmp_path)
    importlib.import_module("literals")
    actual = draw_examples()
    del sys.modules["literals"]
    assert actual == expected
