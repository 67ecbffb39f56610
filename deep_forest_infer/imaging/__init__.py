"""Geometric resampling of views."""
