"""A timeout for native calls that may block forever while holding the GIL."""

import ctypes
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

_SIGEV_THREAD = 2


class _SignalEvent(ctypes.Structure):
    """Linux's `struct sigevent`."""

    _fields_ = (
        ("value", ctypes.c_long),
        ("signal_number", ctypes.c_int),
        ("notification_type", ctypes.c_int),
        ("function", ctypes.c_void_p),
        ("thread_attributes", ctypes.c_void_p),
        ("padding", ctypes.c_byte * 64),
    )


class _TimerSpec(ctypes.Structure):
    """Linux's `struct itimerspec`."""

    _fields_ = (
        ("interval_s", ctypes.c_long),
        ("interval_ns", ctypes.c_long),
        ("delay_s", ctypes.c_long),
        ("delay_ns", ctypes.c_long),
    )


@contextmanager
def exit_on_timeout(timeout_s: int, exit_status: int) -> Iterator[None]:
    """End the process with `exit_status`, without clean-up, if the block exceeds `timeout_s`.

    A POSIX timer calls `_exit` in a native thread. Python threads and signal handlers would need
    the GIL, and `faulthandler` cannot choose the status. Outside Linux there is no timeout.

    Raises:
        OSError: The timer cannot be created.
    """
    if sys.platform != "linux":
        yield
        return
    libc = ctypes.CDLL("librt.so.1", use_errno=True)  # Symbol look-up includes libc itself.
    event = _SignalEvent(
        value=exit_status,
        notification_type=_SIGEV_THREAD,
        function=ctypes.cast(libc._exit, ctypes.c_void_p),
    )
    timer = ctypes.c_void_p()
    if libc.timer_create(time.CLOCK_MONOTONIC, ctypes.byref(event), ctypes.byref(timer)):
        error_number = ctypes.get_errno()
        raise OSError(error_number, os.strerror(error_number))
    try:
        libc.timer_settime(timer, 0, ctypes.byref(_TimerSpec(delay_s=timeout_s)), None)
        yield
    finally:
        libc.timer_delete(timer)
