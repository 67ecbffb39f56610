from dataclasses import replace

import numpy as np
import pytest

from deep_forest_core.errors import InputError
from deep_forest_core.flight import Flight
from deep_forest_infer.nir.bands import ndvi, with_nir
from support.stub_model import create_stub_views


def test_ndvi_matches_definition_and_is_zero_for_black():
    pixels = np.array([[50, 0, 0, 200], [200, 9, 9, 50], [0, 0, 0, 0]], np.uint8)
    np.testing.assert_allclose(ndvi(pixels, ("red", "green", "blue", "nir")), [0.6, -0.6, 0], 1e-6)


def test_ndvi_rejects_bands_without_nir():
    with pytest.raises(InputError, match="requires a red and a NIR band"):
        ndvi(np.zeros((2, 3), np.uint8), ("red", "green", "blue"))


def test_with_nir_rejects_greyscale_flight():
    views = [replace(view, image=view.image[..., :1], bands=()) for view in create_stub_views(2)]
    with pytest.raises(InputError, match="requires red, green and blue bands"):
        with_nir(Flight(views))


def test_with_nir_rejects_rgb_sample():
    flight = Flight(create_stub_views(2))
    with pytest.raises(InputError, match="must be greyscale"):
        with_nir(flight, sample=flight.views[0].image)


def test_with_nir_rejects_constant_sample():
    with pytest.raises(InputError, match="must not be constant"):
        with_nir(Flight(create_stub_views(2)), sample=np.full((8, 8), 90, np.uint8))
