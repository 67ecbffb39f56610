"""Validation of the `format` and `format_version` that every stored file declares."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from deep_forest_core.errors import FormatVersionError, InputError


def check_format(
    path: Path, attributes: Mapping[Any, Any], file_format: str, max_version: int
) -> None:
    """Check that this release can read a file.

    Args:
        path: The file, for error messages.
        attributes: The file's metadata.
        file_format: The expected value of `format`.
        max_version: The latest supported `format_version`. Versions start at 1.

    Raises:
        InputError: The file has another format.
        FormatVersionError: The file has an unsupported version.
    """
    if attributes.get("format") != file_format:
        raise InputError(f"{path} is not a {file_format} file")
    version = attributes.get("format_version")
    if str(version) not in map(str, range(1, max_version + 1)):
        raise FormatVersionError(
            f"{path} has format version {version}, "
            f"but this release reads versions up to {max_version}"
        )
