"""The input of v4: for each sample of a layer, the cone from it up to the synthetic aperture."""

import itertools

import cv2
import numpy as np

from deep_forest_core.slabs import get_slab_height
from deep_forest_infer.model.thesis.input import (
    CODE_MEAN,
    CODE_STD,
    STACK_CAMERA,
    NormalizedFocalStack,
)

_APERTURE_RADIUS_M = 12.0  # Half the width of the thesis's survey.
_MIN_CONE_RADIUS_PX = 2  # At its apex, the cone is as wide as the label rule.


def extract_cones(stack: NormalizedFocalStack, planes: np.ndarray) -> np.ndarray:
    """Return the mean of each quadrant of each sample's cone.

    Args:
        stack: A grey stack that contains `planes`.
        planes: (slice,) plane indices, of which the first holds the apex.

    Returns:
        (row, column, slice, 2, 2) float32, in standard deviations from the views' mean.
    """
    depths = stack.position[2] - get_slab_height(planes)
    radii_px = _APERTURE_RADIUS_M * (1 - depths / depths[0]) * STACK_CAMERA.fx / depths
    cones = np.empty((len(planes), 2, 2, STACK_CAMERA.height, STACK_CAMERA.width), np.float32)
    indices = stack.get_plane_indices(planes)
    for quadrants, index, radius_px in zip(cones, indices, radii_px, strict=True):
        image = (stack.values[index, ..., 0].astype(np.float32) - CODE_MEAN) / CODE_STD
        radius = min(max(round(radius_px), _MIN_CONE_RADIUS_PX), STACK_CAMERA.width)
        for row, column in itertools.product((0, 1), repeat=2):
            anchor = radius * (1 - column), radius * (1 - row)
            quadrants[row, column] = cv2.blur(image, (radius + 1, radius + 1), anchor=anchor)
    return cones.transpose(3, 4, 0, 1, 2)
