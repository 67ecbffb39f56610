"""The arithmetic and the cache of `bench/accuracy.py`, whose figures the docs report."""

import importlib

import numpy as np
import pytest

from support.paths import REPOSITORY_ROOT


@pytest.fixture
def import_check(monkeypatch):
    monkeypatch.syspath_prepend(REPOSITORY_ROOT / "bench")
    return lambda name: importlib.import_module(f"checks.{name}")


def test_results_are_cached_for_each_weights_file(import_check, tmp_path):
    create_run = import_check("run").AccuracyRun
    assert create_run(tmp_path, "unet").get_result("scene", lambda: 1) == 1
    assert create_run(tmp_path, "unet").get_result("scene", lambda: 2) == 1
    assert create_run(tmp_path, "v1").get_result("scene", lambda: 3) == 3
    assert create_run(tmp_path, "unet", recompute=True).get_result("scene", lambda: 4) == 4


def test_result_is_not_computed_while_another_run_computes_it(import_check, tmp_path):
    run = import_check("run").AccuracyRun(tmp_path, "unet")
    with pytest.raises(BlockingIOError):
        run.get_result("scene", lambda: run.get_result("scene", int, blocking=False))


def test_height_errors_exclude_unknown_columns(import_check):
    simulated = import_check("simulated")
    predicted = np.array([[3, np.nan, 5, 5], [0, 0, 5, 9]])
    truth = np.array([[0, 30, 5, 5], [0, 0, 5, 5]])
    assert simulated.compute_pooled_rmse([(predicted, truth)]) == pytest.approx((25 / 7) ** 0.5)
    assert simulated.compute_cover_error(predicted, truth) == pytest.approx(1 / 7)
    np.testing.assert_array_equal(simulated.pool_maximum(predicted, 2), [[np.nan, 9]])
    assert np.isnan(simulated.compute_pooled_rmse([]))


def test_table_gives_one_verdict_for_each_target_unless_they_agree(import_check):
    table = import_check("table")
    rows = [table.Row("a", "1", "2", [True, False], ["Note."]), table.Row("b", "", "", [True] * 2)]
    assert table.format_markdown(rows).splitlines()[2:] == [
        "| a | 1 | 2 | yes; no |",
        "| b |  |  | yes |",
        "",
        "- Note.",
    ]
