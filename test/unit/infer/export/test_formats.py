from pathlib import Path

import pytest

from deep_forest_core.errors import OptionError
from deep_forest_infer.export.formats import VolumeFormat
from deep_forest_infer.export.volumes import VOLUME_WRITERS, export_volume


def test_volume_writers_cover_every_format():
    assert set(VOLUME_WRITERS) == set(VolumeFormat)


def test_from_path_ignores_letter_case():
    assert VolumeFormat.from_path(Path("plot.BT")) is VolumeFormat.OCTOMAP


def test_export_volume_rejects_unknown_suffix(tmp_path):
    with pytest.raises(OptionError, match=r"exported as \.tif.*got a\.xyz"):
        export_volume(tmp_path / "volume.nc", tmp_path / "a.xyz")
