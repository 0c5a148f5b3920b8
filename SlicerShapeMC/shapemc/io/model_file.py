"""The `.shapemc` file: an uncompressed zip archive of `model.json` and one `.npy` file for each array.

docs/reference/model-file.md describes the format. A model is checked in the same way before it is written and after
it is read, so that no file is written that could not be read back. Within this module, a fault raises ValueError with a
phrase that completes the message of the InputError.
"""

import json
import math
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple, get_args
from zipfile import ZIP_STORED, BadZipFile, ZipFile, ZipInfo

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from shapemc.errors import InputError
from shapemc.geometry.affine import Align
from shapemc.io.files import FilePath, atomic_write
from shapemc.models.density import Density
from shapemc.models.domain import Domain, Structure
from shapemc.models.model import Model

VERSION = 1
MAX_BYTES = 8 * 10**9  # A basis of 3 million values and 200 modes takes 4.8 GB in double precision.
MAX_HEADER_BYTES = 10**7  # This is far more than any model.json needs.
HEADER_NAME = "model.json"
ZIP_UNIX_SYSTEM = 3  # The zip format's code for the system that made an entry.

# NumPy's codes for kinds of number.
FLOAT = "f"
INTEGER = "iu"


class ArrayForm(NamedTuple):
    """The kinds of number that an array may hold, and the names of its axes. Axes of one name have one length."""

    kinds: str
    axes: tuple[str, ...]


# The arrays of a file, by the names of the attributes that hold them. A new optional array needs only a new line.
MODEL_ARRAYS = {
    "mean": ArrayForm(FLOAT, ("points", "dims")),
    "basis": ArrayForm(FLOAT, ("values", "modes")),
    "variances": ArrayForm(FLOAT, ("modes",)),
    "scores": ArrayForm(FLOAT, ("cases", "modes")),
}
DOMAIN_ARRAYS = {
    "faces": ArrayForm(INTEGER, ("triangles", "three")),
    "parts": ArrayForm(INTEGER, ("points",)),
    "positions": ArrayForm(FLOAT, ("points", "position_dims")),
    "atlas": ArrayForm(FLOAT, ("points", "atlas_dims")),
    "hull": ArrayForm(FLOAT, ("hull_points", "three")),
    "hull_faces": ArrayForm(INTEGER, ("hull_triangles", "three")),
    "hull_parts": ArrayForm(INTEGER, ("hull_points",)),
}
DENSITY_ARRAYS = {
    "centres": ArrayForm(FLOAT, ("kernels", "density_modes")),
    "widths": ArrayForm(FLOAT, ("density_modes",)),
}
ARRAYS = MODEL_ARRAYS | DOMAIN_ARRAYS | DENSITY_ARRAYS

Arrays = dict[str, NDArray[Any]]


def save(model: Model, path: FilePath) -> None:
    """Write the model. Equal models give equal bytes, and a failure leaves an earlier file whole."""
    arrays = _collect_arrays(model)
    header = {
        "format": "shapemc",
        "version": VERSION,
        "space": "LPS",
        "arrays": list(arrays),
        "noise": float(model.noise),
        "align": model.align,
        "structures": [asdict(structure) for structure in model.domain.structures],
        "settings": dict(model.settings),
    }
    try:
        byte_count = sum(array.nbytes for array in arrays.values())
        _require(byte_count <= MAX_BYTES, f"it is over {MAX_BYTES / 1e9:g} GB")
        _assemble_model(header, arrays)
    except ValueError as error:
        raise InputError(f"Cannot save the model to {path}: {error}.") from error

    header_text = json.dumps(header, indent=1, sort_keys=True, default=np.generic.item)
    with atomic_write(path) as draft, ZipFile(draft, "w") as archive:
        archive.writestr(_reproducible_entry(HEADER_NAME), header_text)
        for name, array in arrays.items():
            with archive.open(_reproducible_entry(f"{name}.npy"), "w", force_zip64=True) as stream:
                npy.write_array(stream, array, version=(1, 0), allow_pickle=False)


def load(path: FilePath) -> Model:
    """Read a model that `save` wrote. Nothing in the file is executed, and arrays of unknown names are skipped."""
    if not Path(path).is_file():
        raise InputError(f"There is no model file at {path}. Give the path of a .shapemc file.")
    try:
        with ZipFile(path) as archive:
            _check_entry_sizes(archive, Path(path).stat().st_size)
            header = json.loads(archive.read(HEADER_NAME))
            _require(header["format"] == "shapemc", "it is in another format")
            if header["version"] > VERSION:
                raise InputError(f"{path} has format version {header['version']}, which is newer. Update ShapeMC.")
            arrays = {name: _read_array(archive, name) for name in ARRAYS if name in header["arrays"]}
            return _assemble_model(header, arrays)
    except InputError:
        raise
    except (BadZipFile, OSError, EOFError, KeyError, TypeError, ValueError, OverflowError, RuntimeError) as error:
        raise InputError(f"Cannot read {path} as a ShapeMC model: {error}. Copy or build it again.") from error


def _require(condition: object, fault: str) -> None:
    if not condition:
        raise ValueError(fault)


def _collect_arrays(model: Model) -> Arrays:
    """Return the arrays that the model has, in C order."""
    arrays = {}
    for owner, names in ((model, MODEL_ARRAYS), (model.domain, DOMAIN_ARRAYS), (model.density, DENSITY_ARRAYS)):
        for name in names:
            array = getattr(owner, name, None)
            if array is not None:
                arrays[name] = np.ascontiguousarray(array)
    return arrays


def _reproducible_entry(name: str) -> ZipInfo:
    """Return a zip entry whose bytes depend neither on the clock (it is dated 1980) nor on the operating system."""
    entry = ZipInfo(name)
    entry.create_system = ZIP_UNIX_SYSTEM
    return entry


def _check_entry_sizes(archive: ZipFile, file_bytes: int) -> None:
    """Make sure that reading the archive takes no more memory than the file takes on disk."""
    entries = archive.infolist()
    stated_bytes = sum(entry.file_size for entry in entries)
    _require(stated_bytes <= MAX_BYTES + MAX_HEADER_BYTES, f"it is over the limit of {MAX_BYTES / 1e9:g} GB")
    _require(all(entry.compress_type == ZIP_STORED for entry in entries), "another program has compressed it")
    _require(stated_bytes <= file_bytes, "it claims more data than it holds")
    _require(archive.getinfo(HEADER_NAME).file_size <= MAX_HEADER_BYTES, f"{HEADER_NAME} is too large")


def _read_array(archive: ZipFile, name: str) -> NDArray[Any]:
    """Return one array. Its stated shape is checked first, because NumPy allocates the array before it reads it."""
    entry = archive.getinfo(f"{name}.npy")
    with archive.open(entry) as stream:
        npy.read_magic(stream)
        shape, _, dtype = npy.read_array_header_1_0(stream)
        stated_bytes = stream.tell() + math.prod(shape) * dtype.itemsize
        _require(stated_bytes == entry.file_size, f"{name} has the wrong length")
        stream.seek(0)
        return npy.read_array(stream, allow_pickle=False)


def _assemble_model(header: dict[str, Any], arrays: Arrays) -> Model:
    """Return the model that the header and the arrays describe. Raise ValueError if they are inconsistent."""
    lengths = _axis_lengths(arrays)
    variances = arrays["variances"]
    _require(variances[-1] > 0 and (np.diff(variances) <= 0).all(), "the variances are not positive and sorted")
    _require(0 <= header["noise"] < math.inf, "the noise is not a variance")
    _require(header["align"] in get_args(Align), "the alignment is unknown")

    density = None
    if "centres" in arrays:
        fits_modes = arrays["widths"].min() > 0 and lengths["density_modes"] <= lengths["modes"]
        _require(fits_modes, "the density does not fit the modes")
        density = Density(arrays["centres"], arrays["widths"])

    model_arrays: dict[str, Any] = {name: arrays[name] for name in MODEL_ARRAYS if name in arrays}
    return Model(
        domain=_assemble_domain(header, arrays, lengths),
        noise=header["noise"],
        align=header["align"],
        settings=dict(header["settings"]),
        density=density,
        **model_arrays,
    )


def _axis_lengths(arrays: Arrays) -> dict[str, int]:
    """Return the length of each named axis, and check that every array has its form and finite values."""
    lengths = {"three": 3, "values": arrays["mean"].size}
    for name, array in arrays.items():
        form = ARRAYS[name]
        has_form = array.dtype.kind in form.kinds and array.ndim == len(form.axes) and array.size > 0
        _require(has_form, f"{name} has the wrong form")
        for axis, length in zip(form.axes, array.shape, strict=True):
            _require(lengths.setdefault(axis, length) == length, f"{name} does not match the other arrays")
        # Testing the two extremes needs no temporary array as large as the basis.
        _require(np.isfinite([array.min(), array.max()]).all(), f"{name} is not finite")
    return lengths


def _assemble_domain(header: dict[str, Any], arrays: Arrays, lengths: dict[str, int]) -> Domain:
    """Return the domain, and check that its faces and structures refer to points that exist."""
    for name, point_axis in (("faces", "points"), ("hull_faces", "hull_points")):
        if name in arrays:
            is_in_range = arrays[name].min() >= 0 and arrays[name].max() < lengths[point_axis]
            _require(is_in_range, f"{name} name points that do not exist")

    structures = []
    for entry in header["structures"]:
        structure = Structure(
            name=str(entry["name"]),
            start=int(entry["start"]),
            stop=int(entry["stop"]),
            labels=tuple(map(int, entry["labels"])),
        )
        _require(0 <= structure.start < structure.stop <= lengths["points"], "structures name points that do not exist")
        structures.append(structure)

    domain_arrays: dict[str, Any] = {name: arrays[name] for name in DOMAIN_ARRAYS if name in arrays}
    return Domain(structures=tuple(structures), **domain_arrays)
