"""Progress bars with a time estimate. They appear only on a terminal, and only if enabled."""

import os
import sys
from collections.abc import Iterable, Iterator, Sized
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tqdm import tqdm

DISPLAY_DELAY_S = 1.0
"""A stage that ends sooner shows no bar."""

_BAR_FORMAT = (
    "{desc} {percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} [{elapsed}, {remaining} left{postfix}]"
)
_COUNTER_FORMAT = "{desc} {n_fmt} [{elapsed}{postfix}]"

_is_enabled = ContextVar("is_progress_enabled", default=False)
_enabling_tokens: list[object] = []  # One for each open `show_progress` block of any thread.


@contextmanager
def show_progress() -> Iterator[None]:
    """Enable the progress bars of the stages that this thread runs in the block."""
    token = _is_enabled.set(True)
    _enabling_tokens.append(token)
    try:
        yield
    finally:
        _enabling_tokens.remove(token)
        _is_enabled.reset(token)


def create_progress_bar(description: str, total: int | None, *, initial: int = 0) -> "tqdm[Any]":
    """Return a bar to use as a context manager. Its `update(count)` records finished work.

    Args:
        description: The stage, such as "Matching views".
        total: The number of work items. Without it, the bar is a counter with no time estimate.
        initial: The number of items that an earlier run has finished.
    """
    from tqdm import tqdm

    is_first_rank = os.environ.get("RANK", "0") == "0"  # torchrun starts one process per rank.
    return tqdm(
        desc=description,
        total=total,
        initial=initial,
        disable=not (_is_enabled.get() and is_first_rank and sys.stderr.isatty()),
        bar_format=_BAR_FORMAT if total else _COUNTER_FORMAT,
        delay=DISPLAY_DELAY_S,
        leave=False,
        dynamic_ncols=True,
        smoothing=0,
    )


def create_worker_counter(description: str) -> "tqdm[Any]":
    """Return a counter for work in any thread, which is enabled if some thread shows progress."""
    with show_progress() if _enabling_tokens else nullcontext():
        return create_progress_bar(description, None)


def track_progress[Item](
    items: Iterable[Item], description: str, total: int | None = None
) -> Iterator[Item]:
    """Yield `items` under a progress bar. `total` defaults to their length, if they have one."""
    if total is None and isinstance(items, Sized):
        total = len(items)
    with create_progress_bar(description, total) as progress_bar:
        for item in items:
            yield item
            progress_bar.update()


def write_above_progress(text: str) -> None:
    """Print a line to stderr, above any progress bar."""
    from tqdm import tqdm

    tqdm.write(text, sys.stderr)
