import base64
import zlib

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from deep_forest_core.grid import MetricGrid
from deep_forest_core.volume.dense import Volume
from deep_forest_infer.report.volume_preview import UNKNOWN_CODE, VolumePreview


@given(max_voxel_count=st.integers(1, 3000), tile_size_m=st.integers(3, 9))
@settings(max_examples=10)
def test_preview_samples_every_nth_voxel_for_any_tiling(max_voxel_count, tile_size_m):
    grid = MetricGrid((-3, 2, 0), (7, 17, 19), 1)
    expected = np.random.default_rng(0).choice([0, 5, 10, 20, UNKNOWN_CODE], grid.shape)
    occupancy = np.where(expected == UNKNOWN_CODE, np.nan, expected / 20).astype(np.float32)
    volume = Volume(grid, occupancy, np.full(grid.shape, 9))

    preview = VolumePreview(grid, max_voxel_count=max_voxel_count)
    for _, tile_grid in grid.iterate_tiles(tile_size_m):
        preview.add_tile(volume.resample_to_grid(tile_grid))

    stride = round(preview.grid.voxel)
    codes = np.frombuffer(zlib.decompress(base64.b64decode(preview.encode_codes())), np.uint8)
    assert codes.size <= max_voxel_count
    np.testing.assert_array_equal(codes, expected[::stride, ::stride, ::stride].ravel())
    np.testing.assert_allclose(preview.grid.x, grid.x[::stride])
