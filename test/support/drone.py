"""A camera and an autopilot that publish from the test node of a `RosGraph`."""

import copy


class FakeDrone:
    """Publishes `image`, `camera_info` and `pose`, and collects what the nodes publish in return.

    Args:
        graph: The `RosGraph`.
        qos_by_topic: The QoS of each topic that is not reliable and keep-all.
        wait: Wait until every topic has a subscriber.
    """

    def __init__(self, graph, qos_by_topic=None, *, wait=True):
        from diagnostic_msgs.msg import DiagnosticArray
        from geometry_msgs.msg import PoseStamped
        from rclpy.qos import DurabilityPolicy, QoSProfile
        from sensor_msgs.msg import CameraInfo, Image, PointCloud2

        from deep_forest_core.nodes.base import LATCHED_QOS, LOSSLESS_QOS
        from deep_forest_core.nodes.conversions import ROS_ENCODER

        self.graph = graph
        self.encoder = ROS_ENCODER
        message_types = {"image": Image, "camera_info": CameraInfo, "pose": PoseStamped}
        self.publishers = {
            topic: graph.node.create_publisher(
                message_type, topic, copy.copy((qos_by_topic or {}).get(topic, LOSSLESS_QOS))
            )
            for topic, message_type in message_types.items()
        }
        # The queue is deep enough that a cloud cannot be overwritten by the one that replaces it.
        cloud_qos = QoSProfile(depth=10, durability=DurabilityPolicy.TRANSIENT_LOCAL)
        self.clouds = graph.collect_messages(PointCloud2, "occupancy/points", cloud_qos)
        self.focal_planes = graph.collect_messages(Image, "focal_plane", LATCHED_QOS)
        self._diagnostics = graph.collect_messages(DiagnosticArray, "/diagnostics", 10)
        if wait:
            self.wait_for_subscribers()

    def wait_for_subscribers(self):
        """Wait until every topic has a subscriber, and fail at once if a node has exited."""

        def is_connected():
            assert all(process.poll() is None for process in self.graph.processes.values())
            return all(publisher.get_subscription_count() for publisher in self.publishers.values())

        self.graph.wait_until(is_connected)

    def wait_for_best_effort(self, *topics):
        """Wait until `onboard` has subscribed with best effort, and the publishers have matched."""
        for topic in topics:
            self.wait_for_status("topics", f"{self.graph.namespace}/{topic} QoS", "best effort")
        self.wait_for_subscribers()

    def publish_nir(self, images):
        """Publish NIR images with the stamps that `publish_burst` uses."""
        image_publisher = self.publishers["image"]
        publisher = self.graph.node.create_publisher(
            image_publisher.msg_type, "nir", image_publisher.qos_profile
        )
        self.graph.wait_until(publisher.get_subscription_count)
        for stamp_s, image in enumerate(images, 1):
            header = self.encoder.encode_header(stamp_s, "map")
            publisher.publish(self.encoder.encode_image(image, header))

    def publish_burst(self, views, pose_count=None):
        """Publish the first `pose_count` poses in reverse order, and then all images in order."""
        stamped_views = list(enumerate(views, 1))
        for stamp_s, view in reversed(stamped_views[:pose_count]):
            self.publish_pose(view.pose, stamp_s)
        for stamp_s, view in stamped_views:
            header = self.encoder.encode_header(stamp_s, "map")
            self.publishers["image"].publish(self.encoder.encode_image(view.image, header))
            self.publishers["camera_info"].publish(
                self.encoder.encode_camera_info(view.camera, header)
            )

    def publish_pose(self, pose, stamp_s):
        """Publish a camera-to-world pose in the frame `map`."""
        header = self.encoder.encode_header(stamp_s, "map")
        self.publishers["pose"].publish(self.encoder.encode_pose(pose, header))

    def publish_view(self, view, stamp_s, *, with_pose=True, with_info=True, corrupt_image=None):
        """Publish one view. `corrupt_image` can modify the image message before it is sent."""
        header = self.encoder.encode_header(stamp_s, "camera")
        if with_pose:
            self.publish_pose(view.pose, stamp_s)
        if with_info:
            self.publishers["camera_info"].publish(
                self.encoder.encode_camera_info(view.camera, header)
            )
        image = self.encoder.encode_image(view.image, header)
        if corrupt_image:
            corrupt_image(image)
        self.publishers["image"].publish(image)

    def get_status(self, status_name):
        """Return the values, `message` and `level` of the latest such status of `onboard`."""
        full_name = f"{self.graph.namespace[1:]}/onboard: {status_name}"
        for array in reversed(self._diagnostics):
            for status in array.status:
                if status.name == full_name:
                    values = {pair.key: pair.value for pair in status.values}
                    return values | {"message": status.message, "level": ord(status.level)}
        return {}

    def wait_for_status(self, status_name, key, expected):
        """Wait until a value of a diagnostic status equals `expected`."""
        self.graph.wait_until(lambda: self.get_status(status_name).get(key) == expected)
