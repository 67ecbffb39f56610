"""A text table of the available models, with the scores of the shipped weights."""

import csv
from collections.abc import Sequence

from tabulate import tabulate
from torch import nn

from deep_forest_core.constants import RGB_BANDS
from deep_forest_infer.evaluation.ground_truth import TrivialBaseline
from deep_forest_infer.model.base import ModelSpec
from deep_forest_infer.model.registry import list_unshipped_models, load_model
from deep_forest_infer.nir.predictor import load_nir_predictor
from deep_forest_infer.nn.weights_metadata import SHIPPED_WEIGHTS_DIRECTORY, list_shipped_models

# `deep-forest evaluate` wrote these for the shipped weights: on voxels, and in the frustum.
SCORE_FILE_NAMES = ("scores.csv", "scores_frustum.csv")
COLUMN_ALIGNMENTS = {
    "name": "left",
    "parameters": "right",
    "bands": "left",
    "output": "left",
    "trained on": "right",
    "steps": "right",
    "IoU": "right",
    "frustum": "right",
}

type _PooledScores = dict[str, dict[str, str]]  # CSV rows by method name.


def format_model_table() -> str:
    """Return a table of the occupancy models, the NIR predictor and the trivial baselines."""
    score_tables = [_read_pooled_scores(file_name) for file_name in SCORE_FILE_NAMES]
    rows = [
        [
            model.name,
            _format_parameter_count(model.network),
            _format_bands(model.spec),
            "occupancy",
            f"{len(model.card['seeds'])} scenes",
            f"{model.card['steps']:,}",
            *_format_scores(score_tables, model.name, "IoU"),
        ]
        for model in map(load_model, list_shipped_models())
    ]
    rows += [
        [
            model.name,
            f"{model.parameter_count:,}",
            _format_bands(model.spec),
            "one layer" if model.spec.layers else "occupancy",
            "not shipped",
        ]
        for model in list_unshipped_models()
    ]
    predictor = load_nir_predictor()
    rows.append(
        [
            predictor.name,
            _format_parameter_count(predictor.network),
            ", ".join(RGB_BANDS),
            "NIR",
            f"{predictor.card['pictures']:,} images",
            f"{predictor.card['steps']:,}",
        ]
    )
    rows += [
        [
            baseline.value,
            "",
            "",
            "occupancy",
            "",
            "",
            *_format_scores(score_tables, baseline, "best IoU"),
        ]
        for baseline in (TrivialBaseline.HEIGHT_PROFILE, TrivialBaseline.ALL_OCCUPIED)
    ]
    return tabulate(
        rows,
        headers=list(COLUMN_ALIGNMENTS),
        colalign=list(COLUMN_ALIGNMENTS.values()),
        tablefmt="plain",
        disable_numparse=True,
    )


def _read_pooled_scores(file_name: str) -> _PooledScores:
    rows = csv.DictReader((SHIPPED_WEIGHTS_DIRECTORY / file_name).read_text("utf-8").splitlines())
    return {row["method"]: row for row in rows if row["scene"] == "pooled"}


def _format_scores(score_tables: Sequence[_PooledScores], method: str, metric: str) -> list[str]:
    """Return one cell for each table, which is empty if the table has no score for `method`."""
    return [
        f"{float(scores[method][metric]):.3f}" if method in scores else ""
        for scores in score_tables
    ]


def _format_parameter_count(network: nn.Module) -> str:
    return f"{sum(parameter.numel() for parameter in network.parameters()):,}"


def _format_bands(spec: ModelSpec) -> str:
    return ", ".join(spec.required_bands) or "any"
