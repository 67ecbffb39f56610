"""The `trees` key of a preset: a tree count, or a directory of lidar scans."""

from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, TypeAdapter, field_validator

from deep_forest_core.errors import InputError, LimitExceededError, OptionError, prefix_errors
from deep_forest_sim.config.base import ConfigModel, ConfigValues, create_float_field
from deep_forest_sim.scans.reading import (
    MAX_SCAN_FILE_COUNT,
    MAX_THINNED_POINT_COUNT,
    compute_sha256,
)
from deep_forest_sim.scans.segmentation import MAX_TREE_HEIGHT_M, read_scanned_trees

MAX_TREES_PER_PLOT = 400
# Scanned trees are enlarged by this factor, so that the scales of their instances average 1.
SCAN_MESH_SCALE = 1 / 0.9
_SCAN_SUFFIXES = (".las", ".laz")
_PATTERNS_DESCRIPTION = 'a file name pattern or a list of them, such as ["oak_*", "plot/*.laz"]'


class ScanFile(ConfigModel):
    """The identity of one LAS or LAZ file.

    Attributes:
        sha256: The hexadecimal digest of the content.
        height: The height of the tallest tree, in metres.
    """

    sha256: str
    height: float = create_float_field(0, MAX_TREE_HEIGHT_M)


class ScanSelection(ConfigModel):
    """The keys that a preset writes below `trees`.

    Attributes:
        scans: The directory, which is searched recursively.
        include: A file is used only if its name or its relative path matches one of these.
        exclude: A file is skipped if its name or its relative path matches one of these.
    """

    scans: str = Field(description="the path of a directory of LAS or LAZ files", min_length=1)
    include: tuple[str, ...] = Field(("*",), description=_PATTERNS_DESCRIPTION)
    exclude: tuple[str, ...] = Field((), description=_PATTERNS_DESCRIPTION)

    @field_validator("include", "exclude", mode="before")
    @classmethod
    def _wrap_single_pattern(cls, value: Any) -> Any:
        return (value,) if isinstance(value, str) else value


class ScanConfig(ScanSelection):
    """A selection with an absolute directory. Validation reads no file.

    Attributes:
        files: The selected files, by their POSIX paths relative to the directory.
    """

    files: dict[str, ScanFile] = Field(
        description="the files that loading a preset derives from `scans`", min_length=1
    )

    @property
    def canopy_height(self) -> float:
        """The upper bound of the heights of the planted trees, in metres."""
        return SCAN_MESH_SCALE * max(file.height for file in self.files.values())


def resolve_scans(values: ConfigValues, base_directory: Path) -> ScanConfig:
    """Find, hash and validate the scans that the `trees` mapping of a preset selects.

    Args:
        values: The keys of `ScanSelection`.
        base_directory: The directory that a relative `scans` path starts from.

    Raises:
        DeepForestError: A key is invalid, no file is selected, or a file is not a usable scan.
    """
    with prefix_errors("trees"):
        selection = ScanSelection.from_dict(values)
    with prefix_errors("trees.scans", OSError, RuntimeError, ValueError):
        directory = (base_directory / Path(selection.scans).expanduser()).resolve()
        names = _select_file_names(directory, selection)
    files = {}
    point_count = 0
    for name in names:
        sha256 = compute_sha256(directory / name)
        trees = read_scanned_trees(directory / name, sha256)
        files[name] = ScanFile(sha256=sha256, height=round(max(tree.height for tree in trees), 2))
        point_count += sum(len(tree.points) for tree in trees)
        if point_count > MAX_THINNED_POINT_COUNT:
            raise LimitExceededError(
                f"the scans in {directory} have more than the limit of "
                f"{MAX_THINNED_POINT_COUNT:,} points after thinning; select fewer with `include`"
            )
    return ScanConfig.from_dict({**dict(selection), "scans": str(directory), "files": files})


def _select_file_names(directory: Path, selection: ScanSelection) -> list[str]:
    if not directory.is_dir():
        raise InputError(f"directory not found: {directory}")
    paths = (path.relative_to(directory) for path in directory.rglob("*"))
    names = sorted(
        path.as_posix()
        for path in paths
        # Hidden files include the `._*.laz` metadata that macOS writes next to each file.
        if path.suffix.lower() in _SCAN_SUFFIXES
        and not any(part.startswith(".") for part in path.parts)
        and not (directory / path).is_dir()
    )
    if not names:
        raise InputError(f"{directory} contains no .las or .laz file")
    # A mistyped `exclude` pattern would otherwise put test scans into a training set unnoticed.
    for pattern in (*selection.include, *selection.exclude):
        if not any(_matches_any(name, (pattern,)) for name in names):
            raise OptionError(f"the pattern {pattern!r} matches no scan in {directory}")
    names = [
        name
        for name in names
        if _matches_any(name, selection.include) and not _matches_any(name, selection.exclude)
    ]
    if not names:
        raise OptionError(f"include and exclude select no scan in {directory}")
    if len(names) > MAX_SCAN_FILE_COUNT:
        raise LimitExceededError(
            f"{len(names):,} scans are selected, above the limit of {MAX_SCAN_FILE_COUNT}"
        )
    return names


def _matches_any(name: str, patterns: tuple[str, ...]) -> bool:
    candidates = name, name.rpartition("/")[2]
    return any(fnmatchcase(candidate, pattern) for candidate in candidates for pattern in patterns)


_TREE_COUNT_ADAPTER: TypeAdapter[int | None] = TypeAdapter(
    Annotated[int | None, Field(ge=0, le=MAX_TREES_PER_PLOT)]
)


def _validate_trees(value: Any) -> int | ScanConfig | None:
    """Validate only the matching member of the union, so that an error names the right key."""
    if isinstance(value, dict | ScanConfig):
        return ScanConfig.model_validate(value)
    return _TREE_COUNT_ADAPTER.validate_python(value)


TreeSource = Annotated[
    int | ScanConfig | None,
    BeforeValidator(_validate_trees),
    Field(description=f"an integer from 0 to {MAX_TREES_PER_PLOT}, or {{scans: DIRECTORY}}"),
]
