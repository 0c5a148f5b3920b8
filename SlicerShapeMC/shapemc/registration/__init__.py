"""Registration of one surface to another by an invertible deformation of space.

Read the modules in this order: `surface_samples` (the two sides of a registration), `matching` (closest points),
`affine` (the initial alignment), `bspline` (the deformable registration), `bspline_solver` (one of its steps),
`thin_parts` (its check for intersecting triangles) and `atlas` (the mean of a cohort).
"""
