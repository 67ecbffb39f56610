"""The ROS 2 executables for inference. Each is a thin adapter around the mapping pipeline."""
