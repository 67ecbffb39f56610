"""Digests of the code and the weights, which determine a task's result besides its arguments."""

import hashlib
import sys
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from deep_forest_core.io.checkpoints import compute_digest

if TYPE_CHECKING:
    import torch


@cache
def compute_source_digest() -> str:
    """Return the hexadecimal SHA-256 of the source files that tasks can run."""
    digest = hashlib.sha256()
    for package_name in ("deep_forest_core", "deep_forest_infer"):
        for path in sorted(Path(sys.modules[package_name].__path__[0]).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()


def compute_environment_digest(network: "torch.nn.Module") -> str:
    """Return a digest of the source, the numerical libraries, the precision and the weights."""
    import cv2
    import numba
    import numpy as np
    import scipy
    import torch

    from deep_forest_infer.nn.devices import select_device, select_dtype

    return compute_digest(
        compute_source_digest(),
        [str(library.__version__) for library in (cv2, numba, np, scipy, torch)],
        f"{select_device()} {select_dtype()}",
        {name: tensor.float().cpu().numpy() for name, tensor in network.state_dict().items()},
    )
