"""A model as geometry that can be drawn: points in space, the cells that join them, and how the modes move them.

1. Place the model's values in 3D. Shapes are drawn as they are, displacements are added to their positions, a series
   of scalars becomes a graph, and the intensities of an image only colour their positions.
2. If there are too many points, reduce them by vertex clustering (Rossignac and Borrel).
3. Join the points: by the model's triangles, or by line segments if the points follow contours in a plane.

The constants of this module affect only the picture. They were set by trial during development.
"""

from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree

from shapemc.arrays import Floats, Ints, dot_products, lengths
from shapemc.geometry.mesh import Mesh
from shapemc.io.points import pad_to_3d
from shapemc.models.domain import CUBIC_MM_PER_LITRE
from shapemc.models.model import Model

MAX_DISPLAY_POINTS = 6000  # The report and the figures draw at most this many points.
GRAPH_ASPECT_RATIO = 3  # The graph of a series of scalars is this many times as wide as it is high.

# Vertex clustering begins with this many cells along the longest axis, and enlarges the cells until few enough remain.
INITIAL_CELLS_ACROSS = 300
CELL_GROWTH_MARGIN = 1.05  # Each round enlarges the cells by this much more than the estimate, so that few are needed.
CELL_INDEX_BITS = 12  # A cell's three indices and its structure are packed into one integer.

# Points follow contours if the median step between successive points is at most this many nearest-neighbour distances.
MAX_STEP_IN_NEIGHBOUR_DISTANCES = 2
NEIGHBOUR_SAMPLE_SIZE = 500  # About this many points are used to estimate that distance.
# A step that is longer than either limit is a jump from one contour to the next.
JUMP_IN_MEDIAN_STEPS = 4
JUMP_IN_ADJACENT_STEPS = 2.5
# A contour is closed if the distance between its ends is at most this many times its longest step.
MAX_CLOSING_IN_STEPS = 1.3


@dataclass(frozen=True, eq=False)
class DisplayGeometry:
    """What the report, the figures and the pyvista window draw.

    Attributes:
        points: (n, 3) the mean. Flat geometry has z = 0 and is seen as images are, with y pointing down.
        modes: (k, n, 3) the change for one standard deviation of each mode.
        moves: Whether that change moves the points. The intensities of an image only colour them.
        variation: (n,) the root mean square change over all the model's modes.
        structures: (n,) the structure of each point, numbered from 0.
        faces: (t, 3) the points of each triangle, which faces outward. There may be none.
        lines: (e, 2) the points of each segment of a contour. There may be none.
        positive_directions: (n, 3) unit vectors along which a change counts as positive: the outward normals of a
            surface, or the direction of a larger scalar. It is None for other models, whose changes have no sign.
        model_points: (n,) the number that each point has in the model.
        values_to_3d: (dims, 3) turns a change of the model's values into a 3D vector.
    """

    points: Floats
    modes: Floats
    moves: bool
    variation: Floats
    structures: Ints
    faces: Ints
    lines: Ints
    positive_directions: Floats | None
    model_points: Ints
    values_to_3d: Floats

    @property
    def is_flat(self) -> bool:
        """Whether all points lie in the plane z = 0."""
        return not self.points[:, 2].any()

    @property
    def sign_words(self) -> tuple[str, str]:
        """What a negative and a positive change are called."""
        return ("lower", "higher") if len(self.values_to_3d) == 1 else ("inward", "outward")

    def change_sizes(self, change: Floats) -> Floats:
        """Return the (..., n) signed sizes of a (..., n, 3) change, or its lengths if it has no sign."""
        if self.positive_directions is None:
            return lengths(change)
        return np.sum(change * self.positive_directions, axis=-1)


def display_geometry(model: Model, modes: int, max_points: int | None = None) -> DisplayGeometry:
    """Return the mean and the leading `modes` of a model, on at most `max_points` of its points."""
    domain = model.domain
    point_count, dims = model.mean.shape
    site_dims = domain.sites(model.mean).shape[1]
    points, values_to_3d = _place_in_3d(model)
    structures = _structure_of_points(model)

    representatives, cluster_of_point = _cluster_vertices(points, structures, max_points or point_count)
    faces = np.empty((0, 3), int)
    lines = np.empty((0, 2), int)
    is_flat = not points[:, 2].any()
    if domain.faces is not None:
        faces = _without_collapsed_cells(cluster_of_point[_outward_faces(points, domain.faces, structures)])
    elif is_flat and (domain.positions is None or site_dims == 1):
        groups = structures if domain.parts is None else domain.parts
        lines = _without_collapsed_cells(cluster_of_point[_contour_segments(points, groups)])

    positive_directions = None
    if dims == 1:
        positive_directions = np.tile(values_to_3d, (len(representatives), 1))
    elif len(faces) and dims == site_dims == 3 and not is_flat:
        positive_directions = Mesh(points[representatives], faces).point_normals

    basis = model.basis.reshape(point_count, dims, -1)[representatives]
    squared_mode_lengths = np.einsum("ndk,ndk->nk", basis, basis)
    scaled_modes = basis[..., :modes] * model.deviations[:modes]
    return DisplayGeometry(
        points=points[representatives],
        modes=scaled_modes.transpose(2, 0, 1) @ values_to_3d,
        moves=dims == site_dims,
        variation=np.sqrt(squared_mode_lengths @ model.variances),
        structures=structures[representatives],
        faces=faces,
        lines=lines,
        positive_directions=positive_directions,
        model_points=representatives,
        values_to_3d=values_to_3d,
    )


def displacement_arrays(model: Model, shape: Floats) -> dict[str, Floats]:
    """Return point data for a (points, 2 or 3) instance of a shape model, in LPS mm.

    `displacement` is the vector from the mean. A surface also gets its part along the mean's outward normal.
    """
    arrays = {"displacement": pad_to_3d(shape - model.mean)}
    if model.domain.faces is not None and model.mean.shape[1] == 3:
        faces = _outward_faces(model.mean, model.domain.faces, _structure_of_points(model))
        arrays["outward_displacement"] = dot_products(arrays["displacement"], Mesh(model.mean, faces).point_normals)
    return arrays


def structure_litres(model: Model) -> list[float]:
    """Return the volume of each structure of the mean, in litres. The list is empty unless all are closed surfaces."""
    if model.domain.kind != "surface" or model.mean.shape[1] != 3:
        return []
    meshes = model.domain.meshes(model.mean)
    if not all(_encloses_volume(mesh) for mesh in meshes):
        return []
    return [abs(mesh.volume) / CUBIC_MM_PER_LITRE for mesh in meshes]


def _structure_of_points(model: Model) -> Ints:
    structures = np.zeros(len(model.mean), int)
    for number, structure in enumerate(model.domain.structures):
        structures[structure.rows] = number
    return structures


def _outward_faces(points: Floats, faces: Ints, structures: Ints) -> Ints:
    """Return the (t, 3) faces, reversed in each structure whose normals point towards its centre on the whole."""
    mesh = Mesh(points, faces)
    outward_faces = faces.copy()
    structure_of_face = structures[faces[:, 0]]
    for structure in np.unique(structure_of_face):
        selected = structure_of_face == structure
        centres = mesh.face_centres[selected]
        if np.vdot(centres - centres.mean(axis=0), mesh.face_vectors[selected]) < 0:
            outward_faces[selected] = faces[selected, ::-1]
    return outward_faces


def _place_in_3d(model: Model) -> tuple[Floats, Floats]:
    """Return the (points, 3) locations of the mean, and the (dims, 3) matrix that turns a value into a 3D vector."""
    dims = model.mean.shape[1]
    sites = model.domain.sites(model.mean)
    site_dims = sites.shape[1]
    values_to_3d = np.eye(dims, 3)
    if dims == site_dims == 1:
        # This is a graph. Flat geometry has y pointing down, so a larger value needs a smaller y.
        values_to_3d = np.array([[0.0, -1.0, 0.0]])
        height = np.ptp(model.mean) + 2 * model.variability().max()
        sites = sites * (GRAPH_ASPECT_RATIO * height) / (np.ptp(sites) or 1)

    points = sites @ np.eye(site_dims, 3)
    values_are_displacements = dims == site_dims and not model.domain.holds_coordinates(dims)
    if values_are_displacements:
        points += model.mean @ values_to_3d
    return points, values_to_3d


def _cluster_vertices(points: Floats, structures: Ints, max_points: int) -> tuple[Ints, Ints]:
    """Merge the points of one structure that lie in one cell of a grid.

    Returns:
        The (clusters,) index of the point that represents each cluster, and the (points,) cluster of each point.
    """
    cluster_of_point = np.arange(len(points))
    if len(points) <= max_points:
        return cluster_of_point, cluster_of_point

    offsets = points - points.min(axis=0)
    cell_width = offsets.max() / INITIAL_CELLS_ACROSS
    axis_multipliers = 2 ** (CELL_INDEX_BITS * np.arange(3, dtype=np.int64))
    cluster_count = len(points)
    while cluster_count > max_points and cell_width < 2 * offsets.max():
        cell_indices = (offsets / cell_width).astype(np.int64)
        keys = cell_indices @ axis_multipliers + (structures << (3 * CELL_INDEX_BITS))
        unique_keys, cluster_of_point = np.unique(keys, return_inverse=True)
        cluster_count = len(unique_keys)
        # On a surface, the number of occupied cells falls with the square of their width.
        cell_width *= CELL_GROWTH_MARGIN * np.sqrt(cluster_count / max_points)

    # Each cluster is represented by its point that is nearest to its centroid.
    coordinate_sums = np.stack([np.bincount(cluster_of_point, weights=axis) for axis in points.T], axis=1)
    centroids = coordinate_sums / np.bincount(cluster_of_point)[:, None]
    nearest_first = np.argsort(lengths(points - centroids[cluster_of_point]))
    _, first_of_each_cluster = np.unique(cluster_of_point[nearest_first], return_index=True)
    return nearest_first[first_of_each_cluster], cluster_of_point


def _without_collapsed_cells(cells: Ints) -> Ints:
    """Return the (t, 3) triangles or (e, 2) segments whose corners are all different points."""
    has_distinct_corners = (cells != np.roll(cells, 1, axis=1)).all(axis=1)
    return cells[has_distinct_corners]


def _contour_segments(points: Floats, groups: Ints) -> Ints:
    """Return (e, 2) segments between successive points if their order follows contours, and otherwise none.

    A contour ends at a jump and where the (points,) group changes. One that ends near its start is closed.
    """
    no_segments = np.empty((0, 2), int)
    if len(points) < 3:
        return no_segments
    steps = lengths(np.diff(points, axis=0))
    sample = points[:: len(points) // NEIGHBOUR_SAMPLE_SIZE + 1]
    distances, _ = KDTree(points).query(sample, k=2)  # The nearest point is the sampled point itself.
    if np.median(steps) > MAX_STEP_IN_NEIGHBOUR_DISTANCES * np.median(distances[:, 1]):
        return no_segments

    padded_steps = np.pad(steps, 1, constant_values=np.inf)
    longer_adjacent_steps = np.maximum(padded_steps[:-2], padded_steps[2:])
    is_jump = steps > np.minimum(
        JUMP_IN_MEDIAN_STEPS * np.median(steps), JUMP_IN_ADJACENT_STEPS * longer_adjacent_steps
    )
    contour_starts = np.flatnonzero(is_jump | (np.diff(groups) != 0)) + 1

    segments = []
    for contour in np.split(np.arange(len(points)), contour_starts):
        end_distance = lengths(points[contour[0]] - points[contour[-1]])
        if len(contour) > 3 and end_distance <= MAX_CLOSING_IN_STEPS * steps[contour[:-1]].max():
            contour = np.append(contour, contour[0])
        segments.append(np.c_[contour[:-1], contour[1:]])
    return np.concatenate(segments)


def _encloses_volume(mesh: Mesh) -> bool:
    """Return whether the mesh is closed and consistently oriented: each edge occurs equally often in each direction."""
    starts, ends = mesh.half_edges.T.astype(np.int64)
    forward_keys = starts * len(mesh.points) + ends
    backward_keys = ends * len(mesh.points) + starts
    return len(starts) > 0 and np.array_equal(np.sort(forward_keys), np.sort(backward_keys))
