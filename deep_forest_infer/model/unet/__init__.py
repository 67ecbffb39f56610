"""The default model: plane-sweep depth maps, ray counts for each voxel, and two 3D U-Nets."""
