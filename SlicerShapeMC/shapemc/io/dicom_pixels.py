"""The stored pixel values of one DICOM file.

pydicom reads uncompressed pixels. GDCM, inside ITK, decodes every usual compression, but it also interprets the header:
it inverts MONOCHROME1, rescales all frames like the first, and refuses a spacing of 0. So GDCM is given a temporary
file that holds nothing but the pixels and their format.
"""

from collections.abc import Iterable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pydicom
import SimpleITK as sitk
from numpy.typing import NDArray
from pydicom import uid

from shapemc.errors import InputError
from shapemc.io.itk import itk_reading

UNCOMPRESSED_SYNTAXES = (uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian, uid.DeflatedExplicitVRLittleEndian)
PIXEL_TAGS = (
    *("SamplesPerPixel", "PhotometricInterpretation", "PlanarConfiguration", "NumberOfFrames", "Rows", "Columns"),
    *("BitsAllocated", "BitsStored", "HighBit", "PixelRepresentation", "PixelData"),
)


def read_frames(path: Path) -> NDArray[Any]:
    """Return the (frames, rows, columns) values as they are stored, with no rescale and no inversion."""
    try:
        dataset = pydicom.dcmread(path, force=True)
        if "TransferSyntaxUID" not in dataset.file_meta:
            is_implicit, _ = dataset.original_encoding
            syntax = uid.ImplicitVRLittleEndian if is_implicit else uid.ExplicitVRLittleEndian
            dataset.file_meta.TransferSyntaxUID = syntax
        if dataset.PhotometricInterpretation == "MONOCHROME1":
            dataset.PhotometricInterpretation = "MONOCHROME2"  # The two differ only in how they are displayed.
        if dataset.PhotometricInterpretation == "PALETTE COLOR" and dataset.get("Modality") != "SEG":
            raise InputError(f"The DICOM file {path.name} is in colour. Give the scan's own series.")

        uses_low_bits = dataset.HighBit == dataset.BitsStored - 1
        if dataset.file_meta.TransferSyntaxUID in UNCOMPRESSED_SYNTAXES and uses_low_bits:
            return _decode_with_pydicom(dataset)
        return _decode_with_gdcm(dataset, path)
    except (InputError, MemoryError):
        raise
    except Exception as error:  # pydicom has no single exception for damage.
        raise InputError(f"The DICOM file {path.name} is damaged or cut short. Export the series again.") from error


def iterate_frames(path: Path, indices: Iterable[int]) -> Iterator[NDArray[Any]]:
    """Yield the (rows, columns) stored values of some frames of a segmentation.

    Frames of single bits are unpacked one at a time. All frames of a hundred organs would take several gigabytes.
    """
    dataset = pydicom.dcmread(path, force=True)
    if dataset.BitsAllocated != 1 or dataset.file_meta.get("TransferSyntaxUID") not in UNCOMPRESSED_SYNTAXES:
        frames = read_frames(path)
        yield from (frames[index] for index in indices)
        return
    stored = np.frombuffer(dataset.PixelData, np.uint8)
    pixel_count = dataset.Rows * dataset.Columns
    if 8 * len(stored) < pixel_count * int(dataset.get("NumberOfFrames") or 1):
        raise EOFError("The pixels end early.")
    for index in indices:
        first_byte, first_bit = divmod(index * pixel_count, 8)
        bits = np.unpackbits(stored[first_byte : first_byte + pixel_count // 8 + 2], bitorder="little")
        yield bits[first_bit : first_bit + pixel_count].reshape(dataset.Rows, dataset.Columns)


def _decode_with_pydicom(dataset: pydicom.Dataset) -> NDArray[Any]:
    frames = dataset.pixel_array
    # The bits above BitsStored may hold anything, and pydicom clears them only from its version 3.
    unused_bits = dataset.BitsAllocated - dataset.BitsStored
    if unused_bits > 0:
        frames = (frames << unused_bits) >> unused_bits
    return frames[np.newaxis] if frames.ndim == 2 else frames


def _decode_with_gdcm(dataset: pydicom.Dataset, path: Path) -> NDArray[Any]:
    pixels_only = pydicom.Dataset({dataset[tag].tag: dataset[tag] for tag in PIXEL_TAGS if tag in dataset})
    if dataset.SamplesPerPixel == 1:
        pixels_only.PhotometricInterpretation = "MONOCHROME2"
    pixels_only.SOPClassUID = uid.MultiFrameGrayscaleWordSecondaryCaptureImageStorage
    pixels_only.SOPInstanceUID = uid.generate_uid()
    pixels_only.file_meta = pydicom.FileMetaDataset()
    pixels_only.file_meta.TransferSyntaxUID = dataset.file_meta.TransferSyntaxUID
    with TemporaryDirectory() as folder:
        copy = Path(folder) / "pixels.dcm"
        try:
            pixels_only.save_as(copy, enforce_file_format=True)
        except OSError as error:
            raise InputError(f"Cannot write in {Path(folder).parent} to decode {path.name}. Free space.") from error
        with itk_reading(copy, f"DICOM, at {path.name}"):
            return sitk.GetArrayFromImage(sitk.ReadImage(str(copy), imageIO="GDCMImageIO"))
