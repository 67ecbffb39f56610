"""Locations of the repository and the external test files."""

from pathlib import Path

REPOSITORY_ROOT = Path(__file__).parents[2]
SHARED_DIRECTORY = REPOSITORY_ROOT.parent / "shared"


def read_directory_tree(directory):
    """Return the bytes of every file below `directory`, hidden files included, by relative path."""
    paths = (path for path in directory.rglob("*") if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}
