"""The rows of the accuracy table, and their Markdown."""

import math
from collections.abc import Sequence
from typing import NamedTuple


class Row(NamedTuple):
    """The result of one check.

    Attributes:
        test: What is measured.
        measured: The measured values.
        target: The targets, in the same order.
        are_targets_met: Whether each target is met. An undefined value misses its target.
        notes: Sentences with the method and the supporting figures, for the list below the table.
    """

    test: str
    measured: str
    target: str
    are_targets_met: Sequence[bool]
    notes: Sequence[str] = ()


def format_markdown(rows):
    """Return the table of `rows`, followed by the list of their notes."""
    lines = ["| Test | Measured | Target | Met |", "|---|---|---|---|"]
    for row in rows:
        verdicts = ["yes" if is_met else "no" for is_met in row.are_targets_met]
        verdict = verdicts[0] if len(set(verdicts)) == 1 else "; ".join(verdicts)
        lines.append(f"| {row.test} | {row.measured} | {row.target} | {verdict} |")
    notes = [f"- {note}" for row in rows for note in row.notes]
    return "\n".join([*lines, "", *notes]).rstrip()


def format_percent(fraction, format_spec=".1f"):
    """Return a fraction as a percentage, or "undefined" for NaN."""
    return "undefined" if math.isnan(fraction) else f"{100 * fraction:{format_spec}} %"


def format_metres(length_m):
    """Return a length to the centimetre, or "undefined" for NaN."""
    return "undefined" if math.isnan(length_m) else f"{length_m:.2f} m"
