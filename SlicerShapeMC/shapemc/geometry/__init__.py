"""Meshes, grids, transforms, remeshing, the map onto the sphere, and partitions of a shape."""
