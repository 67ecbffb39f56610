"""The Gazebo renderer: a headless `gz sim` server, controlled over gz-transport."""
