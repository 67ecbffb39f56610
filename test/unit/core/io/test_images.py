import numpy as np
import PIL.Image
import pytest

from deep_forest_core.errors import InputError
from deep_forest_core.io.images import encode_png, normalize_image, quantize_image, read_image


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_quantize_inverts_normalize(dtype):
    image = np.arange(np.iinfo(dtype).max + 1).astype(dtype)
    np.testing.assert_array_equal(quantize_image(normalize_image(image), dtype), image, strict=True)


def test_png_round_trip_preserves_band_order(tmp_path):
    image = np.arange(18, dtype=np.uint8).reshape(2, 3, 3)
    (tmp_path / "image.png").write_bytes(encode_png(image))
    np.testing.assert_array_equal(read_image(tmp_path / "image.png").pixels, image, strict=True)


@pytest.mark.parametrize("name", ["broken.png", "broken.tif"])
def test_read_image_names_unreadable_file(tmp_path, name):
    (tmp_path / name).write_text("not an image")
    with pytest.raises(InputError, match=f"{name}: not a readable image"):
        read_image(tmp_path / name)


@pytest.mark.parametrize(("min_size", "expected_width"), [(2737, 5472), (2048, 2736), (1368, 1368)])
def test_read_image_decodes_jpeg_at_smallest_sufficient_size(tmp_path, min_size, expected_width):
    PIL.Image.new("RGB", (5472, 16)).save(tmp_path / "photo.jpg")
    assert read_image(tmp_path / "photo.jpg", min_size).pixels.shape[1] == expected_width
