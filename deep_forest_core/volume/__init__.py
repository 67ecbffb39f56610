"""Occupancy volumes, and operations on values that lie on a grid."""
