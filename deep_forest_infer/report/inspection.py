"""Inspection of an input before mapping: its content, its usable views and its problems."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
from scipy.spatial import KDTree
from tabulate import tabulate

from deep_forest_core.errors import DeepForestError, OptionError
from deep_forest_core.flight import Flight
from deep_forest_core.io.atomic import write_atomically
from deep_forest_infer.poses.refinement.pose_error import PoseErrorEstimate
from deep_forest_infer.readiness import check_coverage
from deep_forest_infer.sources.base import ReadResult
from deep_forest_infer.sources.view_selection import check_min_views, filter_views

MIN_RECOMMENDED_OVERLAP = 0.75
MAX_RECOMMENDED_PIXEL_SIZE_M = 0.1
MAX_RECOMMENDED_TILT_DEG = 25.0
MAX_LISTED_DROP_REASONS = 6
TEXT_MAP_SIZE = (60, 10)  # Columns and rows.
CHARACTER_ASPECT_RATIO = 2  # A character's height divided by its width.
MIN_TEXT_MAP_ROW_HEIGHT_M = 1e-3


@dataclass(frozen=True, eq=False)
class FlightInspection:
    """The result of inspecting an input.

    Attributes:
        flight: The views that mapping would use, or all views if it would use none.
        properties: Descriptions of the input and of the flight's geometry, by label.
        notes: The reader's messages about the input.
        warnings: Conditions that reduce the quality of the volume.
        rejection_reason: Why the input cannot be mapped, or None if it can.
    """

    flight: Flight
    properties: dict[str, str]
    notes: list[str]
    warnings: list[str]
    rejection_reason: str | None

    @classmethod
    def from_read_result(cls, result: ReadResult) -> Self:
        """Select the views as mapping does, and measure their geometry and their pose error."""
        views, selection_drop_counts = filter_views(result.flight.views)
        flight = replace(result.flight, views=views or result.flight.views)
        drop_counts = result.drop_counts + selection_drop_counts
        pose_error = PoseErrorEstimate.from_views(flight.views)

        properties = dict(result.metadata)
        properties["Views"] = f"{len(views)} of {len(views) + drop_counts.total()} will be used"
        if drop_counts:
            properties["Dropped"] = "; ".join(
                f"{count}: {reason}"
                for reason, count in drop_counts.most_common(MAX_LISTED_DROP_REASONS)
            )
        geometry = _FlightGeometry(flight, pose_error)
        properties |= geometry.format_properties()

        rejection_reason = None
        try:
            check_min_views(views)
            check_coverage(flight, pose_error)
        except DeepForestError as error:
            rejection_reason = str(error)
        return cls(flight, properties, result.warnings, geometry.list_warnings(), rejection_reason)

    def format_text(self) -> str:
        """Return the properties, notes and warnings as a table, followed by a text map."""
        rows = [
            *self.properties.items(),
            *(("Note", note) for note in self.notes),
            *(("Warning", warning) for warning in self.warnings),
        ]
        table = tabulate(
            [
                (_replace_unprintable(f"{label}:"), _replace_unprintable(text))
                for label, text in rows
            ],
            tablefmt="plain",
            disable_numparse=True,
        )
        return f"{table}\n\n{_format_text_map(self.flight.positions)}"

    def save_plot(self, path: Path) -> None:
        """Plot the camera positions, orientations and heights to an image file.

        Raises:
            OptionError: Matplotlib does not support the suffix of `path`.
        """
        from matplotlib.figure import Figure  # Slow to import, and only needed here.

        figure = Figure(figsize=(12, 5), layout="constrained")
        if path.suffix.lower().removeprefix(".") not in figure.canvas.get_supported_filetypes():
            raise OptionError(f"the plot needs a suffix such as .png, .svg or .pdf, got {path}")
        map_axes, height_axes = figure.subplots(1, 2)
        x, y, z = self.flight.positions.T
        up_x, up_y = np.array([-view.pose[:2, 1] for view in self.flight]).T
        map_axes.plot(
            x, y, ".-", color="0.6", markerfacecolor="C0", markeredgewidth=0, markersize=10
        )
        map_axes.quiver(x, y, up_x, up_y, color="C1", width=0.004, scale=25, zorder=3)
        map_axes.annotate("start", (x[0], y[0]), (4, 4), textcoords="offset points")
        map_axes.set(
            title="Camera positions and image up directions",
            xlabel="x (m)",
            ylabel="y (m)",
            aspect="equal",
        )
        map_axes.ticklabel_format(useOffset=False, style="plain")
        height_axes.plot(z, ".-")
        height_axes.set(title="Camera height", xlabel="view index", ylabel="z (m)")
        with write_atomically(path) as temporary_path:
            figure.savefig(temporary_path)


@dataclass(frozen=True)
class _ViewOverlap:
    """The median overlap between nearest views, and the quantities that determine it."""

    fraction: float
    baseline_m: float
    depth_m: float
    pixel_size_m: float

    @classmethod
    def from_flight(cls, flight: Flight, depth_m: float) -> Self:
        camera = flight.views[0].camera
        pixel_size_m = depth_m / camera.fx
        # Each position's nearest neighbour is itself.
        distances, _ = KDTree(flight.positions).query(flight.positions, 2)
        baseline_m = float(np.median(distances[:, 1]))
        footprint_m = pixel_size_m * min(camera.width, camera.height)
        return cls(max(1 - baseline_m / footprint_m, 0), baseline_m, depth_m, pixel_size_m)


class _FlightGeometry:
    """Measures a flight's tilt and overlap, and describes them."""

    def __init__(self, flight: Flight, pose_error: PoseErrorEstimate) -> None:
        self._flight = flight
        self._pose_error = pose_error
        tilt_cosines = np.clip([-view.pose[2, 2] for view in flight], -1, 1)
        self._tilts_deg = np.degrees(np.arccos(tilt_cosines))
        # The scene depth, and hence the overlap, is unknown unless an image pair matches.
        self._overlap = None
        if pose_error.errors_deg.size:
            self._overlap = _ViewOverlap.from_flight(flight, pose_error.median_depth)

    def format_properties(self) -> dict[str, str]:
        view, frame = self._flight.views[0], self._flight.frame
        camera = view.camera
        x, y, z = self._flight.positions.T
        local_frame = "input, rotated to z up" if frame.is_z_flipped else "input"
        properties = {
            "Camera": f"{camera.width} × {camera.height} px as used, "
            f"{camera.fov:.1f}° horizontal field of view; "
            f"{', '.join(view.bands)} in {view.image.dtype}",
            "Flight": f"{np.ptp(x):.1f} × {np.ptp(y):.1f} m; z {z.min():.1f} to {z.max():.1f} m",
            "Frame": frame.crs or local_frame,
            "Tilt": f"median {np.median(self._tilts_deg):.1f}° from nadir, "
            f"maximum {self._tilts_deg.max():.1f}°",
            "Pose error": self._pose_error.format_summary().removeprefix("the pose error is "),
        }
        if overlap := self._overlap:
            properties["Overlap"] = (
                f"{overlap.fraction:.0%} with the nearest view, {overlap.baseline_m:.1f} m away; "
                f"scene depth {overlap.depth_m:.1f} m, {100 * overlap.pixel_size_m:.1f} cm/px"
            )
        return properties

    def list_warnings(self) -> list[str]:
        warnings = []
        if np.median(self._tilts_deg) > MAX_RECOMMENDED_TILT_DEG:
            warnings.append(
                f"The median tilt exceeds {MAX_RECOMMENDED_TILT_DEG:g}°, "
                "which reduces visibility below the canopy."
            )
        if self._overlap is None:
            return warnings
        if self._overlap.fraction < MIN_RECOMMENDED_OVERLAP:
            warnings.append(
                f"The overlap is below {MIN_RECOMMENDED_OVERLAP:.0%}, "
                "so little is visible below the canopy."
            )
        if self._overlap.pixel_size_m > MAX_RECOMMENDED_PIXEL_SIZE_M:
            warnings.append(
                f"A pixel covers more than {100 * MAX_RECOMMENDED_PIXEL_SIZE_M:g} cm; "
                "fly lower to resolve twigs and gaps."
            )
        if self._pose_error.has_enough_pairs and not self._pose_error.is_within_tolerance:
            warnings.append("The pose error exceeds the tolerance, so `infer` refines the poses.")
        return warnings


def _replace_unprintable(text: str) -> str:
    """Replace control characters, which text from an input file must not send to a terminal."""
    return "".join(character if character.isprintable() else "?" for character in text)


def _format_text_map(positions: np.ndarray) -> str:
    """Draw (view, 3) camera positions from above, in characters."""
    coordinates = positions[:, :2] * (CHARACTER_ASPECT_RATIO, -1)
    coordinates -= coordinates.min(axis=0)
    row_height_m = max(
        *coordinates.max(axis=0) / np.subtract(TEXT_MAP_SIZE, 1), MIN_TEXT_MAP_ROW_HEIGHT_M
    )
    columns, rows = (coordinates / row_height_m).round().astype(int).T
    characters = np.full((rows.max() + 1, columns.max() + 1), " ")
    characters[rows, columns] = "."
    characters[rows[-1], columns[-1]] = "E"
    characters[rows[0], columns[0]] = "S"
    title = f"Top view from start (S) to end (E), y up, {row_height_m:.2g} m per row:"
    return "\n".join([title, *(f"  {''.join(row)}".rstrip() for row in characters)])
