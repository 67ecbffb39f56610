"""Trains the occupancy, feature and NIR networks."""
