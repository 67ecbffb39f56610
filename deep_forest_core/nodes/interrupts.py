"""Conversion of SIGINT and SIGTERM to a single `KeyboardInterrupt`."""

import signal
import sys
from typing import Any


def install_interrupt_handlers() -> None:
    """Raise `KeyboardInterrupt` on the first SIGINT or SIGTERM, and ignore later ones."""
    _set_signal_handler(_handle_signal)
    sys.unraisablehook = _report_unless_interrupt


def ignore_interrupts() -> None:
    """Ignore SIGINT and SIGTERM from now on."""
    _set_signal_handler(signal.SIG_IGN)


def was_interrupted() -> bool:
    """Return whether a signal has arrived since `install_interrupt_handlers`."""
    return signal.getsignal(signal.SIGINT) == signal.SIG_IGN


def raise_if_interrupted() -> None:
    """Raise `KeyboardInterrupt` if a signal has arrived.

    Python discards an exception that is raised inside a finalizer, so every loop must poll.
    """
    if was_interrupted():
        raise KeyboardInterrupt


def _handle_signal(*_: object) -> None:
    ignore_interrupts()  # Both the terminal and `ros2 launch` forward Ctrl-C.
    raise KeyboardInterrupt


def _report_unless_interrupt(unraisable: Any) -> None:
    if unraisable.exc_type is not KeyboardInterrupt:
        sys.__unraisablehook__(unraisable)


def _set_signal_handler(handler: Any) -> None:
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, handler)
