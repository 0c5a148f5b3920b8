"""`edit_case`: move control points of a case, and let the rest of its shape follow."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import SimpleITK as sitk
from numpy.typing import ArrayLike

from shapemc.arrays import Floats, lengths
from shapemc.cases.reader import ReadSettings
from shapemc.cases.structures import Labels, StructureNames
from shapemc.errors import InputError, error_context
from shapemc.fitting.editing import Editor
from shapemc.geometry.affine import Space
from shapemc.geometry.grid import Grid
from shapemc.geometry.mesh import Mesh
from shapemc.io.dicom_source import series_of, with_series
from shapemc.io.files import FilePath, file_ending
from shapemc.io.images import WRITTEN_LABELS
from shapemc.io.models import load_shape_model
from shapemc.io.points import read_points
from shapemc.io.shapes import save_shape, shape_to_labels
from shapemc.models.domain import Domain
from shapemc.models.model import Model
from shapemc.progress import Progress, no_progress
from shapemc.workflows.fit import read_shape_and_case

if TYPE_CHECKING:
    from shapemc.io.dicom import Series

# How far from the shape a position may lie that selects a control point, in root mean square radii of the shape.
# A position farther away belongs to another case or is in another space. Both were set by trial during development.
MAX_START_DISTANCE = 0.25
MAX_TARGET_DISTANCE = 0.7  # applies if no starts are given, so that each target selects its nearest point


@dataclass(frozen=True, eq=False, repr=False)
class EditedCase:
    """A case after `edit_case`, in its own LPS mm.

    Attributes:
        mesh: the edited shape, on the model's points.
        original: the shape before the edit, on the same points.
        note: sentences for the user if a control point missed its target or the edit left the model, or else empty.
        domain: the model's faces and structures.
        grid: the grid of the input, if that was an image.
        series: the DICOM series of the input, if it has one.
        notes: sentences for the user, such as whether a folder's DICOM contours or its CT were used.

    Example:
        >>> shape = shapemc.fit("out", "lungs.seg.nrrd").detailed
        >>> result = shapemc.edit_case("out", shape, [shape.points[7] + (0, 0, 5)], indices=[7])
        >>> result.save("edited.vtp")
    """

    mesh: Mesh
    original: Mesh
    note: str
    domain: Domain
    grid: Grid | None
    series: "Series | None" = None
    notes: tuple[str, ...] = ()

    def __repr__(self) -> str:
        return f"EditedCase({len(self.mesh.points)} points, moved by up to {self.moved.max():.3g} mm)"

    @property
    def moved(self) -> Floats:
        """(points,) how far each point moved, in mm."""
        return lengths(self.mesh.points - self.original.points)

    @property
    def volume(self) -> float:
        """The volume after the edit in litres, or NaN if the model has no faces."""
        return self.domain.litres(self.mesh.points)

    @property
    def original_volume(self) -> float:
        """The volume before the edit in litres, or NaN if the model has no faces."""
        return self.domain.litres(self.original.points)

    @cached_property
    def labels(self) -> sitk.Image | None:
        """The edited shape as a label map on the input's grid, or None if the input was not an image."""
        if self.grid is None:
            return None
        return with_series(shape_to_labels(self.mesh.points, self.domain, self.grid), self.series)

    def save(self, path: FilePath) -> None:
        """Write the edited shape as a mesh, a point file or a label map, as the ending of `path` says.

        A `.vtp` or `.vtk` file also holds the point array `moved`.
        """
        labels = self.labels if file_ending(path) in WRITTEN_LABELS else None
        save_shape(path, self.mesh, {"moved": self.moved}, labels)


def edit_case(
    model: Model | FilePath,
    source: Any,
    targets: ArrayLike | FilePath,
    *,
    starts: ArrayLike | FilePath | None = None,
    indices: Sequence[int] | None = None,
    reach: float | None = None,
    structure: StructureNames = None,
    labels: Labels = None,
    space: Space | None = None,
    progress: Progress = no_progress,
) -> EditedCase:
    """Move control points of a case to their targets, and let the rest of the shape follow plausibly.

    The case is first brought onto the model's points with `fit`, unless it already has them.

    Args:
        model: a shape model, its file, or the folder of its build.
        source: a shape with the model's points, or any case that `fit` takes.
        targets: (n, dims) where the control points go, in LPS mm, or a point file.
        starts: (n, dims) where the control points are now, or a point file. By default each target moves the point
            of the shape that is nearest to it.
        indices: (n,) the numbers of the model's points that are the control points, in place of `starts`.
        reach: the distance in mm at which a move has faded out. See `Editor`.
        structure: which structure of the case to use, as for `fit`.
        labels: which labels of the case to use, as for `fit`.
        space: "LPS" or "RAS", for meshes and point files that do not state their space.
        progress: a function that is called with (stage, done, total).

    Returns:
        The edited case.

    Example:
        >>> shape = shapemc.fit("out", "lungs.seg.nrrd").detailed
        >>> apex = shape.points[shape.points[:, 2].argmax()]
        >>> result = shapemc.edit_case("out", "lungs.seg.nrrd", [apex + (0, 0, 10)], starts=[apex])
        >>> result.volume > result.original_volume
        True
    """
    if starts is not None and indices is not None:
        raise InputError("Both `starts` and `indices` say which points are the control points. Give only one of them.")
    model = load_shape_model(model)
    dims = model.mean.shape[1]
    target_points = read_points(targets, space)[:, :dims]
    start_points = target_points if starts is None else read_points(starts, space)[:, :dims]
    count = len(start_points if indices is None else indices)
    shapes_match = target_points.shape == start_points.shape == (count, dims)
    if not shapes_match or np.isnan(start_points + target_points).any():
        with error_context(targets):
            raise InputError(f"Give one placed {dims}D target for each of {count} control points.")

    shape, case = read_shape_and_case(model, source, ReadSettings.for_model(model, structure, labels, space), progress)
    editor = Editor(model, shape, reach=reach)
    if indices is None:
        max_distance = MAX_TARGET_DISTANCE if starts is None else MAX_START_DISTANCE
        with error_context(targets if starts is None else starts):
            indices = _nearest_points(editor, start_points, max_distance)
    edit = editor.move(indices, target_points)
    return EditedCase(
        shape.with_points(edit.points),
        original=shape,
        note=edit.note,
        domain=model.domain,
        grid=case.grid,
        series=series_of(case.labels),
        notes=case.notes,
    )


def _nearest_points(editor: Editor, positions: Floats, max_distance: float) -> list[int]:
    """Return the numbers of the points nearest to (n, dims) positions, which must be within `max_distance` radii."""
    indices = [editor.nearest(position) for position in positions]
    distance = lengths(positions - editor.points[indices]).max()
    if distance > max_distance * editor.radius:
        raise InputError(f"A point lies {distance:.3g} mm from the shape. Check its case and `space`.")
    return indices
