import numpy as np
import pytest
import SimpleITK as sitk
import slicer
from PySide6.QtWidgets import QFileDialog

from shapemc import InputError
from shapemc.imaging.phantom import chest_phantom
from ShapeMCLib.cases import scene_cases
from slicer_host import specimens


@pytest.fixture
def scans(tmp_path):
    for seed in range(4):
        sitk.WriteImage(chest_phantom(seed, 4).ct, tmp_path / f"patient {seed}.nrrd")
    return tmp_path


def load(host, path):
    return host.logics["Volumes"].AddArchetypeVolume(str(path), path.stem, 0)


def litres(user, name):
    return float(next(row[3] for row in user.rows if row[0] == name))


def test_a_clinician_builds_from_cts_looks_at_a_case_mends_it_and_builds_again(host, user, scans, monkeypatch):
    ct = load(host, scans / "patient 0.nrrd")
    (scans / "patient 0.nrrd").unlink()
    (scans / "broken <b>.nrrd").write_text("not an image")
    view = host.scene.AddNewNodeByClass("vtkMRMLSliceCompositeNode")
    monkeypatch.setattr(QFileDialog, "getExistingDirectory", lambda *_: str(scans))
    user.press("Add all")
    user.press("Add folder…")
    user.press("Add folder…")
    assert [row[1] for row in user.rows] == ["New"] * 5
    user.untick("patient 3")
    user.build.fields["points"][1].value = 300
    user.press("Build model")

    assert "from 3 cases" in user.message and "broken _b_ was left out. Cannot read this" in user.message
    states = {row[0]: row[1] for row in user.rows}
    assert states["patient 3"] == "Left out" and states["broken _b_"] == "Failed"
    assert (next(iter(states)), list(states)[-1]) == ("broken _b_", "patient 3")
    truth = chest_phantom(0, 4).labels
    assert litres(user, "patient 0") == pytest.approx(np.sum(sitk.GetArrayFromImage(truth) == 1) * 64e-6, rel=0.06)

    user.select("patient 1")  # a file, which is loaded for the look
    assert host.scene.GetNodeByID(view.GetBackgroundVolumeID()).GetName() == "patient 1"
    correct = user.unfold("Correct")
    user.choose(correct.case.nodes, chosen := slicer.util.getNode("patient 1"))
    user.select("patient 2")
    user.select("patient 3")
    assert host.scene.IsNodePresent(chosen) and not host.scene.GetFirstNodeByName("patient 2")
    user.press("Find faults")
    assert "learned from this case" in correct.summary.text
    user.select("patient 0")
    assert view.GetBackgroundVolumeID() == ct.GetID()
    assert [case.name for case in scene_cases() if case.fit and case.fit.GetDisplayVisibility()] == ["patient 0"]

    before = litres(user, "patient 0")
    user.press("Mend segmentation")
    assert (host.module, host.editor.volume) == ("SegmentEditor", ct)
    segments = host.editor.segmentation
    right = segments.GetSegmentation().GetSegmentIdBySegmentName("right lung")
    voxels = slicer.util.arrayFromSegmentInternalBinaryLabelmap(segments, right)
    used = np.flatnonzero((voxels == 1).any(axis=(1, 2)))
    apex = voxels[used[-1] - 12 :]
    erased = np.sum(apex == 1) * 64e-6
    apex[apex == 1] = 0
    segments.GetBinaryLabelmapInternalRepresentation(right).Modified()
    user.press("Add all")  # neither the results nor the mended segmentation are new cases
    assert len(user.rows) == 5

    cache = user.logic.jobs.folder / "build" / ".shapemc-work"
    kept = {path: path.stat().st_mtime_ns for path in cache.glob("case-*")}
    user.press("Build model")
    assert erased > 0.1 and litres(user, "patient 0") == pytest.approx(before - erased, abs=0.05)
    assert len(set(cache.glob("case-*")) - set(kept)) == 1
    assert kept == {path: path.stat().st_mtime_ns for path in kept}


def test_a_failed_build_names_the_case_and_the_cause(user):
    specimens.label_volume(1)
    empty = specimens.label_volume(2)
    slicer.util.arrayFromVolume(empty)[:] = 0
    user.press("Add all")
    user.press("Build model")
    assert "Body 2: The label map is empty" in user.message
    assert user.panel.model is None and user.button("Build model").isEnabled()


def test_a_ct_and_its_segmentation_are_one_case(user):
    volume, drawn = specimens.label_volume(1), specimens.segmentation(1)
    drawn.SetReferenceImageGeometryParameterFromVolumeNode(volume)
    user.press("Add")
    user.press("Add all")
    assert [(case.scan, case.data) for case in scene_cases()] == [(volume, drawn)]


def test_cases_with_one_name_are_told_apart_and_go_with_their_nodes(host, user):
    nodes = [specimens.label_volume(seed) for seed in range(3)]
    for node in nodes:
        node.SetName("2: Thorax")
    user.press("Add all")
    assert [row[0] for row in user.rows] == ["2_ Thorax", "2_ Thorax_2", "2_ Thorax_3"]
    host.scene.RemoveNode(nodes[0])
    user.select("2_ Thorax_2")
    user.press("Remove case")
    assert [row[0] for row in user.rows] == ["2_ Thorax_3"]
    assert host.scene.IsNodePresent(nodes[1])
    assert (
        sum(bool(node.GetParameter("name")) for node in slicer.util.getNodesByClass("vtkMRMLScriptedModuleNode")) == 1
    )


def test_a_first_click_on_an_empty_scene_says_what_to_do(user):
    for title, button, words in (
        ("Cases", "Add", "nothing to add"),
        ("Build", "Build model", "at least two cases"),
        ("Correct", "Find faults", "Choose the case"),
        ("Edit", "The model", "no model yet"),
        ("Edit", "The case", "no case yet"),
        ("Motion", "Predict motion", "no motion model yet"),
    ):
        user.unfold(title)
        user.press(button)
        assert words in user.message


@pytest.mark.parametrize(
    ("name", "words"), [("", "holds no DICOM"), ("a.shapemc", "Open it"), ("a.pdf", "is no image")]
)
def test_what_cannot_be_a_case_is_refused_at_once(logic, tmp_path, name, words):
    (tmp_path / (name or "notes.doc")).write_text("something")
    with pytest.raises(InputError, match=words):
        logic.build(str(tmp_path / name))
    assert not scene_cases()


def test_real_cts_make_a_model(host, user, data, monkeypatch):
    for name in ("popi_phase00", "slicer_ctchest4"):
        load(host, data / "chest_ct" / f"{name}.nrrd")
    monkeypatch.setattr(QFileDialog, "getExistingDirectory", lambda *_: str(data / "dicom_series" / "cip_ct64"))
    user.press("Add folder…")
    user.press("Add all")
    user.logic.settings.points = 500
    user.press("Build model")
    assert "from 3 cases" in user.message
    assert all(float(row[2]) < 2 for row in user.rows) and 1 < user.panel.model.litres < 5


def test_a_label_map_is_mended_under_its_own_labels_and_in_its_place(host, user):
    volume = specimens.label_volume(1, specimens.pose([10, 0, 30], [5, 40, 0]))
    slicer.util.arrayFromVolume(volume)[:] *= 7
    user.press("Add")
    user.select("Body 1")
    user.press("Mend segmentation")
    mended = host.editor.segmentation
    assert mended.GetSegmentation().GetNthSegment(0).GetLabelValue() == 7
    centre = mended.GetSegmentCenterRAS(mended.GetSegmentation().GetNthSegmentID(0))
    assert specimens.depth(np.array([centre]), 1) > 15
    assert user.cases.notes.text == "uses Body 1 segmentation"
