"""A model as something to look at: points in space, what joins them, and how the leading modes move them."""

from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree

from shapemc.arrays import Floats, Ints, lengths
from shapemc.geometry.mesh import Mesh
from shapemc.models.model import Model


@dataclass(frozen=True, eq=False)
class DisplayGeometry:
    """What the report and the pyvista window draw.

    Attributes:
        points: (n, 3) the mean. A flat scene has z = 0 and is seen as images are, with y pointing down.
        modes: (k, n, 3) the change for one standard deviation of each mode.
        moves: whether that change moves the points; intensities in an image only colour them.
        variation: (n,) the root mean square change over all the model's modes.
        structures: (n,) the structure of each point, numbered from 0.
        faces: (t, 3) triangles, and `lines` (e, 2) the segments of contours. Either may be empty.
    """

    points: Floats
    modes: Floats
    moves: bool
    variation: Floats
    structures: Ints
    faces: Ints
    lines: Ints

    @property
    def is_flat(self) -> bool:
        return not self.points[:, 2].any()


def display_geometry(model: Model, modes: int, most_points: int | None = None) -> DisplayGeometry:
    """The leading `modes` of a model, on at most `most_points` of its points."""
    domain, (count, dims) = model.domain, model.mean.shape
    sites, lift = domain.sites(model.mean), np.eye(dims, 3)
    if dims == sites.shape[1] == 1:  # a graph, three times as wide as high
        lift, width = -np.eye(1, 3, 1), 3 * (np.ptp(model.mean) + 2 * model.variability().max())
        sites = sites * width / (np.ptp(sites) or 1)
    moves, points = dims == sites.shape[1], sites @ np.eye(sites.shape[1], 3)
    if moves and not domain.holds_coordinates(dims):
        points += model.mean @ lift
    structures = np.zeros(count, int)
    for number, structure in enumerate(domain.structures):
        structures[structure.rows] = number

    kept, merged = _thinned(points, structures, most_points or count)
    faces, lines = np.empty((0, 3), int), np.empty((0, 2), int)
    if domain.faces is not None:
        faces = _cells(merged[domain.faces])
    elif not points[:, 2].any() and (domain.positions is None or sites.shape[1] == 1):
        lines = _cells(merged[_contours(points, structures if domain.parts is None else domain.parts)])
    basis = model.basis.reshape(count, dims, -1)[kept]
    variation = np.sqrt(np.einsum("ndk,ndk->nk", basis, basis) @ model.variances)
    changes = (basis[..., :modes] * model.deviations[:modes]).transpose(2, 0, 1) @ lift
    return DisplayGeometry(points[kept], changes, moves, variation, structures[kept], faces, lines)


def structure_litres(model: Model) -> list[float]:
    """The mean's volume for each structure; none unless all are closed surfaces in space."""
    if model.mean.shape[1] != 3 or not model.domain.holds_coordinates(3):
        return []
    meshes = model.domain.meshes(model.mean)
    return [abs(mesh.volume) / 1e6 for mesh in meshes] if all(map(_encloses, meshes)) else []


def _encloses(mesh: Mesh) -> bool:
    """Each edge is run once in each direction."""
    (start, end), count = mesh.half_edges.T.astype(np.int64), len(mesh.points)
    return len(start) > 0 and np.array_equal(np.sort(start * count + end), np.sort(end * count + start))


def _thinned(points: Floats, structures: Ints, most: int) -> tuple[Ints, Ints]:
    """The point that stands for each cell of a grid, and each point's cell (Rossignac and Borrel's clustering)."""
    if len(points) <= most:
        return np.arange(len(points)), np.arange(len(points))
    offsets = points - points.min(axis=0)
    width, cells = offsets.max() / 300, np.arange(len(points))
    while cells.max() >= most and width < 2 * offsets.max():
        keys = (offsets / width).astype(np.int64) @ [1, 2**12, 2**24] + (structures << 36)
        cells = np.unique(keys, return_inverse=True)[1]
        width *= 1.05 * np.sqrt((cells.max() + 1) / most)
    centres = np.stack([np.bincount(cells, axis) for axis in points.T], axis=1) / np.bincount(cells)[:, None]
    order = np.argsort(lengths(points - centres[cells]))
    return order[np.unique(cells[order], return_index=True)[1]], cells


def _cells(corners: Ints) -> Ints:
    """The triangles or segments that merging has not collapsed."""
    return corners[(corners != np.roll(corners, 1, axis=1)).all(axis=1)]


def _contours(points: Floats, groups: Ints) -> Ints:
    """(e, 2) segments between successive points, if their order follows outlines. One that returns is closed."""
    steps = lengths(np.diff(points, axis=0))
    some = points[:: len(points) // 500 + 1]
    if len(points) < 3 or np.median(steps) > 2 * np.median(KDTree(points).query(some, 2)[0][:, 1]):
        return np.empty((0, 2), int)
    lines = []
    padded = np.pad(steps, 1, constant_values=np.inf)
    jumps = steps > np.minimum(4 * np.median(steps), 2.5 * np.maximum(padded[:-2], padded[2:]))
    breaks = jumps | (np.diff(groups) != 0)
    for run in np.split(np.arange(len(points)), np.flatnonzero(breaks) + 1):
        if len(run) > 3 and lengths(points[run[0]] - points[run[-1]]) <= 1.3 * steps[run[:-1]].max():
            run = np.append(run, run[0])
        lines.append(np.c_[run[:-1], run[1:]])
    return np.concatenate(lines)
