"""Mapping of a survey while it is flown. This package does not depend on ROS."""
