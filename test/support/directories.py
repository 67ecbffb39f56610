"""Writers of a flight in each directory format, following that format's own conventions."""

import json

import numpy as np
import PIL.Image
from PIL.ExifTags import GPS, IFD, Base
from scipy.spatial.transform import Rotation

from deep_forest_core.io.colmap import encode_model
from deep_forest_core.io.images import encode_png
from support import bags

NADIR_GIMBAL_TAGS = {
    "GimbalYawDegree": "+0.00",
    "GimbalPitchDegree": "-90.00",
    "GimbalRollDegree": "+0.00",
}


def write_photo(path, pixels, position, exif_tags=None, **xmp_tags):
    """Write a JPEG or TIFF with the GPS tags of `position`, in metres from the home position."""
    longitude, latitude, altitude = bags.ENU_TO_GEODETIC.transform(*position)
    exif = PIL.Image.Exif()
    exif[IFD.GPSInfo] = {
        GPS.GPSLatitudeRef: "N",
        GPS.GPSLatitude: (int(latitude), 0, latitude % 1 * 3600),
        GPS.GPSLongitudeRef: "E",
        GPS.GPSLongitude: (int(longitude), 0, longitude % 1 * 3600),
        GPS.GPSAltitude: altitude,
    }
    exif[IFD.Exif] = dict(exif_tags or {Base.FocalLengthIn35mmFilm: 33})
    properties = " ".join(f'dji:{name}="{value}"' for name, value in xmp_tags.items())
    packet = (
        '<rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#"><rdf:Description '
        f'xmlns:dji="http://www.dji.com/drone-dji/1.0/" {properties}/></rdf:RDF>\0'
    ).encode()
    path.parent.mkdir(parents=True, exist_ok=True)
    image = PIL.Image.fromarray(pixels)
    if path.suffix.lower() == ".tif":
        exif[Base.XMLPacket] = packet
        image.save(path, tiffinfo=dict(exif))
    else:
        image.save(path, exif=exif, xmp=packet, quality=98, subsampling=0)


def write_images(flight, directory):
    """Write each view as a PNG in `images/`."""
    (directory / "images").mkdir(parents=True)
    for view in flight:
        (directory / "images" / view.name).write_bytes(encode_png(view.image))


def write_colmap_model(flight, directory):
    """Write a text model in `sparse/`, without the images."""
    (directory / "sparse").mkdir(parents=True)
    for name, data in encode_model(flight.views).items():
        (directory / "sparse" / name).write_bytes(data)


def write_opensfm_reconstruction(flight, directory):
    """Write `opensfm/reconstruction.json` of square views, without the images."""
    shots = {}
    for view in flight:
        world_to_camera = np.linalg.inv(view.pose)
        shots[view.name] = {
            "camera": "c",
            "rotation": Rotation.from_matrix(world_to_camera[:3, :3]).as_rotvec().tolist(),
            "translation": world_to_camera[:3, 3].tolist(),
        }
    camera = flight.views[0].camera
    parameters = {"projection_type": "brown", "width": 4000, "height": 4000, "c_x": 0, "k1": 0}
    parameters |= dict.fromkeys(("focal_x", "focal_y"), camera.fx / camera.width)
    origin = dict(zip(("latitude", "longitude", "altitude"), bags.HOME_POSITION, strict=True))
    reconstruction = {"cameras": {"c": parameters}, "shots": shots, "reference_lla": origin}
    (directory / "opensfm").mkdir(parents=True)
    (directory / "opensfm/reconstruction.json").write_text(json.dumps([reconstruction]))


def write_thesis_scene(flight, directory, quarter_turn_count=0):
    """Write `poses.txt` and `FS/`, with the images rotated counterclockwise."""
    (directory / "FS").mkdir(parents=True)
    for index, view in enumerate(flight):
        image = np.rot90(view.image, quarter_turn_count)
        (directory / f"FS/TD_pose_{index}_rgb.png").write_bytes(encode_png(image))
    lines = [f"{y}, {x},{z}\r\n" for x, y, z in flight.positions]
    (directory / "poses.txt").write_text("".join(lines))


def assert_poses_close(actual, expected):
    """Assert positions within 2 cm and rotation matrices within 1e-4, whatever the images are."""
    np.testing.assert_allclose(actual.positions, expected.positions, rtol=0, atol=0.02)
    for view, expected_view in zip(actual, expected, strict=True):
        np.testing.assert_allclose(view.pose[:3, :3], expected_view.pose[:3, :3], rtol=0, atol=1e-4)
