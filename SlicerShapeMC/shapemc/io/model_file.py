"""The `.shapemc` file: an uncompressed zip of `model.json` and one `.npy` for each array."""

import json
import math
from dataclasses import asdict
from pathlib import Path
from typing import Any, get_args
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
MAX_BYTES = 8 * 10**9  # 3 million values × 200 modes take 4.8 GB in double precision
MAX_HEADER_BYTES = 10**7

# Each array's attribute, kinds of number and axes. Axes of one name must agree. A new optional array is one more line.
MODEL_ARRAYS = {
    "mean": ("f", "points dims"),
    "basis": ("f", "values modes"),
    "variances": ("f", "modes"),
    "scores": ("f", "cases modes"),
}
DOMAIN_ARRAYS = {
    "faces": ("iu", "triangles corners"),
    "parts": ("iu", "points"),
    "positions": ("f", "points axes"),
    "atlas": ("f", "points space"),
    "hull": ("f", "vertices corners"),
    "hull_faces": ("iu", "facets corners"),
    "hull_parts": ("iu", "vertices"),
}
DENSITY_ARRAYS = {"centres": ("f", "kernels leading"), "widths": ("f", "leading")}
ARRAYS = MODEL_ARRAYS | DOMAIN_ARRAYS | DENSITY_ARRAYS


def save(model: Model, path: FilePath) -> None:
    """Write the model. Equal models give equal bytes, and a failure leaves an earlier file whole.

    Example:
        >>> save(model, "lung.shapemc")
    """
    owners = ((model, MODEL_ARRAYS), (model.domain, DOMAIN_ARRAYS), (model.density, DENSITY_ARRAYS))
    found = {name: getattr(owner, name, None) for owner, names in owners for name in names}
    arrays = {name: np.ascontiguousarray(array) for name, array in found.items() if array is not None}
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
        _require(sum(array.nbytes for array in arrays.values()) <= MAX_BYTES, f"it is over {MAX_BYTES / 1e9:g} GB")
        _assemble(header, arrays)  # never write what could not be read back
    except ValueError as error:
        raise InputError(f"Cannot save the model to {path}: {error}.") from error
    with atomic_write(path) as draft, ZipFile(draft, "w") as archive:
        archive.writestr(_entry("model.json"), json.dumps(header, indent=1, sort_keys=True, default=np.generic.item))
        for name, array in arrays.items():
            with archive.open(_entry(f"{name}.npy"), "w", force_zip64=True) as stream:
                npy.write_array(stream, array, version=(1, 0), allow_pickle=False)


def load(path: FilePath) -> Model:
    """Read a model that `Model.save` wrote. Nothing in the file is executed.

    Example:
        >>> model = shapemc.load("lung.shapemc")
    """
    if not Path(path).is_file():
        raise InputError(f"There is no model file at {path}. Give the path of a .shapemc file.")
    try:
        with ZipFile(path) as archive:
            _check_sizes(archive, Path(path).stat().st_size)
            header = json.loads(archive.read("model.json"))
            _require(header["format"] == "shapemc", "it is in another format")
            if header["version"] > VERSION:
                raise InputError(f"{path} has format version {header['version']}, which is newer. Update ShapeMC.")
            return _assemble(header, {name: _read(archive, name) for name in ARRAYS if name in header["arrays"]})
    except InputError:
        raise
    except (BadZipFile, OSError, EOFError, KeyError, TypeError, ValueError, OverflowError, RuntimeError) as error:
        raise InputError(f"Cannot read {path} as a ShapeMC model: {error}. Copy or build it again.") from error


def _entry(name: str) -> ZipInfo:
    entry = ZipInfo(name)  # dated 1980, so that the bytes do not depend on the clock
    entry.create_system = 3  # nor on the operating system
    return entry


def _require(condition: object, otherwise: str) -> None:
    if not condition:
        raise ValueError(otherwise)


def _check_sizes(archive: ZipFile, file_bytes: int) -> None:
    """Reading then never takes more memory than the file takes on disk."""
    entries = archive.infolist()
    claimed = sum(entry.file_size for entry in entries)
    _require(claimed <= MAX_BYTES + MAX_HEADER_BYTES, f"it is over the limit of {MAX_BYTES / 1e9:g} GB")
    _require(all(entry.compress_type == ZIP_STORED for entry in entries), "another program has compressed it")
    _require(claimed <= file_bytes, "it claims more data than it holds")
    _require(archive.getinfo("model.json").file_size <= MAX_HEADER_BYTES, "model.json is too large")


def _read(archive: ZipFile, name: str) -> NDArray[Any]:
    entry = archive.getinfo(f"{name}.npy")
    with archive.open(entry) as stream:
        npy.read_magic(stream)
        shape, _, dtype = npy.read_array_header_1_0(stream)
        _require(stream.tell() + math.prod(shape) * dtype.itemsize == entry.file_size, f"{name} has the wrong length")
        stream.seek(0)
        return npy.read_array(stream, allow_pickle=False)


def _assemble(header: dict[str, Any], arrays: dict[str, NDArray[Any]]) -> Model:
    """The model, if its pieces fit together; otherwise a ValueError."""
    sizes = {"corners": 3, "values": arrays["mean"].size}
    for name, array in arrays.items():
        kinds, axes = ARRAYS[name][0], ARRAYS[name][1].split()
        _require(array.dtype.kind in kinds and array.ndim == len(axes) and array.size, f"{name} has the wrong form")
        fits = all(sizes.setdefault(axis, size) == size for axis, size in zip(axes, array.shape, strict=True))
        _require(fits, f"{name} does not match the other arrays")
        _require(np.isfinite([array.min(), array.max()]).all(), f"{name} is not finite")
    points, variances, faces = sizes["points"], arrays["variances"], arrays.get("faces", np.zeros(1))
    _require(variances[-1] > 0 and (np.diff(variances) <= 0).all(), "the variances are not positive and sorted")
    _require(faces.min() >= 0 and faces.max() < points, "faces name points that do not exist")
    if "hull_faces" in arrays:
        _require(0 <= arrays["hull_faces"].min() <= arrays["hull_faces"].max() < sizes["vertices"], "the hull is torn")
    _require(0 <= header["noise"] < math.inf, "the noise is not a variance")
    _require(header["align"] in get_args(Align), "the alignment is unknown")
    structures = tuple(
        Structure(str(s["name"]), int(s["start"]), int(s["stop"]), tuple(map(int, s["labels"])))
        for s in header["structures"]
    )
    _require(all(0 <= s.start < s.stop <= points for s in structures), "structures name points that do not exist")
    domain = Domain(structures=structures, **{name: arrays[name] for name in DOMAIN_ARRAYS if name in arrays})
    own: dict[str, Any] = {name: arrays[name] for name in MODEL_ARRAYS if name in arrays}
    if "centres" in arrays:
        _require(
            arrays["widths"].min() > 0 and sizes["leading"] <= sizes["modes"], "the density does not fit the modes"
        )
        own["density"] = Density(arrays["centres"], arrays["widths"])
    return Model(domain=domain, noise=header["noise"], align=header["align"], settings=dict(header["settings"]), **own)
