"""A case that is read once, and then kept in the cache under a key made from its content.

Reading is slow, above all for a CT that must be segmented, and the dense surfaces of hundreds of cases do not fit in
memory. So `cache_case` calls `read_case` only if the cache does not know the case yet, and stores three things:

- the dense surfaces, which the atlas and the registration load when they need them;
- a small `CaseSummary`, which stays in memory so that the cases can be compared with each other;
- for a CT, the segmentation of its lungs, which the build copies to its folder, the map of its tissues for the
  search for faults, and a coarse box of its voxels, from which the report's slices are drawn.
"""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK as sitk

from shapemc.arrays import Bools, Floats, Ints
from shapemc.cases.cache import (
    GEOMETRY_TYPES,
    RECORD_ERRORS,
    ResultCache,
    cache_key,
    file_digest,
    read_record,
    write_record,
)
from shapemc.cases.contours import contour_dependencies, contour_paths
from shapemc.cases.reader import Case, ReadSettings, read_case, with_scan
from shapemc.cases.sources import CaseSource, case_stem, lobe_files
from shapemc.errors import InputError, error_context
from shapemc.fitting.ct_evidence import TissueMap
from shapemc.geometry.affine import Affine
from shapemc.geometry.mesh import Mesh
from shapemc.imaging.ct_preview import CtPreview
from shapemc.imaging.images import grid_of
from shapemc.imaging.surfaces import StructureSurface
from shapemc.io.files import existing_path, file_ending, visible_files
from shapemc.io.images import IMAGE_FORMATS, is_image, read_image, write_image
from shapemc.io.itk import Header
from shapemc.io.meshes import is_mesh, read_mesh_with_data
from shapemc.registration.affine import is_mirrored
from shapemc.registration.surface_samples import SurfaceSamples

# The summary's samples are thinned from a denser set. Both numbers were set by trial during development.
DENSE_SAMPLES = 4800
SUMMARY_SAMPLES = 1200

DETACHED_HEADER_ENDINGS = (".mhd", ".nhdr", ".seg.nhdr")  # formats whose voxels are in other files
NO_ROTATION = Affine(np.eye(3), np.zeros(3))


@dataclass(frozen=True, eq=False)
class CaseSummary:
    """What stays in memory of a case. A case of points is small, and so is held whole.

    Attributes:
        points: (n, dims) the samples of the surfaces, or all the points of a case that has no surface. In LPS mm.
        fingerprint: values in mm that are equal for two copies of a case, whatever their format or axis order.
        faces: for a case of points, its (t, 3) triangles if it has any.
        observed: for a case of points, (n,) flags. It is None for surfaces, and the attributes below are for those.
        names: the name of each structure.
        samples: about a thousand points on each surface, with their normals.
        pieces: the number of connected pieces of each structure.
        handles: the number of handles (the genus) of each structure.
        volume: of all structures, in mm³.
        border_fraction: the largest share of a structure's area that lies on the border of the scan.
        dropped_share: the largest share of a structure's volume that lay in small islands, which were left out.
        ends_abruptly: whether a mask was taken as cut off at a flat face.
        is_from_ct: whether ShapeMC segmented the case itself.
        has_contours: whether the source has DICOM contours. They were used unless the case is from the CT.
        has_unit_voxels: whether its voxels are cubes of 1 mm, which is what a file that lost its spacing has.
    """

    points: Floats
    fingerprint: Floats
    faces: Ints | None = None
    observed: Bools | None = None
    names: tuple[str, ...] = ()
    samples: SurfaceSamples | None = None
    pieces: tuple[int, ...] = ()
    handles: tuple[int, ...] = ()
    volume: float = 0.0
    border_fraction: float = 0.0
    dropped_share: float = 0.0
    ends_abruptly: bool = False
    is_from_ct: bool = False
    has_contours: bool = False
    has_unit_voxels: bool = False

    @property
    def size(self) -> float:
        """The root mean square distance of the points from their centre, in mm."""
        return float(np.sqrt(np.nanvar(self.points, axis=0).sum()))


@dataclass(frozen=True, eq=False)
class CachedCase:
    """A case that was read, and whose dense surfaces are in the cache.

    Attributes:
        source: its name, and its path or object.
        settings: how it was read.
        cache: where its surfaces are.
        key: a digest of its content and the settings.
        summary: enough to compare it with other cases.
        orientation: the rotation, or reflection, from the cohort's typical case to this one. Validation sets it.
        is_typical: whether this is that typical case. Validation sets it.
    """

    source: CaseSource
    settings: ReadSettings
    cache: ResultCache
    key: str
    summary: CaseSummary
    orientation: Affine = NO_ROTATION
    is_typical: bool = False

    @property
    def name(self) -> str:
        return self.source.name

    @property
    def has_surfaces(self) -> bool:
        return self.summary.samples is not None

    @property
    def samples(self) -> SurfaceSamples:
        """The summary's samples, of a case that has surfaces."""
        assert self.summary.samples is not None
        return self.summary.samples

    @property
    def oriented_samples(self) -> SurfaceSamples:
        """The summary's samples, rotated or reflected into the orientation of the cohort's typical case."""
        return self.samples.rotated(self.orientation.inverse())

    @property
    def is_mirrored(self) -> bool:
        """Whether the case is a mirror image of the typical one, like a left lung among right lungs."""
        return is_mirrored(self.orientation)

    @property
    def segmentation_path(self) -> Path:
        """The file of the lungs that were found in the CT, if the case is from one."""
        return _segmentation_path(self.cache, self.key)

    @property
    def has_ct_preview(self) -> bool:
        return self.cache.path("ct", self.key).is_file()

    def ct_preview(self) -> CtPreview | None:
        """Load the box of the case's CT, or return None if the cache has none that can be read."""
        try:
            return read_record(self.cache.path("ct", self.key), (*GEOMETRY_TYPES, CtPreview))
        except RECORD_ERRORS:
            return None

    def tissues(self) -> TissueMap:
        """Load the tissues of a case that is from a CT. The CT is read again only if the cache has lost them."""

        def classify_again() -> TissueMap:
            return TissueMap.from_ct(read_image(self.source.data), read_image(self.segmentation_path))

        return self.cache.get_or_compute("tissues", self.key, classify_again, TissueMap)

    def surfaces(self) -> tuple[StructureSurface, ...]:
        """Load the dense surface of each structure. The source is read again only if the cache has lost them."""

        def read_again() -> tuple[StructureSurface, ...]:
            return _in_single_precision(read_case(self.source.data, self.settings).require_surfaces())

        surfaces = []
        for stored in self.cache.get_or_compute("surfaces", self.key, read_again, StructureSurface):
            mesh = stored.mesh.with_points(stored.mesh.points.astype(float))
            surfaces.append(replace(stored, mesh=mesh))
        return tuple(surfaces)


def cache_case(
    source: CaseSource, settings: ReadSettings, cache: ResultCache, *, with_ct_preview: bool = True
) -> CachedCase:
    """Return the case, which is read and stored only if the cache does not hold it yet."""
    with error_context(str(source)):
        key = cache_key(_content(source.data, settings), settings)

        def read_and_store() -> CaseSummary:
            case = read_case(source.data, settings, keep_source_image=False, with_ct_preview=with_ct_preview)
            if case.points is not None:
                return CaseSummary(case.points, np.nan_to_num(case.points).ravel(), case.faces, case.observed)
            if case.labels is not None:  # the source was a CT, and these are its lungs
                write_image(case.labels, _segmentation_path(cache, key))
            if case.ct_preview is not None:
                write_record(case.ct_preview, cache.path("ct", key))
            if case.tissues is not None:
                write_record(case.tissues, cache.path("tissues", key))
            cache.get_or_compute("surfaces", key, lambda: _in_single_precision(case.surfaces), StructureSurface)
            return _summarize_surfaces(case)

        summary = cache.get_or_compute("case", key, read_and_store, CaseSummary, SurfaceSamples)
    return CachedCase(source, settings, cache, key, summary)


def read_cached_case(source: CaseSource, settings: ReadSettings, cache: ResultCache, *, scan: Any = None) -> Case:
    """Return a case's surfaces through the cache, with the CT and the grid of `scan` if that is given."""
    cached = cache_case(source, settings, cache, with_ct_preview=False)
    return with_scan(Case(cached.summary.names, cached.surfaces()), scan)


def _segmentation_path(cache: ResultCache, key: str) -> Path:
    return cache.path("lungs", key, ".seg.nrrd")


def _in_single_precision(surfaces: tuple[StructureSurface, ...]) -> tuple[StructureSurface, ...]:
    """Return the surfaces with 32-bit arrays, which halves the size of the cache."""
    compact = []
    for surface in surfaces:
        mesh = Mesh(surface.mesh.points.astype(np.float32), surface.mesh.faces.astype(np.int32))
        compact.append(replace(surface, mesh=mesh))
    return tuple(compact)


def _summarize_surfaces(case: Case) -> CaseSummary:
    meshes = [surface.mesh for surface in case.surfaces]
    samples = SurfaceSamples.from_surfaces(case.surfaces, DENSE_SAMPLES).subsampled(SUMMARY_SAMPLES)

    # The fingerprint is the centre of the first surface, and its standard deviation along each axis.
    face_centres = meshes[0].face_centres
    face_areas = meshes[0].face_areas
    centre = face_areas @ face_centres / face_areas.sum()
    deviations = np.sqrt(face_areas @ (face_centres - centre) ** 2 / face_areas.sum())

    return CaseSummary(
        points=samples.points,
        fingerprint=np.concatenate([centre, deviations]),
        names=case.names,
        samples=samples,
        pieces=tuple(int(mesh.pieces.max()) + 1 for mesh in meshes),
        handles=tuple(mesh.handles for mesh in meshes),
        volume=sum(mesh.volume for mesh in meshes),
        border_fraction=max(surface.border_fraction for surface in case.surfaces),
        dropped_share=max(surface.dropped for surface in case.surfaces),
        ends_abruptly=case.ends_abruptly,
        is_from_ct=case.labels is not None,
        has_contours=bool(case.notes),
        has_unit_voxels=case.grid is not None and np.allclose(case.grid.spacing, 1),
    )


def _content(data: Any, settings: ReadSettings) -> Any:
    """Return all of a source that the reader's result depends on, in a form that `cache_key` takes."""
    if isinstance(data, Path):
        try:
            return _content_of_path(data), [file_digest(file) for file in contour_dependencies(data)]
        except OSError as error:
            raise InputError(f"Cannot open {Path(error.filename or data).name}: {error.strerror}.") from error
    if is_mesh(data):
        mesh, point_data = read_mesh_with_data(data, settings.space)
        return mesh, point_data.get("observed")
    if is_image(data):
        image = read_image(data)
        segment_tags = [(tag, image.GetMetaData(tag)) for tag in image.GetMetaDataKeys() if tag.startswith("Segment")]
        # The digest is taken here, because the view of the voxels is valid only while the image exists.
        return cache_key(sitk.GetArrayViewFromImage(image), grid_of(image), segment_tags)
    return read_case(data, settings).points


def _content_of_path(path: Path) -> Any:
    if not existing_path(path).is_dir():
        return file_ending(path), [file_digest(file) for file in (path, *_companion_files(path))]
    lobes = lobe_files(path)
    if lobes:  # their names say which lung each belongs to
        return [(case_stem(file), file_digest(file)) for file in lobes]
    return [file_digest(file) for file in visible_files(path)]


def _companion_files(path: Path) -> list[Path]:
    """Return the other files that the reader may open for this one: its voxels, or the rest of its DICOM series."""
    if file_ending(path) in DETACHED_HEADER_ENDINGS:
        voxel_file = Header.read(path).data
        return [voxel_file] if voxel_file.is_file() else visible_files(path.parent)
    is_dicom_file = is_image(path) and file_ending(path) not in IMAGE_FORMATS
    return visible_files(path.parent) if is_dicom_file and not contour_paths(path) else []
