"""The timeout that bounds a node's shutdown."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the timeout requires Linux")

# Functions of a PyDLL hold the GIL, as rclpy's shutdown does.
SCRIPT = """\
import ctypes
from deep_forest_core.nodes.watchdog import exit_on_timeout
libc = ctypes.PyDLL(None)
with exit_on_timeout(1, {exit_status}):
    libc.sleep({duration_inside_s})
libc.sleep(2)
print("completed")
"""


def run_script(exit_status, duration_inside_s):
    script = SCRIPT.format(exit_status=exit_status, duration_inside_s=duration_inside_s)
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    return result.returncode, result.stdout.strip()


@pytest.mark.parametrize("exit_status", [0, 3])
def test_process_exits_with_requested_status_when_block_holds_gil(exit_status):
    assert run_script(exit_status, duration_inside_s=60) == (exit_status, "")


def test_process_continues_when_block_finishes_in_time():
    assert run_script(3, duration_inside_s=0) == (0, "completed")
