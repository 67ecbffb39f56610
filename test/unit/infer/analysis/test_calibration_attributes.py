import numpy as np
import pytest

from deep_forest_infer.analysis.calibration import describe_calibration


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        ({"poses": "refined", "pose_error": 0.1}, None),
        ({"poses": "as given", "focal_length": "as given", "reprojection_error": np.nan}, None),
        ({"dropped_views": "many", "focal_length": "a:b\n", "rolling_shutter": 0}, None),
        (
            {"poses": "refined", "focal_length": "as given", "dropped_views": 1},
            "1 view dropped; heights scale with the focal length, which this flight cannot check",
        ),
        (
            {"reprojection_error": 0.6, "rolling_shutter": np.int64(1), "focal_length": "refined"},
            "median reprojection error 0.60 px; rolling shutter corrected; focal length refined",
        ),
    ],
)
def test_describe_calibration_reports_only_valid_attributes(attributes, expected):
    assert describe_calibration(attributes) == expected
