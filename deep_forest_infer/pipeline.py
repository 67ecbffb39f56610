"""The sequence of stages from posed images to a volume.

`MappingPipeline` is the only place that orders the stages. The Python API, the command, the
evaluation and the nodes are adapters around it.
"""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from deep_forest_core.compute.spill_store import SpillStore
from deep_forest_core.diagnostics import Diagnostics
from deep_forest_core.errors import DeepForestError, InputError, OptionError
from deep_forest_core.flight import Flight, View
from deep_forest_core.frames import LOCAL_FRAME, WorldFrame
from deep_forest_core.volume.tiled import TiledVolume
from deep_forest_infer.area import MappingArea
from deep_forest_infer.model.base import (
    DistributableModel,
    InputBuilder,
    ModelInput,
    OccupancyModel,
    Preview,
    create_requested_grid,
)
from deep_forest_infer.model.ground import estimate_height_range
from deep_forest_infer.model.registry import load_model
from deep_forest_infer.model.speculation import SpeculativeReconstruction, SurveySnapshot
from deep_forest_infer.nir.bands import with_nir
from deep_forest_infer.options import MappingOptions
from deep_forest_infer.readiness import prepare_flight
from deep_forest_infer.reconstruction.dtm import DigitalTerrainModel
from deep_forest_infer.sources.view_selection import check_min_views, select_views
from deep_forest_infer.tasks.code_version import compute_environment_digest
from deep_forest_infer.tasks.runner import TaskRunner

logger = logging.getLogger(__name__)

_POSES_KEY = "poses"


class MappingPipeline:
    """Maps a flight: select views, add NIR, validate the poses, reconstruct, predict.

    Offline, call `add_views` and `build_volume`. During a flight, also call `integrate_step`,
    `update_preview` and `precompute_step` while there is time: each does a bounded part of the
    reconstruction in advance. Only `covered_area_m2`, `integrated_view_count` and
    `speculation_error` may be read from a second thread.

    Args:
        options: The mapping options; the defaults if omitted.
        model: A loaded model, which takes precedence over `options.model`.
        views_preselected: Skip view selection, because the source has already applied it.
        precompute_tiles: Let `precompute_step` predict the tiles that a long flight has left.
            Disable it if only the model input is needed.
        runner: The workers and the checkpoints of the final stages; none if omitted.

    Attributes:
        flight: The flight as the last stage left it, or None if none has run on these views.

    Raises:
        OptionError: The bounds are invalid, or the model does not support an option or workers.
        InputError: `options.terrain` is not a usable GeoTIFF.
        ModelError: The model cannot be loaded.
    """

    def __init__(
        self,
        options: MappingOptions | None = None,
        *,
        model: OccupancyModel | None = None,
        views_preselected: bool = False,
        precompute_tiles: bool = True,
        runner: TaskRunner | None = None,
    ) -> None:
        self.options = options or MappingOptions()
        self._requested_grid = create_requested_grid(self.options)
        self.model = model or load_model(self.options.model)
        if self.options.quality:
            self.model.spec.check_quality_support(self.model.name)
        if self.options.terrain:
            self.model.spec.check_terrain_support(self.model.name)
            DigitalTerrainModel(self.options.terrain)  # Validates the file before the long stages.
        self._runner = self._flight_runner = runner or TaskRunner()
        if self._runner.options.has_workers and not isinstance(self.model, DistributableModel):
            raise OptionError(
                f"model {self.model.name!r} does not support the jobs and scheduler options; "
                "omit them, or use the model 'unet' or 'volumetric'"
            )
        self._views_preselected = views_preselected
        self._speculation = SpeculativeReconstruction(
            self._create_input_builder,
            is_enabled=self.model.spec.is_incremental,
            predict_tiles=precompute_tiles,
        )
        self._survey = SurveySnapshot()
        self._input_diagnostics = Diagnostics()
        self._are_poses_validated = False
        self._area = MappingArea()
        self._provisional_input: ModelInput | None = None
        self.flight: Flight | None = None

    def reset(self) -> None:
        """Discard all views and all work done on them."""
        self._replace_survey(SurveySnapshot())
        self._input_diagnostics = Diagnostics()
        self._speculation.reset()

    def add_views(self, views: Flight | Sequence[View], *, frame: WorldFrame | None = None) -> None:
        """Append views in flight order. No stage runs yet.

        Args:
            views: The next views. A `Flight` also provides its frame and its diagnostics.
            frame: The frame that the poses are expressed in, for views that are not a `Flight`.

        Raises:
            InputError: The CRS differs from that of the earlier views.
        """
        survey = self._survey
        if isinstance(views, Flight):
            frame = frame or views.frame
            if not survey.views:
                survey = replace(survey, is_refined=views.is_refined, calibration=views.calibration)
        if frame and not survey.views:
            survey = replace(survey, frame=frame)
        if frame and frame.crs != survey.frame.crs:
            raise InputError(
                f"the views have the CRS {frame.crs!r}, but earlier views have {survey.frame.crs!r}"
            )
        if isinstance(views, Flight):
            self._input_diagnostics = self._input_diagnostics.add_entries(
                views.diagnostics.drop_counts, views.diagnostics.warnings
            )
        self._replace_survey(replace(survey, views=(*survey.views, *views)))

    def set_views(
        self,
        views: Sequence[View],
        georeference: WorldFrame = LOCAL_FRAME,
        *,
        drop_counts: Mapping[Any, int] | None = None,
        warnings: Iterable[str] = (),
    ) -> None:
        """Replace the views with the current state of a live survey. No stage runs yet.

        Work done in advance is kept unless a view was withdrawn.

        Args:
            views: All views so far, in flight order and in the poses' own frame, z up or down.
            georeference: The transform from that frame, with z up, to the volume's frame.
            drop_counts: The number of images that the survey has dropped so far, by reason.
            warnings: The survey's warnings so far.
        """
        self._input_diagnostics = Diagnostics().add_entries(drop_counts, warnings)
        survey = SurveySnapshot(tuple(views), georeference=georeference)
        if survey != self._survey:
            self._replace_survey(survey)

    def validate_poses(self) -> Flight:
        """Select the views, and validate and refine their poses, unless that is already done.

        Returns:
            The flight to be mapped, in the volume's frame, without views far from `options.area`.

        Raises:
            InsufficientCoverageError: The views are too few, or lack overlap or parallax.
            PoseValidationError: The pose error exceeds the limit.
        """
        flight = self._select_views()
        if not self._are_poses_validated:
            self._area = MappingArea.from_options(self.options, flight)
            runner = self._create_scope(flight)
            flight = self.flight = self._area.select_views(self._prepare_flight(flight, runner))
            # The poses identify the selection, which depends on the contents of the area's file.
            self._flight_runner = runner.create_scope([view.pose for view in flight])
            self._are_poses_validated = True
        return flight

    def build_model_input(self) -> ModelInput:
        """Run every stage before the prediction. More views may be added afterwards.

        Returns:
            The model input. It is the object that `build_provisional_input` returned if the
            views and their poses have not changed since.
        """
        flight = self._select_views()
        if self.model.spec.needs_nir:
            self.flight = with_nir(
                flight, model=self.options.nir_model, sample=self.options.nir_sample
            )
        flight = self.validate_poses()
        if not self._is_speculation_valid(flight):
            self._provisional_input = None
            self._speculation.reset()
            if isinstance(self.model, DistributableModel):
                with self._runner.keep_workers():
                    return self.model.build_input(flight, self.options, self._flight_runner)
            builder = self._create_input_builder()
            builder.add_views(flight)
            return builder.build_input()
        return self._provisional_input or self._speculation.build_input(self._survey)

    def build_volume(self) -> TiledVolume:
        """Run all stages. Each tile is predicted when the result is iterated or saved."""
        model_input = self.build_model_input()
        flight = self.validate_poses()
        # A live survey's counts change without its views, so they are added last.
        flight = replace(flight, diagnostics=self._input_diagnostics).add_diagnostics(
            flight.diagnostics.drop_counts, flight.diagnostics.warnings
        )
        grid = self._requested_grid or self.options.voxel
        volume = self._area.predict_volume(self.model, model_input, grid)
        return replace(volume, attributes=volume.attributes | flight.attributes, flight=flight)

    def build_provisional_input(self) -> ModelInput | None:
        """Reconstruct from unvalidated poses, so that a live survey can publish a result early.

        Returns:
            None if the model is not incremental, or if the reconstruction failed. Refined poses
            may still succeed, and otherwise `build_model_input` raises the error.
        """
        if self.model.spec.is_incremental and self._survey.views and not self._provisional_input:
            try:
                self._provisional_input = self._speculation.build_input(self._survey)
            except DeepForestError as error:
                logger.info("No provisional result from the unvalidated poses: %s.", error)
        return self._provisional_input

    def build_partial_input(self, *, include_newest: bool) -> ModelInput | None:
        """Call `IncrementalInputBuilder.build_partial_input`; None if that gives no input yet."""
        return self._speculation.build_partial_input(include_newest=include_newest)

    def integrate_step(self) -> bool:
        """Pass one batch of new views to the reconstruction, and return whether there was any."""
        return self._speculation.integrate_step(self._survey)

    def update_preview(self) -> None:
        """Estimate the terrain from the integrated views, for `get_preview` and later steps."""
        self._speculation.update_terrain()

    def precompute_step(self, *, finishing: bool = False) -> bool:
        """Do one bounded step of the remaining work, and return whether there was any.

        Args:
            finishing: No more views are expected, so the newest views are matched too.
        """
        return self._speculation.precompute_step(finishing=finishing)

    def get_preview(self) -> Preview | None:
        """Return the coarse volume of the last successful `update_preview`, if there is one."""
        return self._speculation.get_preview()

    @property
    def integrated_view_count(self) -> int:
        """The number of views that `integrate_step` has consumed."""
        return self._speculation.view_count

    @property
    def covered_area_m2(self) -> float:
        """The area that enough views covered at the last `update_preview`."""
        terrain = self._speculation.terrain
        return terrain.covered_area_m2 if terrain else 0.0

    @property
    def speculation_error(self) -> Exception | None:
        """The error that suspended the incremental steps. The final stages start again."""
        return self._speculation.error

    def _replace_survey(self, survey: SurveySnapshot) -> None:
        self._survey = survey
        self._are_poses_validated = False
        self._provisional_input = None
        self.flight = None

    def _select_views(self) -> Flight:
        if self.flight is None:
            if self._views_preselected or not self._survey.views:
                check_min_views(self._survey.views)
            flight = self._survey.create_flight()
            self.flight = flight if self._views_preselected else select_views(flight)
        return self.flight

    def _create_scope(self, flight: Flight) -> TaskRunner:
        """Return a runner whose checkpoints are valid for only this flight, model and code."""
        if not isinstance(self.model, DistributableModel):
            return TaskRunner()
        if not self._runner.has_checkpoints:
            return self._runner
        environment_digest = compute_environment_digest(self.model.network)
        return self._runner.create_scope(flight, repr(self.options), environment_digest)

    def _prepare_flight(self, flight: Flight, runner: TaskRunner) -> Flight:
        """Call `prepare_flight`. Its checkpoint contains only the images that it has resampled."""
        arrays = [view.image for view in flight]
        arrays += [view.mask for view in flight if view.mask is not None]
        prepared_flight: Flight | None = runner.load_result(_POSES_KEY, arrays, SpillStore())
        if prepared_flight is None:
            prepared_flight = prepare_flight(flight, refine=self.options.refine)
            runner.save_result(_POSES_KEY, prepared_flight, arrays)
        return prepared_flight

    def _is_speculation_valid(self, flight: Flight) -> bool:
        """Return whether the incremental steps have worked on the views of `flight`."""
        if not self.model.spec.is_incremental:
            return False
        if not (self._views_preselected or self._speculation.view_count):
            return False
        survey = self._survey
        return (
            len(flight) == len(survey.views)
            and flight.is_refined == survey.is_refined
            and not flight.control_residuals
            and flight.views[0].bands == survey.views[0].bands
        )

    def _create_input_builder(self) -> InputBuilder:
        return self.model.create_input_builder(
            self.options, estimate_height_range=estimate_height_range
        )
