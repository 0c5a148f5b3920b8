"""The Segment Editor effect, with Slicer's own undo and masking."""

from functools import partial
from zipfile import ZipFile

import numpy as np
import pytest
import SimpleITK as sitk
import slicer
from PySide6.QtCore import Qt
from vtkmodules.util.numpy_support import vtk_to_numpy
from vtkmodules.vtkCommonCore import vtkPoints
from vtkmodules.vtkCommonTransforms import vtkThinPlateSplineTransform

import shapemc
from shapemc import InputError
from shapemc.imaging.masks import Mask
from shapemc.imaging.phantom import chest_phantom
from shapemc.interop import from_ras_polydata, grid_of
from ShapeMCLib.effect.sessions import REGION_COLOURS, UNTICKED_COLOUR
from ShapeMCLib.nodes.scene import find_nodes, remove_nodes
from ShapeMCLib.shape_model import ShapeModel
from slicer_host import pythonqt
from slicer_host.editor import OPTIONS_WIDTH_PIXELS, SegmentEditor
from slicer_host.specimens import (
    ball_mask,
    model_points,
    put_under_transform,
    rigid_matrix,
    segment_mask,
    volume_from,
    voxel_centres,
)

SPACING_MM = 4


@pytest.fixture(scope="module")
def label_images():
    return [chest_phantom(seed, SPACING_MM).labels for seed in range(5)]


@pytest.fixture(scope="module")
def model(label_images):
    return shapemc.learn(shapemc.correspond(label_images, points=600))


@pytest.fixture(scope="module")
def patient():
    return chest_phantom(9, SPACING_MM)


@pytest.fixture(scope="module")
def lung(patient):
    return sitk.GetArrayFromImage(patient.labels) == 1


@pytest.fixture
def scan(patient):
    return volume_from(patient.ct, "Scan")


@pytest.fixture
def editor(host, model, scan, monkeypatch):
    """An editor in which the effect is active, with a model of the right lung and three empty segments."""
    # One test is enough to run the worker. The others make the same calls in this process, which saves its start.
    monkeypatch.setattr("ShapeMCLib.jobs.runner.Worker", WorkerInThisProcess)
    ShapeModel.add(model, "Lung")
    editor = SegmentEditor(host)
    editor.start_segmentation(scan, "Organ", "Tumour", "Other")
    editor.effect.activate()
    yield editor
    editor.close()


class WorkerInThisProcess:
    """Has the interface of `Worker`, and runs each call when its result is asked for."""

    is_alive = True
    is_busy = False
    progress = ("", 0, 0)

    def __init__(self, folder):
        self._poll_count = 0

    def submit(self, call, title):
        self.result = call

    def poll(self):
        self._poll_count += 1
        return self._poll_count % 2 == 0  # So a job stays in progress for one turn of the event loop.

    def stop(self):
        self.is_alive = False


def slices_of(mask):
    """Return three masks: the slices across k, j and i through the centre of a mask."""
    slices = []
    for axis, index in enumerate(np.argwhere(mask).mean(axis=0).astype(int)):
        slices.append(mask & (np.indices(mask.shape)[axis] == index))
    return slices


def preview_slices(editor, mask):
    """Paint three slices of a mask, and preview the whole. Return the painted voxels."""
    painted = np.any(slices_of(mask), axis=0)
    editor.paint(painted)
    editor.press("Complete slices")
    return painted


def voxels_of(editor, index=0):
    return segment_mask(editor.node.GetSegmentationNode(), editor.node.GetSourceVolumeNode(), index)


def previews():
    return [node for node in find_nodes("Model") if node.GetName().startswith("ShapeMC preview")]


def preview_points():
    (preview,) = previews()
    return model_points(preview) if preview.GetPolyData().GetNumberOfPoints() else None


def warning(editor):
    return editor.effect.options.section.warning_label.text


def error_share(mask, truth):
    return np.count_nonzero(mask != truth) / truth.sum()


# Completing


def test_preview_follows_strokes_of_other_effects_and_apply_is_one_undo_step(editor, lung, monkeypatch):
    monkeypatch.undo()  # This test uses a real worker.
    editor.effect.options.logic.jobs.stop_idle_workers()
    first, second, third = slices_of(lung)
    editor.press("Complete slices")
    assert preview_points() is None
    assert not editor.button("Apply").isEnabled()

    editor.effect.deactivate()
    editor.paint(first)
    editor.paint(second)
    editor.wait()
    two_slice_points = preview_points()
    editor.paint(third)
    editor.wait()
    assert not np.allclose(preview_points(), two_slice_points, atol=1)

    editor.logic.Undo()
    editor.wait()
    assert np.allclose(preview_points(), two_slice_points, atol=1e-3)
    editor.logic.Redo()
    editor.effect.activate()
    editor.wait()
    assert "90% interval" in editor.effect.options.section.summary_label.text
    assert editor.effect.options.widget.minimumSizeHint.width() <= OPTIONS_WIDTH_PIXELS

    painted = first | second | third
    assert np.array_equal(voxels_of(editor), painted)
    editor.press("Apply")
    assert error_share(voxels_of(editor), lung) < 0.12
    assert voxels_of(editor)[painted].all()
    assert not previews()
    editor.logic.Undo()
    assert np.array_equal(voxels_of(editor), painted)


def test_a_stroke_during_a_fit_is_fitted_next_and_is_never_overwritten(editor, lung):
    first, second, third = slices_of(lung)
    editor.paint(first | second)
    editor.press("Complete slices", wait=False)
    assert editor.effect.options.is_busy
    editor.paint(third)
    editor.wait()
    points = preview_points()
    editor.press("Discard")
    editor.press("Complete slices")
    assert np.allclose(preview_points(), points, atol=1e-3)

    editor.paint(third, erase=True)
    with pytest.raises(InputError, match="edited after the preview"):
        editor.effect.options.session.apply()


def test_a_flipped_scan_under_a_transform_gives_the_same_lung(editor, patient, lung):
    preview_slices(editor, lung)
    points = preview_points()
    editor.press("Apply")
    expected = voxels_of(editor)

    # In its own coordinates the scan is oblique. The transform puts it back into the same place.
    scan = volume_from(patient.ct, "Flipped", parent=rigid_matrix([20, -35, 100], [30, 5, -80]))
    reverse_k = np.diag([1.0, 1, -1, 1])
    reverse_k[2, 3] = lung.shape[0] - 1
    ijk_to_ras = slicer.util.vtkMatrixFromArray(np.eye(4))
    scan.GetIJKToRASMatrix(ijk_to_ras)
    scan.SetIJKToRASMatrix(slicer.util.vtkMatrixFromArray(slicer.util.arrayFromVTKMatrix(ijk_to_ras) @ reverse_k))
    slicer.util.updateVolumeFromArray(scan, sitk.GetArrayFromImage(patient.ct)[::-1].copy())
    editor.start_segmentation(scan, "Organ")
    editor.paint(np.any(slices_of(lung), axis=0)[::-1])
    editor.press("Complete slices")
    assert np.linalg.norm(preview_points().mean(axis=0) - points.mean(axis=0)) < 2
    editor.press("Apply")
    assert error_share(voxels_of(editor)[::-1], expected) < 0.03


def test_apply_obeys_masking_and_reports_what_other_segments_lose(editor, patient, lung):
    centres = voxel_centres(patient.labels)
    tumour = ball_mask(patient.labels, centres[lung].mean(axis=0) + 16, 9) & lung
    editor.paint(tumour, "Tumour")  # It shares a layer with the organ, and must not be taken for paint.
    preview_slices(editor, lung)
    editor.press("Apply")
    assert not voxels_of(editor, 1).any()
    assert f"Tumour lost {tumour.sum() * SPACING_MM**3 / 1e3:.2g} mL" in editor.message
    whole = voxels_of(editor)

    editor.logic.Undo()
    editor.node.SetMaskMode(slicer.vtkMRMLSegmentationNode.EditAllowedOutsideAllSegments)
    editor.press("Complete slices")
    editor.press("Apply")
    assert np.array_equal(voxels_of(editor, 1), tumour)
    assert np.array_equal(voxels_of(editor), whole & ~tumour)
    assert "Masking left out" in editor.message


def test_next_slice_moves_only_the_view_of_that_plane(editor, host, lung):
    views = {}
    for plane in ("Axial", "Coronal", "Sagittal"):
        slicer.vtkMRMLSliceNode.AddDefaultSliceOrientationPresets(host.scene)
        views[plane.lower()] = view = host.scene.AddNewNodeByClass("vtkMRMLSliceNode")
        view.SetOrientation(plane)
        view.SetMappedInLayout(True)
    preview_slices(editor, lung)
    editor.press("Next slice")
    next_slice = editor.effect.options.session.completion.next_slice
    view = views.pop(next_slice.plane)
    slice_to_ras = slicer.util.arrayFromVTKMatrix(view.GetSliceToRAS())
    assert (next_slice.point * (-1, -1, 1) - slice_to_ras[:3, 3]) @ slice_to_ras[:3, 2] == pytest.approx(0, abs=1e-3)
    assert [other.GetSliceOffset() for other in views.values()] == [0, 0]


def test_the_3d_view_is_centred_on_the_preview_but_not_after_a_small_change(editor, host, lung):
    camera = host.scene.AddNewNodeByClass("vtkMRMLCameraNode")
    preview_slices(editor, lung)
    points = preview_points()
    assert np.allclose(camera.GetFocalPoint(), (points.min(axis=0) + points.max(axis=0)) / 2, atol=0.1)

    camera.SetFocalPoint([1, 2, 3])
    editor.paint(np.roll(slices_of(lung)[0], 4, axis=0) & lung)
    editor.wait()
    assert camera.GetFocalPoint() == (1, 2, 3)


def test_a_model_of_both_lungs_finds_its_segments_by_name(editor, scan, label_images, patient):
    ShapeModel.add(shapemc.learn(shapemc.correspond(label_images, structure="lungs", points=600)), "Lungs")
    editor.press("Complete slices")
    assert "right lung" in editor.message

    labels = sitk.GetArrayFromImage(patient.labels)
    editor.start_segmentation(scan, "Lung_L", "Lung_R")
    editor.paint(np.any(slices_of(labels == 1), axis=0), "Lung_R")
    editor.press("Complete slices")
    assert preview_points() is None
    editor.paint(np.any(slices_of(labels == 2), axis=0), "Lung_L")
    editor.wait()
    editor.press("Apply")
    assert error_share(voxels_of(editor, 0), labels == 2) < 0.2
    assert error_share(voxels_of(editor, 1), labels == 1) < 0.2


# Another organ than the model's


def test_the_other_lung_is_refused_by_its_place_and_by_its_name(editor, patient):
    preview_slices(editor, sitk.GetArrayFromImage(patient.labels) == 2)
    assert "lies on the patient's left" in warning(editor)
    assert preview_points() is None
    assert not editor.button("Apply").isEnabled()

    editor.node.GetSegmentationNode().GetSegmentation().GetSegment("Organ").SetName("Left lung")
    editor.press("Complete slices")
    assert "is named Left lung" in editor.message


def test_paint_in_the_other_lung_is_not_ignored_silently(editor, patient, lung):
    preview_slices(editor, lung)
    assert warning(editor) == ""
    editor.paint(slices_of(sitk.GetArrayFromImage(patient.labels) == 2)[1])
    editor.wait()
    assert "far outside the preview" in warning(editor)


def test_a_segment_without_air_gets_a_warning(editor, scan, lung):
    slicer.util.arrayFromVolume(scan)[lung] = 40
    preview_slices(editor, lung)
    assert "almost no air" in warning(editor)


def test_a_solid_segment_is_not_replaced_by_the_model(editor, lung):
    preview_slices(editor, lung)
    editor.paint(lung)
    editor.wait()
    assert "solid" in warning(editor)
    assert preview_points() is None


def test_a_warped_segmentation_is_refused(editor, host):
    corners = vtkPoints()
    for corner in np.indices((2, 2, 2)).reshape(3, -1).T:
        corners.InsertNextPoint(*(100.0 * corner))
    transform = host.scene.AddNewNodeByClass("vtkMRMLTransformNode")
    transform.SetAndObserveTransformToParent(
        vtkThinPlateSplineTransform(source_landmarks=corners, target_landmarks=corners)
    )
    editor.node.GetSegmentationNode().SetAndObserveTransformNodeID(transform.GetID())
    editor.press("Complete slices")
    assert "Harden the transform" in editor.message
    assert not previews()


# Changes while a preview is pending


def show_another_scan(editor, other_scan):
    layers = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLSliceCompositeNode")
    layers.SetBackgroundVolumeID(other_scan.GetID())


CHANGES = {
    "another segment": lambda editor, _: editor.node.SetSelectedSegmentID("Other"),
    "removed": lambda editor, _: editor.node.GetSegmentationNode().RemoveSegment("Organ"),
    "another segmentation": lambda editor, other_scan: editor.start_segmentation(other_scan, "Organ"),
    "another source volume": lambda editor, other_scan: editor.logic.SetSourceVolumeNode(other_scan),
    "another scan": show_another_scan,
    "moved": lambda editor, _: put_under_transform(editor.node.GetSourceVolumeNode(), rigid_matrix([0, 0, 0], 9)),
    "model was deleted": lambda *_: remove_nodes(slicer.util.getNode("Lung")),
    "cancelled": lambda editor, _: editor.effect.options.cancel_jobs(),
}


@pytest.mark.parametrize("reason", CHANGES)
def test_a_preview_ends_when_it_would_describe_something_else(editor, patient, lung, reason):
    other_scan = volume_from(patient.ct, "Other patient")
    editor.paint(np.any(slices_of(lung), axis=0))
    editor.press("Complete slices", wait=False)
    editor.effect.deactivate()
    CHANGES[reason](editor, other_scan)
    editor.wait()
    assert not previews()
    assert reason in editor.message.lower()
    editor.effect.activate()
    assert not editor.button("Apply").isEnabled()


def test_no_preview_starts_over_another_patients_scan(editor, patient):
    show_another_scan(editor, volume_from(patient.ct, "Other patient"))
    editor.press("Complete slices")
    assert "shows Other patient" in editor.message
    assert not previews()


def test_a_preview_is_not_saved_and_ends_with_the_scene(editor, host, lung, tmp_path):
    preview_slices(editor, lung)
    assert host.scene.WriteToMRB(str(tmp_path / "scene.mrb"))
    with ZipFile(tmp_path / "scene.mrb") as bundle:
        (scene_file,) = (name for name in bundle.namelist() if name.endswith(".mrml"))
        assert "preview" not in " ".join(bundle.namelist()) + bundle.read(scene_file).decode()
    editor.wait()
    assert editor.button("Apply").isEnabled()

    host.close_scene()
    editor.wait()
    assert editor.effect.options.session is None


# Repairing


@pytest.fixture(scope="module")
def faults(patient, lung):
    """The voxels of a dent in the lung's lateral side, and of a leak from its back."""
    points = voxel_centres(patient.labels)[lung]
    middle = points[np.abs(points[:, 2] - points[:, 2].mean()) < SPACING_MM]
    dent = ball_mask(patient.labels, middle[middle[:, 0].argmax()], 34) & lung
    leak = ball_mask(patient.labels, middle[middle[:, 1].argmin()] - (0, 12, 0), 24) & ~lung
    return dent, leak


def voxels_in_colour(preview, colour, image):
    """Return the [k, j, i] voxels of the image that the surfaces of one colour enclose."""
    mesh = from_ras_polydata(preview.GetPolyData())
    rows = vtk_to_numpy(preview.GetPolyData().GetPointData().GetScalars()).astype(int)
    colours = vtk_to_numpy(preview.GetDisplayNode().GetColorNode().GetLookupTable().GetTable())[rows] / 255
    has_colour = np.isclose(colours, (*colour, 1), atol=0.01).all(axis=1)
    mask = Mask.from_mesh(shapemc.Mesh(mesh.points, mesh.faces[has_colour[mesh.faces[:, 0]]]), grid_of(image))
    voxels = np.zeros(grid_of(image).shape, bool)
    indices = grid_of(image).indices(mask.grid.points()[mask.inside]).round().astype(int)
    voxels[tuple(indices.T[::-1])] = True
    return voxels


def test_only_the_ticked_regions_are_repaired(editor, patient, lung, faults):
    dent, leak = faults
    faulty = lung & ~dent | leak
    editor.node.SetOverwriteMode(editor.node.OverwriteNone)
    editor.paint(faulty)
    tumour = ball_mask(patient.labels, voxel_centres(patient.labels)[lung].mean(axis=0), 10)
    editor.paint(tumour, "Tumour")
    editor.node.SetOverwriteMode(editor.node.OverwriteAllSegments)

    editor.press("Find faults")
    regions = editor.effect.options.session.regions
    (preview,) = previews()
    shown = {kind: voxels_in_colour(preview, colour, patient.labels) for kind, colour in REGION_COLOURS.items()}
    assert sorted(region["kind"] for region in regions) == ["dent", "leak"]
    assert shown["dent"][dent].mean() > 0.7
    assert shown["leak"][leak].mean() > 0.7

    table = pythonqt.unwrap(editor.effect.options.section.region_table.widget)
    for row, region in enumerate(regions):
        table.item(row, 0).setCheckState(Qt.Checked if region["kind"] == "leak" else Qt.Unchecked)
    assert np.array_equal(voxels_in_colour(preview, UNTICKED_COLOUR, patient.labels), shown["dent"])
    editor.press("Apply")
    assert np.array_equal(voxels_of(editor), faulty & ~shown["leak"])
    assert np.array_equal(voxels_of(editor, 1), tumour)

    editor.logic.Undo()
    editor.press("Find faults")
    editor.press("Apply")
    assert np.array_equal(voxels_of(editor), faulty & ~shown["leak"] | shown["dent"])
    editor.logic.Undo()
    assert np.array_equal(voxels_of(editor), faulty)


def test_regions_outlast_a_stroke_in_another_segment_but_not_one_in_their_own(editor, lung, faults):
    dent, leak = faults
    editor.paint(lung & ~dent)
    editor.press("Find faults")
    editor.paint(leak, "Other")
    editor.wait()
    assert editor.button("Apply").isEnabled()

    editor.paint(dent)
    editor.wait()
    assert "the segment was edited" in editor.message
    assert not editor.button("Apply").isEnabled()
    assert not previews()


def test_painted_slices_are_sent_to_the_effects_own_button(editor, lung):
    editor.paint(np.any(slices_of(lung), axis=0))
    editor.press("Find faults")
    assert "“Complete slices”" in editor.message
    assert "`" not in editor.message


def test_a_lung_without_a_lobe_is_admitted_for_one_search(editor, patient, scan, lung, monkeypatch):
    # At the usual sensitivity, the repair would give the phantom its lobe back, and so admit it.
    monkeypatch.setattr(shapemc, "correct", partial(shapemc.correct, sensitivity=0.001))
    slicer.util.arrayFromVolume(scan)[:] = 0  # A CT would show whether the rest of the lung is there.
    _, anterior, superior = np.moveaxis(voxel_centres(patient.labels), -1, 0)
    above_fissure = superior + anterior
    editor.paint(lung & (above_fissure > np.quantile(above_fissure[lung], 0.2)))
    editor.press("Find faults")
    assert "tick “Allow unusual”" in editor.message
    assert "`" not in editor.message

    box = editor.effect.options.section.unusual_box
    box.checked = True
    editor.press("Find faults")
    assert "Allow unusual" not in editor.message
    assert not box.checked
