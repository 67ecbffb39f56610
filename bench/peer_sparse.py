"""The peer's sparse stage: COLMAP's reconstruction, aligned to the given camera positions."""

import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy.spatial import KDTree

from deep_forest_core.compute.threads import THREAD_COUNT
from deep_forest_core.flight import Flight
from deep_forest_infer.evaluation.baselines.photogrammetry import (
    create_colmap_workspace,
    import_pycolmap,
    list_image_names,
)

MATCHED_NEIGHBOR_COUNT = 8
MAX_FEATURE_COUNT = 2048
# COLMAP's default of -1 doubles the images. That takes five times as long, for 0.001 of IoU.
FIRST_OCTAVE = 0
MAX_POSITION_ERROR_M = 3
MIN_ALIGNED_VIEW_COUNT = 3
# A factor on the distance limit, so that all equidistant views of a grid are included.
_DISTANCE_TOLERANCE = 1.05


def select_pairs(flight, neighbor_count):
    """Return the sorted index pairs of each view and its `neighbor_count` nearest views.

    The distance limit is the flight's median, so a view on the border has fewer neighbours.
    """
    tree = KDTree(flight.positions)
    distances_m, _ = tree.query(flight.positions, [neighbor_count + 1])
    return sorted(tree.query_pairs(_DISTANCE_TOLERANCE * np.median(distances_m)))


def reconstruct_sparse(flight):
    """Estimate the poses with known intrinsics, by SIFT features and COLMAP's global mapper.

    Returns:
        The registered views with their estimated poses, and the (point, 3) world coordinates.
    """
    pycolmap = import_pycolmap()
    pycolmap.set_random_seed(0)
    names = list_image_names(flight)
    with tempfile.TemporaryDirectory() as directory:
        workspace = Path(directory)
        database_path, _ = create_colmap_workspace(flight, workspace)
        pycolmap.extract_features(
            database_path,
            workspace,
            names,
            extraction_options={
                "num_threads": THREAD_COUNT,
                "sift": {"max_num_features": MAX_FEATURE_COUNT, "first_octave": FIRST_OCTAVE},
            },
        )
        pairs_path = workspace / "pairs.txt"
        pairs = select_pairs(flight, MATCHED_NEIGHBOR_COUNT)
        pairs_path.write_text("".join(f"{names[left]} {names[right]}\n" for left, right in pairs))
        pycolmap.match_image_pairs(
            database_path, {"num_threads": THREAD_COUNT}, {"match_list_path": pairs_path}
        )
        options = pycolmap.GlobalPipelineOptions(num_threads=THREAD_COUNT, random_seed=0)
        options.mapper.bundle_adjustment.refine_focal_length = False
        models = pycolmap.global_mapping(database_path, workspace, workspace / "models", options)
    model = max(models.values(), key=lambda model: model.num_reg_images())
    ransac_options = pycolmap.RANSACOptions(max_error=MAX_POSITION_ERROR_M)
    model.transform(
        pycolmap.align_reconstruction_to_locations(
            model, names, flight.positions, MIN_ALIGNED_VIEW_COUNT, ransac_options
        )
    )
    poses = {
        image.name: np.vstack([image.cam_from_world().inverse().matrix(), (0, 0, 0, 1)])
        for image in model.images.values()
        if image.has_pose
    }
    views = [
        replace(view, pose=poses[name])
        for view, name in zip(flight, names, strict=True)
        if name in poses
    ]
    return Flight(views), np.array([point.xyz for point in model.points3D.values()])
