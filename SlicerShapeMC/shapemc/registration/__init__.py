"""Registration of one surface to another, by an invertible deformation of space."""
