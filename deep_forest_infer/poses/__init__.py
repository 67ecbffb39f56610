"""Camera poses from autopilot and gimbal messages, and their refinement against the images."""
