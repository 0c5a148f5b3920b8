"""Meshes, deformations, alignment, the sphere map and partitions."""
