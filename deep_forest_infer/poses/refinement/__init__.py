"""Measurement of the pose error from the images, and correction of the poses."""
