"""Scene simulation in this process, in a process pool or on a Dask cluster.

Workers return each scene as encoded files, and never write to the output directory.
"""

from collections.abc import Callable, Generator, Sequence
from concurrent.futures import FIRST_COMPLETED, Executor, Future, ThreadPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from itertools import islice

import psutil

from deep_forest_core.compute.threads import THREAD_COUNT, limit_threads
from deep_forest_core.compute.workers import (
    KILLED_WORKER_MESSAGE,
    connect_to_scheduler,
    open_process_pool,
)
from deep_forest_core.dataset.scene import SceneFiles
from deep_forest_core.errors import DeepForestError, WorkerError
from deep_forest_sim.config.enums import Renderer
from deep_forest_sim.config.scene import SceneConfig
from deep_forest_sim.dataset.simulation import simulate_scene

_MEMORY_PER_JOB_BYTES = {Renderer.EMBEDDED: 3e9, Renderer.GAZEBO: 6e9}
# Gazebo's software renderer is multithreaded.
_CORES_PER_JOB = {Renderer.EMBEDDED: 1, Renderer.GAZEBO: 8}
_POLL_INTERVAL_S = 5
# The last scenes, this many per worker, are submitted largest first.
_SORTED_SCENES_PER_WORKER = 6
_RESUME_HINT = "Completed scenes are kept; run the same command again to resume"

type SceneGenerator = Generator[tuple[SceneConfig, SceneFiles], None, None]
# Receives the number of newly completed views.
type ProgressCallback = Callable[[int], object]


def simulate_scene_files(scene_config: SceneConfig, thread_count: int) -> SceneFiles:
    """Simulate and encode one scene with `thread_count` threads. This is a worker's task."""

    def simulate_and_encode() -> SceneFiles:
        with limit_threads(thread_count):
            return simulate_scene(scene_config).encode_files()

    # Dask's profiler retains the stack frames of the task's thread, and with them HDF5 handles. The
    # file layout depends on when those close, so only another thread gives reproducible bytes.
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(simulate_and_encode).result()


def simulate_locally(
    scene_configs: Sequence[SceneConfig], on_progress: ProgressCallback, job_count: int | None
) -> SceneGenerator:
    """Yield each configuration with its encoded scene, in order of completion.

    Args:
        scene_configs: At least one configuration.
        on_progress: Receives the number of newly completed views.
        job_count: The number of processes, or None for as many as cores and free memory allow.

    Raises:
        WorkerError: A worker process was killed.
    """
    job_count = job_count or _estimate_job_count(scene_configs[0].renderer)
    job_count = min(job_count, len(scene_configs))
    if job_count <= 1:
        for scene_config in scene_configs:
            yield scene_config, simulate_scene(scene_config, lambda: on_progress(1)).encode_files()
        return
    thread_count = max(THREAD_COUNT // job_count, 1)
    with open_process_pool(job_count) as pool:
        try:
            yield from _distribute_scenes(
                scene_configs, on_progress, pool, lambda: job_count, thread_count
            )
        except BrokenProcessPool:
            raise WorkerError(f"{KILLED_WORKER_MESSAGE}. {_RESUME_HINT}") from None


def simulate_on_cluster(
    scene_configs: Sequence[SceneConfig], on_progress: ProgressCallback, scheduler_address: str
) -> SceneGenerator:
    """Yield each configuration with its encoded scene, in order of completion on a Dask cluster.

    Dask reassigns the scenes of a failed worker. Workers need no shared file system.

    Raises:
        MissingDependencyError: The `cluster` extra is not installed.
        WorkerError: The scheduler is unreachable, or a task failed.
    """
    with connect_to_scheduler(scheduler_address) as client:

        def count_worker_threads() -> int:
            return int(sum(client.nthreads().values()))

        try:
            executor = client.get_executor(pure=False)
            yield from _distribute_scenes(
                scene_configs, on_progress, executor, count_worker_threads, thread_count=1
            )
        except DeepForestError:
            raise
        except Exception as error:  # Any exception of a worker, or the loss of the scheduler.
            raise WorkerError(f"the cluster failed with {error!r}. {_RESUME_HINT}") from error


def _estimate_job_count(renderer: Renderer) -> int:
    memory_limit = int(psutil.virtual_memory().available / _MEMORY_PER_JOB_BYTES[renderer])
    return min(THREAD_COUNT // _CORES_PER_JOB[renderer], memory_limit)


def _distribute_scenes(
    scene_configs: Sequence[SceneConfig],
    on_progress: ProgressCallback,
    executor: Executor,
    count_workers: Callable[[], int],
    thread_count: int,
) -> SceneGenerator:
    """Submit slightly more scenes than there are workers, so a slow disk cannot exhaust memory."""
    pending_configs = iter(_order_for_load_balance(scene_configs, count_workers()))
    running: dict[Future[SceneFiles], SceneConfig] = {}
    while True:
        max_running_count = count_workers() * 5 // 4 + 1
        for scene_config in islice(pending_configs, max(max_running_count - len(running), 0)):
            future = executor.submit(simulate_scene_files, scene_config, thread_count)
            running[future] = scene_config
        if not running:
            return
        for future in wait(running, _POLL_INTERVAL_S, FIRST_COMPLETED).done:
            scene_config = running.pop(future)
            yield scene_config, future.result()
            on_progress(scene_config.survey.views)
        on_progress(0)  # This refreshes the elapsed time.


def _order_for_load_balance(
    scene_configs: Sequence[SceneConfig], worker_count: int
) -> list[SceneConfig]:
    """Sort the last scenes by descending cost, so that the workers finish at about one time."""
    tail_start = max(len(scene_configs) - _SORTED_SCENES_PER_WORKER * worker_count, 0)
    tail = sorted(
        scene_configs[tail_start:],
        key=lambda config: config.survey.views * config.survey.altitude,
        reverse=True,
    )
    return [*scene_configs[:tail_start], *tail]
