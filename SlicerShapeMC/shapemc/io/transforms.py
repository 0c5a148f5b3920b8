"""Deformations as ITK transforms and displacement fields, which Slicer and SimpleITK read.

Whatever is read here moves points as ITK's `TransformPoint` does, in LPS mm.
"""

import re
from contextlib import nullcontext
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, Literal

import numpy as np
import SimpleITK as sitk

from shapemc.arrays import Floats
from shapemc.errors import InputError, error_context
from shapemc.geometry.deformation import AtlasToCase, BSplineStep, PointMap
from shapemc.geometry.field import DisplacementField
from shapemc.imaging.images import grid_of, image_from_array
from shapemc.io.files import (
    FilePath,
    atomic_write,
    checked_ending,
    existing_path,
    file_ending,
    incomplete_write_error,
    wrong_type_error,
)
from shapemc.io.images import IMAGE_FORMATS, is_image, read_image, write_image
from shapemc.io.itk import NRRD_FORMATS, Header, itk_reading, itk_writing, temporary_copy

TRANSFORM_FORMATS = (".h5", ".tfm", ".txt", ".mat")
TEXT_TRANSFORM_FORMATS = (".tfm", ".txt")

# The signs that convert a vector to LPS, for each other NRRD space that ITK knows.
NRRD_SIGNS_TO_LPS = {
    "ras": (-1, -1, 1),
    "right-anterior-superior": (-1, -1, 1),
    "las": (1, -1, 1),
    "left-anterior-superior": (1, -1, 1),
}
DISPLACEMENT_INTENT_CODE = "1006"  # It tells Slicer that a vector image is a displacement field.


@dataclass(frozen=True, eq=False)
class ItkTransform:
    """A SimpleITK transform as a function of (n, 3) points."""

    transform: sitk.Transform

    def __call__(self, points: Floats) -> Floats:
        moved_points = [self.transform.TransformPoint(point) for point in points.tolist()]
        return np.array(moved_points).reshape(-1, 3)


def read_transform(source: Any) -> PointMap:
    """Return a function that moves (n, 3) points.

    `source` is a transform, a displacement field, the path of either, or already such a function.
    """
    if callable(source):
        return source
    if isinstance(source, sitk.Transform):
        if source.GetDimension() != 3:
            raise InputError(f"The transform is {source.GetDimension()}D. Give a 3D one.")
        return ItkTransform(source)
    if isinstance(source, str | PathLike):
        with error_context(source):
            return _read_file(source)
    if is_image(source):
        return _as_field(read_image(source))
    raise wrong_type_error(source, "a deformation", "Give a transform or a vector image.")


def write_transform(deformation: AtlasToCase, path: FilePath) -> None:
    """Write the deformation exactly, as an ITK transform whose `TransformPoint` takes the atlas to the case."""
    ending = checked_ending(path, (".h5", ".tfm"))
    with atomic_write(path) as draft, itk_writing(path):
        transform = to_itk(deformation)
        sitk.WriteTransform(transform, str(draft))
        # ITK does not report every failed write, so the file is read back. A text file ends with a line break.
        stored = sitk.ReadTransform(str(draft))
        is_cut_in_line = ending == ".tfm" and not draft.read_bytes().endswith(b"\n")
        if is_cut_in_line or _step_count(stored) != _step_count(transform):
            raise incomplete_write_error(path)


def _step_count(transform: sitk.Transform) -> int:
    return sitk.CompositeTransform(transform).GetNumberOfTransforms()


def write_field(field: DisplacementField, path: FilePath, role: Literal["modeling", "resampling"], note: str) -> None:
    """Write a displacement field with its LPS vectors unchanged, in single precision.

    Args:
        field: The displacements in mm.
        path: An image file.
        role: How Slicer applies the field to a node. It moves the node as a "modeling" field moves points, and by the
            inverse of any other field. Only NRRD files can record this.
        note: A description, for the file's header.
    """
    image = image_from_array(field.grid, field.vectors.astype(np.float32))
    image.SetMetaData("ITK_FileNotes", note)
    if file_ending(path) == ".nrrd":  # In a NIfTI file, this intent code would declare that the vectors are RAS.
        image.SetMetaData("intent_code", DISPLACEMENT_INTENT_CODE)
        image.SetMetaData("displacement field type", role)
    write_image(image, path)


def to_itk(deformation: AtlasToCase) -> sitk.CompositeTransform:
    """Return the deformation as an ITK transform: its affine map, followed by its B-spline steps."""
    affine = sitk.AffineTransform(deformation.affine.matrix.ravel().tolist(), deformation.affine.offset.tolist())
    splines = [_to_itk_spline(step) for step in deformation.steps]
    # ITK applies the last transform of the list first.
    return sitk.CompositeTransform([*reversed(splines), affine])


def _to_itk_spline(step: BSplineStep) -> sitk.BSplineTransform:
    lattice = step.lattice
    direction = lattice.to_world.matrix / lattice.spacing
    lattice_parameters = np.r_[lattice.size, lattice.to_world.offset, lattice.spacing, direction.ravel()]
    spline = sitk.BSplineTransform(3)
    spline.SetFixedParameters(lattice_parameters.tolist())
    spline.SetParameters(step.all_shifts().T.ravel().tolist())  # ITK lists all x first, then all y, then all z.
    return spline


def _read_file(source: FilePath) -> PointMap:
    path = existing_path(source)
    ending = checked_ending(path, (*TRANSFORM_FORMATS, *IMAGE_FORMATS))
    if ending in IMAGE_FORMATS:
        field = _as_field(read_image(source))
        return _nrrd_vectors_to_lps(field, path) if ending in NRRD_FORMATS else field

    if ending in TEXT_TRANSFORM_FORMATS:
        _check_text_transform(path.read_bytes())
    # ITK recognises a transform only by an ending in lower case.
    readable_file = nullcontext(path) if path.suffix == ending else temporary_copy(path)
    with readable_file as readable_path, itk_reading(path, "a transform"):
        return read_transform(sitk.ReadTransform(str(readable_path)))


def _as_field(image: sitk.Image) -> DisplacementField:
    """Return a vector image as a field. The vectors of a NIfTI file were converted to LPS when it was read."""
    vectors = sitk.GetArrayFromImage(image)
    if image.GetNumberOfComponentsPerPixel() != 3 or not np.isfinite(vectors).all():
        raise InputError("This is not a displacement field. Give an image of three finite mm values a voxel.")
    return DisplacementField(vectors, grid_of(image))


def _nrrd_vectors_to_lps(field: DisplacementField, path: Path) -> DisplacementField:
    """Convert the vectors from the file's measurement frame and space to LPS.

    SimpleITK converts the grid of a NRRD file but not its vectors, and it does not report the file's own space.
    """
    fields = Header.read(path).fields
    to_lps = np.diag(NRRD_SIGNS_TO_LPS.get(fields.get("space", "").lower(), (1, 1, 1)))
    frame_numbers = re.findall(r"[-+.\deE]+", fields.get("measurementframe", ""))
    if frame_numbers:
        frame_to_space = np.array(frame_numbers, float).reshape(3, 3).T  # The header lists the columns.
        to_lps = to_lps @ frame_to_space
    if np.array_equal(to_lps, np.eye(3)):
        return field
    return DisplacementField(field.vectors @ to_lps.T, field.grid)


def _check_text_transform(content: bytes) -> None:
    """Refuse a file in which a transform lacks one of its two lines of numbers. ITK would read it as the identity."""
    transform_count = len(re.findall(rb"(?m)^\s*Transform *: *(?! |Composite)", content))
    parameter_lines = len(re.findall(rb"(?m)^\s*Parameters *:", content))
    fixed_parameter_lines = len(re.findall(rb"(?m)^\s*FixedParameters *:", content))
    if parameter_lines != transform_count or fixed_parameter_lines != transform_count:
        raise InputError("A transform lacks its Parameters or FixedParameters. Copy or export the file again.")
