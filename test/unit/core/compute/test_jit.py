"""The disk cache of kernels, and the progress of their compilation."""

import runpy
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numba
import pytest

from deep_forest_core import progress
from deep_forest_core.compute import jit

KERNEL_SOURCE = """
from deep_forest_core.compute.jit import jit_kernel

@jit_kernel
def add_one(value):
    return value + 1
"""


@pytest.fixture
def import_kernel(tmp_path, monkeypatch):
    """Return a function that imports a kernel beside which no cache can be created."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    for name in ("HOME", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    (tmp_path / "__pycache__").touch()  # Permissions would not stop a test that runs as root.
    (tmp_path / "kernels.py").write_text(KERNEL_SOURCE)
    return lambda: runpy.run_path(str(tmp_path / "kernels.py"), run_name="numba")["add_one"]


def test_read_only_installation_caches_in_home_directory(import_kernel, tmp_path):
    assert import_kernel()(1) == 2
    kernel = import_kernel()
    assert kernel(2) == 3
    assert kernel.stats.cache_hits
    assert kernel.stats.cache_path.startswith(str(tmp_path / "home"))


def test_kernel_runs_with_one_warning_without_writable_cache(import_kernel, tmp_path, caplog):
    (tmp_path / "home").touch()
    jit._warn_about_missing_cache.cache_clear()
    assert [import_kernel()(value) for value in (1, 2)] == [2, 3]
    assert caplog.text.count("Set NUMBA_CACHE_DIR") == 1


@pytest.mark.parametrize("is_enabled", [True, False])
def test_compilation_in_worker_thread_shows_progress_if_enabled(
    import_kernel, is_enabled, monkeypatch, capsys
):
    monkeypatch.setattr(progress, "DISPLAY_DELAY_S", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    with progress.show_progress() if is_enabled else nullcontext(), ThreadPoolExecutor() as pool:
        pool.submit(import_kernel(), 1).result()
    assert ("Compiling for the first run" in capsys.readouterr().err) == is_enabled
