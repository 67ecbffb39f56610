"""The rolling shutter, the lens and the light of each view, and the `suburb` preset."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from deep_forest_core.camera import NADIR_ROTATION, Camera, create_pose
from deep_forest_core.errors import OptionError
from deep_forest_sim.config.presets import Preset
from deep_forest_sim.config.scene import SceneConfig
from deep_forest_sim.dataset.simulation import simulate_scene
from deep_forest_sim.forest.layout import SceneLayout
from deep_forest_sim.forest.srgb import SRGB_TO_LINEAR
from deep_forest_sim.render.camera_warp import CameraWarp, sample_shutter_rotations
from deep_forest_sim.render.embedded import EmbeddedRenderer
from deep_forest_sim.render.sensor_model import apply_sensor_model
from deep_forest_sim.render.weather import ViewConditions
from support.scenes import create_square_mesh
from support.woodlands import create_stand_from_meshes, create_woodland_config


@pytest.mark.parametrize("row", [0, 20, 95])
def test_rolling_shutter_row_matches_rotated_pinhole(row):
    config = create_woodland_config(faults={"rolling_shutter": 2})
    camera, pose = config.survey.camera, create_pose(NADIR_ROTATION, (0, 0, 30))
    ground = create_square_mesh(40, 0, 0)
    v, u = np.ogrid[:2048, :2048]
    texture = np.dstack([128 + 100 * np.sin(u / 24) * np.sin(v / 24)] * 4).astype(np.uint8)
    uv = (ground.vertices[:, :2] + 40) / 80
    renderer = EmbeddedRenderer(
        replace(create_stand_from_meshes(), ground=replace(ground, uv=uv, texture=texture))
    )
    warp = CameraWarp.from_config(config, 1)
    actual = warp.resample_image(renderer.render_image(warp.source_camera, pose))[row].astype(int)

    linear, quadratic = sample_shutter_rotations(config, 1)
    time = 2 * row / (camera.height - 1) - 1
    rotation = Rotation.from_rotvec(time * linear + time**2 * quadratic, degrees=True).as_matrix()
    expected = renderer.render_image(camera, pose @ create_pose(rotation, (0, 0, 0)))[row]
    assert np.abs(actual - expected).mean() < 2
    assert np.abs(actual - renderer.render_image(camera, pose)[row]).mean() > 6


@pytest.mark.parametrize("seed", range(10))
def test_warp_and_footprint_contain_every_ray(seed):
    config = create_woodland_config(
        seed=seed,
        woodland={"slope": 0},
        survey={"clearance": 120, "fov": 70},
        faults={"rolling_shutter": 2, "distortion": 0.1},
    )
    layout = SceneLayout.from_config(config)
    for view_index, pose in enumerate(layout.poses):
        warp = CameraWarp.from_config(config, view_index)
        camera, pixels = warp.source_camera, warp.source_pixels.reshape(-1, 2)
        assert (pixels >= 3).all()
        assert (pixels <= (camera.width - 4, camera.height - 4)).all()
        rays = np.c_[pixels, np.ones(len(pixels))] @ (pose[:3, :3] @ np.linalg.inv(camera.matrix)).T
        points = pose[:2, 3] - rays[:, :2] / rays[:, 2:] * pose[2, 3]
        assert ((layout.footprint[0] < points) & (points < layout.footprint[1])).all()


def test_distortion_scales_corner_ray():
    config = create_woodland_config(faults={"distortion": 0.05})
    camera, warp = config.survey.camera, CameraWarp.from_config(config, 0)
    offset = (warp.source_camera.cx, warp.source_camera.cy) - warp.source_pixels[0, 0]
    np.testing.assert_allclose(offset, 1.05 * np.array([camera.cx, camera.cy]), rtol=1e-5)


def test_rolling_shutter_changes_images_but_not_poses():
    steady, rolling = (
        simulate_scene(create_woodland_config(trees=0, faults={"rolling_shutter": sigma}))
        for sigma in (0, 1)
    )
    np.testing.assert_array_equal(steady.labels.poses, rolling.labels.poses)
    for steady_view, rolling_view in zip(steady.flight, rolling.flight, strict=True):
        assert steady_view.image.shape == rolling_view.image.shape
        assert (steady_view.image != rolling_view.image).mean() > 0.5


def test_sun_and_cloud_change_over_flight():
    light = {"azimuth": 100, "elevation": 40, "cloud": 0.1, "cloud_change": 0.6, "sun_change": 30}
    config = create_woodland_config(light=light, survey={"grid": 3})
    lights = [ViewConditions.from_config(config, index).light for index in range(9)]
    assert [light.azimuth for light in lights] == [100] * 3 + [115] * 3 + [130] * 3
    np.testing.assert_allclose([light.cloud for light in lights], np.linspace(0.1, 0.7, 9))


def test_cloud_jumps_only_between_lines():
    config = create_woodland_config(light={"cloud": 0.5, "cloud_jump": 0.1}, survey={"grid": 3})
    clouds = [ViewConditions.from_config(config, index).light.cloud for index in range(9)]
    assert np.flatnonzero(np.diff(clouds)).tolist() == [2, 5]


def test_cloud_shadows_cover_their_fraction_and_move():
    config = create_woodland_config(light={"cloud_shadows": 0.5, "elevation": 90})
    stand = replace(create_stand_from_meshes(), ground=create_square_mesh(50, 0, 180))
    renderer = EmbeddedRenderer(stand)
    camera, pose = Camera.from_fov(64, 64, 90), create_pose(NADIR_ROTATION, (0, 0, 40))
    clear_intensity = SRGB_TO_LINEAR[renderer.render_image(camera, pose)]
    first_mask, last_mask = (
        SRGB_TO_LINEAR[renderer.render_image(camera, pose, conditions=conditions)]
        < 0.65 * clear_intensity
        for conditions in (ViewConditions.from_config(config, index) for index in (0, 3))
    )
    assert first_mask.mean() == pytest.approx(0.5, abs=0.05)
    assert (first_mask != last_mask).mean() > 0.05


@pytest.mark.parametrize("level", [40, 200])
def test_auto_exposure_reaches_brightness_in_every_view(level):
    config = create_woodland_config(faults={"brightness": 0.2, "auto_exposure": 1})
    image = apply_sensor_model(config, 1, np.full((8, 8, 3), level, np.uint8), exposure_stops=1)
    assert SRGB_TO_LINEAR[image].mean() == pytest.approx(0.2, abs=0.005)


@pytest.mark.parametrize(
    ("section", "key"),
    [
        ("land", "water"),
        ("light", "cloud_change"),
        ("light", "cloud_jump"),
        ("light", "cloud_shadows"),
        ("light", "sun_change"),
        ("faults", "rolling_shutter"),
        ("faults", "distortion"),
    ],
)
def test_gazebo_rejects_embedded_only_key(section, key):
    with pytest.raises(OptionError, match=f"^Gazebo cannot render {section}.*embedded renderer$"):
        create_woodland_config(renderer="gazebo", **{section: {key: 0.1}})


def test_steepest_slope_and_highest_flight_render_only_ground():
    config = create_woodland_config(
        trees=0,
        woodland={"slope": 45, "ground": "soil"},
        survey={"grid": 1, "clearance": 120, "fov": 30, "label_size": 30},
    )
    scene = simulate_scene(config)
    assert np.ptp(scene.labels.grid.x) < 30
    assert np.hypot(*np.gradient(scene.labels.ground, 0.25)).mean() == pytest.approx(1, abs=0.15)
    assert scene.flight.views[0].image[..., 2].max() < 200  # The sky is brighter in blue.


def test_suburb_configs_survive_storage():
    preset = Preset.load("suburb")
    for seed in range(1101, 1161):
        config = preset.sample_config(seed)
        assert SceneConfig.from_dict(config.to_dict()).to_dict() == config.to_dict()
        assert config.survey.altitude >= config.obstacle_height + 18
