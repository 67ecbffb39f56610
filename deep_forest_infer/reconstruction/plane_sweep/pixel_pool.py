"""The neighbours of a batch of views in one tensor, so that one gather can read from all."""

from collections.abc import Sequence

import numpy as np
import torch

from deep_forest_infer.nn.arrays import move_like, stack_with_padding


class PixelPool:
    """Images of any sizes. An image that several views share is stored once.

    Args:
        neighbors: For each view, the (channel, row, column) images of its neighbours.

    Attributes:
        pixels: (channel, pixel), with each image in raster order.
        starts: The (view, neighbor) index of each image's first pixel.
        heights: (view, neighbor), which is 0 beyond a view's last neighbour.
        widths: The same for the widths.
    """

    def __init__(self, neighbors: Sequence[Sequence[torch.Tensor]]) -> None:
        images = {id(image): image for view_images in neighbors for image in view_images}
        self.pixels = torch.cat([image.flatten(1) for image in images.values()], dim=1)
        layouts, start = {}, 0
        for key, image in images.items():
            _, height, width = image.shape
            layouts[key] = start, height, width
            start += height * width
        table = [np.array([layouts[id(image)] for image in row]) for row in neighbors]
        layout = move_like(stack_with_padding(table), self.pixels)
        self.starts, self.heights, self.widths = layout.unbind(-1)
