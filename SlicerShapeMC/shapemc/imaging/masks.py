"""A structure as voxels, and the smooth surface around them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from vtkmodules.util.numpy_support import numpy_to_vtk, vtk_to_numpy
from vtkmodules.vtkCommonDataModel import vtkImageData
from vtkmodules.vtkFiltersCore import vtkFlyingEdges3D
from vtkmodules.vtkImagingStencil import vtkImageStencilToImage, vtkPolyDataToImageStencil

from shapemc.arrays import Bools, Floats
from shapemc.geometry.grid import Grid
from shapemc.geometry.mesh import Mesh
from shapemc.geometry.polydata import from_polydata, to_polydata


@dataclass(frozen=True, eq=False)
class Mask:
    """The voxels [k, j, i] that are `inside` a structure, on a grid that may be just a box around it."""

    inside: Bools
    grid: Grid

    @classmethod
    def from_labels(cls, voxels: NDArray[Any], grid: Grid, labels: Sequence[int]) -> "Mask":
        """The voxels that hold one of the labels, in their bounding box."""
        box = _bounding_box(voxels)
        inside = np.zeros(voxels[box].shape, bool)
        for found, layer in zip(inside, voxels[box], strict=True):  # a slice at a time stays in the cache
            layer = np.ascontiguousarray(layer)
            for label in labels:
                found |= layer == label
        tight = _bounding_box(inside)
        start = np.array([outer.start + inner.start for outer, inner in zip(box, tight, strict=True)][::-1], float)
        return cls(inside[tight], grid.subgrid(start, inside[tight].shape[::-1]))

    @classmethod
    def from_mesh(cls, mesh: Mesh, grid: Grid) -> "Mask":
        """The voxels whose centres a closed mesh encloses."""
        stencil, image = vtkPolyDataToImageStencil(), vtkImageStencilToImage()
        stencil.SetInputData(to_polydata(mesh.with_points(grid.indices(mesh.points))))
        stencil.SetOutputWholeExtent([end for size in grid.size for end in (0, size - 1)])
        image.SetInputConnection(stencil.GetOutputPort())
        image.Update()
        return cls(vtk_to_numpy(image.GetOutput().GetPointData().GetScalars()).reshape(grid.shape) > 0, grid)

    @property
    def volume(self) -> float:
        """In mm³."""
        return np.count_nonzero(self.inside) * self.grid.voxel_volume

    def blurred(self, blur: Floats, spacing: float) -> tuple[Floats, Grid]:
        """The mask under a Gaussian of `blur` mm along (i, j, k), on a grid of cubes with an empty margin."""
        values: NDArray[Any] = self.inside
        step, width = spacing / self.grid.spacing, blur / self.grid.spacing
        start = -2 * width - step
        size = np.ceil((np.array(self.grid.size) - 1 - 2 * start) / step).astype(int) + 1
        across, down, along = (
            _gaussian_rows(self.grid.size[axis], start[axis] + step[axis] * np.arange(size[axis]), width[axis])
            for axis in range(3)
        )
        values = np.stack([across @ (down @ layer.astype(np.float32)).T for layer in values])
        values = (along @ values.reshape(len(values), -1)).reshape(size[2], size[0], size[1]).transpose(0, 2, 1)
        return np.ascontiguousarray(values), self.grid.subgrid(start, tuple(size.tolist()), step)


def contour(values: Floats, grid: Grid, level: float = 0.5) -> Mesh:
    """The surface around the [k, j, i] values that exceed `level`, facing outward."""
    image, edges = vtkImageData(), vtkFlyingEdges3D()
    image.SetDimensions(grid.size)
    image.GetPointData().SetScalars(numpy_to_vtk(values.ravel()))
    edges.SetInputData(image)
    edges.SetValue(0, level)
    edges.ComputeNormalsOff()
    edges.ComputeScalarsOff()
    edges.Update()
    mesh = from_polydata(edges.GetOutput())
    mirrored = np.linalg.det(grid.to_world.matrix) < 0
    return Mesh(grid.to_world(mesh.points), mesh.faces[:, ::-1] if mirrored else mesh.faces)


def _bounding_box(voxels: NDArray[Any]) -> tuple[slice, ...]:
    """The slices that hold all positive voxels."""
    plane = voxels.max(axis=0, initial=0)
    profiles = voxels.max(axis=(1, 2), initial=0), plane.max(axis=1, initial=0), plane.max(axis=0, initial=0)
    return tuple(slice(used[0], used[-1] + 1) if len(used) else slice(0, 0) for used in map(np.flatnonzero, profiles))


def _gaussian_rows(count: int, places: Floats, width: float) -> sparse.csr_array:
    """(places, count) weights that sample a blurred row of voxels, which is empty past its ends."""
    reach = int(np.ceil(3.5 * width))
    columns = np.round(places).astype(int)[:, None] + np.arange(-reach, reach + 1)
    weights = np.exp(-0.5 * ((columns - places[:, None]) / width) ** 2)
    weights /= weights.sum(axis=1, keepdims=True)
    real = (columns >= 0) & (columns < count)
    entries = weights[real].astype(np.float32), (np.nonzero(real)[0], columns[real])
    return sparse.csr_array(entries, shape=(len(places), count))
