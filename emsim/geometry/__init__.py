"""Shapes and voxel volumes. Lengths are in millimetres."""
