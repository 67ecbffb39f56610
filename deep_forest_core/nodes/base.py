"""The base class of all nodes, and their QoS profiles."""

import math
import time
from collections.abc import Callable
from typing import Any

from rclpy.clock import Clock, ClockType
from rclpy.duration import Duration
from rclpy.executors import SingleThreadedExecutor
from rclpy.node import Node
from rclpy.qos import DurabilityPolicy, HistoryPolicy, QoSProfile

from deep_forest_core.errors import WaitTimeoutError
from deep_forest_core.nodes.interrupts import raise_if_interrupted

LOSSLESS_QOS = QoSProfile(history=HistoryPolicy.KEEP_ALL)
"""For frames, which a bounded queue would drop in a burst."""

LATCHED_QOS = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)
"""For state, of which late subscribers receive the latest message."""

REQUIRED_SUBSCRIBERS_DESCRIPTION = (
    "Nodes that must subscribe before publishing starts: comma-separated NAME or NAME:TOPIC"
)
_SPIN_TIMEOUT_S = 0.1
_ACK_TIMEOUT_S = 60


class ForestNode(Node):
    """A node that spins its own executor while it waits. Start one with `run_node`.

    Attributes:
        node_executor: The executor that runs this node's callbacks.
    """

    def __init__(self, name: str) -> None:
        # Not super(), because a subclass may also inherit from rclpy's lifecycle mixin.
        Node.__init__(self, name)
        self.node_executor = SingleThreadedExecutor()
        self.node_executor.add_node(self)

    def run_until_done(self) -> None:
        """Do all of the node's work. The process exits when this method returns."""
        raise NotImplementedError

    def check_health(self) -> None:
        """Raise an error if the node cannot continue. `spin_until` calls this repeatedly."""

    def create_steady_timer(self, period_s: float, callback: Callable[[], None]) -> Any:
        """Create a timer that also fires while simulated time is paused."""
        return self.create_timer(period_s, callback, clock=Clock(clock_type=ClockType.STEADY_TIME))

    def spin_until(
        self, condition: Callable[[], object], description: str = "", timeout_s: float = math.inf
    ) -> None:
        """Run callbacks until `condition` returns a true value.

        Args:
            condition: The predicate to poll.
            description: What is awaited, for the error message.
            timeout_s: The maximum duration of the wait.

        Raises:
            WaitTimeoutError: `timeout_s` has elapsed.
        """
        deadline = time.monotonic() + timeout_s
        while not condition():
            raise_if_interrupted()
            self.check_health()
            if time.monotonic() > deadline:
                raise WaitTimeoutError(f"timed out after {timeout_s:g} s waiting for {description}")
            self.node_executor.spin_once(timeout_sec=_SPIN_TIMEOUT_S)

    def wait_for_subscribers(
        self, publisher: Any, required_subscribers: str, timeout_s: float
    ) -> None:
        """Wait until the required nodes are connected to `publisher`, so that they miss nothing.

        Args:
            publisher: A publisher of this node.
            required_subscribers: Comma-separated entries. `NAME` requires that node on every
                topic, and `NAME:TOPIC` requires it only on that topic.
            timeout_s: The maximum duration of the wait.

        Raises:
            WaitTimeoutError: `timeout_s` has elapsed.
        """
        entries = (entry.partition(":") for entry in required_subscribers.replace(",", " ").split())
        node_names = {name for name, _, topic in entries if topic in ("", publisher.topic)}

        def are_all_connected() -> bool:
            subscriptions = self.get_subscriptions_info_by_topic(publisher.topic_name)
            discovered_names = {subscription.node_name for subscription in subscriptions}
            matched_count = publisher.get_subscription_count()
            return bool(matched_count >= len(node_names) and node_names <= discovered_names)

        description = f"{' and '.join(sorted(node_names))} to subscribe to {publisher.topic_name}"
        self.spin_until(are_all_connected, description, timeout_s)

    def wait_for_acks(self, *publishers: Any) -> None:
        """Wait until subscribers have acknowledged all messages, which are lost at exit."""
        for publisher in publishers:
            if not publisher.wait_for_all_acked(Duration(seconds=_ACK_TIMEOUT_S)):
                self.get_logger().warning(
                    f"A subscriber of {publisher.topic_name} did not acknowledge all messages "
                    f"within {_ACK_TIMEOUT_S} s."
                )
