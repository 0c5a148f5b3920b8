"""The surface of one structure in one case, to which the atlas is registered or a model is fitted.

A surface is made from a mask in three steps:

1. Blur the mask, to hide the steps between voxels and the small vessels, and take its isosurface at one half.
2. Leave out cavities and small islands.
3. Mark the points that lie on the border of the scan. There the scan cuts the structure off, so they are not anatomy.

`segmented_region` finds such a border inside the scan, where a segmentation was cropped or left unfinished.
`remove_false_handles` corrects the topology of the one surface from which the atlas is made.
"""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from shapemc.arrays import Bools
from shapemc.errors import InputError
from shapemc.geometry.closest_points import kd_tree
from shapemc.geometry.grid import BoundedGrid, Grid
from shapemc.geometry.mesh import Mesh
from shapemc.geometry.mesh_repair import component_volumes, repair_mesh
from shapemc.imaging.masks import Mask, contour
from shapemc.imaging.morphology import close

# All the settings below were set by trial during development. "Radius" means `equivalent_radius`.

# The standard deviation of the blur
BLUR_MM = 2.0
MAX_BLUR_TO_RADIUS = 0.06  # small structures are blurred less
MIN_BLUR_VOXELS = 0.55  # thick slices are blurred more

MIN_COMPONENT_RATIO = 0.1  # of the volume of the largest component; smaller components are islands
MIN_RETAINED_VOLUME = 0.3  # of the mask's volume, inside its surface
MIN_VOLUME_TO_AREA = 1e-6  # volume / area^1.5 of a mesh that encloses anything; a ball has 0.094

# Recognizing a segmentation that ends abruptly
MIN_SLICES_FOR_FLAT_END = 20  # along the axis; in fewer slices even a natural end looks abrupt
SAMPLED_SLICES = 10  # about this many are searched for the largest slice
FLAT_END_TO_LARGEST = 0.3  # a natural end tapers to less than this fraction of the area of the largest slice,
FLAT_END_TO_NEIGHBOUR = 0.85  # or to less than this fraction of the area of the slice next to it
CROPPED_FILE_MARGIN_VOXELS = 3  # is added around a file that was cropped to the structure
SAME_AXES_TOLERANCE_MM = 1e-4

# Removing false handles. The sizes of the closing balls and of the margin are fractions of the radius.
CLOSING_RADII = (0.05, 0.1, 0.15, 0.22)  # the largest is 19 mm in a lung, and 5 mm in a vertebra
CLOSING_GRID_MARGIN = 0.25
VOXELS_PER_RADIUS = 25
CLOSING_BASE_BLUR_VOXELS = 0.7  # the blur after a closing is this,
CLOSING_BLUR_GROWTH_VOXELS = 4  # plus this times the closing's fraction of the radius


@dataclass(frozen=True, eq=False)
class StructureSurface:
    """A dense surface of one structure.

    Attributes:
        mesh: The closed, outward-facing surface in LPS mm.
        on_border: A (points,) mask of the points that follow the scan's border or close a hole, and are not anatomy.
        scan: The grid of the scan if that cuts the structure off, and otherwise None.
        dropped: The fraction of the volume that lay in islands, which were left out.
    """

    mesh: Mesh
    on_border: Bools
    scan: Grid | None = None
    dropped: float = 0.0

    @classmethod
    def from_mask(cls, mask: Mask, scan: Grid | None) -> "StructureSurface":
        """Return the smooth outer surface of a mask. `scan` is the grid that may cut it off, or None if none does."""
        mask = mask.canonical()  # the slightest change of a surface changes how the atlas is meshed
        sigma = min(BLUR_MM, MAX_BLUR_TO_RADIUS * equivalent_radius(mask.volume))
        sigmas = np.maximum(sigma, MIN_BLUR_VOXELS * mask.grid.spacing)
        values, grid = mask.blur_and_resample(sigmas, spacing=sigmas.min())
        mesh, island_fraction = _remove_islands_and_cavities(contour(values, grid))
        if mesh.volume < MIN_RETAINED_VOLUME * mask.volume:
            raise InputError("The structure is too thin or scattered to have a surface. Check its labels.")
        on_border = _points_on_scan_border(mesh, mask, scan, sigma)
        return cls(mesh, on_border, scan=scan if on_border.any() else None, dropped=island_fraction)

    @classmethod
    def from_mesh(cls, mesh: Mesh) -> "StructureSurface":
        """Return the outer surface of a user's mesh. Its holes are closed with lids, which count as a border."""
        closed, original_point_count = repair_mesh(mesh)
        encloses_volume = closed.volume > MIN_VOLUME_TO_AREA * closed.area**1.5
        if not encloses_volume:
            raise InputError("The mesh encloses no volume. Give a surface that surrounds the structure.")
        outer, island_fraction = _remove_islands_and_cavities(closed)

        # Removing components renumbers the points, so the centres of the lids are found again by their positions.
        lid_centres = closed.points[original_point_count:]
        on_border = np.zeros(len(outer.points), bool)
        if len(lid_centres):
            distances, _ = kd_tree(lid_centres).query(outer.points)
            on_border = distances == 0
        return cls(outer, on_border, scan=None, dropped=island_fraction)

    @property
    def border_fraction(self) -> float:
        """The fraction of the area that lies on the border."""
        face_on_border = self.on_border[self.mesh.faces].any(axis=1)
        return float(self.mesh.face_areas[face_on_border].sum() / self.mesh.area)


def equivalent_radius(volume: float) -> float:
    """Return the radius in mm of the ball that has this volume in mm³."""
    return float(np.cbrt(3 * abs(volume) / (4 * np.pi)))


def _remove_islands_and_cavities(mesh: Mesh) -> tuple[Mesh, float]:
    """Return the large outward-facing components of a mesh, and the fraction of the volume that the islands had."""
    if not len(mesh.faces):
        return mesh, 0.0
    volumes = component_volumes(mesh).clip(0)  # the surface of a cavity faces inward, so its volume is negative
    is_large = volumes >= MIN_COMPONENT_RATIO * volumes.max()
    if is_large.all():  # The mesh keeps the measures that were computed for it.
        return mesh, 0.0
    component_of_face = mesh.pieces[mesh.faces[:, 0]]
    return mesh.submesh(is_large[component_of_face]), float(volumes[~is_large].sum() / volumes.sum())


def _points_on_scan_border(mesh: Mesh, mask: Mask, scan: Grid | None, sigma: float) -> Bools:
    """Return a (points,) mask of the surface of `mask`, blurred by `sigma` mm, where the scan cuts it off."""
    no_points = np.zeros(len(mesh.points), bool)
    if scan is None:
        return no_points
    if isinstance(scan, BoundedGrid):
        is_near_edge_of_view = scan.depths_in_view(mesh.points) < sigma
        return is_near_edge_of_view | _points_on_scan_border(mesh, mask, Grid(scan.size, scan.to_world), sigma)
    # This (2, 3) array tells which of the six faces of the scan the mask touches.
    touches_face = scan.border_distances(mask.grid.corners()).min(axis=0) < scan.spacing
    # A file that was cropped to the structure touches it on every side, but cuts nothing off.
    if touches_face.all() or not touches_face.any():
        return no_points
    is_near_face = scan.border_distances(mesh.points) < np.maximum(sigma, MIN_BLUR_VOXELS * scan.spacing)
    return (is_near_face & touches_face).any(axis=(1, 2))


def segmented_region(mask: Mask, scan: Grid) -> Grid:
    """Return the part of the scan that was segmented. It ends wherever the mask ends abruptly in a large flat face.

    Such a face shows that the segmentation was cropped or left unfinished, so that the structure continues beyond it.
    The mask must be cropped to its bounding box. If its axes are not those of the scan, the whole scan is returned.
    """
    if not np.allclose(mask.grid.to_world.matrix, scan.to_world.matrix, atol=SAME_AXES_TOLERANCE_MM):
        return scan
    mask_corners = np.round(scan.indices(mask.grid.corners()))
    mask_start = mask_corners.min(axis=0)
    mask_stop = mask_corners.max(axis=0) + 1

    start = np.zeros(3)
    stop = np.array(scan.size, float)
    is_cropped_to_structure = (mask_start <= start).all() and (mask_stop >= stop).all()
    if is_cropped_to_structure:
        start -= CROPPED_FILE_MARGIN_VOXELS
        stop += CROPPED_FILE_MARGIN_VOXELS

    for axis in range(3):
        slices = np.moveaxis(mask.inside, 2 - axis, 0)
        if len(slices) < MIN_SLICES_FOR_FLAT_END:
            continue
        largest_area = max(np.count_nonzero(mask_slice) for mask_slice in slices[:: len(slices) // SAMPLED_SLICES])
        if _is_flat_end(slices[0], slices[1], largest_area):
            start[axis] = mask_start[axis]
        if _is_flat_end(slices[-1], slices[-2], largest_area):
            stop[axis] = mask_stop[axis]
    return scan.subgrid(start, size=tuple((stop - start).astype(int).tolist()))


def _is_flat_end(end_slice: Bools, neighbour_slice: Bools, largest_area: int | np.integer) -> bool:
    """Return whether the last slice of a mask is too large to be a natural end. Areas are numbers of voxels."""
    area = np.count_nonzero(end_slice)
    neighbour_area = np.count_nonzero(neighbour_slice)
    return bool(area > FLAT_END_TO_LARGEST * largest_area and area > FLAT_END_TO_NEIGHBOUR * neighbour_area)


def remove_false_handles(mesh: Mesh) -> Mesh:
    """Return a closed manifold surface like `mesh`, without the handles that vessels and noise leave in a mask.

    The enclosed volume is closed with larger and larger balls. The result comes from the smallest ball that leaves the
    fewest handles. A true hole, such as the canal of a vertebra, is wider than the largest ball, and so it stays.
    """
    if mesh.is_sphere:
        return mesh
    radius = equivalent_radius(mesh.volume)
    grid = Grid.around(mesh.points, spacing=radius / VOXELS_PER_RADIUS, margin=CLOSING_GRID_MARGIN * radius)
    inside = Mask.from_mesh(mesh, grid).inside
    candidates = []
    for fraction in CLOSING_RADII:
        closed = close(inside, fraction * radius, grid.spacing)
        # A closing fills thin tunnels. The blur breaks thin bridges, which are the other cause of handles.
        sigma = CLOSING_BASE_BLUR_VOXELS + CLOSING_BLUR_GROWTH_VOXELS * fraction
        blurred = ndimage.gaussian_filter(closed.astype(np.float32), sigma)
        surface, _ = _remove_islands_and_cavities(contour(blurred, grid))
        if surface.handles == 0:
            return surface
        candidates.append(surface)
    return min(candidates, key=lambda candidate: candidate.handles)
