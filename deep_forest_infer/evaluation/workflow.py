"""Evaluates the methods that `EvaluationOptions` selects on a set of simulated scenes."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from deep_forest_core.dataset.scene import read_description
from deep_forest_core.errors import OptionError
from deep_forest_core.progress import track_progress
from deep_forest_core.volume.dense import Volume
from deep_forest_infer.evaluation.baselines.depth import (
    DepthPredictor,
    load_depth_anything,
    unproject_depth_maps,
)
from deep_forest_infer.evaluation.baselines.photogrammetry import triangulate_colmap_points
from deep_forest_infer.evaluation.options import TRUE_DEPTH, EvaluationOptions
from deep_forest_infer.evaluation.runner import (
    EvaluationCase,
    EvaluationMethod,
    EvaluationRunner,
    Prediction,
)
from deep_forest_infer.mapping import infer_native_grid
from deep_forest_infer.model.base import DEFAULT_SLAB_STEP, OccupancyModel, was_trained_on
from deep_forest_infer.model.registry import load_model
from deep_forest_infer.options import DEFAULT_MODEL

# Returns the true depth map of each view of a scene. Only the simulator can render them.
type TrueDepthRenderer = Callable[[Path], Sequence[np.ndarray]]


def evaluate_scenes(
    scene_directories: Sequence[Path],
    options: EvaluationOptions,
    *,
    render_true_depths: TrueDepthRenderer,
    output_directory: Path | None = None,
) -> str:
    """Score the selected methods on every scene.

    Args:
        scene_directories: The generated scenes.
        options: The methods and grids. If it selects no method, the default model is scored.
        render_true_depths: Supplies the depth maps of the `true` depth baseline.
        output_directory: If set, the CSV files and figures are written there.

    Returns:
        The score tables, as text.

    Raises:
        OptionError: `options` does not suit the scenes or the models.
        ModelError: A model cannot be loaded.
    """
    if options.volume and len(scene_directories) > 1:
        raise OptionError(f"--volume requires exactly one scene, got {len(scene_directories)}")
    # The first model supplies the height profile, so one is loaded even if none is scored.
    models = {name: load_model(name) for name in options.model or [DEFAULT_MODEL]}
    runner = EvaluationRunner(
        _create_methods(options, models, render_true_depths),
        next(iter(models.values())).card["height_profile"],
        slab_step=_select_slab_step(options),
        layers=select_layers(options, models.values()),
    )
    if output_directory:
        output_directory.mkdir(parents=True, exist_ok=True)
    scenes = track_progress(scene_directories, "Scoring scenes")
    for scene_number, scene_directory in enumerate(scenes, 1):
        scene_name = str(scene_directory)
        description = read_description(scene_directory)
        if any(was_trained_on(model, description) for model in models.values()):
            scene_name += " (trained on)"
        figure_name = f"volumes_{scene_number}_{scene_directory.resolve().name}.png"
        figure_path = output_directory / figure_name if output_directory else None
        runner.score_scene(scene_directory, scene_name, figure_path=figure_path)
    if output_directory:
        runner.write_results(output_directory)
    return runner.format_summary()


def select_layers(options: EvaluationOptions, models: Iterable[OccupancyModel]) -> list[int]:
    """Return the slabs to score separately, or an empty list to score whole grids.

    A model such as v4 predicts only the layers that it was trained on, so they are its default.

    Raises:
        OptionError: `options` requests a slab that such a model cannot predict.
    """
    trained_layers = [set(model.spec.layers) for model in models if model.spec.layers]
    if not trained_layers or options.volume:
        return sorted(options.layers)
    common_layers = set.intersection(*trained_layers)
    scores_frustum = options.frustum or options.all_slabs
    if scores_frustum or not common_layers or not common_layers.issuperset(options.layers):
        raise OptionError(f"the models can be scored only in layers {sorted(common_layers)}")
    return sorted(options.layers or common_layers)


def _select_slab_step(options: EvaluationOptions) -> int | None:
    if options.all_slabs:
        return 1
    return DEFAULT_SLAB_STEP if options.frustum else None


def _create_methods(
    options: EvaluationOptions,
    models: dict[str, OccupancyModel],
    render_true_depths: TrueDepthRenderer,
) -> dict[str, EvaluationMethod]:
    methods: dict[str, EvaluationMethod] = {}
    if options.volume:
        volume = Volume.load(options.volume)
        methods[options.volume.name] = lambda _: volume
    elif options.model or not (options.colmap or options.depth):
        # Trained models are all named `weights`; their paths then distinguish them.
        has_unique_names = len({model.name for model in models.values()}) == len(models)
        for argument, model in models.items():
            methods[model.name if has_unique_names else argument] = partial(_run_model, model)
    if options.colmap:
        methods["COLMAP"] = lambda case: triangulate_colmap_points(case.flight)
    for name in options.depth:
        if name == TRUE_DEPTH:
            methods["true depth"] = partial(_unproject_true_depths, render_true_depths)
        else:
            methods[name] = partial(_unproject_predicted_depths, load_depth_anything(name))
    return methods


def _run_model(model: OccupancyModel, case: EvaluationCase) -> Prediction:
    return infer_native_grid(case.flight, model=model, bounds=case.bounds, slabs=case.slabs)


def _unproject_true_depths(
    render_true_depths: TrueDepthRenderer, case: EvaluationCase
) -> Prediction:
    return unproject_depth_maps(case.flight, render_true_depths(case.scene_directory))


def _unproject_predicted_depths(predict_depths: DepthPredictor, case: EvaluationCase) -> Prediction:
    return unproject_depth_maps(case.flight, predict_depths(case.flight))
