"""Formats scores as text tables and CSV files, always with the trivial baselines and label rule."""

import csv
from pathlib import Path

import numpy as np
from tabulate import tabulate

from deep_forest_core.dataset.labels import LABEL_RULE
from deep_forest_core.io.atomic import write_atomically
from deep_forest_infer.evaluation.ground_truth import TrivialBaseline
from deep_forest_infer.evaluation.metrics import STRUCTURE_ERROR_NAMES, Score

type ScoresByMethod = dict[str, Score]
type ScoresByScene = dict[str, ScoresByMethod]

_SUBCANOPY_DEPTH_M = 5
_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")
_SUMMARY_METRICS = ("IoU", "precision", "recall")


def pool_scenes(scene_scores: ScoresByScene) -> ScoresByMethod:
    """Return each method's score, pooled over all scenes."""
    scenes = list(scene_scores.values())
    return {method: Score.from_scores(scene[method] for scene in scenes) for method in scenes[0]}


def format_score_table(scene_scores: ScoresByScene, label_rule: str = LABEL_RULE) -> str:
    """Format one row for each scene and method, with two trivial baselines as columns.

    Args:
        scene_scores: The scores, which must include the trivial baselines. Several scenes get
            additional pooled rows, and several methods get a `method` column.
        label_rule: The definition of an occupied sample, which is printed below the table.
    """
    first_scene = next(iter(scene_scores.values()))
    methods = [method for method in first_scene if method not in TrivialBaseline]
    has_method_column = len(methods) > 1
    rows = []
    for scene_name, method_scores in _add_pooled_scores(scene_scores).items():
        for method in methods:
            score = method_scores[method]
            metrics = score.compute_confusion().compute_metrics()
            values = [
                *(float(metrics[name]) for name in _SUMMARY_METRICS),
                method_scores[TrivialBaseline.HEIGHT_PROFILE].best_iou,
                score.occupied_fraction,
            ]
            names = [scene_name, method] if has_method_column else [scene_name]
            rows.append(
                [*names, *("n/a" if np.isnan(value) else f"{value:.3f}" for value in values)]
            )

    name_headers = ["scene", "method"] if has_method_column else ["scene"]
    value_headers = [
        *_SUMMARY_METRICS,
        TrivialBaseline.HEIGHT_PROFILE,
        TrivialBaseline.ALL_OCCUPIED,
    ]
    table = tabulate(
        rows,
        headers=[*name_headers, *value_headers],
        tablefmt="plain",
        disable_numparse=True,
        colalign=["left"] * len(name_headers) + ["right"] * len(value_headers),
    )
    return f"{table}\nLabel rule: {label_rule}."


def write_scores_csv(scene_scores: ScoresByScene, label_rule: str, path: Path) -> None:
    """Write every metric to a CSV file, with one row for each scene and method."""
    rows = [
        {
            "scene": _escape_formula(scene_name),
            "method": _escape_formula(method),
            **_format_metrics(score),
            "label rule": label_rule,
        }
        for scene_name, method_scores in _add_pooled_scores(scene_scores).items()
        for method, score in method_scores.items()
    ]
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("w", encoding="utf-8", newline="") as file,
    ):
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)


def _format_metrics(score: Score) -> dict[str, str]:
    """Return the metric cells of a CSV row. An undefined metric is an empty cell."""
    subcanopy_iou = np.nan
    if score.has_samples_below(_SUBCANOPY_DEPTH_M):
        subcanopy_iou = float(score.compute_confusion(min_depth_m=_SUBCANOPY_DEPTH_M).iou)
    metrics = {
        **score.compute_confusion().compute_metrics(),
        "best IoU": score.best_iou,
        "best threshold": np.nan if score.is_dilated else score.best_threshold,
        f"IoU below {_SUBCANOPY_DEPTH_M} m": subcanopy_iou,
        "volume error": score.volume_error,
        "calibration error": score.calibration_error,
        "air occupied": score.air_occupied_fraction,
        **dict(zip(STRUCTURE_ERROR_NAMES, score.structure_errors, strict=True)),
        "occupied share": score.occupied_fraction,
    }
    cells = {name: "" if np.isnan(value) else f"{value:.4f}" for name, value in metrics.items()}
    cells["dilation steps"] = str(score.best_dilation_steps) if score.is_dilated else ""
    return cells


def _add_pooled_scores(scene_scores: ScoresByScene) -> ScoresByScene:
    if len(scene_scores) == 1:
        return scene_scores
    return {**scene_scores, "pooled": pool_scenes(scene_scores)}


def _escape_formula(name: str) -> str:
    """Quote a name that a spreadsheet would otherwise evaluate as a formula."""
    return f"'{name}" if name.startswith(_FORMULA_PREFIXES) else name
