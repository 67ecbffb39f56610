"""The export formats. The command's help uses this module, so it must not import NumPy."""

from enum import StrEnum
from pathlib import Path
from typing import Self

from deep_forest_core.errors import OptionError


class VolumeFormat(StrEnum):
    """A data format that a volume can be exported to. The value is the file suffix."""

    TIF = ".tif"
    TIFF = ".tiff"
    LAZ = ".laz"
    LAS = ".las"
    PLY = ".ply"
    VTI = ".vti"
    OCTOMAP = ".bt"
    AMAPVOX = ".vox"
    CSV = ".csv"

    @classmethod
    def from_path(cls, path: Path) -> Self:
        """Return the format that the suffix of `path` selects, in any letter case.

        Raises:
            OptionError: The suffix is not that of a volume format.
        """
        try:
            return cls(path.suffix.lower())
        except ValueError:
            raise OptionError(
                f"a volume can be exported as {', '.join(cls)}, got {path.name}"
            ) from None
