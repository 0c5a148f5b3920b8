"""Measuring one patient's motion, in the panel and from the console. Positions are in RAS millimetres."""

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
import slicer
from PySide6.QtCore import QTimer
from PySide6.QtWidgets import QApplication, QDialogButtonBox, QListWidget

from dicom_files import write_ct
from shapemc import InputError
from shapemc.imaging.phantom import chest_phantom, positions_at_inhale
from ShapeMCLib import views
from ShapeMCLib.jobs.motion_calls import SAMPLE_PHASES, SAMPLE_TUMOUR_CENTRE
from ShapeMCLib.logic import ShapeMCLogic
from ShapeMCLib.motion_model import add_motion_case
from ShapeMCLib.nodes.display import is_visible
from ShapeMCLib.nodes.scene import find_nodes
from ShapeMCLib.nodes.tables import column_names
from ShapeMCLib.nodes.transforms import transform_points
from slicer_host.specimens import (
    FLIP_LPS_RAS,
    add_points,
    ball_mask,
    label_image_like,
    segment_mask,
    segmentation_from,
    volume_from,
    voxel_centres,
)

SHIFT = np.array([3.0, -4.0, 6.0])  # the sign of each axis matters
TUMOUR = np.array([70.0, -20.0, -20.0])


def test_a_sequence_gives_transforms_an_itv_and_paths(host):
    labels = chest_phantom(0, 5).labels
    sequence = host.scene.AddNewNodeByClass("vtkMRMLSequenceNode", "4D")
    for index_value, fraction in (("0", 0), ("30", 0.5), ("60", 1)):
        moved = sitk.Image(labels)
        moved.SetOrigin(np.add(labels.GetOrigin(), fraction * SHIFT * FLIP_LPS_RAS).tolist())
        sequence.SetDataNodeAtValue(volume_from(moved, "Frame"), index_value)
    tumour = segmentation_from(label_image_like(labels, ball_mask(labels, TUMOUR, 12)), "Tumour", ["GTV"])
    points = host.scene.AddNewNodeByClass("vtkMRMLMarkupsFiducialNode")
    points.AddControlPoint(*TUMOUR)
    points.SetNthControlPointLabel(0, "clip")

    result = ShapeMCLogic().measure_motion(sequence, tumour=tumour, segment="GTV", points=points, drawn_on=0)

    assert list(result.transforms) == ["phase_0", "phase_30", "phase_60"]
    from_first = transform_points(TUMOUR[None] * FLIP_LPS_RAS, result.transforms["phase_0"])
    from_last = transform_points((TUMOUR + SHIFT)[None] * FLIP_LPS_RAS, result.transforms["phase_60"])
    assert from_last == pytest.approx(from_first, abs=0.5)
    assert result.motion.tumour.amplitude == pytest.approx(np.abs(SHIFT), abs=0.5)
    assert result.itv.GetSegmentation().GetNthSegment(0).GetName() == "ITV (measured)"
    table = result.tables["points"].GetTable()
    assert table.GetColumnByName("point").GetValue(2) == "clip"
    assert table.GetColumnByName("left_mm").GetValue(2) == pytest.approx(-SHIFT[0], abs=0.5)


def add_tumour(image, name="Tumour", scan=None):
    tumour = segmentation_from(label_image_like(image, ball_mask(image, TUMOUR, 12)), name, ["GTV"])
    if scan is not None:
        tumour.SetReferenceImageGeometryParameterFromVolumeNode(scan)
    return tumour


def put_under_subject(name, *nodes):
    hierarchy = slicer.mrmlScene.GetSubjectHierarchyNode()
    subject = hierarchy.CreateSubjectItem(hierarchy.GetSceneItemID(), name)
    for node in nodes:
        hierarchy.SetItemParent(hierarchy.GetItemByDataNode(node) or hierarchy.CreateItem(subject, node), subject)


def test_sample_tumour_and_points_follow_the_phases_also_in_a_reopened_scene(host, user, tmp_path, capfd):
    user.press("Sample patients")
    assert user.panel.sections["Build a motion model"].patient_list.count == 3
    user.press("Measure motion")
    assert "phase_00" in user.message
    user.save_and_reopen_scene(tmp_path / "scene.mrb")
    # Slicer warns of this for each frame of any sequence of point lists that it reads.
    assert all("GetUnitNode failed" in line for line in capfd.readouterr().err.splitlines())
    host.scene.AddNewNodeByClass("vtkMRMLSliceCompositeNode")

    section = user.panel.sections["Measured motion"]
    measurement = section.measurement
    section.phase_box.currentText = "phase_50"
    image = chest_phantom(0, 3).labels  # any image on the grid of the samples
    grid = volume_from(image, "Grid")
    tumour = segment_mask(measurement.tumour, grid)
    centre = voxel_centres(image)[tumour].mean(axis=0)
    at_inhale = positions_at_inhale(centre * FLIP_LPS_RAS, SAMPLE_PHASES["phase_50"])
    assert at_inhale == pytest.approx(SAMPLE_TUMOUR_CENTRE, abs=2)
    assert np.median(slicer.util.arrayFromVolume(measurement.scan)[tumour]) > 0  # The scan shows the same phase.
    assert segment_mask(measurement.itv, grid)[tumour].mean() > 0.9

    points = slicer.util.arrayFromMarkupsControlPoints(measurement.points) * FLIP_LPS_RAS
    placed = slicer.util.arrayFromMarkupsControlPoints(user.logic.settings.measured_points) * FLIP_LPS_RAS
    assert positions_at_inhale(points, SAMPLE_PHASES["phase_50"]) == pytest.approx(placed, abs=2.5)
    for table in (measurement.node, *measurement.tables.values()):
        for name in column_names(table):
            assert table.GetColumnTitle(name)
            assert table.GetColumnUnitLabel(name) or name in ("point", "phase")

    user.press("Play phases")
    measurement.browser.SetSelectedItemNumber(1)
    assert section.phase_box.currentText == "phase_25"

    # Another patient's scan hides the result.
    results = [measurement.itv, measurement.tumour, measurement.points]
    assert all(map(is_visible, results))
    slicer.util.setSliceViewerLayers(background=user.logic.settings.scan)
    assert not any(map(is_visible, results))

    # Deleting the measurement while it is played leaves the user's 4D CT and the ITV.
    host.scene.RemoveNode(measurement.node)
    host.run_until(lambda: not section.box.visible)
    assert [bool(host.scene.IsNodePresent(node)) for node in results] == [True, False, False]
    assert find_nodes("Sequence") == [user.logic.settings.measured_scans]


def test_itv_of_a_dicom_4d_ct_refers_to_the_phase_of_the_tumour(user, tmp_path, answer_file_dialogs):
    scans = {percent: chest_phantom(0, 6, inhale=inhale).ct for percent, inhale in ((0, 1), (30, 0.7), (60, 0.4))}
    for percent, scan in scans.items():
        write_ct(scan, tmp_path / "4d" / str(percent), SeriesDescription=f"Gated {percent}%")
    answer_file_dialogs(tmp_path / "4d")
    user.pick("Open 4D CT", "DICOM folder")
    section = user.panel.sections["Measure one patient"]
    user.choose(section.tumour_chooser.node_selector, add_tumour(scans[30]))
    section.phase_box.currentText = "phase_30"
    user.press("Measure motion")

    user.panel.sections["Measured motion"].phase_box.currentText = "phase_60"
    answer_file_dialogs(tmp_path / "itv.dcm")
    user.pick("Export ITV", "RTSTRUCT")
    assert user.message.startswith("Saved"), user.message
    frame = pydicom.dcmread(tmp_path / "itv.dcm").ReferencedFrameOfReferenceSequence[0]
    series = frame.RTReferencedStudySequence[0].RTReferencedSeriesSequence[0]
    assert series.SeriesInstanceUID == pydicom.dcmread(tmp_path / "4d" / "30" / "000.dcm").SeriesInstanceUID


def test_volumes_of_the_scene_become_a_4d_ct_whose_points_need_their_phase(user):
    for percent, inhale in ((100, 0.4), (0, 1), (20, 0.8)):
        volume_from(chest_phantom(0, 6, inhale=inhale).labels, f"T={percent}%")

    def select_all():
        dialog = QApplication.activeModalWidget()
        dialog.findChild(QListWidget).selectAll()
        dialog.findChild(QDialogButtonBox).button(QDialogButtonBox.Ok).click()

    user.unfold("Measure one patient")
    QTimer.singleShot(0, select_all)
    (item,) = (item for item in user.button("Open 4D CT").menu().actions() if "scene" in item.text())
    item.trigger()
    section = user.panel.sections["Measure one patient"]
    user.choose(section.points_selector, add_points([TUMOUR], "Clips"))
    user.press("Measure motion")
    assert "Drawn on" in user.message

    section.phase_box.currentIndex = 2
    user.press("Measure motion")
    measurement = user.panel.sections["Measured motion"].measurement
    assert ["".join(filter(str.isdecimal, phase)) for phase in measurement.phases] == ["0", "20", "100"]
    assert measurement.phase == measurement.phases[1]
    assert measurement.points.GetNthControlPointPositionWorld(0) == pytest.approx(TUMOUR, abs=0.1)


def test_one_lung_of_a_pair_is_measured_and_the_next_patient_starts_afresh(host, user):
    host.scene.AddNewNodeByClass("vtkMRMLSliceCompositeNode")
    section = user.unfold("Measure one patient")
    masks = [chest_phantom(0, 6, inhale=inhale).labels == 1 for inhale in (1, 0.4)]
    inhale = volume_from(masks[0], "In")
    user.choose(section.scans_selector, inhale)
    user.choose(section.exhale_selector, volume_from(masks[1], "Out"))
    user.choose(section.tumour_chooser.node_selector, add_tumour(masks[0], scan=inhale))
    user.logic.settings.measured_lungs = "right-lung"
    user.press("Measure motion")
    measurement = user.panel.sections["Measured motion"].measurement
    inhale_litres, exhale_litres = (sitk.GetArrayFromImage(mask).sum() * 6**3 / 1e6 for mask in masks)
    (litres,) = slicer.util.arrayFromTableColumn(measurement.node, "exhaled_litres")
    assert litres == pytest.approx(inhale_litres - exhale_litres, rel=0.2)

    # Segment Editor shows the ITV over the user's own scan, and not over the copy that plays the phases.
    slicer.util.setSliceViewerLayers(background=inhale)
    assert views.is_scan_shown(inhale)
    assert is_visible(measurement.itv)

    user.choose(section.scans_selector, volume_from(chest_phantom(1, 6).labels, "Next patient"))
    assert section.exhale_selector.currentNode() is None
    assert section.tumour_chooser.node_selector.currentNode() is None


def test_inputs_of_two_patients_are_refused(logic):
    cts = [chest_phantom(seed, 8).ct for seed in range(2)]
    own_scan, other_scan = (volume_from(ct, name) for ct, name in zip(cts, "AB", strict=True))
    exhale = volume_from(chest_phantom(0, 8, inhale=0.4).ct, "A out")
    other_tumour = add_tumour(cts[1], scan=other_scan)
    other_points = add_points([TUMOUR], "Clips")
    other_points.SetNthControlPointAssociatedNodeID(0, other_scan.GetID())

    for drawing in ({"tumour": other_tumour}, {"points": other_points}):
        with pytest.raises(InputError, match="was drawn on B"):
            logic.measure_motion((own_scan, exhale), **drawing)
        with pytest.raises(InputError, match="was drawn on B"):
            logic.predict_motion(None, own_scan, **drawing)

    put_under_subject("First", own_scan, exhale)
    put_under_subject("Second", other_scan)
    with pytest.raises(InputError, match="different subjects"):
        logic.measure_motion((other_scan, exhale))
    with pytest.raises(InputError, match="different subjects"):
        add_motion_case(other_scan, exhale)


def test_a_tumour_from_a_file_must_lie_on_the_voxels_of_the_scan(user):
    section = user.unfold("Predict for a new patient")
    user.choose(section.scan_selector, volume_from(chest_phantom(0, 8).ct, "CT"))
    user.choose(section.tumour_chooser.node_selector, add_tumour(chest_phantom(1, 7).ct))
    user.press("Predict motion")
    assert "drawn on another scan" in user.message
