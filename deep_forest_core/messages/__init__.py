"""Conversions between arrays and ROS messages that do not require ROS."""
