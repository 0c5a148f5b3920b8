"""Building a motion model and predicting a breath, in the Motion tab.

The training lungs move by a known affine map, so every predicted position has an exact expected value.
Points and matrices are in RAS millimetres.
"""

import numpy as np
import pytest
import SimpleITK as sitk
import slicer
from vtkmodules.util.numpy_support import numpy_to_vtk
from vtkmodules.vtkCommonDataModel import vtkImageData
from vtkmodules.vtkCommonMath import vtkMatrix4x4

import shapemc
from shapemc import InputError
from shapemc.imaging.phantom import chest_phantom
from ShapeMCLib.motion_model import add_motion_case, add_motion_model
from ShapeMCLib.nodes.scene import find_nodes
from slicer_host.specimens import (
    FLIP_LPS_RAS,
    FLIP_LPS_RAS_MATRIX,
    add_linear_transform,
    add_points,
    ball_mask,
    label_image_like,
    put_under_transform,
    rigid_matrix,
    segment_mask,
    segmentation_from,
    transform_points,
    volume_from,
    voxel_centres,
)

SPACING_MM = 5
VOXEL_LITRES = SPACING_MM**3 / 1e6

# The mean motion from inhale to exhale. The lungs also slide to the right and backwards, so that a mistake in the
# sign of any axis gives a different motion.
INHALE_TO_EXHALE = np.array([[0.97, 0, 0, 7], [0, 0.96, 0, -4], [0, 0, 0.9, 11], [0, 0, 0, 1]])

TUMOUR_AT_INHALE = np.array([70.0, -20.0, -20.0])  # low in the right lung
TUMOUR_AT_EXHALE = transform_points(INHALE_TO_EXHALE, TUMOUR_AT_INHALE)
TUMOUR_CONTRAST_HU = 3000  # far above any tissue, so that a threshold finds the tumour in the moved CT

PREDICTION_NOTICE = "(population prediction)"


@pytest.fixture(scope="module")
def chests():
    """Three chests for training, and a fourth as the new patient."""
    return [chest_phantom(seed, SPACING_MM) for seed in range(4)]


@pytest.fixture(scope="module")
def model(chests, tmp_path_factory):
    """A motion model of three patients, who move by 0.5, 1 and 1.5 times the mean motion."""
    cases = []
    for number, depth in enumerate([0.5, 1.0, 1.5]):
        ras_matrix = np.eye(4) + depth * (INHALE_TO_EXHALE - np.eye(4))
        lps_matrix = FLIP_LPS_RAS_MATRIX @ ras_matrix @ FLIP_LPS_RAS_MATRIX
        transform = sitk.AffineTransform(lps_matrix[:3, :3].ravel().tolist(), lps_matrix[:3, 3].tolist())
        cases.append({"case": f"p{number}", "inhale": chests[number].labels, "field": transform})
    return shapemc.motion.build(cases, tmp_path_factory.mktemp("motion"), spacing=14, rank=12, keep_shift=True).model


@pytest.fixture
def section(host, user, model, chests):
    """The section that predicts, with a model, a CT under a transform, and a segmentation with a tumour."""
    section = user.unfold("Predict for a new patient")
    host.scene.AddNewNodeByClass("vtkMRMLSliceCompositeNode")
    ct = sitk.Image(chests[3].ct)
    target_voxels = ball_mask(ct, TUMOUR_AT_INHALE, 14) + 2 * ball_mask(ct, [-60, 0, 50], 12)
    targets = label_image_like(ct, target_voxels)
    ct += sitk.Cast(targets == 1, ct.GetPixelID()) * TUMOUR_CONTRAST_HU
    add_motion_model(model, "Breaths")
    user.choose(section.scan_selector, volume_from(ct, "CT", parent=rigid_matrix([10, -20, 30], [40, 5, -15])))
    user.choose(section.tumour_chooser.node_selector, segmentation_from(targets, "Targets", ["GTV", "Other"]))
    section.tumour_chooser.segment_box.currentText = "GTV"
    return section


def lung_litres(chest):
    return np.count_nonzero(sitk.GetArrayFromImage(chest.labels)) * VOXEL_LITRES


def mask_centre(image, mask):
    return voxel_centres(image)[mask].mean(axis=0)


def apply_transform_node(transform_node, point):
    """Return where Slicer shows a point that lies under the transform."""
    moved_point = [0.0] * 3
    transform_node.GetTransformToParent().TransformPoint(point, moved_point)
    return np.array(moved_point)


def add_grid_transform(matrix):
    """Add a transform node that stores the matrix as a displacement field, in the direction "from parent"."""
    size = 3
    spacing_mm = 300.0
    origin_mm = -300.0
    k, j, i = np.indices((size, size, size))
    grid_points = origin_mm + spacing_mm * np.stack([i, j, k], axis=-1).reshape(-1, 3)
    displacements = transform_points(matrix, grid_points) - grid_points

    grid = vtkImageData(dimensions=(size,) * 3, spacing=(spacing_mm,) * 3, origin=(origin_mm,) * 3)
    grid.GetPointData().SetScalars(numpy_to_vtk(displacements, deep=True))
    transform = slicer.vtkOrientedGridTransform()
    transform.SetDisplacementGridData(grid)
    node = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLTransformNode")
    node.SetAndObserveTransformFromParent(transform)
    return node


def test_ct_and_tumour_follow_the_mean_motion_also_in_a_reopened_scene(host, user, section, chests, tmp_path):
    user.choose(section.points_selector, add_points([TUMOUR_AT_INHALE], "Clips"))
    user.press("Predict motion")
    section = user.panel.sections["Predicted breath"]
    assert "population prediction" in section.summary_label.text, user.message

    # Half a breath
    section.breath_slider.value = 50
    user.save_and_reopen_scene(tmp_path / "scene.mrb")
    breathing = section.breathing
    assert section.breath_slider.value == 50
    halfway = (TUMOUR_AT_INHALE + TUMOUR_AT_EXHALE) / 2
    assert apply_transform_node(breathing.transform, TUMOUR_AT_INHALE) == pytest.approx(halfway, abs=1)

    # A whole breath. The node stores the direction that resampling needs, so Slicer need not invert it.
    section.breath_slider.value = 100
    resampling_transform = breathing.transform.GetTransformFromParent()
    assert not breathing.transform.IsAbstractTransformComputedFromInverse(resampling_transform)
    ct = chests[3].ct
    grid = volume_from(ct, "Grid")
    moved_tumour = segment_mask(breathing.tumour, grid)
    assert breathing.tumour.GetSegmentation().GetNumberOfSegments() == 1
    assert mask_centre(ct, moved_tumour) == pytest.approx(TUMOUR_AT_EXHALE, abs=2)
    moved_ct = slicer.vtkSlicerVolumesLogic.ResampleVolumeToReferenceVolume(breathing.scan, grid)
    tumour_in_moved_ct = slicer.util.arrayFromVolume(moved_ct) > TUMOUR_CONTRAST_HU / 2
    assert mask_centre(ct, tumour_in_moved_ct) == pytest.approx(TUMOUR_AT_EXHALE, abs=2)

    # The user's own segmentation stays in place, and the envelope covers the tumour at both phases.
    original_tumour = segment_mask(user.logic.settings.tumour, grid)
    assert mask_centre(ct, original_tumour) == pytest.approx(TUMOUR_AT_INHALE, abs=1)
    envelope = segment_mask(breathing.envelope, grid, segment_index=0)
    margin = segment_mask(breathing.envelope, grid, segment_index=1)
    assert envelope[original_tumour].all()
    assert envelope[moved_tumour].mean() > 0.9
    assert margin.any()
    assert PREDICTION_NOTICE in breathing.envelope.GetName()

    # The Jacobian map covers the lungs, and its value is the determinant of the affine map.
    user.press("Jacobian map")
    jacobian_node = slicer.util.getNode(f"CT Jacobian {PREDICTION_NOTICE}")
    jacobian = slicer.util.arrayFromVolume(jacobian_node)
    is_lung = jacobian > 0
    assert np.median(jacobian[is_lung]) == pytest.approx(np.linalg.det(INHALE_TO_EXHALE), abs=0.02)
    surface_values = slicer.util.arrayFromModelPointData(breathing.node, "Map")
    assert np.median(surface_values) == pytest.approx(np.linalg.det(INHALE_TO_EXHALE), abs=0.03)
    covered_litres = is_lung.sum() * np.prod(jacobian_node.GetSpacing()) / 1e6
    assert covered_litres == pytest.approx(lung_litres(chests[3]), rel=0.05)

    # The table has the point's displacement in LPS, and the error map agrees with the point's expected error.
    table = breathing.points_table
    values = [slicer.util.arrayFromTableColumn(table, name)[0] for name in ("left_mm", "posterior_mm", "superior_mm")]
    assert values == pytest.approx((TUMOUR_AT_EXHALE - TUMOUR_AT_INHALE) * FLIP_LPS_RAS, abs=2)
    moved_point = TUMOUR_AT_INHALE + values * FLIP_LPS_RAS
    assert breathing.points.GetNthControlPointPositionWorld(0) == pytest.approx(moved_point, abs=0.3)
    assert table.GetColumnUnitLabel("error_mm") == "mm"
    user.press("Error map")
    assert not host.scene.IsNodePresent(jacobian_node)
    # The 3D view shows the legend of a surface, but not that of a volume.
    legend = slicer.vtkSlicerColorLogic.GetColorLegendDisplayNode(breathing.node)
    assert "mm" in legend.GetTitleText()
    assert legend.GetVisibility3D()
    map_display = breathing.lung_map.GetDisplayNode()
    map_range = (map_display.GetWindowLevelMin(), map_display.GetWindowLevelMax())
    assert breathing.node.GetDisplayNode().GetScalarRange() == pytest.approx(map_range)
    ras_to_voxel = vtkMatrix4x4()
    breathing.lung_map.GetRASToIJKMatrix(ras_to_voxel)
    i, j, k = np.round(ras_to_voxel.MultiplyPoint([*TUMOUR_AT_INHALE, 1])[:3]).astype(int)
    expected_error = slicer.util.arrayFromTableColumn(table, "error_mm")[0]
    assert slicer.util.arrayFromVolume(breathing.lung_map)[k, j, i] == pytest.approx(expected_error, rel=0.1)

    # A mode slider gives the library's field for the same coefficients.
    section.mode_sliders.sliders[0].value = 2
    lps_field = breathing.prediction.field([2])
    tumour_at_mode = lps_field(np.array([TUMOUR_AT_INHALE * FLIP_LPS_RAS]))[0] * FLIP_LPS_RAS
    assert apply_transform_node(breathing.transform, TUMOUR_AT_INHALE) == pytest.approx(tumour_at_mode, abs=0.2)
    assert np.linalg.norm(tumour_at_mode - TUMOUR_AT_EXHALE) > 1
    assert (np.diff(breathing.variances) <= 0).all()

    # The sequence drives the same transform node, and is saved with the scene.
    transform_count = host.scene.GetNumberOfNodesByClass("vtkMRMLTransformNode")
    user.press("Play breath")
    assert host.scene.GetNumberOfNodesByClass("vtkMRMLTransformNode") == transform_count
    breathing.browser.SetSelectedItemNumber(8)  # the frame at exhale
    user.press("Pause")
    user.save_and_reopen_scene(tmp_path / "playing.mrb")
    breathing = section.breathing
    assert section.breath_slider.value == 100
    assert apply_transform_node(breathing.transform, TUMOUR_AT_INHALE) == pytest.approx(tumour_at_mode, abs=0.2)
    breathing.browser.SetSelectedItemNumber(0)
    assert apply_transform_node(breathing.transform, TUMOUR_AT_INHALE) == pytest.approx(TUMOUR_AT_INHALE, abs=1e-3)

    # Moving a slider removes the sequence. Without its transform, the prediction gives a message.
    section.breath_slider.value = 20
    assert breathing.browser is None
    host.scene.RemoveNode(breathing.transform)
    section.breath_slider.value = 30
    assert "was deleted" in user.message


def test_prediction_meets_tracked_landmarks_in_world_coordinates_and_refuses_bad_arguments(host, logic, model, chests):
    inhale_points = np.array([TUMOUR_AT_INHALE, [-70, -10, -10], [60, 0, 40]])
    mean_displacements = transform_points(INHALE_TO_EXHALE, inhale_points) - inhale_points
    exhale_points = inhale_points + 1.6 * mean_displacements
    inhale_list = host.scene.AddNewNodeByClass("vtkMRMLMarkupsFiducialNode")
    exhale_list = host.scene.AddNewNodeByClass("vtkMRMLMarkupsFiducialNode")
    put_under_transform(exhale_list, rigid_matrix([0, 0, 90], [30, 0, 0]))
    slicer.util.updateMarkupsControlPointsFromArray(inhale_list, inhale_points, world=True)
    slicer.util.updateMarkupsControlPointsFromArray(exhale_list, exhale_points, world=True)

    model_node = add_motion_model(model, "Breaths")
    lungs = volume_from(chests[3].labels, "Lungs")
    breathing = logic.predict_motion(model_node, lungs, landmarks=(inhale_list, exhale_list), error=0.1)
    breathing.show(fraction=1)
    predicted_points = np.array([apply_transform_node(breathing.transform, point) for point in inhale_points])
    assert predicted_points == pytest.approx(exhale_points, abs=1)

    with pytest.raises(InputError, match="two point lists"):
        logic.predict_motion(model_node, lungs, landmarks=inhale_list)
    with pytest.raises(InputError, match="from 0 to 1"):
        breathing.show(fraction=50)


def test_widgets_follow_the_playback_and_deleting_the_lungs_leaves_only_the_envelope(host, user, section, chests):
    kinds = ("Model", "Volume", "Segmentation", "Transform", "Sequence", "SequenceBrowser")
    nodes_before = {node for kind in kinds for node in find_nodes(kind)}
    user.press("Predict motion")
    result = user.panel.sections["Predicted breath"]
    breathing = result.breathing
    user.press("Jacobian map")
    user.press("Play breath")

    inhale_litres = lung_litres(chests[3])
    for frame, percent, litres in [(0, 0, inhale_litres), (8, 100, inhale_litres * np.linalg.det(INHALE_TO_EXHALE))]:
        breathing.browser.SetSelectedItemNumber(frame)
        assert result.breath_slider.value == percent
        assert float(result.volume_label.text.split()[0]) == pytest.approx(litres, rel=0.04)
    assert breathing.is_playing

    envelope = breathing.envelope
    host.scene.RemoveNode(breathing.node)
    host.run_until(lambda: not result.box.visible)
    host.process_events()
    assert {node for kind in kinds for node in find_nodes(kind)} - nodes_before == {envelope}


def test_a_map_is_not_laid_over_another_patients_scan(host, user, section, chests):
    layers = host.scene.GetFirstNodeByClass("vtkMRMLSliceCompositeNode")
    user.press("Predict motion")
    breathing = user.panel.sections["Predicted breath"].breathing
    user.press("Jacobian map")
    layers.SetBackgroundVolumeID(volume_from(chests[0].ct, "Other patient").GetID())
    assert not layers.GetForegroundVolumeID()
    assert not breathing.envelope.GetDisplayNode().GetVisibility()

    breathing.node.GetDisplayNode().SetVisibility(True)
    user.press("Jacobian map")
    assert layers.GetForegroundVolumeID() == breathing.lung_map.GetID()
    assert layers.GetBackgroundVolumeID() == breathing.scan.GetID()


def test_preview_of_a_slider_is_replaced_by_the_exact_field(host, user, section):
    user.press("Predict motion")
    result = user.panel.sections["Predicted breath"]
    breathing = result.breathing
    result.breath_slider.value = 100
    assert apply_transform_node(breathing.transform, TUMOUR_AT_INHALE) == pytest.approx(TUMOUR_AT_EXHALE, abs=1.5)

    def field_size():
        return breathing.transform.GetTransformFromParent().GetDisplacementGrid().GetDimensions()

    assert field_size() != breathing.prediction.grid.size
    host.run_until(lambda: field_size() == breathing.prediction.grid.size, seconds=10)


def test_panel_takes_tracked_points_without_a_model_and_clears_them_for_the_next_patient(user, chests):
    section = user.unfold("Predict for a new patient")
    at_exhale = np.add(TUMOUR_AT_INHALE, [0, -1, 9])
    user.choose(section.scan_selector, volume_from(chests[3].labels, "Lungs"))
    user.choose(section.inhale_points_selector, add_points([TUMOUR_AT_INHALE], "In"))
    user.press("Predict motion")
    assert "two point lists" in user.message

    user.choose(section.exhale_points_selector, add_points([at_exhale], "Out"))
    user.press("Predict motion")
    result = user.panel.sections["Predicted breath"]
    assert "physical prior" in result.summary_label.text
    result.breathing.show(fraction=1)
    assert apply_transform_node(result.breathing.transform, TUMOUR_AT_INHALE) == pytest.approx(at_exhale, abs=1.5)
    with pytest.raises(AssertionError, match="does not offer"):
        user.choose(section.scan_selector, result.breathing.scan)

    user.logic.settings.tidal_volume = 0.5
    user.choose(section.scan_selector, volume_from(chests[2].labels, "Next patient"))
    assert section.inhale_points_selector.currentNode() is None
    assert section.exhale_points_selector.currentNode() is None
    assert user.logic.settings.tidal_volume == 0


def test_one_of_several_segments_must_be_chosen(user, section):
    section.tumour_chooser.segment_box.currentIndex = 0
    user.press("Predict motion")
    assert "several segments" in user.message
    assert section.tumour_chooser.segment_box.width > 100


def test_closing_the_scene_ends_a_running_prediction(host, user, section):
    user.press("Predict motion", wait=False)
    (job,) = user.panel.jobs
    host.run_until(lambda: job.worker.is_busy)
    host.close_scene()
    host.run_until(lambda: job.worker.process.poll() is not None, seconds=10)
    assert not user.message
    assert not user.panel.is_busy


@pytest.mark.parametrize("moving_phase", ["inhale", "exhale"])
@pytest.mark.parametrize("storage", ["matrix", "field from parent", "field to parent"])
def test_transform_is_read_in_the_direction_in_which_slicer_applies_it(chests, moving_phase, storage):
    to_parent = INHALE_TO_EXHALE if moving_phase == "inhale" else np.linalg.inv(INHALE_TO_EXHALE)
    if storage == "matrix":
        transform_node = add_linear_transform(to_parent)
    elif storage == "field from parent":
        transform_node = add_grid_transform(np.linalg.inv(to_parent))
    else:
        transform_node = add_grid_transform(to_parent)
        transform_node.Inverse()
    scan = volume_from(chests[0].labels[20:40, 20:40, 20:40], "Inhale")
    case = add_motion_case(scan, transform_node, moves=moving_phase)

    # The second input is the field. Under the key "field" it maps inhale to exhale, and otherwise the reverse.
    key, field_input = list(case.inputs().items())[1]
    field = sitk.DisplacementFieldTransform(sitk.Cast(field_input.make(), sitk.sitkVectorFloat64))
    inhale_point = np.array([50.0, 10, -20])
    exhale_point = transform_points(INHALE_TO_EXHALE, inhale_point)
    start, end = (inhale_point, exhale_point) if key == "field" else (exhale_point, inhale_point)
    assert field.TransformPoint(start * FLIP_LPS_RAS) == pytest.approx(end * FLIP_LPS_RAS, abs=0.01)

    scan.SetAndObserveTransformNodeID(transform_node.GetID())
    with pytest.raises(InputError, match="not at inhale"):
        case.inputs()


def test_one_model_is_built_from_a_sequence_a_pair_and_a_transform(host, user, chests, tmp_path, answer_file_dialogs):
    section = user.unfold("Build a motion model")

    def add_patient(inhale, exhale):
        user.choose(section.inhale_selector, inhale)
        user.choose(section.exhale_selector, exhale)
        user.press("Add patient")

    sequence = host.scene.AddNewNodeByClass("vtkMRMLSequenceNode", "4D")
    for index, inhaled_fraction in enumerate([0.7, 0.3, 1.0]):
        frame = volume_from(chest_phantom(0, SPACING_MM, inhale=inhaled_fraction).labels, "Frame")
        sequence.SetDataNodeAtValue(frame, str(index))
    exhale_labels = chest_phantom(1, SPACING_MM, inhale=0.3).labels
    exhale_segmentation = segmentation_from(exhale_labels, "Out", ["right lung", "left lung"])
    add_patient(sequence, None)
    add_patient(volume_from(chests[1].labels, "Pair"), exhale_segmentation)
    add_patient(volume_from(chests[2].labels, "Registered"), add_grid_transform(INHALE_TO_EXHALE))
    # By default a transform moves exhale onto inhale, so this one has the wrong direction.
    add_patient(volume_from(chests[3].labels, "Swapped"), add_linear_transform(INHALE_TO_EXHALE))

    user.logic.settings.motion_method = "pca"
    user.press("Build motion model")
    assert "from 3 patients" in user.message
    assert "Swapped was left out. The phases look swapped" in user.message

    # The tidal volume of the sequence is that between its largest and its smallest lungs.
    table = slicer.util.getNode("Motion model quality")
    names = [table.GetCellText(row, 0) for row in range(4)]
    tidal_litres = dict(zip(names, slicer.util.arrayFromTableColumn(table, "tidal_litres"), strict=True))
    sequence_litres = lung_litres(chests[0]) - lung_litres(chest_phantom(0, SPACING_MM, inhale=0.3))
    transform_litres = lung_litres(chests[2]) * (1 - np.linalg.det(INHALE_TO_EXHALE))
    assert tidal_litres["4D"] == pytest.approx(sequence_litres, rel=0.15)
    assert tidal_litres["Registered"] == pytest.approx(transform_litres, rel=0.05)

    answer_file_dialogs(tmp_path / "motion.html")
    user.press("Save motion report…")
    assert "Registered" in (tmp_path / "motion.html").read_text(encoding="utf-8")

    # A patient leaves the list when one of its nodes is deleted, or by the button.
    host.scene.RemoveNode(exhale_segmentation)
    user.wait()
    section.patient_list.currentRow = 0
    user.press("Remove patient")
    assert section.patient_list.count == 2
    assert section.patient_list.item(0).text().startswith("Registered")


def test_motion_model_is_saved_and_does_not_open_as_a_shape_model(user, model, tmp_path, answer_file_dialogs):
    add_motion_model(model, "Breaths")
    user.unfold("Build a motion model")
    answer_file_dialogs(tmp_path / "copy")
    user.press("Save motion…")
    assert np.array_equal(shapemc.load(tmp_path / "copy.shapemc").basis, model.basis)

    answer_file_dialogs(tmp_path / "copy.shapemc")
    user.unfold("Predict for a new patient")
    user.press("Open motion…")
    assert user.logic.settings.motion_model.GetName() == "copy"
    assert user.panel.model is None
