"""Lidar scans of real trees: reading, segmentation and leaf-wood classification."""
