"""Reading of bags as they are recorded, split, compressed and damaged."""

import shutil
import sqlite3
from contextlib import closing

import cv2
import numpy as np
import pytest
import zstandard
from scipy.spatial.transform import Rotation

from deep_forest_core.compute import spill_store
from deep_forest_core.errors import DeepForestError, InputError, OptionError
from deep_forest_core.frames import Z_FLIP
from deep_forest_infer import infer, read_flight
from deep_forest_infer.loader import read_input
from deep_forest_infer.sources.drop_reasons import DropCause, DropReason
from deep_forest_infer.sources.options import ReadOptions
from support import bags
from support.bags import START_TIME_S, create_camera_records, write_records
from support.cli import run_cli
from support.flights import assert_flights_equal
from support.volumes import compute_iou

pytestmark = pytest.mark.xdist_group("bag_source")
TOLERANCE_M = 0.01
ROS1_NAME = "a.bag"
SQLITE_NAME = "a"
MCAP_NAME = "a_mcap"
FAULT_TIME_S = START_TIME_S + 17.5


@pytest.fixture(scope="module")
def records(flight):
    """The flight's CameraInfo, images and optical-frame poses."""
    return [*create_camera_records(flight), *bags.create_optical_pose_records(flight)]


@pytest.fixture(scope="module")
def two_camera_bag(flight, records, tmp_path_factory):
    fpv_records = [
        bags.create_image_record(START_TIME_S + index, view.image[::-1], "/fpv/image")
        for index, view in enumerate(flight)
    ]
    depth = bags.create_image_record(START_TIME_S, flight.views[0].image, "/camera/depth/image")
    path = tmp_path_factory.mktemp("two_cameras") / ROS1_NAME
    return write_records(path, [*records, *fpv_records, depth])


@pytest.fixture(scope="module")
def bag_without_camera_info(records, tmp_path_factory):
    return write_records(tmp_path_factory.mktemp("no_camera_info") / ROS1_NAME, records[1:])


def write_flight_bag(path, flight, pose_records):
    return write_records(path, [*create_camera_records(flight), *pose_records])


def get_data_file(bag_path):
    return bag_path if bag_path.is_file() else next(bag_path.glob("a*"))


@pytest.mark.parametrize(
    ("create_records", "name", "has_gps"),
    [
        (bags.create_mavros_records, ROS1_NAME, True),
        (bags.create_px4_records, MCAP_NAME, False),
        (bags.create_ardupilot_records, SQLITE_NAME, True),
        (bags.create_psdk_records, MCAP_NAME, True),
    ],
)
def test_autopilot_bag_reproduces_flight_and_volume(
    flight, volume, tmp_path, create_records, name, has_gps
):
    actual = read_flight(write_flight_bag(tmp_path / name, flight, create_records(flight)))
    home_to_output = bags.compute_home_to_utm() if has_gps else np.eye(4)
    assert actual.frame.crs == (bags.HOME_CRS if has_gps else "")
    assert_flights_equal(actual, flight.apply_transform(home_to_output), TOLERANCE_M)

    actual_volume = infer(actual.apply_transform(np.linalg.inv(home_to_output)))
    assert actual_volume.attributes["poses"] == "as given"
    occupancy = actual_volume.resample_to_grid(volume.grid).occupancy
    assert compute_iou(occupancy > 0.5, volume.occupancy > 0.5) > 0.9


@pytest.mark.parametrize(
    ("create_records", "has_gps"),
    [
        (bags.create_optical_pose_records, False),
        (bags.create_tf_chain_records, False),
        (bags.create_odometry_records, False),
        (bags.create_gps_and_imu_records, True),
    ],
)
def test_read_flight_detects_generic_pose_topics(flight, tmp_path, create_records, has_gps):
    actual = read_flight(write_flight_bag(tmp_path / "é ?#%.bag", flight, create_records(flight)))
    expected = flight.apply_transform(bags.compute_home_to_utm()) if has_gps else flight
    assert_flights_equal(actual, expected, TOLERANCE_M)


@pytest.mark.parametrize("create_records", [bags.create_mavros_records, bags.create_px4_records])
def test_read_flight_uses_builtin_types_when_bag_has_no_definitions(
    flight, tmp_path, create_records
):
    path = write_flight_bag(tmp_path / SQLITE_NAME, flight, create_records(flight))
    with closing(sqlite3.connect(get_data_file(path), isolation_level=None)) as database:
        database.execute("DROP TABLE message_definitions")
    assert_flights_equal(read_flight(path, local=True), flight, TOLERANCE_M)


def test_read_flight_applies_mount_and_time_offset(flight, tmp_path):
    east_attitude = bags.create_enu_attitude(90, 0, 0)  # The mount yaws the camera to north.
    pose_records = [
        bags.create_pose_record(stamp_s, "/drone", position - (0.5, 0, 0), east_attitude)
        for stamp_s, position in bags.sample_trajectory(flight)
    ]
    camera_records = create_camera_records(flight, delay_s=0.4)
    path = write_records(tmp_path / ROS1_NAME, [*camera_records, *pose_records])
    actual = read_flight(path, mount=(0.5, 0, 0, 0, 90, 90), time_offset=-0.4)
    assert_flights_equal(actual, flight, TOLERANCE_M)


def test_read_flight_recognizes_body_poses_from_images(flight, tmp_path):
    pose_records = [
        bags.create_pose_record(stamp_s, "/drone", position, bags.NORTH_ATTITUDE)
        for stamp_s, position in bags.sample_trajectory(flight)
    ]
    actual = read_flight(write_flight_bag(tmp_path / ROS1_NAME, flight, pose_records))
    assert_flights_equal(actual, flight, TOLERANCE_M)
    assert not actual.frame.is_z_flipped


def test_read_flight_recognizes_camera_poses_in_z_down_world_from_images(flight, tmp_path):
    pose_records = bags.create_optical_pose_records(flight.apply_transform(Z_FLIP))
    actual = read_flight(write_flight_bag(tmp_path / ROS1_NAME, flight, pose_records))
    assert_flights_equal(actual, flight, TOLERANCE_M)
    assert actual.frame.is_z_flipped


def test_read_flight_ignores_record_times(flight, records, tmp_path):
    delayed_records = [
        record._replace(record_time_s=record.record_time_s + 1e8)
        if "pose" in record.topic
        else record
        for record in records
    ]
    actual = read_flight(write_records(tmp_path / SQLITE_NAME, delayed_records))
    assert_flights_equal(actual, flight, TOLERANCE_M)


@pytest.mark.parametrize("name", [SQLITE_NAME, MCAP_NAME])
def test_read_flight_joins_compressed_parts_without_metadata(flight, records, tmp_path, name):
    directory = tmp_path / "bag"
    directory.mkdir()
    for part_number, (start_s, end_s) in {2: (-99, 7.2), 10: (7.2, 99)}.items():
        part_records = [
            record for record in records if start_s <= record.record_time_s - START_TIME_S < end_s
        ]
        part_directory = write_records(tmp_path / f"{part_number}{name}", part_records)
        [file] = part_directory.glob(f"{part_number}*")
        compressed_file = directory / f"bag_{part_number}{file.suffix.upper()}.zstd"
        compressed_file.write_bytes(zstandard.compress(file.read_bytes(), 1))
    (directory / "notes.txt").touch()
    assert_flights_equal(read_flight(directory), flight, TOLERANCE_M)


@pytest.mark.parametrize("name", [ROS1_NAME, SQLITE_NAME, MCAP_NAME])
def test_read_input_returns_readable_views_of_truncated_bag(flight, records, tmp_path, name):
    path = write_records(tmp_path / name, records)
    file = get_data_file(path)
    data = file.read_bytes()
    file.write_bytes(data[: len(data) * 3 // 4])
    result = read_input(path, ReadOptions())
    assert 12 <= len(result.flight) < 20
    assert_flights_equal(result.flight, flight.views[: len(result.flight)], TOLERANCE_M)
    assert f"{file.name} is truncated or damaged: its first" in result.warnings[0]


@pytest.mark.parametrize("name", [ROS1_NAME, SQLITE_NAME, MCAP_NAME])
def test_read_flight_names_file_when_truncated_before_first_view(records, tmp_path, name):
    path = write_records(tmp_path / name, records)
    file = get_data_file(path)
    data = file.read_bytes()
    for size in (0, 5, 20, 300, 5000):
        file.write_bytes(data[:size])
        with pytest.raises(InputError, match=file.stem):
            read_flight(path)


def test_read_flight_includes_messages_in_sqlite_write_ahead_log(flight, records, tmp_path):
    path = write_records(tmp_path / SQLITE_NAME, records)
    with closing(sqlite3.connect(get_data_file(path), isolation_level=None)) as database:
        rows = database.execute("SELECT * FROM messages").fetchall()
        database.executescript(
            "DELETE FROM messages; PRAGMA journal_mode=WAL; PRAGMA wal_autocheckpoint=0"
        )
        database.executemany("INSERT INTO messages VALUES (?, ?, ?, ?)", rows)
        interrupted_bag = shutil.copytree(path, tmp_path / "interrupted")
    assert len(read_flight(interrupted_bag)) == len(flight)


def test_inspect_lists_topic_options_when_image_topic_is_ambiguous(two_camera_bag):
    stderr = run_cli("inspect", two_camera_bag).stderr
    assert stderr.endswith("--image-topic /camera/image_raw  --image-topic /fpv/image\n")


def test_inspect_reads_and_plots_selected_image_topic(two_camera_bag, tmp_path):
    plot_path = tmp_path / "a.png"
    result = run_cli(
        "inspect", two_camera_bag, "--image-topic", "/camera/image_raw", "-o", plot_path
    )
    assert result.returncode == 0
    assert "25 of 25 will be used" in result.stdout
    assert cv2.imread(plot_path).std() > 5


def test_read_flight_raises_option_error_for_absent_topic(two_camera_bag):
    with pytest.raises(OptionError, match=r"a\.bag: /left is not one of the bag's image topics"):
        read_flight(two_camera_bag, topics={"image": "/left"})


def test_read_flight_requires_intrinsics_without_camera_info(bag_without_camera_info):
    with pytest.raises(InputError, match="--calibration"):
        read_flight(bag_without_camera_info)


def test_calibration_file_replaces_camera_info(flight, bag_without_camera_info, tmp_path):
    matrix = flight.views[0].camera.matrix.ravel().tolist()
    calibration_path = tmp_path / "camera.yaml"
    calibration_path.write_text(
        f"image_width: 256\nimage_height: 256\ncamera_matrix: {{data: {matrix}}}\n"
        "distortion_model: plumb_bob\ndistortion_coefficients: {data: [0e0, 0, 0, 0, 0]}",
        "utf-16",
    )
    actual = read_flight(bag_without_camera_info, calibration=calibration_path)
    assert_flights_equal(actual, flight, TOLERANCE_M)


def test_fov_replaces_camera_info(flight, bag_without_camera_info):
    assert_flights_equal(read_flight(bag_without_camera_info, fov=50), flight, TOLERANCE_M)


def test_read_input_drops_takeoff_hovering_blank_and_duplicate_images(flight, records, tmp_path):
    first_view = flight.views[0]
    attitude = Rotation.from_matrix(first_view.pose[:3, :3])
    noise = np.random.default_rng(0).integers(0, 255, (20, *first_view.image.shape), np.uint8)
    extra_records = [
        bags.create_image_record(START_TIME_S + 5.5, np.zeros_like(first_view.image)),
        bags.create_image_record(START_TIME_S + 7.5, flight.views[7].image),
    ]
    for index in range(12):  # Four images on the ground, then a vertical climb.
        stamp_s = START_TIME_S - 13 + index
        position = first_view.position * (1, 1, max(index - 3, 0) / 10)
        extra_records += [
            bags.create_image_record(stamp_s, noise[index]),
            bags.create_pose_record(stamp_s, "/camera/pose", position, attitude),
        ]
    extra_records += [
        bags.create_image_record(START_TIME_S + 24 + index / 20, noise[12 + index])
        for index in range(1, 6)
    ]
    path = write_records(tmp_path / ROS1_NAME, [*records, *extra_records])
    result = read_input(path, ReadOptions())
    assert_flights_equal(result.flight, flight, TOLERANCE_M)
    assert result.drop_counts == {
        DropReason(DropCause.TAKEOFF_OR_LANDING): 9,
        DropReason(DropCause.HOVERING): 8,
        DropReason(DropCause.BLANK): 1,
        DropReason(DropCause.DUPLICATE): 1,
    }


def inject_pose_fault(record, fault):
    """Return a PX4 or camera record as it would be after `fault`, or None if it is lost."""
    if record.record_time_s <= FAULT_TIME_S:
        return record
    if fault == "clock_reset":
        stamp_s = record.record_time_s - bags.LATENCY_S - 1000
        changes = dict.fromkeys(("timestamp", "timestamp_sample"), round(stamp_s * 1e6))
        changes |= bags.create_header(stamp_s, "camera")
    elif "odometry" not in record.topic:
        return record
    elif fault == "dropout" and record.record_time_s < START_TIME_S + 24.3:
        return None
    else:
        offset_m = {"jump": 4, "nan": np.nan}.get(fault, 0.1)
        changes = {
            "position": np.add(record.fields["position"], offset_m),
            "reset_counter": int(fault == "reset_counter"),
        }
    return record._replace(fields=record.fields | changes)


@pytest.mark.parametrize(
    ("fault", "expected_cause", "expected_text"),
    [
        ("jump", DropCause.OTHER_SEGMENT, "estimator jump"),
        ("reset_counter", DropCause.OTHER_SEGMENT, "estimator jump"),
        ("dropout", DropCause.POSE_UNAVAILABLE, "vehicle_odometry within max_gap"),
        ("nan", DropCause.POSE_UNAVAILABLE, "vehicle_odometry within max_gap"),
    ],
)
def test_read_input_drops_views_after_pose_fault(
    flight, tmp_path, fault, expected_cause, expected_text
):
    records = [*create_camera_records(flight), *bags.create_px4_records(flight, boot_time_s=0)]
    faulty_records = filter(None, (inject_pose_fault(record, fault) for record in records))
    result = read_input(write_records(tmp_path / MCAP_NAME, faulty_records), ReadOptions())
    assert_flights_equal(result.flight, flight.views[:18], TOLERANCE_M)
    [(reason, count)] = result.drop_counts.items()
    assert count == 7
    assert reason.cause == expected_cause
    assert expected_text in str(reason)


def test_read_input_keeps_all_views_when_only_clock_steps_back(flight, tmp_path):
    records = [*create_camera_records(flight), *bags.create_px4_records(flight, boot_time_s=0)]
    faulty_records = [inject_pose_fault(record, "clock_reset") for record in records]
    result = read_input(write_records(tmp_path / MCAP_NAME, faulty_records), ReadOptions())
    assert_flights_equal(result.flight, flight, TOLERANCE_M)
    assert "jumped 1 times" in result.metadata["Clocks"]


def test_read_flight_spills_images_beyond_memory_budget(flight, records, tmp_path, monkeypatch):
    monkeypatch.setattr(spill_store, "MEMORY_BUDGET_BYTES", 500_000)
    monkeypatch.setattr(spill_store, "FILE_SIZE_BYTES", 1_000_000)
    actual = read_flight(write_records(tmp_path / ROS1_NAME, records))
    assert_flights_equal(actual, flight, TOLERANCE_M)
    assert sum(view.image.flags.owndata for view in actual) <= 2


@pytest.mark.parametrize(
    ("name", "expected_message"),
    [
        ("bagel/ros2/mcap_zstd", "contains no images"),
        ("cras/compressed.bag", "contains no poses and no CameraInfo"),
        ("cras/raw.bag", "contains no poses and no CameraInfo"),
        ("cras", "contains several bags"),
        ("evo/nav2_turtlebot.mcap", r"contains no images, only .*\(Odometry\)"),
        ("evo/tf_example", "contains no images"),
        ("fiducials/aruco_images.bag", "contains no poses, only"),
        ("robologs/tiny.mcap", "contains no"),
        ("robologs/tiny_svo.bag", "a volume needs 2 or more views|not looking down"),
        ("rosbag2/mcap/reindex_test_bags/multiple_files", "contains no images, only /chatter"),
        ("rosbag2/sqlite3/wbag", "contains no images"),
        ("rosbag_js/example-lz4.bag", "contains no images"),
        ("rosbag_js/no-messages.bag", "contains no messages$"),
    ],
)
def test_third_party_bag_is_rejected_for_actual_cause(shared_data, name, expected_message):
    with pytest.raises(DeepForestError, match=expected_message) as error_info:
        infer(read_flight(shared_data / "bags" / name))
    assert "damaged" not in str(error_info.value)
