from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from deep_forest_core.camera import NADIR_ROTATION, create_pose
from deep_forest_infer.reconstruction.pyramid import (
    BandWhitening,
    PyramidSource,
    build_pyramid,
    build_pyramids,
    prepare_view,
)
from support.synthetic_flights import create_plane_flight


@pytest.fixture(scope="module")
def view():
    return create_plane_flight(30, grid_size=1).views[0]


def build_view_pyramid(view):
    return build_pyramid(view, BandWhitening.from_views([view]), NADIR_ROTATION, view.camera.fx, 3)


def test_prepare_view_rejects_blank_image(view):
    assert prepare_view(replace(view, image=np.full_like(view.image, 7))) is None


def test_prepare_view_rejects_fully_masked_image(view):
    assert prepare_view(replace(view, mask=np.zeros((128, 128), bool))) is None


def test_prepare_view_rejects_horizontal_camera(view):
    rotation = Rotation.from_euler("x", 90, degrees=True).as_matrix()
    assert prepare_view(replace(view, pose=create_pose(rotation, view.position))) is None


def test_build_pyramid_halves_three_channel_levels(view):
    shapes = [level.image.shape for level in build_view_pyramid(view)]
    assert shapes == [(128, 128, 3), (64, 64, 3), (32, 32, 3)]


def test_build_pyramid_is_invariant_to_exposure_and_contrast(view):
    faint_view = replace(view, image=view.image / np.float32(2550) + np.float32(0.5))
    np.testing.assert_allclose(
        build_view_pyramid(faint_view)[0].image, build_view_pyramid(view)[0].image, atol=1e-3
    )


def test_rounded_sizes_let_tilted_views_share_a_stack_and_keep_their_pixels(view):
    sources = []
    for angles_deg in ((1, 0.5, 1), (-2, 1, 0.5)):
        rotation = Rotation.from_euler("xyz", angles_deg, degrees=True).as_matrix() @ NADIR_ROTATION
        tilted_view = replace(view, pose=create_pose(rotation, view.position))
        sources.append(PyramidSource.from_view(tilted_view, NADIR_ROTATION, view.camera.fx))
    rounded = [source.round_size_up() for source in sources]
    assert sources[0].stack_key != sources[1].stack_key
    assert rounded[0].stack_key == rounded[1].stack_key
    whitening = BandWhitening.from_views([view])
    [stack] = build_pyramids(rounded, whitening, NADIR_ROTATION, 1)
    [[_, [expected], _]] = build_pyramids(sources[1:], whitening, NADIR_ROTATION, 1)
    np.testing.assert_allclose(stack.images[1][*map(slice, expected.shape)], expected, atol=1e-3)
