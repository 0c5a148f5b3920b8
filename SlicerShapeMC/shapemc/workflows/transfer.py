"""Placing landmarks once, and finding them on every case of a build."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from shapemc.analysis.landmark_transfer import interpolation_weights
from shapemc.arrays import Floats, lengths
from shapemc.cases.build_folder import is_build_folder, locked_output, read_build
from shapemc.errors import InputError, error_context
from shapemc.geometry.affine import Space
from shapemc.geometry.closest_points import kd_tree, signed_distances
from shapemc.geometry.mesh import Mesh
from shapemc.io.files import FilePath, expand_home
from shapemc.io.markups import write_markups
from shapemc.io.points import pad_to_3d, read_point_names, read_points
from shapemc.io.tables import write_table
from shapemc.models.cohort import Cohort
from shapemc.models.domain import Domain
from shapemc.parallel import one_blas_thread

# A landmark that lies further outside the shape than this share of its radius (14 mm for a lung) was not placed on it.
MAX_DISTANCE_OUTSIDE = 0.15

# The table has a distance for every pair of landmarks, so more of them would exceed a spreadsheet's 16,384 columns.
MAX_LANDMARKS = 150


@dataclass(frozen=True, eq=False, repr=False)
class TransferredLandmarks:
    """The same landmarks on every case of a build.

    Attributes:
        cases: the N names of the cases.
        names: the n names of the landmarks.
        positions: (N, n, dims) each in its case's own LPS mm. NaN where the case's scan does not show the landmark.
        source_files: the file that the landmarks came from, which `save` never overwrites.

    Example:
        >>> landmarks = shapemc.transfer_landmarks("out", shapemc.load("out").mean[:2])
        >>> landmarks
        TransferredLandmarks(2 landmarks on 4 cases)
        >>> landmarks.distances["1 to 2"].shape
        (4,)
    """

    cases: tuple[str, ...]
    names: tuple[str, ...]
    positions: Floats
    source_files: frozenset[Path] = frozenset()

    def __repr__(self) -> str:
        return f"TransferredLandmarks({len(self.names)} landmarks on {len(self.cases)} cases)"

    @property
    def distances(self) -> dict[str, Floats]:
        """The (N,) distance in mm between each pair of landmarks, under a name such as "apex to base"."""
        return {
            f"{self.names[first]} to {self.names[second]}": lengths(
                self.positions[:, first] - self.positions[:, second]
            )
            for first, second in combinations(range(len(self.names)), 2)
        }

    @property
    def notes(self) -> list[str]:
        """A sentence for each case whose scan does not show all the landmarks."""
        notes = []
        for case, positions in zip(self.cases, self.positions, strict=True):
            missing = [name for name, position in zip(self.names, positions, strict=True) if np.isnan(position).any()]
            if missing:
                notes.append(f"{case} was not observed at {', '.join(missing)}, so those cells are empty.")
        return notes

    def table(self) -> list[dict[str, Any]]:
        """Return a row for each case, with the coordinates of its landmarks and the distances between them."""
        axes = "lps" if self.positions.shape[2] == 3 else "xy"
        columns = {
            f"{name}_{axis}": self.positions[:, landmark, dimension]
            for landmark, name in enumerate(self.names)
            for dimension, axis in enumerate(axes)
        }
        columns |= {f"{name} (mm)": distances for name, distances in self.distances.items()}
        return [
            {"case": case, **{name: round(float(values[index]), 4) for name, values in columns.items()}}
            for index, case in enumerate(self.cases)
        ]

    def save(self, folder: FilePath) -> Path:
        """Write `landmarks.csv` and a Slicer point list `<case>.mrk.json` for each case, and return their folder.

        If `folder` is a build's, they go into its subfolder `landmarks`. A file that is in the way and that was not
        written in this way is moved to the subfolder `kept`.
        """
        folder = expand_home(folder)
        with locked_output(folder / "landmarks" if is_build_folder(folder) else folder) as output:
            write_table(output.drafts / "landmarks.csv", self.table())
            for case, positions in zip(self.cases, self.positions, strict=True):
                write_markups(pad_to_3d(positions), output.drafts / f"{case}.mrk.json", self.names)
            output.publish(set(self.source_files), "landmarks")
        return output.folder


@one_blas_thread()
def transfer_landmarks(
    cases: Any, landmarks: Any, *, on: str | Mesh | None = None, names: Sequence[str] = (), space: Space | None = None
) -> TransferredLandmarks:
    """Carry landmarks from the mean shape, or from one case, to every case of a build.

    Args:
        cases: a build of shapes, its folder, or a `Cohort`.
        landmarks: a point file, such as a Slicer point list, or an (n, dims) array. They may lie on the surface or
            inside it.
        on: the shape on which they were placed: the name of a case, or a `Mesh` with the model's points.
            By default it is the mean of the build's model, which `shapemc.export` writes.
        names: the names of the landmarks. By default they are those in the file, or else numbers.
        space: "LPS" or "RAS", for points that do not state their coordinate system.

    Returns:
        The landmarks of every case. Their `save` method writes a table, and a point list for each case.

    Example:
        >>> mean = shapemc.load("out").mean
        >>> apex = mean[mean[:, 2].argmax()]
        >>> shapemc.transfer_landmarks("out", [apex], names=["apex"]).positions.shape
        (4, 1, 3)
    """
    cohort, mean = (cases, None) if isinstance(cases, Cohort) else _read_shapes(cases)
    dims = cohort.shapes.shape[2]
    if not cohort.domain.holds_coordinates(dims):
        raise InputError("These cases hold motion, and no shapes. Give a build of shapes.")
    source, source_name = _source_shape(cohort, mean, on)
    points = read_points(landmarks, space)[:, :dims]
    point_names = _names(names or read_point_names(landmarks), len(points))
    with error_context(landmarks):
        _check_landmarks(points, point_names, source, cohort.domain, source_name)

    is_known = np.isfinite(source).all(axis=1)
    source = source[is_known]
    weights = interpolation_weights(source, points)
    positions = np.stack([_interpolate(weights, shape[is_known], source, points) for shape in cohort.shapes])
    nearest_points = kd_tree(source).query(points)[1]
    positions[~cohort.observed[:, is_known][:, nearest_points]] = np.nan
    source_files = [expand_home(landmarks)] if isinstance(landmarks, str | PathLike) else []
    return TransferredLandmarks(cohort.names, point_names, positions, frozenset(source_files))


def _read_shapes(build: Any) -> tuple[Cohort, Floats]:
    """Return a build's cases, each in its own coordinates even if the build mirrored it, and its model's mean."""
    folder = getattr(build, "folder", build)
    if not (isinstance(folder, str | PathLike) and is_build_folder(folder)):
        raise InputError(f"{folder}: Landmarks are carried to the cases of a build. Give the folder of one.")
    stored = read_build(folder, as_learned=False)
    return stored.cohort, stored.model.mean


def _source_shape(cohort: Cohort, mean: Floats | None, on: str | Mesh | None) -> tuple[Floats, str]:
    """Return the (points, dims) shape on which the landmarks were placed, and its name for messages."""
    _, point_count, dims = cohort.shapes.shape
    if isinstance(on, Mesh):
        if len(on.points) != point_count:
            raise InputError(f"The shape has {len(on.points)} points, but the cases have {point_count}.")
        return on.points[:, :dims], "the shape"
    if on is None and mean is not None:
        return mean, "the mean shape"
    if on not in cohort.names:
        raise InputError(f"There is no case named {on!r}. Give `on` the name of a case, such as {cohort.names[0]}.")
    return cohort.shapes[cohort.names.index(on)], str(on)


def _names(given_names: Sequence[str], count: int) -> tuple[str, ...]:
    """Return `count` different names. A landmark whose name is empty or repeated gets its number."""
    if given_names and len(given_names) != count:
        raise InputError(f"There are {count} landmarks, but {len(given_names)} names. Give one name for each.")
    names = []
    for number, name in enumerate(given_names or [""] * count, 1):
        is_distinct = name and given_names.count(name) == 1
        names.append(name if is_distinct else f"{name} {number}".strip())
    return tuple(names)


def _interpolate(weights: Floats, shape: Floats, source: Floats, points: Floats) -> Floats:
    """Return the landmarks on one case. A case that lacks some points gets its own spline through the others."""
    is_placed = np.isfinite(shape).all(axis=1)
    if is_placed.all():
        return weights @ shape
    return interpolation_weights(source[is_placed], points) @ shape[is_placed]


def _check_landmarks(points: Floats, names: Sequence[str], source: Floats, domain: Domain, source_name: str) -> None:
    if len(points) > MAX_LANDMARKS:
        raise InputError(f"There are {len(points)} landmarks, and the limit is {MAX_LANDMARKS}. Give fewer at a time.")
    if points.shape[1] != source.shape[1]:
        raise InputError(f"The landmarks are in {points.shape[1]}D, but the shapes are in {source.shape[1]}D.")
    if np.isnan(points).any():
        unplaced = int(np.isnan(points).any(axis=1).argmax())
        raise InputError(f"The landmark {names[unplaced]} is not placed. Place it, or remove it.")

    radius = np.sqrt(np.nanvar(source, axis=0).sum())
    distances = kd_tree(source[np.isfinite(source).all(axis=1)]).query(points)[0]
    limit = radius  # without a surface, the points may be sparse
    if domain.faces is not None and source.shape[1] == 3:
        mesh = Mesh(source, domain.faces)
        outward_mesh = mesh if mesh.volume > 0 else mesh.reversed()
        distances = np.where(distances > radius, distances, signed_distances(outward_mesh, points))
        limit = MAX_DISTANCE_OUTSIDE * radius
    if distances.max() > limit:
        raise InputError(
            f"The landmark {names[int(distances.argmax())]} lies {distances.max():.3g} mm outside {source_name}. "
            "Name the case that the landmarks were placed on with `on`, and check LPS against RAS."
        )
