"""The preview of a real reconstruction, reduced to a number of points."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from deep_forest_core.frames import LOCAL_FRAME
from deep_forest_infer.live.preview import coarsen_preview
from deep_forest_infer.pipeline import MappingPipeline

pytestmark = pytest.mark.xdist_group("live_preview")


@pytest.fixture(scope="module")
def preview(flight):
    pipeline = MappingPipeline(views_preselected=True)
    pipeline.set_views(flight.views, LOCAL_FRAME)
    while pipeline.integrate_step():
        pass
    pipeline.update_preview()
    return pipeline.get_preview()


@given(st.integers(50, 20_000))
@settings(max_examples=10)
def test_coarsen_preview_uses_most_of_point_limit_without_exceeding_it(preview, max_point_count):
    full_count = len(preview.volume.get_occupied_points())
    coarse_volume = coarsen_preview(preview.volume, preview.bounds, max_point_count)
    point_count = len(coarse_volume.get_occupied_points())
    assert min(max_point_count, full_count) / 8 < point_count <= max_point_count
