"""The default depth estimator: a coarse-to-fine plane sweep with voting on learned features.

A leaf under the canopy is visible in only a few views. So each neighbour whose patch matches votes
for a plane, and a neighbour that does not match, such as an occluded one, adds no penalty.
"""
