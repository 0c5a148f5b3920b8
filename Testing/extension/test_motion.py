from functools import partial

import numpy as np
import pytest
import SimpleITK as sitk
import slicer
from PySide6.QtWidgets import QFileDialog
from vtkmodules.util.numpy_support import numpy_to_vtk
from vtkmodules.vtkCommonDataModel import vtkImageData

import shapemc
from shapemc import InputError
from shapemc.imaging.images import grid_of
from shapemc.imaging.phantom import chest_phantom
from ShapeMCLib.motion_model import add_motion_case, add_motion_model
from slicer_host.specimens import ball, like, pose, segmentation_from, transform_node, volume_from, voxels_on

TUMOUR = np.array([70.0, -20.0, -20.0])  # RAS, low in the right lung
SHRINK = np.array([[0.97, 0, 0, 7], [0, 0.96, 0, -4], [0, 0, 0.9, 11], [0, 0, 0, 1]])  # RAS, inhale to exhale
LABEL = "(population prediction)"


@pytest.fixture(scope="module")
def chests():
    return [chest_phantom(seed, 5) for seed in range(4)]


@pytest.fixture(scope="module")
def model(chests, tmp_path_factory):
    """Of lungs that also slide to the right and back, so that no mirror image of their motion is like it."""
    cases = []
    for number, chest in enumerate(chests[:3]):
        lps = (
            np.diag([-1, -1, 1, 1])
            @ (np.eye(4) + (SHRINK - np.eye(4)) * (0.5 + 0.5 * number))
            @ np.diag([-1, -1, 1, 1])
        )
        move = sitk.AffineTransform(lps[:3, :3].ravel().tolist(), lps[:3, 3].tolist())
        cases.append({"case": f"p{number}", "inhale": chest.labels, "field": move})
    return shapemc.motion.build(cases, tmp_path_factory.mktemp("motion"), spacing=14, rank=12).model


def exhaled(points):
    return points @ SHRINK[:3, :3].T + SHRINK[:3, 3]


def centre(image, voxels):
    return (grid_of(image).points()[voxels] * [-1, -1, 1]).mean(axis=0)


def carried(transform, point):
    found = [0.0] * 3
    transform.GetTransformToParent().TransformPoint(point, found)
    return np.array(found)


def grid_transform(matrix):
    """A node that holds the matrix as a field, as its way from the parent."""
    nodes = np.moveaxis(np.indices((3, 3, 3))[::-1], 0, -1).reshape(-1, 3) * 300.0 - 300
    grid, move = (
        vtkImageData(dimensions=(3, 3, 3), spacing=(300,) * 3, origin=(-300,) * 3),
        slicer.vtkOrientedGridTransform(),
    )
    grid.GetPointData().SetScalars(numpy_to_vtk(nodes @ matrix[:3, :3].T + matrix[:3, 3] - nodes, deep=True))
    move.SetDisplacementGridData(grid)
    node = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLTransformNode")
    node.SetAndObserveTransformFromParent(move)
    return node


@pytest.fixture
def section(user, model, chests):
    section, ct = user.unfold("Motion"), sitk.Image(chests[3].ct)
    tumour = like(ct, ball(ct, TUMOUR, 14) + 2 * ball(ct, [-60, 0, 50], 12))
    ct += sitk.Cast(tumour == 1, ct.GetPixelID()) * 3000
    add_motion_model(model, "Breaths")
    user.choose(section.scan, volume_from(ct, "CT", pose([10, -20, 30], [40, 5, -15])))
    user.choose(section.tumour.nodes, segmentation_from(tumour, "Targets", ["GTV", "Other"]))
    return section


def test_the_ct_and_the_tumour_move_as_the_population_does(host, user, section, chests, tmp_path):
    user.press("Predict motion")
    assert "population prediction" in section.state.text, user.message
    section.phase.value = 50
    user.reopen(tmp_path / "scene.mrb")
    shown, image = section.shown, chests[3].ct
    assert section.phase.value == 50
    assert carried(shown.transform, TUMOUR) == pytest.approx((TUMOUR + exhaled(TUMOUR)) / 2, abs=1)

    section.phase.value = 100
    assert not shown.transform.IsAbstractTransformComputedFromInverse(shown.transform.GetTransformFromParent())
    grid = volume_from(image, "Grid")
    moved = voxels_on(grid, shown.tumour)
    assert shown.tumour.GetSegmentation().GetNumberOfSegments() == 1
    assert centre(image, moved) == pytest.approx(exhaled(TUMOUR), abs=2)
    resampled = slicer.vtkSlicerVolumesLogic.ResampleVolumeToReferenceVolume(shown.scan, grid)
    assert centre(image, slicer.util.arrayFromVolume(resampled) > 1500) == pytest.approx(exhaled(TUMOUR), abs=2)
    still = voxels_on(grid, user.logic.settings.tumour)
    assert centre(image, still) == pytest.approx(TUMOUR, abs=1)
    swept, margin = (voxels_on(grid, shown.envelope, number) for number in (0, 1))
    assert swept[still].all() and swept[moved].mean() > 0.9 and margin.any() and LABEL in shown.envelope.GetName()

    user.press("Jacobian map")
    jacobian = slicer.util.getNode(f"CT Jacobian {LABEL}")
    ratios, litres = (
        slicer.util.arrayFromVolume(jacobian),
        (sitk.GetArrayFromImage(chests[3].labels) > 0).sum() * 125e-6,
    )
    assert np.median(ratios[ratios > 0]) == pytest.approx(np.linalg.det(SHRINK), abs=0.02)
    assert (ratios > 0).sum() * np.prod(jacobian.GetSpacing()) / 1e6 == pytest.approx(litres, rel=0.05)
    section.modes.sliders[0].value = 2
    expected = shown.prediction.field([2])(np.array([TUMOUR * [-1, -1, 1]]))[0] * [-1, -1, 1]
    assert carried(shown.transform, TUMOUR) == pytest.approx(expected, abs=0.2)
    assert np.linalg.norm(expected - exhaled(TUMOUR)) > 1 and (np.diff(shown.variances) <= 0).all()

    transforms = host.scene.GetNumberOfNodesByClass("vtkMRMLTransformNode")
    user.press("Play breath")
    assert host.scene.GetNumberOfNodesByClass("vtkMRMLTransformNode") == transforms
    shown.browser.SetSelectedItemNumber(8)
    user.press("Pause")
    user.reopen(tmp_path / "playing.mrb")
    shown = section.shown
    assert section.phase.value == 100 and carried(shown.transform, TUMOUR) == pytest.approx(expected, abs=0.2)
    shown.browser.SetSelectedItemNumber(0)
    assert carried(shown.transform, TUMOUR) == pytest.approx(TUMOUR, abs=1e-3)
    section.phase.value = 20
    assert shown.browser is None
    host.scene.RemoveNode(shown.transform)
    section.phase.value = 30
    assert "was deleted" in user.message


def test_tracked_landmarks_count_where_they_are_shown_and_mistakes_are_named(host, logic, model, chests):
    places = np.array([TUMOUR, [-70, -10, -10], [60, 0, 40]])
    deep, parent = places + 1.6 * (exhaled(places) - places), pose([0, 0, 90], [30, 0, 0])
    inhale, exhale = (host.scene.AddNewNodeByClass("vtkMRMLMarkupsFiducialNode") for _ in range(2))
    exhale.SetAndObserveTransformNodeID(transform_node(parent).GetID())
    for node, points in ((inhale, places), (exhale, deep)):
        slicer.util.updateMarkupsControlPointsFromArray(node, points, world=True)
    predict = partial(logic.predict_motion, add_motion_model(model, "Breaths"), volume_from(chests[3].labels, "Lungs"))
    (breath := predict(landmarks=(inhale, exhale), error=0.1)).show(fraction=1)
    assert np.array([carried(breath.transform, place) for place in places]) == pytest.approx(deep, abs=1)
    with pytest.raises(InputError, match="two point lists"):
        predict(landmarks=inhale)
    with pytest.raises(InputError, match="from 0 to 1"):
        breath.show(fraction=50)


def test_closing_the_scene_ends_a_prediction(host, user, section):
    user.press("Predict motion", wait=False)
    (job,) = user.panel._jobs
    host.run_until(lambda: job.worker.is_busy)
    host.close_scene()
    host.run_until(lambda: job.worker.process.poll() is not None, 10)
    assert not user.message and not user.panel.is_busy


@pytest.mark.parametrize("moves", ["inhale", "exhale"])
@pytest.mark.parametrize("stored", ["matrix", "from parent", "to parent"])
def test_a_transform_is_read_in_the_direction_that_slicer_applies_it(chests, moves, stored):
    applied = SHRINK if moves == "inhale" else np.linalg.inv(SHRINK)
    if stored == "matrix":
        transform = transform_node(applied)
    elif stored == "from parent":
        transform = grid_transform(np.linalg.inv(applied))
    else:
        (transform := grid_transform(applied)).Inverse()
    scan = volume_from(chests[0].labels[20:40, 20:40, 20:40], "Inhale")
    breath = add_motion_case(scan, transform, moves=moves)
    (kind, vectors), point = list(breath.inputs().items())[1], np.array([50.0, 10, -20])
    start, end = (point, exhaled(point)) if kind == "field" else (exhaled(point), point)
    move = sitk.DisplacementFieldTransform(sitk.Cast(vectors.make(), sitk.sitkVectorFloat64))
    assert move.TransformPoint(start * [-1, -1, 1]) == pytest.approx(end * [-1, -1, 1], abs=0.01)
    scan.SetAndObserveTransformNodeID(transform.GetID())
    with pytest.raises(InputError, match="not at inhale"):
        breath.inputs()


def test_pairs_transforms_and_sequences_make_one_model(host, user, chests, tmp_path, monkeypatch):
    section, sequence = user.unfold("Motion model"), host.scene.AddNewNodeByClass("vtkMRMLSequenceNode", "4D")
    for number, inhale in enumerate([0.7, 0.3, 1.0]):
        frame = volume_from(chest_phantom(0, 5, inhale=inhale).labels, "Frame")
        sequence.SetDataNodeAtValue(frame, str(number))
    out = segmentation_from(chest_phantom(1, 5, inhale=0.3).labels, "Out", ["right lung", "left lung"])
    for first, second in (
        (sequence, None),
        (volume_from(chests[1].labels, "Pair"), out),
        (volume_from(chests[2].labels, "Registered"), grid_transform(SHRINK)),
        (volume_from(chests[3].labels, "Swapped"), transform_node(SHRINK)),
    ):
        user.choose(section.inhale, first)
        user.choose(section.exhale, second)
        user.press("Add patient")
    user.logic.settings.method = "pca"
    user.press("Build motion model")
    assert "from 3 patients" in user.message and "Swapped was left out. The phases look swapped" in user.message
    table = slicer.util.getNode("Motion model quality")
    names = [table.GetCellText(row, 0) for row in range(4)]
    tidal = dict(zip(names, slicer.util.arrayFromTableColumn(table, "tidal_litres"), strict=True))
    litres = [
        (sitk.GetArrayFromImage(x.labels) > 0).sum() * 125e-6
        for x in (chests[0], chest_phantom(0, 5, inhale=0.3), chests[2])
    ]
    assert tidal["4D"] == pytest.approx(litres[0] - litres[1], rel=0.15)
    assert tidal["Registered"] == pytest.approx(litres[2] * (1 - np.linalg.det(SHRINK)), rel=0.05)
    monkeypatch.setattr(QFileDialog, "getSaveFileName", lambda *_: (str(tmp_path / "motion.html"), ""))
    user.press("Save motion report…")
    assert "Registered" in (tmp_path / "motion.html").read_text(encoding="utf-8")
    host.scene.RemoveNode(out)
    user.wait()
    section.cases.currentRow = 0
    user.press("Remove patient")
    assert section.cases.count == 2 and section.cases.item(0).text().startswith("Registered")


def test_a_motion_model_is_saved_and_opened(user, model, tmp_path, monkeypatch):
    monkeypatch.setattr(QFileDialog, "getSaveFileName", lambda *_: (str(tmp_path / "copy"), ""))
    monkeypatch.setattr(QFileDialog, "getOpenFileNames", lambda *_: ([str(tmp_path / "copy.shapemc")], ""))
    add_motion_model(model, "Breaths")
    user.unfold("Motion")
    user.press("Save motion…")
    user.press("Open…")
    assert np.array_equal(shapemc.load(tmp_path / "copy.shapemc").basis, model.basis)
    assert user.logic.settings.motion_model.GetName() == "copy" and user.panel.model is None
