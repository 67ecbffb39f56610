"""The random distributions of a preset, and sampling of nested mappings that contain them."""

import math
import random
from dataclasses import dataclass
from typing import Any

import numpy as np

from deep_forest_sim.config.base import ConfigValues, merge_configs

# Sampled values are rounded, so that they are identical on every machine.
_SIGNIFICANT_DIGITS = 4


@dataclass(frozen=True)
class UniformRange:
    """A uniform or log-uniform distribution over a closed range.

    Attributes:
        stream_name: Seeds the random stream, together with the scene's seed.
        minimum: The lower limit.
        maximum: The upper limit.
        is_logarithmic: Whether the logarithm of the value is uniform.
        is_integer: Whether the values are integers.
    """

    stream_name: str
    minimum: float
    maximum: float
    is_logarithmic: bool
    is_integer: bool

    def compute_quantile(self, probability: float) -> float:
        """Return the rounded value at the cumulative `probability`, from 0 to 1."""
        upper_limit = self.maximum + 1 if self.is_integer else self.maximum
        if self.is_logarithmic:
            value = self.minimum * (upper_limit / self.minimum) ** probability
        else:
            value = self.minimum + (upper_limit - self.minimum) * probability
        value = math.floor(value) if self.is_integer else float(f"{value:.{_SIGNIFICANT_DIGITS}g}")
        return min(max(value, self.minimum), self.maximum)


@dataclass(frozen=True)
class WeightedChoice:
    """A categorical distribution, written as `one_of` in a preset.

    Attributes:
        stream_name: Seeds the random stream, together with the scene's seed.
        options: The alternatives, which may contain distributions.
        weights: The relative probability of each option.
        common_values: The sibling keys of `one_of`, which are merged into the selected option.
    """

    stream_name: str
    options: list[Any]
    weights: list[float]
    common_values: ConfigValues

    def select_option(self, probability: float) -> Any:
        """Return the option at the cumulative `probability`, from 0 up to but excluding 1."""
        cumulative_weights = np.cumsum(self.weights)
        index = np.searchsorted(cumulative_weights, probability * cumulative_weights[-1], "right")
        return self.options[index]


def sample_values(node: Any, seed: int) -> Any:
    """Return `node` with every distribution in it replaced by its sample for `seed`."""
    match node:
        case dict():
            return {key: sample_values(child, seed) for key, child in node.items()}
        case UniformRange():
            return node.compute_quantile(_sample_uniform(node.stream_name, seed))
        case WeightedChoice():
            option = node.select_option(_sample_uniform(node.stream_name, seed))
            values = sample_values(option, seed)
            if node.common_values:
                return merge_configs(values, sample_values(node.common_values, seed))
            return values
        case _:
            return node


def list_boundary_samples(node: Any) -> list[Any]:
    """Return a few samples of `node` that together contain every range limit and every option."""
    match node:
        case dict():
            samples = {key: list_boundary_samples(child) for key, child in node.items()}
            sample_count = max(map(len, samples.values()), default=1)
            return [
                {key: values[index % len(values)] for key, values in samples.items()}
                for index in range(sample_count)
            ]
        case UniformRange():
            return [node.minimum, node.maximum]
        case WeightedChoice():
            children = [*node.options, node.common_values] if node.common_values else node.options
            return [sample for child in children for sample in list_boundary_samples(child)]
        case _:
            return [node]


def _sample_uniform(stream_name: str, seed: int) -> float:
    # Each key has its own stream, so editing one key does not change the samples of the others.
    return random.Random(f"{seed} {stream_name}").random()
