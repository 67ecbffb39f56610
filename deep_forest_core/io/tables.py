"""CSV output."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any


def write_csv_columns(columns: Mapping[str, Any], path: Path) -> None:
    """Write named `columns` of equal length as CSV, with six significant digits."""
    import pandas  # Slow to import, so it is loaded on first use.

    pandas.DataFrame(columns).to_csv(path, index=False, float_format="%.6g")
