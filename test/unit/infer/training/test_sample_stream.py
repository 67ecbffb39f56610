from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest

from deep_forest_core.errors import SimulatorError
from deep_forest_infer.training import sample_cache, sample_stream
from deep_forest_infer.training.sample_stream import SampleStream
from deep_forest_infer.training.worker_pool import JobResult

FAILING_SEED = 2
TASK = SimpleNamespace(
    cache_key="", variants=["clean"], build_sample=lambda _directory, seed, _variant: np.array(seed)
)


class InProcessPool:
    """Runs one job at a time, when its result is collected."""

    def __init__(self, run_job, worker_count):
        self.run_job = run_job
        self.jobs = []

    running_count = property(lambda self: len(self.jobs))
    has_capacity = property(lambda self: not self.jobs)

    def submit_job(self, job):
        self.jobs.append(job)

    def collect_results(self, timeout_s):
        while self.jobs:
            job = self.jobs.pop()
            try:
                self.run_job(job)
            except SimulatorError as error:
                yield JobResult(job, str(error))
            else:
                yield JobResult(job, None)

    def close(self):
        self.jobs.clear()


@pytest.fixture
def run_stream(tmp_path, monkeypatch):
    """A function that finishes a stream of seeds, and returns it with the generated scenes."""
    monkeypatch.setattr(sample_stream, "WorkerPool", InProcessPool)
    monkeypatch.setattr(sample_stream, "MIN_FREE_DISK_BYTES", 0)
    for module in (sample_cache, sample_stream):
        monkeypatch.setattr(
            module, "read_description", lambda path: {"seed": int(path.name), "preset": "varied"}
        )

    def finish_stream(seeds):
        scene_directories = []

        def generate_scene(scene_type, seed, output_directory):
            assert not any(directory.exists() for directory in scene_directories)
            if seed == FAILING_SEED:
                raise SimulatorError("no trees")
            scene_directories.append(output_directory / str(seed))
            scene_directories[-1].mkdir()
            return scene_directories[-1]

        simulator = SimpleNamespace(generate_scene=generate_scene)
        with closing(SampleStream(TASK, simulator, seeds, tmp_path, 1)) as stream:
            while not stream.is_finished:
                stream.poll_workers()
        return stream, [int(directory.name) for directory in scene_directories]

    return finish_stream


def test_stream_skips_failing_scene_and_keeps_only_samples(run_stream, tmp_path, caplog):
    stream, _ = run_stream([1, FAILING_SEED, 3])
    assert stream.scene_ids == [(1, "varied"), (3, "varied")]
    assert [np.load(path) for [path] in stream.sample_paths] == [1, 3]
    assert "Skipped scene 2: no trees" in caplog.text
    assert [path.name for path in tmp_path.iterdir()] == ["samples"]


def test_resumed_stream_generates_only_missing_scenes(run_stream):
    run_stream([1])
    stream, generated_seeds = run_stream([1, 3])
    assert generated_seeds == [3]
    assert len(stream.sample_paths) == 2


def test_stream_starts_no_scene_without_disk_space(run_stream, monkeypatch, caplog):
    monkeypatch.setattr(sample_stream, "MIN_FREE_DISK_BYTES", float("inf"))
    _, generated_seeds = run_stream([1])
    assert generated_seeds == []
    assert "disk space" in caplog.text
