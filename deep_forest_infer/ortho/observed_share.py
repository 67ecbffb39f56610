"""The share of each column that the images observed."""

import numpy as np

from deep_forest_core.io.volume_schema import LayerQuantity
from deep_forest_core.volume.dense import Volume
from deep_forest_infer.analysis.heights import get_canopy_height, get_ground_height
from deep_forest_infer.analysis.observation import compute_known_mask


def compute_observed_share(tile: Volume) -> np.ndarray:
    """Return the (y, x) fraction of each column's canopy that matched rays reach.

    A column without vegetation counts its first voxel above the ground. A photographed column that
    is unknown has 0. Any other unknown column is NaN, as is a volume without `seen`.
    """
    if tile.seen is None:
        return np.full(tile.grid.shape[1:], np.nan, np.float32)
    known_mask = compute_known_mask(tile)
    ground = get_ground_height(tile)[known_mask].astype(float)
    canopy_height = np.maximum(get_canopy_height(tile)[known_mask], tile.grid.voxel)
    canopy_top = (ground + canopy_height).max(initial=-np.inf) + tile.grid.voxel
    layers = range(*np.searchsorted(tile.grid.heights, (ground.min(initial=np.inf), canopy_top)))
    canopy_counts, seen_counts = np.zeros((2, len(ground)), np.int32)
    for layer, z in zip(layers, tile.grid.heights[layers], strict=True):
        heights = z - ground
        is_canopy = (heights > 0) & (heights <= canopy_height)
        canopy_counts += is_canopy
        seen_counts += is_canopy & (tile.seen[layer] > 0)[known_mask]
    shares = np.zeros(known_mask.shape)
    shares[known_mask] = seen_counts / canopy_counts.clip(1)
    if statistics := tile.column_statistics:  # A larger voxel is seen if any part of it is.
        totals = np.nansum(statistics.layer_totals, axis=0)
        canopy_m3 = totals[LayerQuantity.CANOPY]
        np.divide(totals[LayerQuantity.SEEN_CANOPY], canopy_m3, out=shares, where=canopy_m3 > 0)
    unknown_shares = np.where(tile.compute_photographed_mask(), 0, np.nan)
    return np.where(known_mask, shares, unknown_shares).astype(np.float32)
