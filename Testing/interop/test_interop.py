"""The conversions for programs that embed the library."""

import doctest

import numpy as np
import pytest
import SimpleITK as sitk
from vtkmodules.util.numpy_support import vtk_to_numpy

import shapemc
from shapemc import interop
from shapemc.imaging.phantom import chest_phantom


def test_the_example_of_the_module_runs(example_files):
    example_files(with_motion=False)
    results = doctest.testmod(interop, extraglobs={"np": np, "shapemc": shapemc})
    assert results.attempted > 0
    assert results.failed == 0


def test_the_ras_matrix_of_an_oblique_grid_agrees_with_simpleitk():
    image = sitk.Image(4, 5, 6, sitk.sitkUInt8)
    image.SetSpacing((0.5, 2.0, 3.0))
    image.SetOrigin((10.0, -20.0, 30.0))
    image.SetDirection(sitk.VersorTransform((1.0, 2.0, 3.0), 0.7).GetMatrix())
    left, posterior, superior = image.TransformIndexToPhysicalPoint((1, 2, 3))

    matrix = interop.ijk_to_ras_matrix(interop.grid_of(image))
    assert matrix @ [1, 2, 3, 1] == pytest.approx([-left, -posterior, superior, 1])

    grid = interop.grid_from_ijk_to_ras(matrix, image.GetSize())
    assert grid.to_world(np.array([1.0, 2.0, 3.0])) == pytest.approx([left, posterior, superior])


def test_polydata_has_ras_points_and_outward_normals():
    points = np.array([[0.0, 0, 0], [6, 0, 0], [0, 6, 0], [0, 0, 6]])
    faces = np.array([[0, 2, 1], [0, 1, 3], [0, 3, 2], [1, 2, 3]])
    polydata = interop.to_ras_polydata(shapemc.Mesh(points, faces), with_normals=True)

    ras_points = vtk_to_numpy(polydata.GetPoints().GetData())
    normals = vtk_to_numpy(polydata.GetPointData().GetNormals())
    assert ras_points.tolist() == [[0, 0, 0], [-6, 0, 0], [0, -6, 0], [0, 0, 6]]
    assert normals[1] == pytest.approx([-1, 0, 0])


def test_a_label_map_read_as_a_segmentation_names_its_lungs(tmp_path):
    shapemc.write_image(chest_phantom(0, 5).labels, tmp_path / "labels.nrrd")
    segmentation = interop.read_as_segmentation(tmp_path / "labels.nrrd")
    assert segmentation.GetMetaData("Segment0_Name").replace("-", " ") == "right lung"
    assert segmentation.GetMetaData("Segment1_Name").replace("-", " ") == "left lung"


def test_only_supported_files_and_their_folders_can_be_cases(tmp_path):
    (tmp_path / "notes.pdf").write_text("not a case")
    assert not interop.can_read_case(tmp_path / "notes.pdf")
    assert not interop.can_read_case(tmp_path)

    shapemc.write_points(np.eye(3), tmp_path / "landmarks.csv")
    assert interop.can_read_case(tmp_path / "landmarks.csv")
    assert interop.can_read_case(tmp_path)
    with pytest.raises(shapemc.InputError, match="no such file"):
        interop.can_read_case(tmp_path / "missing.nrrd")
