import numpy as np

from deep_forest_core.slabs import get_slab_height
from deep_forest_infer.model.thesis.cones import extract_cones
from deep_forest_infer.model.thesis.input import CODE_MEAN, CODE_STD, NormalizedFocalStack
from deep_forest_infer.model.thesis.spec import ThesisModelSpec


def test_cone_widens_towards_aperture():
    planes = ThesisModelSpec("v4", layers=(200,)).get_input_planes(np.array([200]))[0]
    values = np.full((21, 448, 448, 1), CODE_MEAN, np.uint8)
    values[:, :224, 284:] = CODE_MEAN + CODE_STD  # Above the central row, from 60 px to the right.
    stack = NormalizedFocalStack(np.array([0, 0, 35.0]), planes, ("grey",), values, values[..., 0])
    cone = extract_cones(stack, planes)[224, 224]
    heights = get_slab_height(planes)
    radii_px = 12 * (heights - heights[0]) / (35 - heights[0]) * 549 / (35 - heights)
    np.testing.assert_allclose(cone[:, 0, 1], (1 - 60 / (radii_px + 1)).clip(0), atol=0.02)
    assert not cone[:, 1].any()
    assert not cone[:, :, 0].any()
