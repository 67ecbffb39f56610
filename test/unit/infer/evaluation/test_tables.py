import csv

import numpy as np
import pytest

from deep_forest_infer.evaluation.ground_truth import TrivialBaseline
from deep_forest_infer.evaluation.metrics import Score
from deep_forest_infer.evaluation.tables import format_score_table, write_scores_csv


def create_method_scores(*method_names):
    """Return scores with IoU 1/3 for each method, and 1/2 for each trivial baseline."""
    occupied = np.array([True, True, False, False])
    score = Score.from_probabilities(np.array([1.0, 0, 1, 0]), occupied, np.zeros(4))
    baseline_score = Score.from_probabilities(np.ones(4), occupied, np.zeros(4))
    return dict.fromkeys(method_names, score) | dict.fromkeys(TrivialBaseline, baseline_score)


def test_score_table_omits_method_column_for_one_method():
    header, row, footer = format_score_table({"007": create_method_scores("a")}, "x").splitlines()
    assert header.split()[:4] == ["scene", "IoU", "precision", "recall"]
    assert row.split() == ["007", "0.333", "0.500", "0.500", "0.500", "0.500"]
    assert footer == "Label rule: x."


def test_score_table_adds_pooled_rows_for_several_scenes():
    scores = create_method_scores("a", "b")
    rows = format_score_table({"first": scores, "second": scores}).splitlines()[1:-1]
    expected = [[scene, method] for scene in ("first", "second", "pooled") for method in "ab"]
    assert [row.split()[:2] for row in rows] == expected


@pytest.mark.parametrize("name", ["=1+1", "+1", "-1", "@sum"])
def test_scores_csv_escapes_formula_prefix(tmp_path, name):
    write_scores_csv({name: create_method_scores(name)}, "rule", tmp_path / "scores.csv")
    row = next(csv.DictReader((tmp_path / "scores.csv").read_text().splitlines()))
    assert (row["scene"], row["method"]) == (f"'{name}", f"'{name}")


def test_scores_csv_has_stable_columns(tmp_path):
    write_scores_csv({"scene": create_method_scores("a")}, "rule", tmp_path / "scores.csv")
    assert (tmp_path / "scores.csv").read_text().splitlines()[0] == (
        "scene,method,IoU,precision,recall,Dice,specificity,accuracy,balanced accuracy,best IoU,"
        "best threshold,IoU below 5 m,volume error,calibration error,air occupied,"
        "plant area index error,canopy height error,ground error,occupied share,dilation steps,"
        "label rule"
    )
