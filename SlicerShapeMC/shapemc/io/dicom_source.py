"""How an image remembers the DICOM series that it was read from, or that it was drawn on.

An RTSTRUCT or a SEG must refer to that series. The link is an attribute of the Python object, and not an entry of the
image's metadata. So no writer, pickle or cache can store the paths and identifiers that it holds.
"""

from typing import TYPE_CHECKING

import SimpleITK as sitk

if TYPE_CHECKING:
    from shapemc.io.dicom import Series

ATTRIBUTE = "_shapemc_series"


def series_of(image: sitk.Image | None) -> "Series | None":
    """Return the DICOM series that the image belongs to, or None if it belongs to none."""
    return getattr(image, ATTRIBUTE, None)


def with_series(image: sitk.Image, series: "Series | None") -> sitk.Image:
    """Link the image to a series, and return the same image."""
    setattr(image, ATTRIBUTE, series)
    return image


def with_source(image: sitk.Image, *sources: sitk.Image | None) -> sitk.Image:
    """Link the image to the series of the first source that has one, and return the same image."""
    return with_series(image, next(filter(None, map(series_of, sources)), None))
