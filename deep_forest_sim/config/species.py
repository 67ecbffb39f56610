"""Growth parameters of a tree species, read from `models/species/` or a user's file."""

from functools import cache, reduce
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from deep_forest_core.errors import prefix_errors
from deep_forest_sim.config.base import (
    ConfigModel,
    create_float_field,
    create_int_field,
    merge_configs,
)
from deep_forest_sim.config.files import ConfigFileType, find_config_file, read_config_layers

MAX_LEAVES_PER_TREE = 100_000

# Allometric exponents: crown width and leaf size increase more slowly than tree height.
_CROWN_WIDTH_EXPONENT = 0.7
_LEAF_SIZE_EXPONENT = 0.3
# Each shoot order is multiplied by the leaf count ratio to this power. The number of leaves per
# twig supplies the remaining factor.
_SHOOT_COUNT_EXPONENT = 0.28
# A smaller leaf size factor subdivides the leaves, and changes neither their area nor the wood.
_MIN_SHOOT_LEAF_SIZE_FACTOR = 0.5
_WOODLAND_TRUNK_RADIUS_FACTOR = 0.7
_MAX_BARE_TRUNK_FRACTION = 0.85

_ColorChannel = Annotated[int, Field(ge=0, le=255)]
_AngleDegrees = Annotated[float, Field(ge=0, le=180)]
_HeightMetres = Annotated[float, Field(ge=1, le=60)]
_SizeTexels = Annotated[float, Field(ge=0.5, le=30)]
_Color = tuple[_ColorChannel, _ColorChannel, _ColorChannel]


def _create_color_field(default: Any = ...) -> Any:
    return Field(default, description="[red, green, blue] in sRGB, each from 0 to 255")


class TrunkConfig(ConfigModel):
    """The trunk of a species.

    Attributes:
        radius: Radius at the base, in metres.
        top: Length as a fraction of the tree height.
        wobble: Standard deviation of the change of the unit direction at each joint.
    """

    radius: float = create_float_field(0.01, 2)
    top: float = create_float_field(0.2, 1)
    wobble: float = create_float_field(0, 0.5)


class CrownConfig(ConfigModel):
    """The crown envelope, to which the limbs extend.

    Attributes:
        base: Height of the crown base as a fraction of the tree height.
        radius: Maximum radius, in metres.
        widest: Position of the maximum radius, from the crown base (0) to its top (1).
        fullness: Exponent of the profile; 0.5 is an ellipse, and 1 is more pointed.
        cone: Blend from curved sides (0) to straight sides (1).
        lowest: Minimum height of hanging shoots, in metres.
    """

    base: float = create_float_field(0, 0.9)
    radius: float = create_float_field(0.5, 12)
    widest: float = create_float_field(0.01, 0.99)
    fullness: float = create_float_field(0.1, 3)
    cone: float = create_float_field(0, 1, 0.0)
    lowest: float = create_float_field(0, 10, 1.3)


class ShootConfig(ConfigModel):
    """One branching order: limbs, branches or twigs.

    Attributes:
        count: Mean number of shoots per parent.
        start: Fraction of the parent's length that has no shoots.
        angle: Branching angle at the parent's base and at its tip, in degrees.
        wobble: Standard deviation of the change of the unit direction at each joint.
        lift: Upward bend of each segment; a negative value droops.
        thickness: Radius as a fraction of the parent's radius.
        length: Length in metres. For limbs it is a minimum, since they extend to the envelope.
    """

    count: int = create_int_field(1, 200)
    start: float = create_float_field(0, 0.95)
    angle: tuple[_AngleDegrees, _AngleDegrees] = Field(
        description="[at the parent's base, at its tip], each from 0 to 180 degrees"
    )
    wobble: float = create_float_field(0, 1)
    lift: float = create_float_field(-3, 3)
    thickness: float = create_float_field(0.05, 1)
    length: float = create_float_field(0.05, 5, 0.6)


class LeafConfig(ConfigModel):
    """The leaves of a species.

    Attributes:
        count: Mean number of leaves per twig.
        length: Length in metres.
        width: Width in metres.
        tilt: Standard deviation of the unit normal around the vertical; 0 is horizontal.
        spread: Standard deviation of the offset from the twig, in metres.
        aligned: Strength of the alignment of the midrib with the twig.
        colour: sRGB colour in summer.
        autumn: sRGB colour in autumn, or None for an evergreen.
        nir: Near-infrared reflectance.
    """

    count: int = create_int_field(1, 200)
    length: float = create_float_field(0.02, 2)
    width: float = create_float_field(0.01, 1)
    tilt: float = create_float_field(0, 5)
    spread: float = create_float_field(0, 1)
    aligned: float = create_float_field(0, 5, 0.0)
    colour: _Color = _create_color_field()
    autumn: _Color | None = _create_color_field(None)
    nir: float = create_float_field(0, 1, 0.45)


class BarkConfig(ConfigModel):
    """The bark texture of a species.

    Attributes:
        colour: sRGB base colour.
        marks: sRGB colour of the marks.
        mark_size: Size of the marks around the stem and along it, in texels.
        mark_cover: Fraction of the bark that the marks cover.
        twig: sRGB colour of branches and twigs.
        nir: Near-infrared reflectance.
    """

    colour: _Color = _create_color_field()
    marks: _Color = _create_color_field()
    mark_size: tuple[_SizeTexels, _SizeTexels] = Field(
        description="[around the stem, along it], each from 0.5 to 30 texels"
    )
    mark_cover: float = create_float_field(0, 1)
    twig: _Color = _create_color_field()
    nir: float = create_float_field(0, 1, 0.35)


class SpeciesConfig(ConfigModel):
    """All growth parameters of a species. `height` is its range in a plantation, in metres."""

    height: tuple[_HeightMetres, _HeightMetres] = Field(
        description="[minimum, maximum], each from 1 to 60 m"
    )
    trunk: TrunkConfig
    crown: CrownConfig
    limbs: ShootConfig
    branches: ShootConfig
    twigs: ShootConfig
    leaves: LeafConfig
    bark: BarkConfig

    @property
    def leaf_count(self) -> int:
        """The number of leaves on one tree."""
        return self.limbs.count * self.branches.count * self.twigs.count * self.leaves.count

    @model_validator(mode="after")
    def _check_limits(self) -> Self:
        if self.height[0] > self.height[1]:
            raise ValueError(f"height must be [minimum, maximum], got {list(self.height)}")
        if self.leaf_count > MAX_LEAVES_PER_TREE:
            raise ValueError(
                f"the counts of limbs, branches, twigs and leaves multiply to {self.leaf_count:,} "
                f"leaves per tree; the limit is {MAX_LEAVES_PER_TREE:,}"
            )
        return self

    def scale_to_height(
        self, height: float, *, foliage_factor: float, leaf_size_factor: float, crown_lift: float
    ) -> Self:
        """Return the species scaled allometrically to another height.

        Args:
            height: The tree height, in metres.
            foliage_factor: Multiplies the leaf area per square metre of crown.
            leaf_size_factor: Multiplies the length and width of the leaves. Below 0.5, leaves
                shrink only until a tree has MAX_LEAVES_PER_TREE of them.
            crown_lift: Fraction of the crown depth that is lost to shading by neighbouring trees.
        """
        height_scale = 2 * height / sum(self.height)
        width_scale = height_scale**_CROWN_WIDTH_EXPONENT
        shoot_size_factor = max(leaf_size_factor, _MIN_SHOOT_LEAF_SIZE_FACTOR)
        leaf_scale = shoot_size_factor * height_scale**_LEAF_SIZE_EXPONENT
        leaf_count = min(
            self.leaf_count * foliage_factor * (width_scale / leaf_scale) ** 2, MAX_LEAVES_PER_TREE
        )
        count_scale = (leaf_count / self.leaf_count) ** _SHOOT_COUNT_EXPONENT
        subdivision = min(
            (shoot_size_factor / leaf_size_factor) ** 2, MAX_LEAVES_PER_TREE / leaf_count
        )
        leaf_count *= subdivision
        leaf_scale /= subdivision**0.5

        def scale_shoots(shoots: ShootConfig) -> ShootConfig:
            count = max(round(shoots.count * count_scale), 2)
            return shoots.copy_with(count=count, length=shoots.length * width_scale)

        limbs, branches, twigs = map(scale_shoots, (self.limbs, self.branches, self.twigs))
        crown_base = self.crown.base + crown_lift * (1 - self.crown.base)
        limb_start = limbs.start + (crown_base - self.crown.base) / self.trunk.top
        return self.copy_with(
            height=(height, height),
            trunk=self.trunk.copy_with(
                radius=self.trunk.radius * height_scale * _WOODLAND_TRUNK_RADIUS_FACTOR
            ),
            crown=self.crown.copy_with(
                base=crown_base,
                radius=self.crown.radius * width_scale,
                lowest=self.crown.lowest * height_scale,
            ),
            limbs=limbs.copy_with(start=min(limb_start, _MAX_BARE_TRUNK_FRACTION)),
            branches=branches,
            twigs=twigs,
            leaves=self.leaves.copy_with(
                count=max(round(leaf_count / limbs.count / branches.count / twigs.count), 1),
                length=self.leaves.length * leaf_scale,
                width=self.leaves.width * leaf_scale,
                spread=self.leaves.spread * width_scale,
            ),
        )


def read_species(path: Path) -> SpeciesConfig:
    """Read a species file and the files that it extends.

    Raises:
        DeepForestError: A file is invalid; the message starts with its path.
    """
    layers = read_config_layers(path, ConfigFileType.SPECIES)
    with prefix_errors(path):
        return SpeciesConfig.from_dict(reduce(merge_configs, (layer.values for layer in layers)))


@cache
def read_bundled_species(name: str) -> SpeciesConfig:
    """Read and cache the species `name` from `models/species/`.

    Raises:
        OptionError: No bundled species has this name.
    """
    file_type = ConfigFileType.SPECIES
    return read_species(find_config_file(name, file_type, file_type.bundled_directory))
