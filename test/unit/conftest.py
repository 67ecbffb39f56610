"""Keeps the unit tests independent of the wall clock."""

import time

import pytest


@pytest.fixture(autouse=True)
def forbid_sleep(monkeypatch):
    def fail_test(duration_s):
        pytest.fail(f"a unit test called time.sleep({duration_s}); use support.fake_clock")

    monkeypatch.setattr(time, "sleep", fail_test)
