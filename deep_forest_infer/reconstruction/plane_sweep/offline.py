"""Matching of a complete flight as pure tasks, with the results of the incremental estimator.

All neighbours are selected first, from the poses. Each view is then encoded once, shortly before
its first use, and compact batches are matched, each with only the features of its neighbours.
"""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from deep_forest_core.camera import Camera
from deep_forest_core.compute.spill_store import SpillStore, release_pages
from deep_forest_core.compute.threads import parallel_map
from deep_forest_core.flight import View
from deep_forest_core.progress import create_progress_bar
from deep_forest_infer.nn.arrays import retain_tree
from deep_forest_infer.reconstruction.base import ViewDepth
from deep_forest_infer.reconstruction.plane_sweep.calibration import (
    FIRST_ATTEMPT_VIEW_COUNT,
    FlightCalibrator,
)
from deep_forest_infer.reconstruction.plane_sweep.matcher import (
    BATCH_SIZE,
    EncodedView,
    ViewMatcher,
)
from deep_forest_infer.reconstruction.plane_sweep.neighbors import NeighborSchedule
from deep_forest_infer.reconstruction.pyramid import prepare_view
from deep_forest_infer.reconstruction.scene_depth import InsufficientParallaxError
from deep_forest_infer.tasks.runner import Task, TaskRunner

# The indices of each view's neighbours, by the index of the view.
type Neighbors = dict[int, list[int]]


def match_flight(
    views: Sequence[View], calibrator: FlightCalibrator, runner: TaskRunner
) -> list[ViewDepth]:
    """Implement `DepthEstimator.match_flight`, with a `calibrator` that has no views yet."""
    matcher = _calibrate_flight(views, calibrator)
    views, neighbors = _select_neighbors(views, matcher)
    if not neighbors:
        raise InsufficientParallaxError
    camera_xy = np.array([view.position[:2] for view in views])
    batches = [
        {index: neighbors[index] for index in indices}
        for indices in split_into_batches(np.array(sorted(neighbors)), camera_xy)
    ]
    batches.sort(key=lambda batch: max(_list_required_indices(batch)))

    view_depths: dict[int, ViewDepth] = {}
    result_store = SpillStore()
    pending_batches = []
    for batch in batches:
        if saved_depths := runner.load_result(batch, spill_store=result_store):
            view_depths.update(zip(batch, saved_depths, strict=True))
        else:
            pending_batches.append(batch)
    results = runner.map_tasks(_create_match_tasks(views, pending_batches, matcher, runner))
    with create_progress_bar("Matching views", len(neighbors), initial=len(view_depths)) as bar:
        for batch, batch_depths in zip(pending_batches, results, strict=True):
            view_depths.update(zip(batch, retain_tree(batch_depths, result_store), strict=True))
            bar.update(len(batch))
    return [view_depths[index] for index in neighbors]


def split_into_batches(indices: np.ndarray, camera_xy: np.ndarray) -> Iterator[list[int]]:
    """Bisect the views of `indices` by their (view, 2) positions, into compact batches."""
    if len(indices) <= BATCH_SIZE:
        yield indices.tolist()
        return
    positions = camera_xy[indices]
    order = positions[:, np.ptp(positions, axis=0).argmax()].argsort(kind="stable")
    split_index = math.ceil(len(indices) / BATCH_SIZE) // 2 * BATCH_SIZE
    for half in np.split(indices[order], [split_index]):
        yield from split_into_batches(half, camera_xy)


def _calibrate_flight(views: Sequence[View], calibrator: FlightCalibrator) -> ViewMatcher:
    for batch in itertools.batched(views, FIRST_ATTEMPT_VIEW_COUNT):
        calibrator.add_views(batch)
        release_pages()
        if calibrator.matcher:
            break
    matcher = calibrator.force_calibration()
    calibrator.take_pending_views()  # Frees them. The tasks prepare their own.
    return matcher


def _select_neighbors(views: Sequence[View], matcher: ViewMatcher) -> tuple[list[View], Neighbors]:
    """Return the usable views, and the neighbours of those that have any, in order of finality."""
    schedule = NeighborSchedule(matcher.config.scene_depth, matcher.history_view_count)
    usable_views = []
    neighbors: Neighbors = {}
    for view, camera in zip(views, parallel_map(_find_prepared_camera, views), strict=True):
        if camera and not schedule.is_duplicate(view.pose):
            usable_views.append(view)
            neighbors |= schedule.add_view(camera, view.pose)
    neighbors |= schedule.open_neighbors
    return usable_views, {index: indices for index, indices in neighbors.items() if indices}


def _find_prepared_camera(view: View) -> Camera | None:
    """Return the camera of `prepare_view(view)`, or None if that is None."""
    if view.mask is not None:
        # Filling masked pixels is slow, and cannot make a view blank whose centre is valid and not.
        center = tuple(slice(size * 3 // 8, size * 5 // 8) for size in view.mask.shape)
        if view.mask[center].all() and np.ptp(view.image[center][::4, ::4], axis=(0, 1)).any():
            view = replace(view, mask=None)
    prepared_view = prepare_view(view)
    release_pages()
    return prepared_view.camera if prepared_view else None


def _list_required_indices(batch: Neighbors) -> list[int]:
    return sorted(set(batch).union(*batch.values()))


def _create_match_tasks(
    views: Sequence[View], batches: Sequence[Neighbors], matcher: ViewMatcher, runner: TaskRunner
) -> Iterator[Task[list[ViewDepth]]]:
    """Yield a task for each batch. Features are kept only from their first use to their last."""
    # A Counter keeps the order of first use.
    use_counts = Counter(index for batch in batches for index in _list_required_indices(batch))
    index_batches = list(itertools.batched(use_counts, BATCH_SIZE // 2))
    encoding_tasks = (
        Task(partial(_encode_views, matcher, {index: views[index] for index in indices}))
        for indices in index_batches
    )
    encoded_batches = runner.map_tasks(encoding_tasks)
    feature_store = SpillStore()
    encoded_views: dict[int, EncodedView] = {}
    for batch in batches:
        required_indices = _list_required_indices(batch)
        while not all(index in encoded_views for index in required_indices):
            encoded_views |= retain_tree(next(encoded_batches), feature_store)
        required_views = {index: encoded_views[index] for index in required_indices}
        use_counts.subtract(required_indices)
        for index in required_indices:
            if not use_counts[index]:
                del encoded_views[index]
        yield Task(partial(matcher.match_views, required_views, batch), key=batch)


def _encode_views(matcher: ViewMatcher, views: dict[int, View]) -> dict[int, EncodedView]:
    prepared_views = list(filter(None, parallel_map(prepare_view, views.values())))
    return dict(zip(views, matcher.encode_views(prepared_views), strict=True))
