from dataclasses import replace

import numpy as np
import pytest

from deep_forest_core.errors import InputError
from deep_forest_core.flight import Flight
from deep_forest_infer.nir.tiff_writer import write_nir_tiffs
from support.stub_model import create_stub_views


def create_nir_flight(*view_names):
    views = []
    for name, view in zip(view_names, create_stub_views(len(view_names)), strict=True):
        image = np.dstack([view.image, view.image[..., 1]])
        views.append(replace(view, name=name, image=image, bands=("red", "green", "blue", "nir")))
    return Flight(views)


def test_write_nir_tiffs_flattens_directories_in_view_names(tmp_path):
    write_nir_tiffs(create_nir_flight("left/a.png", "right\\a.png"), tmp_path)
    assert sorted(path.name for path in (tmp_path / "nir").iterdir()) == [
        "left_a.tif",
        "right_a.tif",
    ]


def test_write_nir_tiffs_rejects_names_that_differ_only_in_extension(tmp_path):
    with pytest.raises(InputError, match="differ only in their extensions"):
        write_nir_tiffs(create_nir_flight("a.png", "a.jpg"), tmp_path)
