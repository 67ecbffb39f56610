"""Adapts the focal stacks to the pipeline's `ModelInput` and `InputBuilder` protocols."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from deep_forest_core.errors import InsufficientCoverageError
from deep_forest_core.flight import Flight
from deep_forest_core.frames import WorldFrame
from deep_forest_core.grid import Bounds, MetricGrid
from deep_forest_core.slabs import SLAB_THICKNESS_M, get_slab_height, get_slab_index
from deep_forest_infer.model.base import HeightRangeEstimator
from deep_forest_infer.model.point_encoding import (
    compose_decoded_frame,
    get_payload_fields,
    get_point_position,
    pack_points,
    unpack_points,
)
from deep_forest_infer.model.thesis.input import (
    STACK_CAMERA,
    NormalizedFocalStack,
    build_stack_for_grid,
    compute_frustum_half_width,
)
from deep_forest_infer.model.thesis.spec import ThesisModelSpec


@dataclass(frozen=True, eq=False)
class FocalStackInput:
    """A focal stack, the architecture that it was built for, and its frame."""

    stack: NormalizedFocalStack
    architecture: ThesisModelSpec
    frame: WorldFrame
    terrain: None = None

    @classmethod
    def from_points(
        cls, points: np.ndarray, architecture: ThesisModelSpec, georeference: WorldFrame
    ) -> Self:
        """Invert `encode_points(georeference.origin)`."""
        bands = get_payload_fields(points)
        points = unpack_points(points)
        # Image rows run against y in the volume's frame, so a rising y shows that it was flipped.
        is_z_flipped = bool(points[0, -1]["y"] > points[0, 0]["y"])
        first_corner = get_point_position(points[0, 0], is_z_flipped=is_z_flipped)
        last_corner = get_point_position(points[0, -1], is_z_flipped=is_z_flipped)
        depth = (last_corner[0] - first_corner[0]) / (STACK_CAMERA.width - 1) * STACK_CAMERA.fx
        position = ((first_corner + last_corner) / 2 + (0, 0, depth)).round(3)
        heights = points["z"][:, 0].astype(float)
        points = points.reshape(-1, STACK_CAMERA.height, STACK_CAMERA.width)
        stack = NormalizedFocalStack(
            position + georeference.origin,
            get_slab_index(-heights if is_z_flipped else heights),
            bands,
            values=points["payload"].copy(),
            view_counts=points["views"].copy(),
        )
        frame = compose_decoded_frame(georeference, is_z_flipped=is_z_flipped)
        return cls(stack, architecture, frame)

    @cached_property
    def grid(self) -> MetricGrid:
        """The 25 cm voxels around the slabs that can be predicted."""
        slabs = self.architecture.find_predictable_slabs(self.stack.planes)
        bottom, top = get_slab_height(slabs)[[0, -1]]
        half_width = compute_frustum_half_width(self.stack.position, bottom)
        x, y, _ = self.stack.position
        bounds = Bounds.from_corners((x, y, bottom), (x, y, top))
        margin = (half_width, half_width, SLAB_THICKNESS_M / 4)
        return MetricGrid.from_snapped_bounds(bounds.pad_by(margin))

    @property
    def bounds(self) -> Bounds:
        """The outer edges of `grid`."""
        return self.grid.bounds

    @property
    def attributes(self) -> dict[str, Any]:
        """The band names, which show whether the NIR was measured."""
        return {"bands": ", ".join(self.stack.bands)}

    def encode_points(self, origin: np.ndarray) -> np.ndarray:
        """Serialize the stack; see `ModelInput.encode_points`."""
        stack = replace(self.stack, position=self.stack.position - origin)
        return pack_points(
            stack.get_frustum(stack.planes),
            stack.view_counts,
            stack.values,
            [(band, "u1") for band in stack.bands],
            is_z_flipped=self.frame.is_z_flipped,
        )


class FocalStackBuilder:
    """Collects a flight, because the stack depends on its central view and its mean exposure.

    Args:
        architecture: The network that will read the stack.
        requested_grid: The grid whose heights are to be covered, if the user set bounds.
        estimate_height_range: Provides the heights otherwise.
    """

    def __init__(
        self,
        architecture: ThesisModelSpec,
        requested_grid: MetricGrid | None,
        estimate_height_range: HeightRangeEstimator,
    ) -> None:
        self._architecture = architecture
        self._requested_grid = requested_grid
        self._estimate_height_range = estimate_height_range
        self._flight: Flight | None = None

    def add_views(self, flight: Flight) -> None:
        """Append the next views, in flight order and with z up."""
        if self._flight is None:
            self._flight = flight
        else:
            self._flight = replace(self._flight, views=[*self._flight, *flight])

    def build_input(self) -> FocalStackInput:
        """Refocus all views so far. The errors are those of `build_stack_for_grid`."""
        if self._flight is None:
            raise InsufficientCoverageError("a focal stack needs views, but none were added")
        stack = build_stack_for_grid(
            self._flight,
            self._architecture,
            self._requested_grid,
            estimate_height_range=self._estimate_height_range,
        )
        return FocalStackInput(stack, self._architecture, self._flight.frame)
