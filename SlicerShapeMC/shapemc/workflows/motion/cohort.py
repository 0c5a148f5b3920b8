"""Every case's field as vectors at the same points inside the atlas's lungs."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from numbers import Real

import numpy as np

from shapemc.arrays import Bools, Floats
from shapemc.errors import InputError
from shapemc.geometry.field import DisplacementField
from shapemc.geometry.grid import Grid
from shapemc.imaging.masks import Mask
from shapemc.imaging.motion.frame import Frame
from shapemc.models.cohort import Cohort
from shapemc.models.domain import Domain
from shapemc.workflows.correspondence import Registration
from shapemc.workflows.runner import Runner

SPACING = 8.0  # mm


def checked_spacing(spacing: float) -> None:
    if not (isinstance(spacing, Real) and 2 <= spacing <= 30):
        raise InputError(f"spacing must be from 2 to 30 mm, not {spacing!r}.")


def motion_cohort(shapes: Cohort, fields: Sequence[DisplacementField], spacing: float, runner: Runner) -> Cohort:
    """From the lungs at inhale, registered to their atlas, and each case's field in its own space."""
    domain = _interior(shapes.domain, spacing)
    jobs = [
        (move, field) for move, field in zip(shapes.deformations, fields, strict=True) if isinstance(move, Registration)
    ]
    assert domain.positions is not None
    vectors, observed = zip(
        *runner.map("Carrying to the atlas", partial(_carried, domain.positions), jobs), strict=True
    )
    return Cohort(shapes.names, np.stack(vectors), np.stack(observed), domain)


def _interior(surfaces: Domain, spacing: float) -> Domain:
    """The nodes of one grid that lie inside each structure of the atlas."""
    assert surfaces.atlas is not None
    grid, meshes = Grid.around(surfaces.atlas, spacing, spacing), surfaces.meshes(surfaces.atlas)
    owners = np.zeros(grid.shape, int)
    for number, mesh in enumerate(meshes, 1):
        owners[Mask.of_mesh(mesh, grid).inside] = number
    inside = [grid.points()[owners == number + 1] for number in range(len(meshes))]
    if min(map(len, inside)) < 30:
        raise InputError(f"A structure holds too few vectors at a spacing of {spacing:g} mm. Choose a finer spacing.")
    stops = np.cumsum(list(map(len, inside))).tolist()
    runs = zip(surfaces.structures, [0, *stops], stops, strict=False)
    return Domain(
        positions=np.vstack(inside),
        structures=tuple(replace(structure, start=start, stop=stop) for structure, start, stop in runs),
        hull=surfaces.atlas,
        hull_faces=surfaces.faces,
        hull_parts=np.repeat(np.arange(len(meshes)), [len(mesh.points) for mesh in meshes]),
    )


def _carried(positions: Floats, job: tuple[Registration, DisplacementField]) -> tuple[Floats, Bools]:
    """The (n, 3) vectors at the atlas's positions, and which the scan shows."""
    registration, field = job
    frame = Frame.of(registration.deformation(), registration.atlas.mesh.points)
    places, vectors = frame.to_case(positions), frame.vectors(field, positions)
    scan = next((lung.scan for lung in registration.case.outlines() if lung.scan is not None), None)
    return vectors, np.ones(len(places), bool) if scan is None else scan.depths(places).min(axis=(1, 2)) >= 0
