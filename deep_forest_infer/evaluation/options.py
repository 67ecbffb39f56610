"""The options of an evaluation on simulated scenes. This module imports no NumPy."""

from pathlib import Path

from pydantic import Field

from deep_forest_core.options import OptionsModel

# The `depth` value that selects the simulator's depth maps.
TRUE_DEPTH = "true"


class EvaluationOptions(OptionsModel):
    """Selects the methods to score and the grids to score them on.

    Field names are the options of `deep-forest evaluate`.
    """

    model: tuple[str, ...] = Field((), description="a model to score; repeat for several")
    volume: Path | None = Field(None, description="a volume.nc of one scene, instead of a model")
    colmap: bool = Field(False, description="COLMAP's points, dilated")
    depth: tuple[str, ...] = Field(
        (), description="depth maps, dilated: DepthAnything3's, or the simulator's true ones"
    )
    frustum: bool = Field(False, description="also score every fifth slab in the frustum")
    all_slabs: bool = Field(False, description="also score every slab in the frustum")
    layers: tuple[int, ...] = Field((), description="score only these slabs, such as 200,300")
