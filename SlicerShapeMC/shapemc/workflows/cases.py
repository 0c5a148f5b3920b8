"""A case that is read once, and kept in the store under a key made from its content."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK as sitk

from shapemc.arrays import Floats
from shapemc.errors import InputError, blaming
from shapemc.geometry.mesh import Mesh
from shapemc.imaging.images import grid_of
from shapemc.imaging.outline import Outline
from shapemc.imaging.registration.target import Target
from shapemc.io.files import ending, existing, visible_files
from shapemc.io.headers import Header
from shapemc.io.images import IMAGE_FORMATS, is_image, read_image, write_image
from shapemc.io.meshes import is_mesh, read_mesh_with_data
from shapemc.workflows.folders import lobe_files
from shapemc.workflows.names import stem
from shapemc.workflows.reading import PointSet, Reading, read_case, read_surfaces
from shapemc.workflows.sources import Source
from shapemc.workflows.store import Store, file_digest, key_of


@dataclass(frozen=True, eq=False)
class Sketch:
    """What stays in memory of a case's surfaces: enough to compare it with the others."""

    names: tuple[str, ...]
    samples: Target
    pieces: tuple[int, ...]  # of each structure
    handles: tuple[int, ...]
    signature: Floats  # the centre, and the spread along each axis, in mm
    volume: float  # mm³
    cut_share: float
    dropped: float
    segmented: bool


@dataclass(frozen=True, eq=False)
class Case:
    """A case that was read. Its dense surfaces wait in the store."""

    source: Source
    reading: Reading
    store: Store
    key: str

    @property
    def segmentation(self) -> Path:
        return self.store.path("lungs", self.key, ".seg.nrrd")

    def summary(self) -> Sketch | PointSet:
        return self.store.remember("case", self.key, self._summarize, Sketch, Target, PointSet)

    def outlines(self) -> tuple[Outline, ...]:
        def read_again() -> tuple[Outline, ...]:
            return _compact(read_surfaces(self.source.data, self.reading).outlines)

        kept = self.store.remember("surfaces", self.key, read_again, Outline)
        return tuple(Outline(o.mesh.at(o.mesh.points.astype(float)), o.cut, o.scan, o.dropped) for o in kept)

    def _summarize(self) -> Sketch | PointSet:
        found = read_case(self.source.data, self.reading)
        if isinstance(found, PointSet):
            return found
        if found.segmentation is not None:
            write_image(found.segmentation, self.segmentation)
        outlines = found.outlines
        self.store.remember("surfaces", self.key, lambda: _compact(outlines), Outline)
        places, areas = outlines[0].mesh.face_centres, outlines[0].mesh.face_areas
        centre = areas @ places / areas.sum()
        return Sketch(
            found.names,
            Target.of(outlines, 4000).thinned(400),
            tuple(int(o.mesh.pieces.max()) + 1 for o in outlines),
            tuple(o.mesh.handles for o in outlines),
            np.r_[centre, np.sqrt(areas @ (places - centre) ** 2 / areas.sum())],
            sum(o.mesh.volume for o in outlines),
            max(o.cut_share for o in outlines),
            max(o.dropped for o in outlines),
            found.segmentation is not None,
        )


def open_case(reading: Reading, store: Store, source: Source) -> tuple[Case, Sketch | PointSet] | InputError:
    """The case and its summary, or what is wrong with it."""
    try:
        with blaming(str(source)):
            case = Case(source, reading, store, key_of(_content(source.data, reading), reading))
            return case, case.summary()
    except InputError as error:
        return InputError(str(error))  # without the frames that hold its image


def _compact(outlines: tuple[Outline, ...]) -> tuple[Outline, ...]:
    small = (Mesh(o.mesh.points.astype(np.float32), o.mesh.faces.astype(np.int32)) for o in outlines)
    return tuple(Outline(mesh, o.cut, o.scan, o.dropped) for mesh, o in zip(small, outlines, strict=True))


def _content(data: Any, reading: Reading) -> Any:
    """All that the result depends on, in a form that `key_of` takes."""
    if not isinstance(data, Path):
        if is_mesh(data):
            mesh, arrays = read_mesh_with_data(data, reading.space)
            return mesh, arrays.get("observed")
        if not is_image(data):
            return read_case(data, reading)
        image = read_image(data)
        tags = [(key, image.GetMetaData(key)) for key in image.GetMetaDataKeys() if key.startswith("Segment")]
        return key_of(sitk.GetArrayViewFromImage(image), grid_of(image), tags)
    try:
        if existing(data).is_dir():
            lobes = lobe_files(data)
            return [(stem(path) if lobes else "", file_digest(path)) for path in lobes or visible_files(data)]
        return ending(data), [file_digest(path) for path in (data, *_companions(data))]
    except OSError as error:
        raise InputError(f"Cannot open {Path(error.filename or data).name}: {error.strerror}.") from error


def _companions(path: Path) -> list[Path]:
    """The other files that reading this one may take in."""
    if ending(path) in (".mhd", ".nhdr", ".seg.nhdr"):
        data = Header.of(path).data
        return [data] if data.is_file() else visible_files(path.parent)
    return visible_files(path.parent) if is_image(path) and ending(path) not in IMAGE_FORMATS else []
