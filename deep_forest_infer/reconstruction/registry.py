"""The depth estimators by name. A new one is a package beside `plane_sweep` and an entry here."""

from typing import Any

from deep_forest_core.errors import OptionError
from deep_forest_infer.reconstruction.base import (
    AppearanceEncoderFactory,
    DepthEstimator,
    DepthEstimatorFactory,
)
from deep_forest_infer.reconstruction.plane_sweep.estimator import PlaneSweepEstimator

DEFAULT_DEPTH_ESTIMATOR = "plane_sweep"
DEPTH_ESTIMATORS: dict[str, DepthEstimatorFactory] = {
    "plane_sweep": PlaneSweepEstimator,
}


def create_depth_estimator(
    name: str = DEFAULT_DEPTH_ESTIMATOR,
    *,
    network: Any,
    poses_refined: bool = False,
    appearance_encoder_factory: AppearanceEncoderFactory | None = None,
) -> DepthEstimator:
    """Create a depth estimator for one flight.

    Args:
        name: A key of `DEPTH_ESTIMATORS`.
        network: The estimator's trained network, which is stored in its model's weights file.
        poses_refined: Whether bundle adjustment has already fitted the poses to the images.
        appearance_encoder_factory: Creates the encoder of `ViewDepth.appearance`.

    Raises:
        OptionError: `name` is not registered.
    """
    if name not in DEPTH_ESTIMATORS:
        raise OptionError(
            f"depth estimator must be one of {', '.join(DEPTH_ESTIMATORS)}, got {name!r}"
        )
    return DEPTH_ESTIMATORS[name](
        network, poses_refined=poses_refined, appearance_encoder_factory=appearance_encoder_factory
    )
