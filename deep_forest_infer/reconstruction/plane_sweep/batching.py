"""Runs the matching of several views in lockstep, so that a device gets their steps in batches.

One view's matching is a generator. It yields each step on pixels, and receives the result.
"""

import math
from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple

from deep_forest_infer.nn import cuda
from deep_forest_infer.nn.arrays import Array, download_tree, group_indices


class Step(NamedTuple):
    """One view's part of a call.

    Attributes:
        function: Takes a sequence over views for each argument, and returns a tuple of arrays with
            one row for each view. The view receives the tuple of its rows.
        arguments: This view's arguments.
        level: The pyramid level. Higher levels run first, so that no view gets ahead of the others.
        image_shape: Only steps of one shape and one function are batched.
        values_per_pixel: The size of the intermediate results, which limits a batch.
        is_downloaded: Whether the host needs the results, and so must wait for the device.
    """

    function: Callable[..., tuple[Array, ...]]
    arguments: tuple[Any, ...]
    level: int
    image_shape: Sequence[int]
    values_per_pixel: int = 1
    is_downloaded: bool = False


type Steps[Result] = Generator[Step, tuple[Array, ...], Result]


def run_in_lockstep[Result](generators: Sequence[Steps[Result]]) -> list[Result]:
    """Run the steps of all `generators`, and return their results."""
    pending_steps = {index: next(generator) for index, generator in enumerate(generators)}
    results = {}
    while pending_steps:
        level = max(step.level for step in pending_steps.values())
        indices = [index for index, step in pending_steps.items() if step.level == level]
        replies = _run_steps([pending_steps.pop(index) for index in indices])
        for index, reply in zip(indices, replies, strict=True):
            try:
                pending_steps[index] = generators[index].send(reply)
            except StopIteration as stop:
                results[index] = stop.value
    return [results[index] for index in range(len(generators))]


def _run_steps(steps: Sequence[Step]) -> list[tuple[Array, ...]]:
    """Start all batches of `steps`, and only then wait for the results that the host needs."""
    batches = group_indices(
        [(step.function, *step.image_shape) for step in steps],
        [math.prod(step.image_shape) * step.values_per_pixel for step in steps],
        cuda.MAX_BATCH_ELEMENTS,
    )
    outputs = {}
    for indices in batches:
        arguments = zip(*(steps[index].arguments for index in indices), strict=True)
        outputs[indices[0]] = steps[indices[0]].function(*arguments)
    outputs |= download_tree(
        {index: arrays for index, arrays in outputs.items() if steps[index].is_downloaded}
    )
    replies: dict[int, tuple[Array, ...]] = {}
    for indices in batches:
        replies.update(zip(indices, zip(*outputs[indices[0]], strict=True), strict=True))
    return [replies[index] for index in range(len(steps))]
