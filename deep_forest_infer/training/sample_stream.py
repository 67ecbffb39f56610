"""Generates scenes and builds their samples in worker processes, while the network trains."""

import json
import logging
import shutil
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from deep_forest_core.dataset.scene import read_description
from deep_forest_core.io.atomic import write_atomically
from deep_forest_infer.training.sample_cache import cache_variants, get_sample_path
from deep_forest_infer.training.scenes import SceneType, Simulator
from deep_forest_infer.training.task import TrainingTask
from deep_forest_infer.training.worker_pool import WorkerPool

logger = logging.getLogger(__name__)

# No scene is started with less free disk space, so that checkpoints can still be written.
MIN_FREE_DISK_BYTES = 6e9
_TEMPORARY_DIRECTORY_NAME = "temporary_scenes"

# An existing scene directory, or the seed of a scene to generate.
type SceneSource = Path | int


@dataclass(frozen=True)
class _SceneBuilder:
    """Caches the samples of a scene, and then a manifest that lists them."""

    task: TrainingTask
    simulator: Simulator
    output_directory: Path
    cache_key: object

    def get_manifest_path(self, source: SceneSource) -> Path:
        inputs = [str(source), self.cache_key]
        return get_sample_path(inputs, self.output_directory).with_suffix(".json")

    def build_scene(self, source: SceneSource) -> None:
        with TemporaryDirectory(dir=self.output_directory / _TEMPORARY_DIRECTORY_NAME) as directory:
            if isinstance(source, Path):
                scene_directory = source
            else:
                scene_directory = self.simulator.generate_scene(
                    SceneType.MIXED, source, Path(directory)
                )
            description = read_description(scene_directory)
            sample_paths = cache_variants(
                scene_directory,
                self.task.build_sample,
                self.output_directory,
                variants=self.task.variants,
                cache_key=self.cache_key,
            )
        manifest = {
            "seed": description["seed"],
            "preset": description["preset"],
            "samples": [path.name for path in sample_paths],
        }
        with write_atomically(self.get_manifest_path(source)) as temporary_path:
            temporary_path.write_text(json.dumps(manifest))


class SampleStream:
    """A growing list of samples, which starts with those that an earlier invocation cached.

    A generated scene is deleted once its samples exist. A scene that fails is logged and skipped.

    Args:
        task: Builds the samples. It is pickled for the workers, as is `simulator`.
        simulator: Generates the scenes.
        sources: The scenes, in the order in which they are started.
        output_directory: The run's directory.
        worker_count: The number of worker processes.

    Attributes:
        sample_paths: For each finished scene, the path of each variant.
        scene_ids: The seed and the preset of each finished scene.
    """

    def __init__(
        self,
        task: TrainingTask,
        simulator: Simulator,
        sources: Sequence[SceneSource],
        output_directory: Path,
        worker_count: int,
    ) -> None:
        self.sample_paths: list[list[Path]] = []
        self.scene_ids: list[tuple[int, str]] = []
        self._temporary_directory = output_directory / _TEMPORARY_DIRECTORY_NAME
        self._temporary_directory.mkdir(parents=True, exist_ok=True)
        self._builder = _SceneBuilder(task, simulator, output_directory, task.cache_key)
        self._pool = WorkerPool(self._builder.build_scene, worker_count)
        self._pending_sources: deque[SceneSource] = deque()
        for source in sources:
            if self._builder.get_manifest_path(source).exists():
                self._add_scene(source)
            else:
                self._pending_sources.append(source)

    @property
    def is_finished(self) -> bool:
        """Whether no scene is pending or being built."""
        return not self._pending_sources and self._pool.running_count == 0

    def poll_workers(self, timeout_s: float = 0) -> None:
        """Add the scenes that finish within `timeout_s`, and start the next ones."""
        for source, error in self._pool.collect_results(timeout_s):
            if error is None:
                self._add_scene(source)
            else:
                logger.warning("Skipped scene %s: %s", source, error)
        while self._pending_sources and self._pool.has_capacity:
            if shutil.disk_usage(self._temporary_directory).free < MIN_FREE_DISK_BYTES:
                logger.warning(
                    "No more scenes are started: less than %g GB of disk space is free.",
                    MIN_FREE_DISK_BYTES / 1e9,
                )
                self.cancel_pending_scenes()
            else:
                self._pool.submit_job(self._pending_sources.popleft())

    def cancel_pending_scenes(self) -> None:
        """Start no more scenes. Those that are being built are still added."""
        self._pending_sources.clear()

    def close(self) -> None:
        """Stop the workers, and delete their unfinished scenes."""
        self._pool.close()
        shutil.rmtree(self._temporary_directory, ignore_errors=True)

    def _add_scene(self, source: SceneSource) -> None:
        manifest_path = self._builder.get_manifest_path(source)
        manifest = json.loads(manifest_path.read_text())
        self.sample_paths.append([manifest_path.with_name(name) for name in manifest["samples"]])
        self.scene_ids.append((manifest["seed"], manifest["preset"]))
