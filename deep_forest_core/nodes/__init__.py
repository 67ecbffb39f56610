"""ROS 2 infrastructure that the simulation nodes and the inference nodes share."""
