"""Decides which columns the images support, so that a failure to match is never vegetation.

The network predicts something everywhere, also over water and beyond the matched area. A column is
supported only if the views agree on a surface where the network puts its top.
"""

import operator
from functools import reduce

import numpy as np

from deep_forest_core.volume.dense import MIN_VIEWS
from deep_forest_infer.imaging.filters import blur_images
from deep_forest_infer.model.unet.evidence import Evidence
from deep_forest_infer.nn.arrays import (
    Array,
    accumulate_minimum,
    cast_array,
    get_namespace,
    move_like,
)

# Each type of match is significant above its level, which unrelated images seldom reach.
_SIGNIFICANT_SURFACE_AGREEMENT = 0.22
_SIGNIFICANT_COHERENCE = 1.0
_SIGNIFICANT_SURE_HITS = 0.004
_SURE_HIT_CHANNELS = ("full_sure_hits", "half_sure_hits", "quarter_sure_hits")
_MAX_STRENGTH = 2.5  # Limits how far one good match supports its surroundings.

_VOXEL_SIGMA_M = 0.75
_COLUMN_SIGMA_M = 1.5
# A crown must match between these distances from its top. Its outermost twigs seldom match.
_CROWN_WINDOW_M = (-6.0, 2.0)
_GROUND_CLEARANCE_M = 1.0  # A match below this height may be the ground's.
_MIN_CROWN_HEIGHT_M = 2.0
_MAX_GROUND_ERROR_M = 2.0


def compute_surface_agreement(evidence: Evidence) -> Array:
    """Return how many wide-window surfaces meet in each voxel, scaled to be constant by chance."""
    hits = _blur_layers(evidence.decode_fraction("surface_hits"), evidence.grid.voxel)
    return hits * get_namespace(hits).sqrt(cast_array(evidence.view_counts, "float32") + 1)


def find_supported_columns(evidence: Evidence, canopy_height: Array) -> Array:
    """Return the (y, x) mask of the columns whose top is matched.

    Args:
        evidence: The evidence, with its ground.
        canopy_height: (y, x) predicted height above the ground, in metres. Below 2 m, the ground
            itself must match: a higher surface may be a roof, but also a crown that was missed.
    """
    xp = get_namespace(canopy_height)
    ground, heights = _get_heights(evidence)
    has_crown = canopy_height > _MIN_CROWN_HEIGHT_M
    crown_bottom = (canopy_height + _CROWN_WINDOW_M[0]).clip(_GROUND_CLEARANCE_M)
    bottom = ground + xp.where(has_crown, crown_bottom, -_MAX_GROUND_ERROR_M)
    top = ground + xp.where(has_crown, canopy_height + _CROWN_WINDOW_M[1], _MAX_GROUND_ERROR_M)
    is_counted = (heights > bottom) & (heights < top) & (evidence.view_counts >= MIN_VIEWS)
    strength = xp.amax(_compute_match_strength(evidence) * is_counted, axis=0).clip(
        0, _MAX_STRENGTH
    )

    # Crowns are averaged apart from open ground, which would otherwise support them.
    terms = xp.stack([strength, strength * has_crown, cast_array(has_crown, "float32")])
    mean, crown_sum, crown_fraction = blur_images(terms, _COLUMN_SIGMA_M / evidence.grid.voxel)
    return xp.where(has_crown, crown_sum > crown_fraction, mean > 1)


def _get_heights(evidence: Evidence) -> tuple[Array, Array]:
    """Return the (y, x) z of the ground and the (z, 1, 1) z of the layers, beside the channels."""
    heights = evidence.grid.heights[:, None, None]
    return move_like(evidence.ground, evidence.channels), move_like(heights, evidence.channels)


def _compute_match_strength(evidence: Evidence) -> Array:
    """Return the (z, y, x) strongest type of match, as a multiple of its significant level."""
    xp = get_namespace(evidence.channels)
    sure_hits = reduce(operator.iadd, map(evidence.decode_fraction, _SURE_HIT_CHANNELS))
    strength = _blur_layers(sure_hits, evidence.grid.voxel) / _SIGNIFICANT_SURE_HITS
    surface_strength = compute_surface_agreement(evidence) / _SIGNIFICANT_SURFACE_AGREEMENT
    xp.maximum(strength, surface_strength, out=strength)
    return xp.maximum(strength, _compute_coherence_rise(evidence), out=strength)


def _compute_coherence_rise(evidence: Evidence) -> Array:
    """Return the significance of the coherence above its minimum between the voxel and the ground.

    An edge on the ground, such as a shoreline, stays coherent far above it, but ever less so.
    """
    coherence = evidence.decode_wide_coherence().clip(0)
    ground, heights = _get_heights(evidence)
    is_above_ground = heights > ground + _GROUND_CLEARANCE_M
    minimum = accumulate_minimum(get_namespace(coherence).where(is_above_ground, coherence, np.inf))
    minimum[~is_above_ground] = 0
    coherence -= minimum
    coherence /= _SIGNIFICANT_COHERENCE
    return coherence


def _blur_layers(values: Array, voxel_size_m: float) -> Array:
    return blur_images(values, _VOXEL_SIGMA_M / voxel_size_m)
