"""Checks on real flights, which have no volumetric ground truth."""

from functools import partial

import numpy as np
from scipy.interpolate import RegularGridInterpolator

from checks.maps import map_flight, save_canopy_figure
from checks.run import DATA_DIRECTORY
from checks.table import Row, format_metres, format_percent
from deep_forest_infer import infer, read_flight
from deep_forest_infer.analysis.calibration import describe_calibration
from deep_forest_infer.analysis.observation import divide_or_nan
from deep_forest_infer.analysis.structure import ForestStructure
from deep_forest_infer.evaluation.split_half import SHIFT_M, compare_halves, split_flight
from deep_forest_infer.pipeline import MappingPipeline
from deep_forest_infer.reconstruction.pyramid import MAX_IMAGE_SIZE_PX

# (x0, y0, x1, y1) in EPSG:32617, model-labelled from a mosaic of the photos.
GARFIELD_BOXES = {
    "lawn": (449_315, 4_586_570, 449_345, 4_586_650),
    "car park": (449_360, 4_586_560, 449_388, 4_586_612),
    "woodland": (449_405, 4_586_560, 449_440, 4_586_660),
}
# Relative to the cameras' median height, which is about 120 m above the ground.
GARFIELD_Z_RANGE_M = (-145, -75)
BOX_MARGIN_M = 5
MIN_BOX_KNOWN_FRACTION = 0.9
CLOUD_POINT_STRIDE = 20
HALF_TITLES = ("Even views", "Odd views")


def read_real_flight(relative_path, **options):
    """Read a flight at the resolution that `deep-forest infer` uses."""
    return read_flight(DATA_DIRECTORY / relative_path, max_image_size=MAX_IMAGE_SIZE_PX, **options)


def calibrate_flight(run, relative_path, **options):
    """Return a real flight after the pipeline's view selection and calibration."""
    pipeline = MappingPipeline(model=run.model)
    pipeline.add_views(read_real_flight(relative_path, **options))
    return pipeline.validate_poses()


def get_garfield_flight(run):
    """Return the calibrated flight, which two checks share."""
    return run.get_result("garfield-flight", partial(calibrate_flight, run, "garfield/rgb"))


def compute_garfield_bounds(flight, boxes):
    """Return the bounds X0 Y0 Z0 X1 Y1 Z1 around `boxes`."""
    corners = np.reshape(list(boxes), (-1, 2))
    bottom_z, top_z = np.median(flight.positions[:, 2]).round() + GARFIELD_Z_RANGE_M
    return (*corners.min(0) - BOX_MARGIN_M, bottom_z, *corners.max(0) + BOX_MARGIN_M, top_z)


def crop_to_box(values, grid, box):
    """Return the part of the (y, x) map `values` whose column centres are within `box`."""
    x0, y0, x1, y1 = box
    return values[np.ix_((grid.y > y0) & (grid.y < y1), (grid.x > x0) & (grid.x < x1))]


def compute_median(values):
    """Return the median of the finite values, or NaN if there is none."""
    finite_values = values[np.isfinite(values)]
    return float(np.median(finite_values)) if finite_values.size else np.nan


def measure_garfield_cover(run):
    """Return the cover and the known fraction of each box, and the calibration."""
    flight = get_garfield_flight(run)
    boxes = GARFIELD_BOXES.values()
    maps = map_flight(
        flight, run.model, bounds=compute_garfield_bounds(flight, boxes), refine=False
    )
    structure = maps.structure
    save_canopy_figure(
        flight, {"All views": structure}, run.result_directory / "garfield.png", boxes
    )
    covers = [crop_to_box(structure.cover, structure.grid, box) for box in boxes]
    return (
        [divide_or_nan(np.nansum(cover), np.isfinite(cover).sum()) for cover in covers],
        [np.isfinite(cover).mean() for cover in covers],
        describe_calibration(flight.attributes),
    )


def check_garfield_cover(run):
    """Check that open ground has no cover, and that the woodland has."""
    covers, known_fractions, calibration = run.get_result(
        "garfield", partial(measure_garfield_cover, run)
    )
    lawn, car_park, woodland = (
        f"{format_percent(cover)} ({format_percent(known_fraction)} known)"
        for cover, known_fraction in zip(covers, known_fractions, strict=True)
    )
    is_open_ground_met = all(
        cover < 0.02 and known_fraction >= MIN_BOX_KNOWN_FRACTION
        for cover, known_fraction in zip(covers[:2], known_fractions[:2], strict=True)
    )
    return Row(
        "`garfield`: cover of the lawn and of the car park, each at least 90 % known; "
        "of the woodland",
        f"{lawn}, {car_park}; {woodland}",
        "under 2 %; over 70 %",
        [is_open_ground_met, covers[2] > 0.7],
        [f"`garfield`: the boxes are model-labelled. Calibration: {calibration or 'none'}."],
    )


def measure_garfield_halves(run):
    """Return the median canopy height difference, and the fraction that both halves know."""
    flight = get_garfield_flight(run)
    box = GARFIELD_BOXES["woodland"]
    bounds = compute_garfield_bounds(flight, [box])
    structures = {
        title: map_flight(half, run.model, bounds=bounds, refine=False).structure
        for title, half in zip(HALF_TITLES, split_flight(flight), strict=True)
    }
    save_canopy_figure(flight, structures, run.result_directory / "garfield-halves.png", [box])
    even, odd = (crop_to_box(item.canopy_height, item.grid, box) for item in structures.values())
    differences_m = np.abs(even - odd)
    return compute_median(differences_m), np.isfinite(differences_m).mean()


def check_garfield_halves(run):
    """Check that two disjoint halves of the photos give the same canopy height."""
    difference_m, known_fraction = run.get_result(
        "garfield-halves", partial(measure_garfield_halves, run)
    )
    return Row(
        "`garfield`: canopy height from two disjoint halves of the photos, median difference in "
        "the woodland",
        f"{format_metres(difference_m)} ({format_percent(known_fraction)} known in both)",
        "under 2 m",
        [difference_m < 2],
        [
            "The halves of a flight are its even and its odd views. They are calibrated together, "
            "before the split, so they do not test the calibration."
        ],
    )


def measure_brighton_beach(run):
    """Return the vegetated columns' fraction without a height, and the ground's errors."""
    import laspy

    flight, structure, vegetated_mask = map_flight(
        read_real_flight("brighton_beach/images"), run.model
    )
    save_canopy_figure(
        flight, {"All views": structure}, run.result_directory / "brighton_beach.png"
    )
    missing_count = np.isnan(structure.canopy_height[vegetated_mask]).sum()
    points = laspy.read(DATA_DIRECTORY / "brighton_beach/model.laz").xyz[::CLOUD_POINT_STRIDE]
    interpolate_ground = RegularGridInterpolator(
        (structure.grid.x, structure.grid.y), structure.ground.T.astype(float), bounds_error=False
    )
    errors_m = interpolate_ground(points[:, :2]) - points[:, 2]
    return divide_or_nan(missing_count, vegetated_mask.sum()), errors_m, structure.observation


def check_brighton_beach(run):
    """Check that vegetation has a canopy height, and the ground against a published cloud."""
    missing_fraction, errors_m, observation = run.get_result(
        "brighton_beach", partial(measure_brighton_beach, run)
    )
    offset_m = compute_median(errors_m)
    ground_error_m = compute_median(np.abs(errors_m - offset_m))
    return Row(
        "`brighton_beach`: vegetated columns without a canopy height; ground against `model.laz`",
        f"{format_percent(missing_fraction)}; {format_metres(ground_error_m)}",
        "under 5 %; 0.15 m",
        [missing_fraction < 0.05, ground_error_m <= 0.15],
        [
            "`brighton_beach`: a vegetated column has an occupied voxel, so an unknown column is "
            f"not counted; {observation.format_summary()}. The ground's error is the median "
            f"absolute difference after removing one offset of {format_metres(offset_m)}, at the "
            f"{format_percent(np.isfinite(errors_m).mean())} of the points where it is known."
        ],
    )


def measure_aos_halves(run):
    """Return the halves' IoU, their shifted IoU, and the observation of each."""
    flight = calibrate_flight(run, "aos_f0", fov=50.815, scale=1)
    volumes = [infer(half, model=run.model, refine=False) for half in split_flight(flight)]
    structures = {
        title: ForestStructure.from_tiles(volume.grid, [volume])
        for title, volume in zip(HALF_TITLES, volumes, strict=True)
    }
    save_canopy_figure(flight, structures, run.result_directory / "aos_f0.png")
    return *compare_halves(*volumes), [structure.observation for structure in structures.values()]


def check_aos_halves(run):
    """Check that the halves of AOS flight F0 agree by more than chance."""
    iou, shifted_iou, observations = run.get_result("aos_f0", partial(measure_aos_halves, run))
    areas = ", and ".join(observation.format_area() for observation in observations)
    return Row(
        "`aos_f0`: IoU of its halves, and its lead over a shifted half",
        f"{iou:.3f}; {iou - shifted_iou:.3f}",
        "0.65; 0.25",
        [iou >= 0.65, iou - shifted_iou >= 0.25],
        [
            f"`aos_f0`: the IoU is over the voxels that both halves know, and the shift is "
            f"{SHIFT_M:g} m. In the two halves, {areas}."
        ],
    )
