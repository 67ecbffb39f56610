"""Three-dimensional vegetation maps from posed drone images.

The public functions are imported on first use, so that reading and refocusing a flight never
load torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from deep_forest_infer.analysis.lidar.validation import validate_volume
    from deep_forest_infer.analysis.plots.table import compute_plot_metrics
    from deep_forest_infer.analysis.trees.table import detect_trees
    from deep_forest_infer.lightfield.refocus import focal_stack
    from deep_forest_infer.loader import read_flight
    from deep_forest_infer.mapping import infer, infer_tiles
    from deep_forest_infer.nir.bands import ndvi, with_nir
    from deep_forest_infer.ortho.workflow import write_orthophoto
    from deep_forest_infer.planning.planner import plan_survey

__all__ = [
    "compute_plot_metrics",
    "detect_trees",
    "focal_stack",
    "infer",
    "infer_tiles",
    "ndvi",
    "plan_survey",
    "read_flight",
    "validate_volume",
    "with_nir",
    "write_orthophoto",
]

_DEFINING_MODULES = {
    "compute_plot_metrics": "analysis.plots.table",
    "detect_trees": "analysis.trees.table",
    "focal_stack": "lightfield.refocus",
    "infer": "mapping",
    "infer_tiles": "mapping",
    "ndvi": "nir.bands",
    "plan_survey": "planning.planner",
    "read_flight": "loader",
    "validate_volume": "analysis.lidar.validation",
    "with_nir": "nir.bands",
    "write_orthophoto": "ortho.workflow",
}


def __getattr__(name: str) -> Any:
    if name not in _DEFINING_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_DEFINING_MODULES[name]}"), name)
