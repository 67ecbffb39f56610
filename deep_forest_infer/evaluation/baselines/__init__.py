"""The baselines of the thesis. Each produces points, which are voxelized and dilated."""
