"""The one reader of cases. Building, fitting, correcting and motion all call `read_case`, and get a `Case`.

What the reader does depends on the source:

- A CT, a label map or a segmentation: `find_masks` finds the voxels of each selected structure, and segments the
  lungs first if the image is a CT. Each mask is then contoured to a smooth, dense surface. The part of that surface
  that lies where the scan ends, or where the segmentation stops abruptly, is marked as border. It is not anatomy.
- DICOM contours, or a CT's folder that has them: `cases.contours` gives the masks, which are contoured likewise.
- A mask that was painted on only a few slices has no surface. `fit` gets its slices, and all other work refuses it.
- A mesh: it is repaired and closed. The lids that close its holes are marked as border.
- Points, or a mesh whose points are already in correspondence: the points are taken as they are.

Settings that were made for a model also check that the case has the model's structures, and put them in its order.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK as sitk

from shapemc.arrays import Bools, Floats, Ints
from shapemc.cases.contours import read_contour_case, scan_under
from shapemc.cases.sources import KNOWN_ENDINGS, case_stem, lobe_files
from shapemc.cases.structures import UNNAMED, Labels, Selection, StructureNames, find_masks
from shapemc.errors import InputError, error_context
from shapemc.fitting.ct_evidence import TissueMap
from shapemc.geometry.affine import Space
from shapemc.geometry.grid import Grid
from shapemc.geometry.mesh import Mesh
from shapemc.imaging.ct_preview import CtPreview
from shapemc.imaging.images import as_labels, grid_of
from shapemc.imaging.lung_labels import LEFT_LUNG, LOBES, RIGHT_LUNG, lobe_from_name, lung_from_name
from shapemc.imaging.masks import Mask
from shapemc.imaging.painted_slices import find_painted_slices, slices_of_solid
from shapemc.imaging.surfaces import StructureSurface, segmented_region
from shapemc.io.dicom_source import with_source
from shapemc.io.files import expand_home, file_ending, is_dicom, visible_files, visible_folders
from shapemc.io.images import is_image, read_image
from shapemc.io.meshes import is_mesh, read_mesh_with_data
from shapemc.io.points import read_points
from shapemc.io.segmentations import scan_grid_of, with_segments
from shapemc.io.shapes import shape_to_mesh
from shapemc.models.model import Model

# A separate mask belongs to a scan if this share of its surface lies inside the scan or within the margin around it.
# Both were set by trial during development.
MIN_SHARE_INSIDE_SCAN = 0.9
SCAN_MARGIN = 5.0  # mm

# A flat end of a mask is its boundary with a neighbour, and not a cut, if other labels cover most of that end.
MIN_NEIGHBOUR_COVER = 0.5

# Nor is a small flat end a cut. The tails of 2 of 40 real, whole hippocampi end in faces of 43 and 57 voxels.
MIN_CUT_FACE_VOXELS = 100

# A model has a flat end if this share of its mean surface is level, and lies near the end of its extent.
# The means of whole lungs and hippocampi have at most 0.01, and that of lungs without their bases has 0.15.
MIN_FLAT_SHARE = 0.04
MIN_FLAT_COSINE = 0.99
FLAT_END_DEPTH = 0.05  # of the extent

PREVIEW_VOXELS = 150  # about this many along the longest side of the structures, which gives 2 mm for lungs


@dataclass(frozen=True, eq=False)
class ReadSettings:
    """How to read a case.

    Attributes:
        selection: the structures to read.
        space: "LPS" or "RAS", for meshes and points that do not state theirs.
        in_correspondence: take a mesh's points as they are, and do not make a surface of it.
        abrupt_end_is_cut: whether a mask that stops at a wide, flat face counts as cut off there.
        allow_painted_slices: whether a mask may be painted on only a few slices.
        fallback_selections: selections to try in turn on an image that does not hold `selection`.
        model: the model that the case must suit, if any.
        allow_ct_preview: whether a copy of the CT may be kept, for the slices of a report.
    """

    selection: Selection
    space: Space | None = None
    in_correspondence: bool = False
    abrupt_end_is_cut: bool = True
    fallback_selections: tuple[Selection, ...] = ()
    model: Model | None = None
    allow_painted_slices: bool = False
    allow_ct_preview: bool = True

    @classmethod
    def for_model(
        cls,
        model: Model,
        structure: StructureNames = None,
        labels: Labels = None,
        space: Space | None = None,
        *,
        allow_missing_lobes: bool = False,
    ) -> "ReadSettings":
        """Return the settings for a new case of a shape or motion model. By default they select its own structures."""
        if structure or labels is not None:
            selections = [Selection.parse(structure, labels)]
        else:
            selections = _selections_of_model(model)
        selections = [replace(selection, allow_missing_lobes=allow_missing_lobes) for selection in selections]
        return cls(
            selection=selections[0],
            space=space,
            in_correspondence=model.domain.faces is None and model.domain.kind != "motion",
            fallback_selections=tuple(selections[1:]),
            model=model,
        )


@dataclass(frozen=True, eq=False)
class Case:
    """One case as it was read, in LPS mm. It has just one of `surfaces`, `painted_slices` and `points`.

    Attributes:
        names: the name of each structure.
        surfaces: the dense surface of each structure.
        masks: the voxels of each structure, if the structures came from an image.
        painted_slices: the slices of each structure, if the masks were painted on only a few.
        labels: the label image that holds the masks. For a CT it is the segmentation of its lungs.
        ct: the CT, if the source was one, or was DICOM contours that lie with their CT.
        ct_preview: a coarse box of that CT around the structures, if it was asked for.
        tissues: the classes of that CT's voxels, if they were asked for and the CT was segmented here.
        is_segmented_here: whether `labels` is the automatic segmentation of the source, which was a CT.
        grid: the grid of the source, if that was an image.
        ends_abruptly: whether a mask was taken as cut off at a flat face, where the scan itself goes on.
        notes: if the source has DICOM contours, a sentence that says whether they or the CT were used.
        points: (n, dims) points, with NaN for those that were not placed.
        faces: (t, 3) triangles between the `points`, if they came from a mesh.
        observed: (n,) false for the `points` that were not placed, or that their file marks as a guess.
    """

    names: tuple[str, ...] = ()
    surfaces: tuple[StructureSurface, ...] = ()
    masks: tuple[Mask, ...] = ()
    labels: sitk.Image | None = None
    ct: sitk.Image | None = None
    ct_preview: CtPreview | None = None
    tissues: TissueMap | None = None
    is_segmented_here: bool = False
    grid: Grid | None = None
    ends_abruptly: bool = False
    notes: tuple[str, ...] = ()
    points: Floats | None = None
    faces: Ints | None = None
    observed: Bools | None = None
    painted_slices: tuple[list[Mask], ...] = ()

    def __repr__(self) -> str:
        if self.points is not None:
            return f"Case({len(self.points)} points)"
        return f"Case(surfaces of {', '.join(self.names)})"

    def require_surfaces(self) -> tuple[StructureSurface, ...]:
        """Return the surfaces, and refuse a case that has only points."""
        if not self.surfaces:
            raise InputError("These are points with no surface. Give a CT, a label map or a mesh.")
        return self.surfaces


def read_case(
    source: Any,
    settings: ReadSettings,
    *,
    mask: Any = None,
    keep_source_image: bool = True,
    with_ct_preview: bool = False,
) -> Case:
    """Return the selected structures of an image or a mesh, or the points of a source that has no surface.

    Args:
        source: the path of a file or a DICOM folder, or an image, a mesh or an array of points.
        settings: what to read.
        mask: a label image or a mesh from which to take the structures. The source then supplies only the CT and its
            grid, and may be None.
        keep_source_image: False saves memory. The case then has no `ct`, and has `labels` only if the source was a CT.
        with_ct_preview: also return the `ct_preview` and the `tissues`, which a build uses after the CT is freed.
    """
    if mask is not None:
        return with_scan(read_case(mask, settings), source)
    with error_context(source):
        if is_mesh(source):
            case = _read_mesh_case(source, settings)
        elif isinstance(source, np.ndarray) and source.ndim == 3:
            raise InputError("An array of voxels has no spacing or orientation. Give a SimpleITK or nibabel image.")
        elif is_image(source):
            case = _read_image_case(source, settings, keep_source_image, with_ct_preview)
        else:
            case = _case_of_points(read_points(source, settings.space))
        return case if settings.model is None else _match_to_model(case, settings.model)


def with_scan(case: Case, scan: Any) -> Case:
    """Return a case of surfaces with the grid of a scan, and with its voxels if it is a CT. `scan` may be None."""
    surfaces = case.require_surfaces()
    if scan is None or not is_image(scan):
        return replace(case, ct=None, grid=None)
    image = read_case_image(scan)
    grid = grid_of(image)
    voxels = sitk.GetArrayViewFromImage(image)
    if voxels.ndim != 3 or as_labels(voxels) is not None:
        return replace(case, ct=None, grid=grid)

    points = np.concatenate([surface.mesh.points for surface in surfaces])
    depths_inside_scan = grid.border_distances(points).min(axis=(1, 2))
    if np.mean(depths_inside_scan > -SCAN_MARGIN) < MIN_SHARE_INSIDE_SCAN:
        raise InputError("The mask does not overlap its scan. Give the mask that was made from it.")
    return replace(case, ct=image, grid=grid)


# Images


def _read_image_case(source: Any, settings: ReadSettings, keep_source_image: bool, with_ct_preview: bool) -> Case:
    selections = (settings.selection, *settings.fallback_selections)
    contours = read_contour_case(source, selections)
    if contours is None:
        image = read_case_image(source)
        masks, labels = _find_first_selection(image, selections)
    else:
        image = contours.labels if contours.ct is None else contours.ct
        masks, labels = contours.masks, contours.labels
    is_ct = labels is not image
    with_source(labels, image)
    scan = scan_grid_of(labels)
    painted_slices = _painted_slices(masks, scan, settings)
    if painted_slices:
        notes = () if contours is None else (contours.note,)
        case = Case(tuple(masks), masks=tuple(masks.values()), labels=labels, grid=grid_of(image), notes=notes)
        return replace(case, painted_slices=painted_slices)
    regions = [
        _region_within_abrupt_ends(mask, labels, scan, settings.model) if settings.abrupt_end_is_cut else None
        for mask in masks.values()
    ]
    case = Case(
        names=tuple(masks),
        masks=tuple(masks.values()),
        labels=labels if is_ct or keep_source_image else None,
        ct=(image if is_ct else scan_under(labels)) if keep_source_image else None,
        ct_preview=_ct_preview(image, labels, masks.values())
        if with_ct_preview and settings.allow_ct_preview
        else None,
        tissues=TissueMap.from_ct(image, labels) if is_ct and with_ct_preview else None,
        is_segmented_here=is_ct,
        grid=grid_of(image),
        ends_abruptly=any(region is not None for region in regions),
        notes=() if contours is None else (contours.note,),
    )
    # An image that the case does not keep is freed before the contouring, which needs much memory.
    del image, labels, contours
    surfaces = [
        StructureSurface.from_mask(mask, region or scan) for mask, region in zip(case.masks, regions, strict=True)
    ]
    return replace(case, surfaces=tuple(surfaces))


def _painted_slices(masks: dict[str, Mask], scan: Grid, settings: ReadSettings) -> tuple[list[Mask], ...]:
    """Return the slices of each structure if any was painted on only a few, and otherwise nothing."""
    found = {name: find_painted_slices(mask, scan) for name, mask in masks.items()}
    for name, slices in found.items():
        if slices and not settings.allow_painted_slices:
            raise InputError(
                f"The mask of {name} is drawn on separate slices with gaps between them, so it is not a whole "
                "structure. Complete it first: `shapemc fit` does that with a model, and so does Slicer's "
                '"Fill between slices".'
            )
    if not any(found.values()):
        return ()
    return tuple(slices or slices_of_solid(masks[name]) for name, slices in found.items())


def _ct_preview(image: sitk.Image, labels: sitk.Image, masks: Iterable[Mask]) -> CtPreview | None:
    """Return the CT around the masks, or None if there is no CT. Contours stay usable if their CT cannot be read."""
    try:
        ct = scan_under(labels) if image is labels else image
        corners = np.concatenate([mask.grid.corners() for mask in masks])
        return None if ct is None else CtPreview.around(ct, corners, np.ptp(corners, axis=0).max() / PREVIEW_VOXELS)
    except InputError:
        return None


def read_case_image(source: Any) -> sitk.Image:
    """Return the image of a case. A folder with one mask file for each lobe gives a segmentation of the lungs."""
    if isinstance(source, str | PathLike) and expand_home(source).is_dir():
        folder = expand_home(source)
        lobe_paths = lobe_files(folder)
        if lobe_paths:
            return _merge_lobe_files(lobe_paths)
        if not visible_files(folder) and not visible_folders(folder):
            raise InputError("The folder is empty. Give one that holds the cases.")
        if not visible_folders(folder):
            _check_known_formats(visible_files(folder))
    return read_image(source)


def _check_known_formats(files: list[Path]) -> None:
    """Refuse a folder's files if all are in formats that ShapeMC does not read, and name those."""
    endings = {file_ending(path) for path in files}
    has_named_formats = all(
        ending[1:2].isalpha() for ending in endings
    )  # A DICOM file may have no ending, or a number.
    if files and has_named_formats and endings.isdisjoint(KNOWN_ENDINGS) and not any(map(is_dicom, files)):
        raise InputError(
            f"The folder holds only files that end in {', '.join(sorted(endings))}, which ShapeMC does not read. "
            "Convert images to NRRD or NIfTI, meshes to VTP or PLY, and points to CSV."
        )


def _merge_lobe_files(paths: list[Path]) -> sitk.Image:
    """Return a segmentation in which the right and the left lung are 1 and 2, and the lobes follow in their order."""
    label_of_part = {part: label for label, part in enumerate((RIGHT_LUNG, LEFT_LUNG, *LOBES), start=1)}
    part_of_path = {path: lobe_from_name(case_stem(path)) or str(lung_from_name(case_stem(path))) for path in paths}
    paths = sorted(paths, key=lambda path: label_of_part[part_of_path[path]])  # a lobe is drawn over its lung
    first_mask = read_image(paths[0])
    lungs = sitk.Image(first_mask) * 0
    for path in paths:
        mask = first_mask if path == paths[0] else read_image(path)
        if not mask.IsSameImageGeometryAs(first_mask):
            raise InputError(f"{path.name} is not on the grid of {paths[0].name}. Give the lobes of one scan.")
        lungs[mask > 0.5] = label_of_part[part_of_path[path]]
    return with_segments(lungs, {label_of_part[part_of_path[path]]: part_of_path[path] for path in paths})


def _find_first_selection(image: sitk.Image, selections: tuple[Selection, ...]) -> tuple[dict[str, Mask], sitk.Image]:
    """Return what `find_masks` does for the first selection that the image holds, or raise the first one's error."""
    errors = []
    for selection in selections:
        try:
            return find_masks(image, selection)
        except InputError as error:
            errors.append(error)
    raise errors[0]


def _region_within_abrupt_ends(mask: Mask, labels: sitk.Image, scan: Grid, model: Model | None) -> Grid | None:
    """Return the part of the scan that was segmented, or None if the mask has no abrupt end.

    A segmentation that was cropped or left unfinished stops at a wide, flat face, and the structure goes on beyond it.
    A flat face against another label is not such an end. The head and the body of a hippocampus meet in a plane.
    Nor is a flat face that the model has too, because it learned from cases that a protocol cuts there.
    """
    region = segmented_region(mask, scan)
    if region.size == scan.size:
        return None
    # Each box is a (2, 3) array of the first and the last voxel's indices (i, j, k) in the scan.
    region_box = _index_box(region, scan)
    mask_box = _index_box(mask.grid, scan)
    scan_box = _index_box(scan, scan)
    has_abrupt_end = False
    for end, axis in np.argwhere(region_box == mask_box):
        beyond = _voxels_beyond_end(mask, axis, end)
        outward = (1 if end else -1) * scan.to_world.matrix[:, axis] / scan.spacing[axis]
        is_bare = len(beyond) >= MIN_CUT_FACE_VOXELS and _labelled_share(labels, beyond) <= MIN_NEIGHBOUR_COVER
        if is_bare and (model is None or _flat_share(model, outward) < MIN_FLAT_SHARE):
            has_abrupt_end = True
        else:
            region_box[end, axis] = scan_box[end, axis]
    if not has_abrupt_end:
        return None
    size = region_box[1] - region_box[0] + 1
    return scan.subgrid(region_box[0].astype(float), tuple(size.tolist()))


def _flat_share(model: Model, direction: Floats) -> float:
    """Return the largest share of a mean structure's surface that is a flat end in this (3,) unit direction."""
    if model.domain.kind == "motion" or model.domain.faces is None or model.mean.shape[1] != 3:
        return 0.0
    shares = []
    for mesh in model.domain.meshes(model.mean):
        heights = mesh.points @ direction
        is_at_end = heights > heights.max() - FLAT_END_DEPTH * np.ptp(heights)
        is_level = mesh.point_normals @ direction > MIN_FLAT_COSINE
        shares.append(mesh.point_areas[is_at_end & is_level].sum() / mesh.area)
    return float(max(shares))


def _index_box(grid: Grid, reference: Grid) -> Ints:
    """Return the (2, 3) lowest and highest indices (i, j, k) that a grid's voxels have in the reference grid."""
    corners = np.round(reference.indices(grid.corners())).astype(int)
    return np.stack([corners.min(axis=0), corners.max(axis=0)])


def _voxels_beyond_end(mask: Mask, axis: int, end: int) -> Floats:
    """Return the (n, 3) centres of the voxels just beyond the mask's first (`end` 0) or last (`end` 1) slice."""
    end_slice = np.take(mask.inside, [-1 if end else 0], axis=2 - axis)  # the array's axes are (k, j, i)
    indices = np.argwhere(end_slice)[:, ::-1].astype(float)
    indices[:, axis] = mask.grid.size[axis] if end else -1
    return mask.grid.to_world(indices)


def _labelled_share(labels: sitk.Image, points: Floats) -> float:
    """Return the share of the (n, 3) points that lie in a voxel with any label."""
    grid = grid_of(labels)
    indices = np.round(grid.indices(points)).astype(int)
    is_in_image = ((indices >= 0) & (indices < grid.size)).all(axis=1)
    i, j, k = indices[is_in_image].T
    layers = sitk.GetArrayViewFromImage(labels).reshape(*grid.shape, -1)
    is_labelled = (layers[k, j, i] >= 1).any(axis=1)
    return np.count_nonzero(is_labelled) / len(points)


# Meshes and points


def _read_mesh_case(source: Any, settings: ReadSettings) -> Case:
    mesh, point_data = read_mesh_with_data(source, settings.space)
    has_faces = len(mesh.faces) > 0
    points = mesh.points if has_faces or mesh.points[:, 2].any() else mesh.points[:, :2]
    as_points = _case_of_points(points, mesh.faces if has_faces else None, point_data.get("observed"))

    # A mesh has no labels. But if it has a model's own points, the model says which structure each belongs to.
    model = settings.model
    if model is not None and len(model.domain.structures) > 1 and _has_points_of_model(as_points, model):
        names = tuple(structure.name for structure in model.domain.structures)
        surfaces = tuple(map(StructureSurface.from_mesh, model.domain.meshes(points)))
        if surfaces:
            return Case(names, surfaces)
    if has_faces and not settings.in_correspondence:
        return _case_of_mesh(mesh, settings.selection.names or (UNNAMED,))
    return as_points


def _case_of_points(points: Floats, faces: Ints | None = None, observed_flags: Any = None) -> Case:
    observed = np.isfinite(points[:, 0])
    if observed_flags is not None and observed_flags.ndim == 1:
        observed &= observed_flags != 0
    return Case(points=points, faces=faces, observed=observed)


def _case_of_mesh(mesh: Mesh, names: tuple[str, ...]) -> Case:
    """Return a mesh as one structure. If lungs are selected and it has two pieces, those are the two lungs."""
    surface = StructureSurface.from_mesh(mesh)
    pieces = surface.mesh.pieces
    if set(names) <= {RIGHT_LUNG, LEFT_LUNG} and pieces.max() == 1:
        # In LPS, x grows towards the patient's left.
        right_piece = np.argmin([surface.mesh.points[pieces == piece, 0].mean() for piece in (0, 1)])
        lungs = []
        for name in names:
            in_lung = pieces == right_piece if name == RIGHT_LUNG else pieces != right_piece
            lung_mesh = surface.mesh.submesh(in_lung[surface.mesh.faces[:, 0]])
            lungs.append(StructureSurface(lung_mesh, surface.on_border[in_lung]))
        return Case(names, tuple(lungs))
    if len(names) > 1:
        raise InputError(f"A mesh has no labels to tell {' from '.join(names)}. Give label maps or segmentations.")
    return Case(names, (surface,))


# Cases for a model


def mesh_in_model_order(model: Model, source: Any, space: Space | None) -> Mesh | None:
    """Return a mesh or a point set as it is if it has the model's own points and triangles, and otherwise None."""
    case = read_case(source, ReadSettings(Selection(), space, in_correspondence=True))
    if case.points is None or not _has_points_of_model(case, model):
        return None
    return shape_to_mesh(case.points, model.domain).with_points(case.points)


def _has_points_of_model(case: Case, model: Model) -> bool:
    if case.points is None or case.points.shape != model.mean.shape or np.isnan(case.points).any():
        return False
    return case.faces is None or model.domain.faces is None or np.array_equal(case.faces, model.domain.faces)


def _selections_of_model(model: Model) -> list[Selection]:
    """Return the ways to find the model's structures in an image, in the order in which to try them."""
    structures = model.domain.structures
    names = tuple(structure.name for structure in structures if structure.name != UNNAMED)
    by_name = Selection(names)
    selections = [by_name]
    if names and structures[0].labels:
        by_labels = Selection(names, tuple(structure.labels for structure in structures))
        # A shape model's labels define its structure exactly. For motion, the lungs of any convention will do.
        prefers_names = model.domain.kind == "motion" and by_name.is_lungs
        selections = [by_name, by_labels] if prefers_names else [by_labels, by_name]
    if len(names) == 1:
        selections.append(Selection())  # the file's only structure, whatever its name
    return selections


def _match_to_model(case: Case, model: Model) -> Case:
    """Return the case with its structures in the model's order, or with its points in the model's dimensions."""
    if case.points is not None and model.domain.kind != "motion":
        return replace(case, points=_points_in_dimensions(case.points, model.mean.shape[1]))

    structure_count = len(case.painted_slices or case.require_surfaces())
    model_names = tuple(structure.name for structure in model.domain.structures)
    if model.domain.kind != "motion" and (model.domain.faces is None or model.mean.shape[1] != 3):
        raise InputError("The model has points but no surface, so it takes points only. Give a point file.")
    if structure_count != max(len(model_names), 1):
        described = " and ".join(model_names) or "one structure"
        raise InputError(f"The model describes {described}, but the choice has {structure_count}. Choose the same.")

    if set(case.names) != set(model_names):
        for name, model_name in zip(case.names, model_names, strict=False):
            if {name, model_name} == {RIGHT_LUNG, LEFT_LUNG}:
                raise InputError(
                    f"This is the {name}, but the model describes the {model_name}. Use a model of that side."
                )
        return case
    order = [case.names.index(name) for name in model_names]
    return replace(
        case,
        names=model_names,
        surfaces=tuple(case.surfaces[index] for index in order) if case.surfaces else (),
        painted_slices=tuple(case.painted_slices[index] for index in order) if case.painted_slices else (),
        masks=tuple(case.masks[index] for index in order) if case.masks else (),
    )


def _points_in_dimensions(points: Floats, dims: int) -> Floats:
    """Return (n, dims) points. Points in 3D suit a 2D model if their third coordinate is zero."""
    if points.shape[1] < dims or np.nan_to_num(points[:, dims:]).any():
        raise InputError(f"The model is in {dims}D, but these points are in {points.shape[1]}D. Give {dims}D points.")
    if np.isnan(points[:, 0]).all():
        raise InputError("None of the points was placed. Place at least one.")
    return points[:, :dims]
