"""Checks of the names of results, which are made before any long work starts."""

from collections.abc import Sequence
from pathlib import Path

from shapemc.errors import InputError
from shapemc.io.files import (
    FilePath,
    check_distinct,
    checked_ending,
    existing_path,
    expand_home,
    file_ending,
    visible_files,
)


def check_outputs(
    outputs: Sequence[FilePath], inputs: Sequence[FilePath | None] = (), *, case: FilePath | None = None
) -> None:
    """Raise an InputError if a result would overwrite an input or another result, or could not be written.

    Args:
        outputs: the files that will be written.
        inputs: the files and folders that will be read. The files directly in a folder are protected too.
        case: the input of `fit`, `correct` or `edit_case`, if the outputs are their results.
            Each output must then have a format that this case can give.

    Example:
        >>> shapemc.check_outputs(["ct.nii.gz"], ["ct.nii.gz"])
        Traceback (most recent call last):
        shapemc.errors.InputError: ...
    """
    if case is not None:
        _check_result_formats(outputs, case)
    for output in outputs:
        if file_ending(output).endswith(".dcm"):
            from shapemc.io.dicom_contours import check_replaceable  # Importing pydicom is slow.

            check_replaceable(output)
    if len({expand_home(path).resolve() for path in outputs}) < len(outputs):
        raise InputError("Two results have the same name. Give each result its own name.")
    protected: list[Path] = []
    for source in (*inputs, case):
        if source is None:
            continue
        path = expand_home(source)
        protected.append(path)
        if path.is_dir():
            protected.extend(visible_files(path))
    for output in outputs:
        check_distinct(output, *protected)


def _check_result_formats(outputs: Sequence[FilePath], case: FilePath) -> None:
    # These modules load VTK, which `shapemc segment` does not need.
    from shapemc.io.images import CONTOUR_FORMATS, WRITTEN_IMAGES, is_image, series_for_contours
    from shapemc.io.models import MODEL_NAME
    from shapemc.io.shapes import RESULT_FORMATS

    if file_ending(case) == ".shapemc" or (expand_home(case) / MODEL_NAME).is_file():
        raise InputError(f"{case} is a model. Give the model first, and then the case.")
    existing_path(case)
    for output in outputs:
        ending = checked_ending(output, RESULT_FORMATS)
        if ending in CONTOUR_FORMATS:
            series_for_contours(output, case)
        if ending in WRITTEN_IMAGES and not is_image(case):
            raise InputError(
                f"{output}: A label map needs the grid of an image, and the input is not an image. Write a mesh."
            )
