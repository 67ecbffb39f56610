"""Surveys of any size over a forest of horizontal layers, for measuring time and memory only.

A nadir image of a layer is a scaled crop of its periodic texture, so a view takes milliseconds.
"""

import math
from functools import cache

import cv2
import numpy as np
import PIL.Image
import pyproj
from PIL.ExifTags import GPS, IFD, Base

from deep_forest_core.camera import NADIR_ROTATION, Camera, create_pose
from deep_forest_core.compute.threads import parallel_map
from deep_forest_core.flight import Flight, View
from deep_forest_core.volume.tiled import TiledVolume

PHOTO_SIZE_PX = (5472, 3648)
PHOTO_SPACING_M = (25.0, 16.0)  # Between strips and along them: 25 photos for each hectare.
PHOTO_ALTITUDE_M = 80.0
FOCAL_LENGTH_35MM = 24
RENDERED_SIZE_PX = (2052, 1368)  # A photo is enlarged from this size.
POSITION_ERROR_M = 0.5
ANGLE_ERROR_DEG = 1.0
ORIGIN_DEG = (15.0, 48.0)  # Longitude and latitude.

TEXEL_SIZE_M = 0.08
TEXTURE_SIZE_PX = 1637
LAYER_HEIGHTS_M = np.arange(5.0, 20.0, 1.25)
TREE_COUNT = 330
LEAF_THRESHOLD = 0.55  # In standard deviations: leaves fill 29 % of a crown's layer.
SHADE_COUNT = 127  # The codes up to this one are the ground's, and the higher ones the leaves'.


def create_noise(rng, sigma_px):
    """Return a periodic texture of blurred noise with unit variance."""
    margin = math.ceil(4 * sigma_px)
    noise = np.pad(rng.standard_normal((TEXTURE_SIZE_PX,) * 2, np.float32), margin, "wrap")
    noise = cv2.GaussianBlur(noise, (0, 0), sigma_px)[margin:-margin, margin:-margin]
    return noise / noise.std()


@cache
def create_layers():
    """Return the height and the uint8 colour codes of each layer, lowest first; 0 is air."""
    rng = np.random.default_rng(0)

    def encode_shade(shade):
        return (64 + 24 * shade).clip(1, SHADE_COUNT).astype(np.uint8)

    layers = [(0.0, encode_shade(0.7 * create_noise(rng, 1.5) + 0.7 * create_noise(rng, 10)))]
    centers = rng.integers(TEXTURE_SIZE_PX, size=(TREE_COUNT, 2))
    tops_m, radii_m = rng.uniform(12, 20, TREE_COUNT), rng.uniform(2, 4.5, TREE_COUNT)
    periods = TEXTURE_SIZE_PX * (np.indices((3, 3)).reshape(2, -1).T - 1)
    for height_m in LAYER_HEIGHTS_M:
        crowns = np.zeros((TEXTURE_SIZE_PX,) * 2, np.uint8)
        sections = 1 - ((height_m - 0.7 * tops_m) / (0.3 * tops_m)) ** 2
        for center, radius_m in zip(centers, radii_m * np.sqrt(sections.clip(0)), strict=True):
            for position in (center + periods).tolist() if radius_m else ():
                cv2.circle(crowns, position, round(radius_m / TEXEL_SIZE_M), 1, cv2.FILLED)
        is_leaf = crowns & (create_noise(rng, 2) > LEAF_THRESHOLD)
        shade = 0.8 * create_noise(rng, 1.5) + (height_m - 12) / 5
        layers.append((height_m, is_leaf * (encode_shade(shade) + SHADE_COUNT)))
    return layers


def render_image(camera, pose):
    """Return the RGB image of a camera that looks straight down."""
    pixel_to_ray = pose[:3, :3] @ np.linalg.inv(camera.matrix)
    codes = np.zeros((camera.height, camera.width), np.uint8)
    for height_m, texture in create_layers():
        pixel_to_texel = (pose[2, 3] - height_m) * pixel_to_ray[:2] / TEXEL_SIZE_M
        pixel_to_texel[:, 2] += pose[:2, 3] / TEXEL_SIZE_M % TEXTURE_SIZE_PX
        layer = cv2.warpAffine(
            texture,
            pixel_to_texel,
            (camera.width, camera.height),
            flags=cv2.INTER_NEAREST | cv2.WARP_INVERSE_MAP,
            borderMode=cv2.BORDER_WRAP,
        )
        cv2.copyTo(layer, layer, codes)
    shades = np.linspace(0.15, 1, SHADE_COUNT + 1)[:, None]
    palette = np.vstack([shades * (170, 140, 100), shades * (130, 210, 80)]).astype(np.uint8)
    return cv2.GaussianBlur(cv2.applyColorMap(codes, palette[:, None]), (0, 0), 0.7)


def create_poses(view_count, spacing_m, altitude_m):
    """Return the poses of strips along y that cover about a square, flown back and forth."""
    strip_length = round(math.sqrt(view_count * spacing_m[0] / spacing_m[1]))
    poses = []
    for index in range(view_count):
        strip, step = divmod(index, strip_length)
        sign = -1 if strip % 2 else 1
        row = strip_length - 1 - step if strip % 2 else step
        position = strip * spacing_m[0], row * spacing_m[1], altitude_m
        poses.append(create_pose(np.diag([sign, sign, 1]) @ NADIR_ROTATION, position))
    return poses


def create_flight(view_count, camera, spacing_m, altitude_m):
    """Return a flight in memory, with exact poses."""
    return Flight(
        [
            View(f"view_{index}", render_image(camera, pose), camera, pose)
            for index, pose in enumerate(create_poses(view_count, spacing_m, altitude_m))
        ]
    )


def write_photos(directory, photo_count):
    """Write 20-megapixel JPEGs with DJI's tags, whose poses have the errors of a plain GPS."""
    directory.mkdir(parents=True)
    # The focal length in a 35 mm format refers to its diagonal.
    focal_length_px = FOCAL_LENGTH_35MM * math.hypot(*RENDERED_SIZE_PX) / math.hypot(36, 24)
    fov_deg = 2 * math.degrees(math.atan(RENDERED_SIZE_PX[0] / 2 / focal_length_px))
    camera = Camera.from_fov(*RENDERED_SIZE_PX, fov_deg)
    poses = create_poses(photo_count, PHOTO_SPACING_M, PHOTO_ALTITUDE_M)
    create_layers()

    def write_photo(index):
        rng = np.random.default_rng(index)
        pose = poses[index]
        position = pose[:3, 3] + rng.normal(0, POSITION_ERROR_M, 3)
        angles_deg = rng.normal((0 if pose[0, 0] > 0 else 180, -90, 0), ANGLE_ERROR_DEG)
        pixels = cv2.resize(render_image(camera, pose), PHOTO_SIZE_PX)
        PIL.Image.fromarray(pixels).save(
            directory / f"DJI_{index:05d}.JPG",
            quality=90,
            exif=create_exif(position),
            xmp=format_xmp(angles_deg),
        )

    parallel_map(write_photo, range(photo_count))


def create_exif(position):
    """Return the tags of a photo at `position`, in metres east, north and up from the origin."""
    east, north, altitude = position.tolist()
    azimuth_deg = math.degrees(math.atan2(east, north))
    longitude, latitude, _ = pyproj.Geod(ellps="WGS84").fwd(
        *ORIGIN_DEG, azimuth_deg, math.hypot(east, north)
    )
    tags = PIL.Image.Exif()
    tags[IFD.Exif] = {Base.FocalLengthIn35mmFilm: FOCAL_LENGTH_35MM}
    tags[IFD.GPSInfo] = {
        GPS.GPSLatitudeRef: "N",
        GPS.GPSLatitude: (int(latitude), 0, latitude % 1 * 3600),
        GPS.GPSLongitudeRef: "E",
        GPS.GPSLongitude: (int(longitude), 0, longitude % 1 * 3600),
        GPS.GPSAltitude: altitude,
    }
    return tags


def format_xmp(angles_deg):
    """Return the XMP packet of a gimbal's yaw, pitch and roll."""
    elements = "".join(
        f"<drone-dji:Gimbal{axis}Degree>{angle:.2f}</drone-dji:Gimbal{axis}Degree>"
        for axis, angle in zip(("Yaw", "Pitch", "Roll"), angles_deg, strict=True)
    )
    return f"<rdf:RDF><rdf:Description>{elements}</rdf:Description></rdf:RDF>".encode()


def count_differing_values(path, expected_path):
    """Return the number of values that differ between two volume files with the same grid."""
    count = 0
    tiles, expected_tiles = TiledVolume.load(path).tiles, TiledVolume.load(expected_path).tiles
    for tile, expected_tile in zip(tiles, expected_tiles, strict=True):
        assert tile.grid == expected_tile.grid
        for name, expected in expected_tile.arrays.items():
            actual = tile.arrays[name]
            count += np.count_nonzero(
                (actual != expected) & ~(np.isnan(actual) & np.isnan(expected))
            )
    return count
