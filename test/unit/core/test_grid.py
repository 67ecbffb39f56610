import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from deep_forest_core.camera import NADIR_ROTATION, Camera, create_pose
from deep_forest_core.errors import LimitExceededError, OptionError
from deep_forest_core.grid import Bounds, FrustumGrid, MetricGrid


def create_bounds_strategy(max_coordinate):
    return st.builds(
        lambda minimum, size: Bounds.from_corners(minimum, np.add(minimum, size)),
        st.tuples(*[st.floats(-max_coordinate, max_coordinate)] * 3),
        st.tuples(*[st.floats(0.01, 20)] * 3),
    )


NEARBY_BOUNDS = create_bounds_strategy(10)


@given(NEARBY_BOUNDS)
def test_bounds_round_trip_through_tuple_and_array(bounds):
    assert Bounds.from_sequence(bounds.to_tuple()) == bounds
    assert Bounds.from_points(bounds.to_array()[::-1]) == bounds


@given(NEARBY_BOUNDS, NEARBY_BOUNDS)
def test_bounds_union_contains_both_operands(first, second):
    union = first.union_with(second)
    assert (union.intersect_with(first), union.intersect_with(second)) == (first, second)


@pytest.mark.parametrize(
    ("offset_x", "intersects", "is_empty"), [(0.5, True, False), (1, True, True), (2, False, True)]
)
def test_bounds_intersect_when_overlapping_or_touching(offset_x, intersects, is_empty):
    first = Bounds.from_sequence((0, 0, 0, 1, 1, 1))
    second = Bounds.from_sequence((offset_x, 0, 0, offset_x + 1, 1, 1))
    assert first.intersects(second) == second.intersects(first) == intersects
    assert first.intersect_with(second).is_empty == is_empty


def test_bounds_padding_accepts_margin_per_axis():
    padded = Bounds.from_sequence((0, 0, 0, 1, 2, 3)).pad_by((1, 2, 0))
    assert (padded.size, padded.center, padded.z_range) == ((3, 6, 3), (0.5, 1, 1.5), (0, 3))


@given(create_bounds_strategy(1e4), st.sampled_from([0.1, 0.25, 0.3, 1.0]))
def test_snapped_grid_covers_bounds_on_voxel_lattice(bounds, voxel):
    edges = MetricGrid.from_snapped_bounds(bounds, voxel).bounds.to_array()
    assert edges / voxel == pytest.approx(np.round(edges / voxel), abs=1e-6)
    margins = np.concatenate([bounds.minimum - edges[0], edges[1] - bounds.maximum])
    assert (margins > -1e-5).all()
    assert (margins < voxel + 1e-5).all()


@pytest.mark.parametrize(
    ("bounds", "voxel", "error_type", "message"),
    [
        ((0, 0, 0, 1, 1, 0), 0.25, OptionError, "low edge"),
        ((0, 0, 0, 1, 1, np.nan), 0.25, OptionError, "low edge"),
        ((0, 0, 1, 1), 0.25, OptionError, "six finite numbers"),
        ((0, 0, 0, 1, 1, 1), 0, OptionError, "voxel size"),
        ((0, 0, 0, 1e4, 1e4, 50), 0.25, LimitExceededError, "over the limit"),
    ],
)
def test_from_bounds_rejects_invalid_grid(bounds, voxel, error_type, message):
    with pytest.raises(error_type, match=message):
        MetricGrid.from_bounds(bounds, voxel)


@given(NEARBY_BOUNDS, st.sampled_from([4.0, 16.0]))
def test_tiles_cover_every_voxel_once(bounds, tile_size_m):
    grid = MetricGrid.from_snapped_bounds(bounds, 0.5)
    coverage = np.zeros(grid.shape, int)
    for _, tile in grid.iterate_tiles(tile_size_m):
        assert grid.contains_grid(tile)
        coverage[grid.get_slices(tile)] += 1
    assert (coverage == 1).all()


def test_crop_returns_none_for_disjoint_bounds():
    grid = MetricGrid((0, 0, 0), (4, 4, 4))
    assert grid.crop_to_bounds(Bounds.from_sequence((1, 0, 0, 2, 1, 1))) is None


def test_frustum_grid_rejects_plane_above_camera():
    pose = create_pose(NADIR_ROTATION, (0, 0, 10))
    with pytest.raises(OptionError, match="not below the reference camera"):
        FrustumGrid(Camera.from_fov(4, 4, 50), pose, np.array([5.0, 10.0]))
