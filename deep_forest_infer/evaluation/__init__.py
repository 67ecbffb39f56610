"""Scores occupancy predictions against simulated ground truth, or against each other."""
