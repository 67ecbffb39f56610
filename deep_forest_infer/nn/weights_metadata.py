"""Lookup of weights files and their metadata, without importing torch."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from deep_forest_core.errors import ModelError
from deep_forest_core.io.versioning import check_format

SHIPPED_WEIGHTS_DIRECTORY = Path(__file__).parents[1] / "weights"


@dataclass(frozen=True)
class WeightsFormat:
    """A type of weights file.

    Attributes:
        name: The stored `format` value.
        version: The `format_version` that this release writes.
        oldest_version: The oldest one that it reads.
    """

    name: str
    version: int
    oldest_version: int = 1


def list_shipped_models() -> list[str]:
    """Return the sorted names of the models whose weights are installed with the package."""
    return sorted(path.stem for path in SHIPPED_WEIGHTS_DIRECTORY.glob("*.safetensors"))


def find_weights_file(model: str | Path) -> Path:
    """Return the weights file of a shipped model's name, or of a path.

    Raises:
        ModelError: `model` is neither a shipped model nor a file.
    """
    shipped_models = list_shipped_models()
    if model in shipped_models:
        return SHIPPED_WEIGHTS_DIRECTORY / f"{model}.safetensors"
    if not Path(model).is_file():
        raise ModelError(
            f"{str(model)!r} is neither a file nor a shipped model ({', '.join(shipped_models)})"
        )
    return Path(model)


def read_format_name(path: Path) -> str | None:
    """Return the `format` of a weights file, or None if it stores none.

    Raises:
        ModelError: The file is not in the safetensors format.
    """
    return _read_header(path).get("format")


def read_format_version(path: Path) -> int:
    """Return the `format_version` of a weights file that `read_metadata` accepts."""
    return int(_read_header(path)["format_version"])


def read_metadata(path: Path, *formats: WeightsFormat) -> dict[str, Any]:
    """Read the JSON values that are stored with the tensors of a weights file.

    Args:
        path: A safetensors file.
        *formats: The accepted formats. If none matches, the error names the first.

    Returns:
        The decoded values by key, without `format` and `format_version`.

    Raises:
        InputError: The file has none of `formats`.
        FormatVersionError: The file's version is later than this release reads.
        ModelError: The file is damaged, or its version is no longer supported.
    """
    header = _read_header(path)
    formats_by_name = {weights_format.name: weights_format for weights_format in formats}
    expected_format = formats_by_name.get(header.get("format", ""), formats[0])
    check_format(path, header, expected_format.name, expected_format.version)
    if int(header["format_version"]) < expected_format.oldest_version:
        raise ModelError(
            f"{path} has format version {header['format_version']}, whose input features this "
            "release no longer computes; train it again with the same command"
        )
    try:
        return {
            key: json.loads(text) for key, text in header.items() if not key.startswith("format")
        }
    except ValueError as error:
        raise ModelError(f"{path} holds no usable weights: {error}") from error


def _read_header(path: Path) -> dict[str, str]:
    try:
        with safe_open(path, "numpy") as weights_file:
            return weights_file.metadata() or {}
    except (SafetensorError, ValueError) as error:
        raise ModelError(f"{path} holds no usable weights: {error}") from error
