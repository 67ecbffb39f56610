"""A `gz sim` process that cannot outlive the process that started it."""

import os
import re
import shutil
import signal
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

from deep_forest_core.errors import OptionError, SimulatorError
from deep_forest_sim.config.assets import WORLDS_DIRECTORY
from deep_forest_sim.gazebo.bindings import create_gz_environment, find_gz_command, load_bindings
from deep_forest_sim.gazebo.sdf import validate_sdf

# Runs the command "$@" with a watchdog. Standard input closes however the parent process ends, and
# the watchdog then removes the directory "$0" and kills the process group.
_WATCHDOG_SCRIPT = 'exec 3<&0; (read _ <&3; rm -rf -- "$0"; kill -KILL 0) & exec "$@"'
_SERVER_LOG_NAME = "gz.log"
_REPORTED_LOG_LINE_COUNT = 4
_ANSI_COLOR_PATTERN = re.compile(r"\x1b\[[\d;]*m")


class GazeboServer:
    """A Gazebo server with an empty, paused world. The owner must call `close`.

    Args:
        gui: Whether to show the world in a window.

    Attributes:
        directory: A temporary directory for meshes and logs.
        partition: A unique `GZ_PARTITION`, which isolates this server from all others.

    Raises:
        MissingDependencyError: Gazebo or its Python bindings are not installed.
        OptionError: `gui` is true, but there is no display.
        SimulatorError: The world file is invalid.
    """

    def __init__(self, *, gui: bool = False) -> None:
        load_bindings()  # This also sets the default GZ_IP, which the server inherits.
        gz_command = find_gz_command()
        if gui and not (os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")):
            raise OptionError("gui requires a display, but DISPLAY is not set")
        world_path = WORLDS_DIRECTORY / "forest.sdf"
        validate_sdf(world_path.read_text("utf-8"), world_path.name)

        self.directory = Path(tempfile.mkdtemp(prefix="deep_forest_"))
        self.partition = self.directory.name
        self._server_process = self._start_process(
            [gz_command, "sim", "-s", "--headless-rendering", str(world_path)], _SERVER_LOG_NAME
        )
        self._processes = [self._server_process]
        if gui:
            config_path = WORLDS_DIRECTORY / "gui.config"
            gui_command = [gz_command, "sim", "-g", "--gui-config", str(config_path)]
            self._processes.append(self._start_process(gui_command, "gui.log"))

    def check_running(self) -> None:
        """Raise `SimulatorError`, with the end of the server's log, if the server has exited."""
        exit_status = self._server_process.poll()
        if exit_status is not None:
            message = f"Gazebo stopped with status {exit_status}. {self._read_log_tail()}"
            raise SimulatorError(message.strip())

    def close(self) -> None:
        """Kill the server and any window, and remove `directory`."""
        for process in self._processes:
            with suppress(ProcessLookupError):  # The process group has already exited.
                os.killpg(process.pid, signal.SIGKILL)
            process.communicate()
        shutil.rmtree(self.directory, ignore_errors=True)

    def _start_process(self, command: list[str], log_name: str) -> subprocess.Popen[bytes]:
        with (self.directory / log_name).open("wb") as log_file:
            return subprocess.Popen(
                ["/bin/sh", "-c", _WATCHDOG_SCRIPT, str(self.directory), *command],
                stdin=subprocess.PIPE,
                stdout=log_file,
                stderr=log_file,
                env=create_gz_environment() | {"GZ_PARTITION": self.partition},
                start_new_session=True,
            )

    def _read_log_tail(self) -> str:
        log = (self.directory / _SERVER_LOG_NAME).read_text("utf-8", "replace")
        lines = [line.strip() for line in _ANSI_COLOR_PATTERN.sub("", log).splitlines()]
        return " | ".join([line for line in lines if line][-_REPORTED_LOG_LINE_COUNT:])
