"""The flight source for bags, which imports the bag libraries only when it reads one."""

from pathlib import Path

from deep_forest_infer.sources.bag.files import list_bag_files
from deep_forest_infer.sources.base import ReadResult
from deep_forest_infer.sources.options import ReadOptions


class BagSource:
    """Reads ROS 1 bags, and ROS 2 bags in MCAP or SQLite storage."""

    def accepts_path(self, path: Path) -> bool:
        """Accept any file, since its content determines its format, or a directory of bag files."""
        return bool(list_bag_files(path))

    def read_flight(self, path: Path, options: ReadOptions) -> ReadResult:
        """Read the longest continuous segment of the recording."""
        from deep_forest_infer.sources.bag.reader import read_bag

        return read_bag(path, options)
