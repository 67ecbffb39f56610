"""Numba decorators with the compilation options that all kernels share.

Every kernel is compiled on its first call after an installation, and `bench/first_run.py` limits
the total. Inside a kernel, `numpy.linalg` and the assignment of an array to a slice each add over a
second.
"""

import logging
from collections.abc import Callable
from functools import cache
from typing import Any, override

import numba
from numba.core import event

from deep_forest_core.progress import create_worker_counter

logger = logging.getLogger(__name__)

_OPTIONS: dict[str, Any] = {
    "nogil": True,
    "error_model": "numpy",
    "fastmath": {"contract", "nsz"},
    "no_cfunc_wrapper": True,
}

jit_inline: Any = numba.njit(forceinline=True, no_cpython_wrapper=True, _nrt=False, **_OPTIONS)
"""Compiles a kernel's helper: constant arguments fold, and arrays are not reference-counted."""


def jit_kernel(function: Callable[..., Any]) -> Any:
    """Compile a function that Python calls. It releases the GIL, and is cached on disk.

    The cache is in `NUMBA_CACHE_DIR`, beside the source, or in the user's cache directory,
    whichever is writable first.
    """
    _register_progress_listener()
    try:
        return numba.njit(cache=True, **_OPTIONS)(function)
    except RuntimeError:
        _warn_about_missing_cache()
        return numba.njit(**_OPTIONS)(function)


@cache
def _warn_about_missing_cache() -> None:
    logger.warning(
        "No cache directory is writable, so every run compiles its kernels again. "
        "Set NUMBA_CACHE_DIR to a writable directory."
    )


class _CompilationProgress(event.Listener):
    """Counts the functions of the kernel that is being compiled. Numba's lock serializes calls."""

    def __init__(self) -> None:
        self._depth = 0

    @override
    def on_start(self, event: Any) -> None:
        if not self._depth:
            self._counter = create_worker_counter("Compiling for the first run: function")
        self._depth += 1

    @override
    def on_end(self, event: Any) -> None:
        self._depth -= 1
        self._counter.update()
        if not self._depth:
            self._counter.close()


@cache
def _register_progress_listener() -> None:
    event.register("numba:compile", _CompilationProgress())
