"""Binary masks of structures, and the conversions between masks and meshes."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import permutations
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from vtkmodules.util.numpy_support import numpy_to_vtk, vtk_to_numpy
from vtkmodules.vtkCommonDataModel import vtkImageData
from vtkmodules.vtkFiltersCore import vtkFlyingEdges3D
from vtkmodules.vtkImagingStencil import vtkImageStencilToImage, vtkPolyDataToImageStencil

from shapemc.arrays import Bools, Floats
from shapemc.geometry.affine import Affine
from shapemc.geometry.grid import Grid
from shapemc.geometry.mesh import Mesh
from shapemc.geometry.polydata import from_polydata, to_polydata
from shapemc.imaging.label_runs import VOXELS_PER_SLAB, LabelRuns

# Both are in standard deviations of the Gaussian, and were set by trial during development.
GAUSSIAN_TRUNCATION = 3.5
BLUR_MARGIN = 2  # around a blurred mask, in addition to one voxel, so that its contour is closed

# Both steps are far above the errors of single precision. They move no voxel of a 512³ scan by more than 0.02 voxels.
# As powers of two, they leave the spacings of most CTs, which are a field of view divided by 512, as they are.
AXIS_ROUNDING_VOXELS = 2**-15
ORIGIN_ROUNDING_VOXELS = 2**-6


@dataclass(frozen=True, eq=False)
class Mask:
    """The voxels of one structure.

    Attributes:
        inside: A [k, j, i] array that is true in the structure.
        grid: The grid of that array. It may be only a box around the structure, and not the whole scan.
    """

    inside: Bools
    grid: Grid

    @classmethod
    def from_labels(cls, voxels: NDArray[Any], grid: Grid, labels: Sequence[int]) -> "Mask":
        """Return the mask of the [k, j, i] voxels that have one of the labels, cropped to its bounding box."""
        return cls.from_runs(LabelRuns(voxels), grid, labels)

    @classmethod
    def from_runs(cls, runs: LabelRuns, grid: Grid, labels: Sequence[int]) -> "Mask":
        """Return what `from_labels` does. This is faster if the runs of a label map are needed more than once."""
        inside, first = runs.cropped_mask(labels)
        return cls(inside, grid.subgrid(first[::-1].astype(float), size=inside.shape[::-1]))

    @classmethod
    def from_mesh(cls, mesh: Mesh, grid: Grid) -> "Mask":
        """Return the mask of the voxels of the grid whose centres lie inside a closed mesh."""
        mesh_in_indices = mesh.with_points(grid.indices(mesh.points))
        size_i, size_j, size_k = grid.size
        stencil = vtkPolyDataToImageStencil()
        stencil.SetInputData(to_polydata(mesh_in_indices))
        stencil.SetOutputWholeExtent(0, size_i - 1, 0, size_j - 1, 0, size_k - 1)
        to_image = vtkImageStencilToImage()
        to_image.SetInputConnection(stencil.GetOutputPort())
        to_image.Update()
        voxels = vtk_to_numpy(to_image.GetOutput().GetPointData().GetScalars())
        return cls(voxels.reshape(grid.shape) > 0, grid)

    @property
    def volume(self) -> float:
        """The volume of the structure in mm³."""
        return np.count_nonzero(self.inside) * self.grid.voxel_volume

    def reoriented(self, axes: Floats | None = None) -> "Mask":
        """Return the same voxels, with the axes reordered and reversed to run as nearly as possible along `axes`.

        `axes` is a (3, 3) matrix whose columns are the wanted directions of i, j and k. By default they are x, y and z.
        """
        matrix = self.grid.to_world.matrix
        wanted = np.eye(3) if axes is None else axes / np.linalg.norm(axes, axis=0)
        cosines = wanted.T @ (matrix / self.grid.spacing)  # between each wanted axis and each present one
        order = list(max(permutations(range(3)), key=lambda order: np.abs(cosines[range(3), order]).sum()))
        is_reversed = cosines[range(3), order] < 0

        inside = self.inside.T.transpose(order)  # indexed [i, j, k]
        inside = np.flip(inside, tuple(np.flatnonzero(is_reversed)))
        origin = self.grid.to_world.offset + matrix[:, order] @ (is_reversed * (np.array(inside.shape) - 1))
        to_world = Affine(matrix[:, order] * np.where(is_reversed, -1, 1), origin)
        return Mask(np.ascontiguousarray(inside.T), Grid(inside.shape, to_world))

    def canonical(self) -> "Mask":
        """Return the mask in a form that is the same for every file that holds these voxels.

        The axes run along x, y and z. The grid is rounded, because NIfTI stores it in single precision.
        """
        mask = self.reoriented()
        voxel_size = 2 ** np.round(np.log2(mask.grid.spacing.min()))
        axis_step = AXIS_ROUNDING_VOXELS * voxel_size
        origin_step = ORIGIN_ROUNDING_VOXELS * voxel_size
        matrix = np.round(mask.grid.to_world.matrix / axis_step) * axis_step
        origin = np.round(mask.grid.to_world.offset / origin_step) * origin_step
        return Mask(mask.inside, Grid(mask.grid.size, Affine(matrix, origin)))

    def blur_and_resample(self, sigmas: Floats, spacing: float) -> tuple[Floats, Grid]:
        """Return the mask smoothed by a Gaussian, as [k, j, i] values from 0 to 1 on a new grid, and that grid.

        Args:
            sigmas: The (3,) standard deviations of the Gaussian along (i, j, k) in mm.
            spacing: The size in mm of the cubic voxels of the new grid, which has an empty margin around the mask.
        """
        # These are measured in voxels of the mask.
        steps = spacing / self.grid.spacing
        voxel_sigmas = sigmas / self.grid.spacing
        margins = BLUR_MARGIN * voxel_sigmas + steps
        size = np.ceil((np.array(self.grid.size) - 1 + 2 * margins) / steps).astype(int) + 1

        matrices = []
        for axis in range(3):
            positions = steps[axis] * np.arange(size[axis]) - margins[axis]
            matrices.append(_gaussian_sampling_matrix(self.grid.size[axis], positions, voxel_sigmas[axis]))
        matrix_i, matrix_j, matrix_k = matrices

        # One slab of slices is reduced at a time, so that the mask is never held as floats at its full resolution.
        size_i, size_j, size_k = size
        slice_count, row_count, row_length = self.inside.shape
        slices_per_slab = VOXELS_PER_SLAB // (row_count * row_length) + 1
        reduced = np.empty((slice_count, size_j, size_i), np.float32)
        for first in range(0, slice_count, slices_per_slab):
            slab = slice(first, first + slices_per_slab)
            rows = self.inside[slab].swapaxes(0, 1).astype(np.float32, order="C")  # [j, k, i]
            columns = (matrix_j @ rows.reshape(row_count, -1)).reshape(-1, row_length).T  # [i, j and k]
            reduced[slab] = (matrix_i @ columns).reshape(size_i, size_j, -1).T
        values = (matrix_k @ reduced.reshape(slice_count, -1)).reshape(size_k, size_j, size_i)
        grid = self.grid.subgrid(start=-margins, size=tuple(size.tolist()), step=steps)
        return values, grid


def _gaussian_sampling_matrix(count: int, positions: Floats, sigma: float) -> sparse.csr_array:
    """Return the sparse (m, count) matrix that smooths a row of `count` voxels and samples it at the (m,) positions.

    The positions and `sigma` are in voxels. Beyond its ends the row counts as zero.
    """
    radius = int(np.ceil(GAUSSIAN_TRUNCATION * sigma))
    columns = np.round(positions).astype(int)[:, None] + np.arange(-radius, radius + 1)
    weights = np.exp(-0.5 * ((columns - positions[:, None]) / sigma) ** 2)
    weights /= weights.sum(axis=1, keepdims=True)
    is_in_row = (columns >= 0) & (columns < count)
    rows, _ = np.nonzero(is_in_row)
    entries = weights[is_in_row].astype(np.float32)
    return sparse.csr_array((entries, (rows, columns[is_in_row])), shape=(len(positions), count))


def contour(values: Floats, grid: Grid, level: float = 0.5) -> Mesh:
    """Return the outward-facing isosurface, in LPS mm, around the [k, j, i] values that exceed `level`."""
    image = vtkImageData()
    image.SetDimensions(grid.size)
    image.GetPointData().SetScalars(numpy_to_vtk(values.ravel()))

    flying_edges = vtkFlyingEdges3D()
    flying_edges.SetInputData(image)
    flying_edges.SetValue(0, level)
    flying_edges.ComputeNormalsOff()
    flying_edges.ComputeScalarsOff()
    flying_edges.Update()

    mesh_in_indices = from_polydata(flying_edges.GetOutput())
    mesh = mesh_in_indices.with_points(grid.to_world(mesh_in_indices.points))
    is_left_handed = np.linalg.det(grid.to_world.matrix) < 0
    return mesh.reversed() if is_left_handed else mesh
