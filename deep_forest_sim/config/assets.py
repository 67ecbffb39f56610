"""Paths of the bundled data directories.

The package has symbolic links to `models/` and `worlds/`, so every installation includes them.
"""

from pathlib import Path

MODELS_DIRECTORY = Path(__file__).parents[1] / "models"
WORLDS_DIRECTORY = Path(__file__).parents[1] / "worlds"
