"""The Gazebo simulator as four cooperating ROS 2 nodes."""
