"""Runs the `deep-forest` command."""

import io
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout

from deep_forest_cli.main import run_command

PROCESS_TIMEOUT_S = 600


def run_cli(*arguments):
    """Run the command in this process, and return a `CompletedProcess` with its output."""
    words = [str(argument) for argument in arguments]
    with redirect_stdout(io.StringIO()) as stdout, redirect_stderr(io.StringIO()) as stderr:
        exit_code = run_command(words)
    return subprocess.CompletedProcess(words, exit_code, stdout.getvalue(), stderr.getvalue())


def run_cli_process(*arguments, **subprocess_options):
    """Run the command in a new process, and return a `CompletedProcess` with its output."""
    command = [sys.executable, "-m", "deep_forest_cli", *map(str, arguments)]
    return subprocess.run(
        command, capture_output=True, text=True, timeout=PROCESS_TIMEOUT_S, **subprocess_options
    )
