"""After a fault, the onboard node continues or stops cleanly, and accounts for every image."""

import resource
import signal
import time

import cv2
import numpy as np
import psutil
import pytest

from deep_forest_core.volume.dense import Volume
from deep_forest_infer import read_flight
from deep_forest_infer.imaging.rectification import downscale_view
from deep_forest_infer.nodes.adapters.loss_counter import MessageLossCounter
from deep_forest_infer.poses.topics import MessageType, Topic
from deep_forest_sim.dataset.simulation import simulate_scene
from support.drone import FakeDrone
from support.flights import assert_flights_equal
from support.live_survey import count_accounted_images
from support.ros_graph import wait_until
from support.scenes import create_scene_config
from support.volumes import compute_iou

pytestmark = pytest.mark.ros

DIAGNOSTIC_ERROR = 2


@pytest.fixture
def drone(ros_graph):
    """A drone that is connected to an onboard node."""
    ros_graph.start_node("onboard", output="out", idle_timeout=0, report=False)
    return FakeDrone(ros_graph)


def test_onboard_node_counts_corrupt_images_and_pose_dropout(ros_graph, drone, flight):
    def truncate_data(image):
        image.data = image.data[:1000]

    def set_unknown_encoding(image):
        image.encoding = "rgb7"

    corruptions = {3: truncate_data, 4: set_unknown_encoding}
    for index, view in enumerate(flight):
        is_dropout = 10 <= index < 14
        drone.publish_view(
            view, 1 + index, with_pose=not is_dropout, corrupt_image=corruptions.get(index)
        )
    drone.wait_for_status("survey", "views", "19")
    dropout_reason = f"no message on {ros_graph.namespace}/pose within max_gap of the image stamp"
    drone.wait_for_status("survey", f"dropped: {dropout_reason}", "4")
    assert drone.get_status("survey")["frames"] == "25"
    message = ros_graph.call_service("onboard/finish").message
    assert message.startswith("19 views")
    assert count_accounted_images(message) == 25
    for reason in ("does not fit", "'rgb7'", dropout_reason):
        assert reason in message


def test_onboard_node_continues_after_camera_restart_with_new_size_and_clock(
    ros_graph, drone, flight
):
    def fly_between(start_pose, end_pose):
        """Publish poses in real time, by which the clocks are paired, and at a drone's speed."""
        for fraction in np.minimum(np.arange(1, 19) / 12, 1):
            drone.publish_pose(start_pose + fraction * (end_pose - start_pose), time.time())
            time.sleep(0.02)

    def restart_camera(hover_pose):
        for topic in ("image", "camera_info"):
            publisher = drone.publishers[topic]
            arguments = (publisher.msg_type, publisher.topic_name, publisher.qos_profile)
            ros_graph.node.destroy_publisher(publisher)
            drone.publishers[topic] = ros_graph.node.create_publisher(*arguments)

        def is_image_silent_while_hovering():
            fly_between(hover_pose, hover_pose)
            return "/image" in drone.get_status("topics").get("message", "")

        ros_graph.wait_until(is_image_silent_while_hovering)

    current_pose = flight.views[0].pose
    camera_epoch_s = 0
    image_scale = 1
    for index, view in enumerate(flight.views[:20]):
        if index == 10:
            restart_camera(current_pose)
            camera_epoch_s = time.time() - 1
            image_scale = 0.75
        fly_between(current_pose, view.pose)
        current_pose = view.pose
        scaled_view = downscale_view(view, image_scale)
        drone.publish_view(scaled_view, time.time() - camera_epoch_s, with_pose=False)
        fly_between(current_pose, current_pose)
        ros_graph.spin_for(0.02)
    warning = f"No messages are arriving on {ros_graph.namespace}/image"
    assert warning in ros_graph.read_log("onboard")
    assert ros_graph.call_service("onboard/finish").message.startswith("20 views")
    assert Volume.load(ros_graph.directory / "out/volume.nc").attributes["pose_error"] < 0.3


@pytest.mark.exclusive  # Publishing and reading this stream in real time takes two cores.
def test_onboard_node_thins_4k_video_evenly_in_bounded_memory(ros_graph):
    from nav_msgs.msg import Path
    from rclpy.qos import qos_profile_sensor_data

    from deep_forest_core.nodes.base import LATCHED_QOS

    frame_count = 151
    frames_per_image = 15  # Repeated frames are dropped as duplicates, so 10 views are possible.
    frame_spacing_m = 0.2  # 6 m/s at 30 Hz
    # Images that contradict their poses would give a random depth, and so a volume of any size.
    survey = {"pattern": "line", "views": 10, "spacing": frames_per_image * frame_spacing_m}
    scene_config = create_scene_config(900, 120, resolution=256, aspect=16 / 9, slabs=1, **survey)
    flight = simulate_scene(scene_config).flight
    assert flight.positions[-1] - flight.positions[0] == pytest.approx([27, 0, 0])
    ros_graph.start_node("onboard", output="out", idle_timeout=0, report=False, refine=False)
    drone = FakeDrone(ros_graph, dict.fromkeys(("image", "pose"), qos_profile_sensor_data))
    paths = ros_graph.collect_messages(Path, "flight/path", LATCHED_QOS)
    encoder = drone.encoder
    camera = flight.views[0].camera.resize_to(3840, 2160)
    images = [
        encoder.encode_image(cv2.resize(view.image, (3840, 2160)), encoder.encode_header(0, ""))
        for view in flight
    ]
    drone.wait_for_best_effort("image", "pose")
    node_process = psutil.Process(ros_graph.processes["onboard"].pid)

    def publish_frame(index):
        stamp_s = 1 + index / 30
        image = images[min(index // frames_per_image, len(images) - 1)]
        image.header = encoder.encode_header(stamp_s, "map")
        drone.publish_pose(flight.views[0].pose + frame_spacing_m * index * np.eye(4, k=3), stamp_s)
        drone.publishers["camera_info"].publish(encoder.encode_camera_info(camera, image.header))
        drone.publishers["image"].publish(image)

    # Losses are counted from the first received frame, so that frame is sent in isolation. Best
    # effort can lose it, for example while the subscription has not yet matched the publisher.
    def has_received_frame():
        return drone.get_status("survey").get("frames", "0") != "0"

    def send_first_frame():
        publish_frame(0)
        deadline_s = time.monotonic() + 15
        ros_graph.wait_until(lambda: has_received_frame() or time.monotonic() > deadline_s)

    wait_until(has_received_frame, timeout_s=120, step=send_first_frame)
    assert drone.get_status("survey")["frames"] == "1"
    start_time = time.monotonic()
    peak_memory_bytes = 0
    for index in range(1, frame_count):
        time.sleep(max(start_time + index / 30 - time.monotonic(), 0))
        publish_frame(index)
        peak_memory_bytes = max(peak_memory_bytes, node_process.memory_info().rss)
    # Only a later frame reveals a loss, so the stream continues slowly until its last one arrives.
    for _ in range(20):
        ros_graph.spin_for(3)
        peak_memory_bytes = max(peak_memory_bytes, node_process.memory_info().rss)
        if drone.get_status("survey")["frames"] == str(frame_count):
            break
        publish_frame(frame_count)
        frame_count += 1
    assert drone.get_status("survey")["frames"] == str(frame_count)
    assert peak_memory_bytes < 2.5e9 < 150 * len(images[0].data)

    # At least half of the possible views are kept, and they span the whole flight.
    def is_path_current():
        status = drone.get_status("survey")
        is_settled = status["messages queued"] == "0" and paths
        return is_settled and len(paths[-1].poses) == int(status["views"])

    ros_graph.wait_until(is_path_current)
    distances_m = [pose.pose.position.x - flight.views[0].position[0] for pose in paths[-1].poses]
    assert len(distances_m) >= 5
    assert distances_m[0] == pytest.approx(0)
    assert distances_m[-1] > 26.9  # The last distinct image begins at 27 m.
    message = ros_graph.call_service("onboard/finish").message
    assert count_accounted_images(message) == frame_count


@pytest.mark.parametrize("reliability", ["best effort", "reliable"])
def test_subscription_bounds_and_counts_unread_flood(ros_graph, reliability):
    from rclpy.qos import qos_profile_sensor_data
    from sensor_msgs.msg import Image

    from deep_forest_core.nodes.base import ForestNode
    from deep_forest_infer.nodes.adapters.adaptive_subscription import AdaptiveQosSubscription

    qos = qos_profile_sensor_data if reliability == "best effort" else 5
    publisher = ros_graph.node.create_publisher(Image, "image", qos)
    node = ForestNode("reader")
    received_images = []
    loss_counts = []
    loss_counter = MessageLossCounter(loss_counts.append, max_queue_bytes=4000)
    subscription = AdaptiveQosSubscription(
        node,
        Topic(publisher.topic_name, MessageType.IMAGE),
        received_images.append,
        loss_counter=loss_counter,
    )

    def publish_images(count):
        for _ in range(count):
            publisher.publish(Image(data=bytes(1000)))

    def spin_until(condition):
        node.spin_until(condition, "the subscription", timeout_s=30)

    def has_queue_depth(depth):
        return any(entry.qos_profile.depth == depth for entry in node.subscriptions)

    spin_until(lambda: subscription.is_reliable == (reliability == "reliable"))
    spin_until(publisher.get_subscription_count)
    publish_images(4)
    spin_until(lambda: has_queue_depth(4) and publisher.get_subscription_count())
    publish_images(50)
    spin_until(lambda: len(received_images) + sum(loss_counts) >= 54)
    assert (len(received_images), sum(loss_counts)) == (4 + 4, 46)
    subscription.close()
    node.destroy_node()


def test_subscription_is_not_recreated_when_best_effort_publisher_exits(ros_graph):
    from rclpy.qos import qos_profile_sensor_data
    from sensor_msgs.msg import Image

    from deep_forest_core.nodes.base import ForestNode
    from deep_forest_infer.nodes.adapters.adaptive_subscription import AdaptiveQosSubscription

    publisher = ros_graph.node.create_publisher(Image, "image", qos_profile_sensor_data)
    topic = Topic(publisher.topic_name, MessageType.IMAGE)
    node = ForestNode("reader")
    subscription = AdaptiveQosSubscription(node, topic, print)
    node.spin_until(lambda: not subscription.is_reliable, timeout_s=30)
    expected_subscriptions = list(node.subscriptions)
    ros_graph.node.destroy_publisher(publisher)
    node.spin_until(lambda: not node.count_publishers(topic.name), timeout_s=30)
    end_time = time.monotonic() + 1.2  # Longer than two QoS polls.
    node.spin_until(lambda: time.monotonic() > end_time)
    assert list(node.subscriptions) == expected_subscriptions
    subscription.close()
    node.destroy_node()


def test_finish_fails_on_full_disk_and_succeeds_on_retry(ros_graph, drone, flight):
    node_pid = ros_graph.processes["onboard"].pid
    output_directory = ros_graph.directory / "out"
    resource.prlimit(node_pid, resource.RLIMIT_FSIZE, (300_000, resource.RLIM_INFINITY))
    drone.publish_burst(flight)
    drone.wait_for_status("survey", "level", DIAGNOSTIC_ERROR)
    assert "views are no longer saved" in drone.get_status("survey")["message"]
    reply = ros_graph.call_service("onboard/finish")
    assert not reply.success
    assert "File too large" in reply.message
    ros_graph.wait_until(lambda: drone.clouds)
    assert not list(output_directory.glob("*.nc"))

    resource.prlimit(node_pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    assert ros_graph.call_service("onboard/finish").message.startswith("25 views")
    assert [path.name for path in output_directory.iterdir()] == ["volume.nc"]
    assert "Traceback" not in ros_graph.read_log("onboard")


@pytest.mark.parametrize("phase", ["flying", "finishing"])
def test_sigint_retains_journal(ros_graph, drone, flight, phase):
    from std_srvs.srv import Trigger

    drone.publish_burst(flight)
    drone.wait_for_status("survey", "views", "25")
    if phase == "finishing":
        client = ros_graph.node.create_client(Trigger, "onboard/finish")
        ros_graph.wait_until(client.service_is_ready)
        client.call_async(Trigger.Request())
        ros_graph.wait_until(lambda: "Finishing" in ros_graph.read_log("onboard"))
    ros_graph.processes["onboard"].send_signal(signal.SIGINT)
    assert ros_graph.wait_for_exit_codes(["onboard"]) == [0]
    ros_graph.assert_clean_exit()
    [bag_path] = (ros_graph.directory / "out").iterdir()
    assert f"deep-forest infer {bag_path}" in ros_graph.read_log("onboard")
    assert_flights_equal(read_flight(bag_path), flight)


def test_survey_is_resumed_after_sigkill(ros_graph, drone, flight, volume):
    drone.publish_burst(flight.views[:15])
    drone.wait_for_status("survey", "views", "15")
    ros_graph.processes["onboard"].kill()
    ros_graph.wait_for_exit_codes(["onboard"])
    ros_graph.start_node("onboard", output="out", report=False)
    drone.wait_for_status("survey", "frames", "0")
    assert drone.get_status("survey")["views"] == "15"
    # DDS lists the killed node's subscriptions until their lease expires.
    ros_graph.wait_until(lambda: drone.publishers["image"].get_subscription_count() == 1)
    for stamp_s, view in enumerate(flight.views[15:], 16):
        drone.publish_view(view, stamp_s)
    drone.wait_for_status("survey", "views", "25")
    assert ros_graph.call_service("onboard/finish").message.startswith("25 views")
    [volume_path] = (ros_graph.directory / "out").iterdir()
    assert compute_iou(Volume.load(volume_path).occupancy > 0.5, volume.occupancy > 0.5) > 0.998
