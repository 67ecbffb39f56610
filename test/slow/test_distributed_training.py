"""Data-parallel training under torchrun, with two processes on loopback."""

import os
import subprocess
import sys

import psutil
import pytest
import torch

from deep_forest_infer.model.registry import load_model
from support.cli import run_cli
from support.ros_graph import wait_until
from support.training import generate_small_scenes

pytestmark = pytest.mark.xdist_group("thesis_training")

TIMEOUT_S = 200
TORCHRUN_COMMAND = [
    sys.executable,
    "-m",
    "torch.distributed.run",
    "--nproc-per-node=2",
    "--rdzv-backend=c10d",
    "--rdzv-endpoint=127.0.0.1:0",
    "--local-addr=127.0.0.1",
    "-m",
    "deep_forest_cli",
]
TRAINING_OPTIONS = ["--model=v3b", "--depth=2", "--batch=1", "--steps=16"]


def has_completed_steps(checkpoint_path):
    return checkpoint_path.exists() and torch.load(checkpoint_path)["step"] > 0


def test_two_ranks_resume_after_kill_and_train_on_distinct_batches(tmp_path, tmp_path_factory):
    scene_directory = generate_small_scenes(tmp_path_factory)[0]
    arguments = ["train", scene_directory, *TRAINING_OPTIONS]
    parallel_directory = tmp_path / "two_ranks"
    command = [*TORCHRUN_COMMAND, *arguments, "-o", parallel_directory]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}

    with subprocess.Popen(command, env=environment) as launcher:
        wait_until(lambda: has_completed_steps(parallel_directory / "checkpoint.pt"), TIMEOUT_S)
        for worker in psutil.Process(launcher.pid).children():
            worker.kill()
    assert launcher.returncode != 0

    result = subprocess.run(
        command, env=environment, capture_output=True, text=True, timeout=TIMEOUT_S
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("Wrote") == 1
    assert "| 0/16" not in result.stderr

    serial_directory = tmp_path / "one_rank"
    serial_directory.mkdir()
    (serial_directory / "samples").symlink_to(parallel_directory / "samples")
    assert run_cli(*arguments, "-o", serial_directory).returncode == 0
    parallel_model = load_model(parallel_directory / "weights.safetensors")
    serial_model = load_model(serial_directory / "weights.safetensors")
    assert not torch.equal(parallel_model.network.exit.weight, serial_model.network.exit.weight)
