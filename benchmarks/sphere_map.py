"""The sphere map of the lung and hippocampus atlases: flips, the balance of Leopardi's cells, and time."""

from functools import partial

import numpy as np
import pyvista as pv

import shapemc
from common import DATA, seconds
from shapemc.geometry.mesh import Mesh
from shapemc.geometry.partition import randomly_rotated_cells
from shapemc.geometry.sphere_map import sphere_map

LABELS = {"lidc_lobe_masks": [4, 5, 6, 516, 517, 518], "hippocampus_masks": [1, 2]}


def atlas(folder: str) -> Mesh:
    paths = sorted(path for path in (DATA / folder).iterdir() if path.name.endswith((".nii.gz", ".nrrd")))
    domain = shapemc.correspond(paths, labels=LABELS[folder]).domain
    assert domain.atlas is not None and domain.faces is not None
    return Mesh(domain.atlas, domain.faces)


def remeshed(mesh: Mesh, points: int) -> Mesh:
    fine = pv.PolyData.from_regular_faces(mesh.points, mesh.faces).subdivide(3, "loop")
    surface = fine.decimate(1 - points / fine.n_points)
    return Mesh(np.array(surface.points), surface.regular_faces)


def report(name: str, mesh: Mesh) -> None:
    points = sphere_map(mesh)
    flips = np.count_nonzero(np.linalg.det(points[mesh.faces]) <= 0)
    areas = np.array([np.bincount(randomly_rotated_cells(points, 10, seed), mesh.point_areas, 10) for seed in range(100)])
    worst, time = np.abs(10 * areas / mesh.area - 1).max(), seconds(partial(sphere_map, mesh))
    print(f"{name:18} {len(points):6} points  {flips} flipped  worst cell off by {worst:5.1%}  {time:.2f} s")


if __name__ == "__main__":
    print("Targets at 2,000 points: none flipped, cells within 7% over 100 rotations, 0.5 s")
    atlases = {folder: atlas(folder) for folder in LABELS}
    for folder, mesh in atlases.items():
        report(folder, mesh)
    for count in (10_000, 50_000):
        report("lung, remeshed", remeshed(atlases["lidc_lobe_masks"], count))
