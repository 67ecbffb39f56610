"""Flights stored as directories: reconstructions, pose files and geotagged photos."""
