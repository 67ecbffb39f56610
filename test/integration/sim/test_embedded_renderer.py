"""The geometry, lighting and wind of the embedded renderer."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from deep_forest_core.camera import NADIR_ROTATION, create_pose
from deep_forest_sim.config.flight_plan import FlightPlan
from deep_forest_sim.config.scene import LightConfig
from deep_forest_sim.forest.generator import generate_stand
from deep_forest_sim.forest.layout import SceneLayout
from deep_forest_sim.forest.srgb import SRGB_TO_LINEAR
from deep_forest_sim.render.embedded import EmbeddedRenderer, Gust
from support.scenes import create_marker_stand, create_square_mesh, measure_marker_error
from support.woodlands import create_woodland_config

CAMERA = FlightPlan().camera
NADIR_POSE = create_pose(NADIR_ROTATION, (0, 0, 35))


@pytest.fixture(scope="module")
def sunlit_marker_image():
    """The red band of the marker above grey ground, with the sun towards +x at a slope of 4 / 3."""
    light = LightConfig(elevation=53.13, azimuth=0)
    stand = replace(create_marker_stand(), ground=create_square_mesh(30, 0, 128), light=light)
    return EmbeddedRenderer(stand).render_image(CAMERA, NADIR_POSE)[..., 0]


@pytest.mark.parametrize("angles_deg", [(0, 0, 0), (8, -5, 130)])
def test_marker_is_rendered_at_projected_position(angles_deg):
    rotation = Rotation.from_euler("xyz", angles_deg, degrees=True).as_matrix() @ NADIR_ROTATION
    pose = create_pose(rotation, (1.0, -3.0, 35.0))
    image = EmbeddedRenderer(create_marker_stand()).render_image(CAMERA, pose)
    assert measure_marker_error(image, CAMERA, pose) < 0.25


def test_depth_map_holds_distances_to_marker_and_ground():
    depths = EmbeddedRenderer(create_marker_stand()).render_depth(CAMERA, NADIR_POSE)
    np.testing.assert_allclose([depths.min(), depths.max()], [29, 35], rtol=1e-5)


def test_shadow_is_cast_away_from_sun(sunlit_marker_image):
    x, y, depth = CAMERA.compute_projection(NADIR_POSE) @ [4.3 - 6 * 0.6 / 0.8, -2.7, 0, 1]
    shadow_level = sunlit_marker_image[round(y / depth), round(x / depth)]
    assert shadow_level < 0.7 * sunlit_marker_image[0, 0]


def test_edges_are_antialiased(sunlit_marker_image):
    ground_level, marker_level = sunlit_marker_image[0, 0], sunlit_marker_image.max()
    assert ((sunlit_marker_image > ground_level) & (sunlit_marker_image < marker_level)).sum() > 20


def test_wind_displaces_crowns_and_preserves_mean_color():
    config = create_woodland_config(survey={"resolution": 256})
    stand = generate_stand(config)
    pose = SceneLayout.from_config(config).poses[0]
    renderer = EmbeddedRenderer(stand)
    rng = np.random.default_rng(0)
    without_gust, zero_gust, strong_gust = (
        renderer.render_image(config.survey.camera, pose, gust=gust).astype(float)
        for gust in (None, Gust.from_rng(stand, 0, rng), Gust.from_rng(stand, 0.2, rng))
    )
    np.testing.assert_array_equal(zero_gust, without_gust)
    assert np.abs(strong_gust - without_gust).mean() > 5
    np.testing.assert_allclose(
        strong_gust.mean(axis=(0, 1)), without_gust.mean(axis=(0, 1)), rtol=0.06
    )


def test_canopy_attenuates_overcast_light_on_ground():
    woodland = {"understorey": 0, "plant_area_index": 3}
    config = create_woodland_config(light={"cloud": 1}, woodland=woodland)
    stand = generate_stand(config)
    pose = SceneLayout.from_config(config).poses[0]
    black_meshes = tuple(replace(mesh, texture=0 * mesh.texture) for mesh in stand.meshes)

    def measure_intensity(*, natural_light):
        renderer = EmbeddedRenderer(
            replace(stand, meshes=black_meshes, natural_light=natural_light)
        )
        return SRGB_TO_LINEAR[renderer.render_image(config.survey.camera, pose)].mean()

    ratio = measure_intensity(natural_light=True) / measure_intensity(natural_light=False)
    assert 0.1 < ratio < 0.7
