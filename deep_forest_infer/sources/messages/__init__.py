"""Conversion between ROS messages and views, shared by bags and live topics."""
