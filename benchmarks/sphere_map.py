"""The sphere map of the lung and hippocampus atlases: flipped faces, the areas of Leopardi's cells, and time."""

from functools import partial

import numpy as np
import pyvista as pv

import shapemc
from common import DATA, seconds
from shapemc.geometry.mesh import Mesh
from shapemc.geometry.partition import randomly_rotated_cells
from shapemc.geometry.sphere_map import sphere_map

# The labels of the right lung, and of the whole hippocampus, in each folder of the data.
LABELS = {"lidc_lobe_masks": [4, 5, 6, 516, 517, 518], "hippocampus_masks": [1, 2]}
CELL_COUNT = 10
ROTATION_COUNT = 100
FINE_POINT_COUNTS = (10_000, 50_000)


def main() -> None:
    print(f"Targets at 2,000 points: none flipped, cells within 7% over {ROTATION_COUNT} rotations, 0.5 s")
    atlases = {folder: build_atlas(folder) for folder in LABELS}
    for folder, mesh in atlases.items():
        print_row(folder, mesh)
    for point_count in FINE_POINT_COUNTS:
        print_row("lung, remeshed", refine(atlases["lidc_lobe_masks"], point_count))


def build_atlas(folder: str) -> Mesh:
    """Return the atlas of the label maps in one folder of the data."""
    paths = sorted(path for path in (DATA / folder).iterdir() if path.name.endswith((".nii.gz", ".nrrd")))
    domain = shapemc.correspond(paths, labels=LABELS[folder]).domain
    assert domain.atlas is not None and domain.faces is not None
    return Mesh(domain.atlas, domain.faces)


def refine(mesh: Mesh, point_count: int) -> Mesh:
    """Return the surface with about `point_count` points, by VTK's subdivision and decimation."""
    subdivided = pv.PolyData.from_regular_faces(mesh.points, mesh.faces).subdivide(3, "loop")
    decimated = subdivided.decimate(1 - point_count / subdivided.n_points)
    return Mesh(np.array(decimated.points), decimated.regular_faces)


def print_row(name: str, mesh: Mesh) -> None:
    """Map one mesh onto the sphere and print the measures of that map."""
    points = sphere_map(mesh)
    flipped_count = np.count_nonzero(np.linalg.det(points[mesh.faces]) <= 0)
    worst_error = 0.0
    for seed in range(ROTATION_COUNT):
        cells = randomly_rotated_cells(points, CELL_COUNT, seed)
        cell_areas = np.bincount(cells, mesh.point_areas, CELL_COUNT)
        worst_error = max(worst_error, np.abs(CELL_COUNT * cell_areas / mesh.area - 1).max())
    time = seconds(partial(sphere_map, mesh))
    measures = f"{flipped_count} flipped  worst cell off by {worst_error:5.1%}  {time:.2f} s"
    print(f"{name:18} {len(points):6} points  {measures}")


if __name__ == "__main__":
    main()
