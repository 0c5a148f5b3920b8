"""A cohort: cases whose points are in correspondence, ready to learn a model from."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

import numpy as np

from shapemc.arrays import Bools, Floats
from shapemc.errors import InputError
from shapemc.geometry.affine import MIRROR
from shapemc.geometry.deformation import PointMap
from shapemc.models.domain import Domain


@dataclass(frozen=True, eq=False, repr=False)
class Cohort:
    """Cases in correspondence: point i marks the same anatomy in every case.

    `correspond` returns a cohort, and `learn` and `evaluate` take one.

    Args:
        names: the names of the N cases.
        shapes: (N, points, dims), each in the LPS mm of its own case. A case of the other side that `mirror`
            admitted is reflected. In a motion cohort they are displacements.
        observed: (N, points), false where a point lies on or beyond the border of the scan, was not placed, or lies on
            a fault of an automatic segmentation. A model does not learn from such a point, unless no case observed it.
        domain: the faces, structures and atlas that the shapes share.
        deformations: for each case, the map from the atlas to it, in its own coordinates even if it was reflected.
            It is empty if the user gave the correspondence.
        healthy_statistics: for each structure, how large the statistic of `correct` was in left-out cases. `learn`
            passes these on to the model, and `correct` derives its thresholds from them.

    Example:
        >>> model = shapemc.load("out")
        >>> observed = np.ones((2, len(model.mean)), bool)
        >>> cohort = shapemc.Cohort(("first", "second"), model.sample(2), observed, model.domain)
        >>> cohort
        Cohort(2 cases, 300 points, 3 values each)
        >>> cohort.save("shapes")
        >>> mesh = shapemc.read_mesh("shapes/first.vtp")
    """

    names: tuple[str, ...]
    shapes: Floats
    observed: Bools
    domain: Domain
    deformations: Sequence[PointMap] = ()
    healthy_statistics: Sequence[Sequence[float]] = ()

    def __repr__(self) -> str:
        return f"Cohort({len(self)} cases, {self.shapes.shape[1]} points, {self.shapes.shape[2]} values each)"

    def __len__(self) -> int:
        return len(self.names)

    @property
    def samples(self) -> Floats:
        """(N, points, dims) the shapes, with NaN for every point that was not observed."""
        return np.where(self.observed[..., None], self.shapes, np.nan)

    def save(self, folder: str | PathLike[str], *, mirrored: Collection[str] = ()) -> None:
        """Write each case to `folder/NAME.vtp` in LPS mm, as a build writes its `shapes` or `vectors` folder.

        Each file has the point array `observed`, and `structure` if there are several structures. The file of a field
        holds the field's positions, with its values in the array `displacement` for motion and `values` otherwise.

        Args:
            folder: where to write. It is created if needed, and files of the same names are replaced.
            mirrored: the names of shapes that were mirrored to match the others. They are written mirrored back.
        """
        from shapemc.io.files import expand_home
        from shapemc.io.shapes import save_shape, shape_to_mesh, structure_numbers

        self._check_file_names()
        holds_coordinates = self.domain.holds_coordinates(self.shapes.shape[2])
        if self.domain.sites(self.shapes[0]).shape[1] > 3:
            raise InputError("A mesh file holds points of at most three dimensions. Save cohort.shapes with NumPy.")

        for name, values, observed in zip(self.names, self.shapes, self.observed, strict=True):
            mesh = shape_to_mesh(self.domain.sites(values), self.domain)
            if holds_coordinates:
                point_data = {"observed": observed, **structure_numbers(self.domain)}
                if name in mirrored:
                    mesh = mesh.with_points(MIRROR(mesh.points)).reversed()
            else:
                array_name = "displacement" if self.domain.kind == "motion" else "values"
                point_data = {array_name: values, "observed": observed}
            save_shape(expand_home(folder) / f"{name}.vtp", mesh, point_data)

    def _check_file_names(self) -> None:
        """Raise `InputError` unless each case gets a file of its own inside the folder, on every file system."""
        used_names = set()
        for name in self.names:
            if Path(name).name != name:
                raise InputError(f"The case name {name!r} is a path and cannot name a file. Rename the case.")
            if name.casefold() in used_names:
                raise InputError(f"Two cases are named {name!r}, so one file would replace the other. Rename one.")
            used_names.add(name.casefold())
