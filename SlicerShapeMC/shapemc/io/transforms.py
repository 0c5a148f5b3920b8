"""Deformations as ITK transforms, which Slicer and SimpleITK read."""

import re
from contextlib import nullcontext
from dataclasses import dataclass
from os import PathLike
from typing import Any, Literal

import numpy as np
import SimpleITK as sitk

from shapemc.arrays import Floats
from shapemc.errors import InputError, error_context
from shapemc.geometry.deformation import AtlasToCase, BSplineStep, PointMap
from shapemc.geometry.field import DisplacementField
from shapemc.imaging.images import grid_of, image_from_array
from shapemc.io.files import FilePath, atomic_write, checked_ending, existing_path, file_ending, wrong_kind
from shapemc.io.images import IMAGE_FORMATS, is_image, read_image, write_image
from shapemc.io.itk import Header, itk_reading, itk_writing, temporary_copy

TRANSFORM_FORMATS = (".h5", ".tfm", ".txt", ".mat")
_NRRD_SIGNS = {"ras": (-1, -1, 1), "las": (1, -1, 1)}  # the spaces that ITK knows, beside LPS


@dataclass(frozen=True, eq=False)
class ItkTransform:
    """Moves points as the transform's `TransformPoint` does."""

    transform: sitk.Transform

    def __call__(self, points: Floats) -> Floats:
        return np.array([self.transform.TransformPoint(point) for point in points.tolist()]).reshape(-1, 3)


def read_transform(source: Any) -> PointMap:
    """What moves points as ITK's `TransformPoint` would, from a transform or a displacement field, or their files."""
    if callable(source):
        return source
    if isinstance(source, sitk.Transform):
        if source.GetDimension() != 3:
            raise InputError(f"The transform is {source.GetDimension()}D. Give a 3D one.")
        return ItkTransform(source)
    if not isinstance(source, str | PathLike):
        if not is_image(source):
            raise wrong_kind(source, "a deformation", "Give a transform or a vector image.")
        return _field(read_image(source))
    with error_context(source):
        path = existing_path(source)
        if (kind := checked_ending(path, (*TRANSFORM_FORMATS, *IMAGE_FORMATS))) in IMAGE_FORMATS:
            field = _field(read_image(source))
            return _in_lps(field, Header.of(path)) if kind.endswith((".nrrd", ".nhdr")) else field
        if kind in (".tfm", ".txt"):
            _check_text(path.read_bytes())
        with (
            nullcontext(path) if path.suffix == kind else temporary_copy(path) as plain,
            itk_reading(path, "a transform"),
        ):
            return read_transform(sitk.ReadTransform(str(plain)))


def write_transform(deformation: AtlasToCase, path: FilePath) -> None:
    """Write the deformation exactly: its `TransformPoint` takes the atlas to the case."""
    checked_ending(path, (".h5", ".tfm"))
    with atomic_write(path) as draft, itk_writing(path):
        sitk.WriteTransform(to_itk(deformation), str(draft))


def write_field(field: DisplacementField, path: FilePath, role: Literal["modeling", "resampling"], note: str) -> None:
    """Write the LPS vectors as they are. Only NRRD can record the `role`.

    Slicer moves what is put under a "modeling" field as the field moves points, and under any other by its inverse.
    """
    image = image_from_array(field.grid, field.vectors.astype(np.float32))
    image.SetMetaData("ITK_FileNotes", note)
    if file_ending(path) == ".nrrd":  # in NIfTI this code would declare the vectors RAS
        image.SetMetaData("intent_code", "1006")
        image.SetMetaData("displacement field type", role)
    write_image(image, path)


def to_itk(deformation: AtlasToCase) -> sitk.CompositeTransform:
    affine = sitk.AffineTransform(deformation.affine.matrix.ravel().tolist(), deformation.affine.offset.tolist())
    return sitk.CompositeTransform([*map(_spline, reversed(deformation.steps)), affine])  # ITK applies the last first


def _spline(step: BSplineStep) -> sitk.BSplineTransform:
    lattice, spline = step.lattice, sitk.BSplineTransform(3)
    direction = lattice.to_world.matrix / lattice.spacing
    spline.SetFixedParameters(np.r_[lattice.size, lattice.to_world.offset, lattice.spacing, direction.ravel()].tolist())
    spline.SetParameters(step.all_shifts().T.ravel().tolist())
    return spline


def _field(image: sitk.Image) -> DisplacementField:
    """SimpleITK turns the RAS vectors of a NIfTI file with intent code 1006 into LPS; with 1007 they are LPS."""
    vectors = sitk.GetArrayFromImage(image)
    if image.GetNumberOfComponentsPerPixel() != 3 or not np.isfinite(vectors).all():
        raise InputError("This is not a displacement field. Give an image of three finite mm values a voxel.")
    return DisplacementField(vectors, grid_of(image))


def _in_lps(field: DisplacementField, header: Header) -> DisplacementField:
    """SimpleITK turns a NRRD file's grid into LPS, but not its vectors, and keeps no trace of having done so."""
    space = header.fields.get("space", "").lower()
    turn = np.diag(_NRRD_SIGNS.get("".join(word[0] for word in space.split("-")) if "-" in space else space, (1, 1, 1)))
    if frame := re.findall(r"[-+.\deE]+", header.fields.get("measurementframe", "")):
        turn = turn @ np.array(frame, float).reshape(3, 3).T
    return field if np.array_equal(turn, np.eye(3)) else DisplacementField(field.vectors @ turn.T, field.grid)


def _check_text(content: bytes) -> None:
    """ITK takes a transform that lacks either line for the identity."""
    kinds = len(re.findall(rb"(?m)^\s*Transform *: *(?! |Composite)", content))
    if any(len(re.findall(rb"(?m)^\s*%s *:" % line, content)) != kinds for line in (b"Parameters", b"FixedParameters")):
        raise InputError("A transform lacks its Parameters or FixedParameters. Copy or export the file again.")
