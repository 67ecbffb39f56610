"""Simulated scenes on disk: images, labels and the split of their seeds."""
