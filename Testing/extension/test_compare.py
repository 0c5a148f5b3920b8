"""The Compare tab: the table of variables, the comparison of groups, and its result."""

from zipfile import ZipFile

import numpy as np
import pytest
import slicer
from scipy.spatial import KDTree
from slicer.util import arrayFromModelPointData, arrayFromModelPoints

import shapemc
from shapemc.interop import to_ras_polydata
from ShapeMCLib.building import OBSERVED
from ShapeMCLib.cases import scene_cases
from ShapeMCLib.covariates import table_columns
from ShapeMCLib.nodes.display import is_visible
from ShapeMCLib.nodes.scene import find_nodes, is_in_scene
from ShapeMCLib.nodes.surfaces import point_values
from ShapeMCLib.nodes.tables import add_editable_table, column_names
from ShapeMCLib.shape_model import ShapeModel
from ShapeMCLib.studies import SceneStudy
from ShapeMCLib.study_inputs import cohort_of_model
from slicer_host.specimens import egg_model, save_as_stl_and_read_again

NAMES = [f"p{index}" for index in range(14)]
GROUPS = ["control", "patient"] * 7
BUMP_MM = 8.0
BUMP_WIDTH_MM = 20.0


def visible_nodes():
    return {node for node in (*find_nodes("Model"), *find_nodes("Markups")) if is_visible(node)}


def fill_column(table, name, values):
    for row, value in enumerate(values):
        table.SetCellText(row, table.GetColumnIndex(name), str(value))


@pytest.fixture
def model(host, user):
    """The model of fourteen corresponding eggs. Each patient's has a bump at its top."""
    eggs = egg_model()
    top = eggs.mean[eggs.mean[:, 2].argmax()]
    bump = BUMP_MM * np.exp(-np.sum((eggs.mean - top) ** 2, axis=1) / BUMP_WIDTH_MM**2)
    rng = np.random.default_rng(0)
    nodes = []
    for name, group in zip(NAMES, GROUPS, strict=True):
        points = eggs.mean + rng.normal(0, 0.3, eggs.mean.shape)
        points[:, 2] += bump * (group == "patient")
        nodes.append(host.scene.AddNewNodeByClass("vtkMRMLModelNode", name))
        nodes[-1].SetAndObservePolyData(to_ras_polydata(shapemc.Mesh(points, eggs.domain.faces)))
    return user.logic.build(nodes, method="pca", in_correspondence=True)


@pytest.fixture
def table(user, model):
    """A new table of variables, in which the groups are filled in."""
    user.press("New table")
    table = user.logic.settings.covariates
    fill_column(table, "group", GROUPS)
    return table


def test_a_new_table_gives_the_map_which_can_be_shown_and_saved_in_a_reopened_scene(
    host, user, table, tmp_path, answer_file_dialogs
):
    assert [table.GetCellText(row, 0) for row in range(14)] == NAMES
    assert host.logic.GetSelectionNode().GetActiveTableID() == table.GetID()
    assert not table.GetLocked()
    camera = host.scene.AddNewNodeByClass("vtkMRMLCameraNode").GetCamera()
    user.press("Compare")
    assert camera.GetDirectionOfProjection() == pytest.approx([0, 0, -1], abs=0.3)  # It looks down on the bump.
    user.save_and_reopen_scene(tmp_path / "scene.mrb")

    # The summary and the map
    section = user.panel.sections["Result of the comparison"]
    study = SceneStudy(user.logic.settings.study)
    assert section.summary_label.text.startswith("The shape depends on group (p = 0.00"), user.message
    assert "14 cases were used (group: control 7, patient 7)" in section.summary_label.text
    assert not section.notice.label.visible
    assert visible_nodes() == {study.node, study.outline, study.region_numbers}
    points = arrayFromModelPoints(study.node)
    top = points[points[:, 2].argmax()]
    assert np.linalg.norm(points[arrayFromModelPointData(study.node, "effect").argmax()] - top) < BUMP_WIDTH_MM
    peaks = slicer.util.arrayFromMarkupsControlPoints(study.region_numbers)
    assert len(peaks) == study.tables["regions"].GetNumberOfRows()
    assert np.linalg.norm(peaks - top, axis=1).min() < BUMP_WIDTH_MM
    edges = egg_model().domain.faces[:, :2]
    regions_of_ends = arrayFromModelPointData(study.node, "region")[edges]
    distances, _ = KDTree(arrayFromModelPoints(study.outline)).query(points[edges].mean(axis=1))
    assert np.array_equal(distances < 1, regions_of_ends[:, 0] != regions_of_ends[:, 1])  # It crosses just those edges.
    legend = slicer.vtkSlicerColorLogic.GetColorLegendDisplayNode(study.node)
    assert legend.GetTitleText() == "patient minus control (mm outward)"

    # The means and the tables
    section.view_box.currentText = "Mean shapes together"
    user.wait()
    assert visible_nodes() == set(study.group_means.values())
    assert section.caption_label.text == "Blue: control. Orange: patient."
    section.view_box.currentText = "Mean shape: patient"
    assert visible_nodes() == {study.group_means["patient"]}
    user.press("Regions")
    assert host.logic.GetSelectionNode().GetActiveTableID() == study.tables["regions"].GetID()

    # The files do not need the cases.
    for case in scene_cases():
        host.scene.RemoveNode(case.fit)
    answer_file_dialogs(tmp_path / "study")
    user.press("Save files…")
    user.press("Save study report…")
    with ZipFile(tmp_path / "study.zip") as archive:
        assert set(archive.namelist()) == {
            *("anova.csv", "regions.csv", "sizes.csv", "map.vtp", "effect.png", "effect.svg", "report.html"),
            *("means/control.vtp", "means/patient.vtp"),
        }
        assert archive.read("report.html") == (tmp_path / "study.html").read_bytes()

    parts = study.parts
    host.scene.RemoveNode(study.node)
    user.wait()
    assert not any(map(is_in_scene, parts))


def test_the_choices_of_the_panel_reach_the_library(user, model, tmp_path, answer_file_dialogs):
    weights = np.random.default_rng(1).uniform(50, 90, 14).round(1)
    lines = [
        f"{name};P{index // 2};{group};{weight}".replace(".", ",")
        for index, (name, group, weight) in enumerate(zip(NAMES, GROUPS, weights, strict=True))
    ]
    path = tmp_path / "patients.csv"
    path.write_text("\n".join(["Case;Pair;Group;Weight", *reversed(lines)]), encoding="utf-8")
    answer_file_dialogs(path)
    user.press("Load CSV…")

    section = user.unfold("Compare groups")
    section.test_box.currentText = "group"
    user.wait()
    section.paired_box.currentText = "pair"
    user.wait()
    assert list(section.adjust_chooser.actions) == ["weight"]
    section.adjust_chooser.actions["weight"].trigger()
    section.size_box.checked = True
    for name in NAMES[:2]:
        user.untick_case(name)
    user.press("Compare")

    expected = shapemc.compare(
        cohort_of_model(model), path, by="group", adjust="weight", paired="pair", size="keep", exclude=NAMES[:2]
    )
    study = SceneStudy(user.logic.settings.study)
    assert study.summary[0] == expected.summary[0]
    assert "12 cases were used (group: control 6, patient 6; weight: continuous; paired by pair)." in study.summary
    assert arrayFromModelPointData(study.node, "effect") == pytest.approx(expected.effect, abs=1e-6)


def test_a_result_is_taken_out_of_the_views_and_marked_when_its_inputs_change(host, user, model, table):
    user.press("Compare", wait=False)
    fill_column(table, "group", ["patient"])  # while the job runs
    user.wait()
    section = user.panel.sections["Result of the comparison"]
    study = SceneStudy(user.logic.settings.study)
    legend = slicer.vtkSlicerColorLogic.GetColorLegendDisplayNode(study.node)

    def reason():
        user.wait()
        assert ("OUT OF DATE" in legend.GetTitleText()) == section.notice.label.visible
        return section.notice.label.text.removeprefix("This result is out of date, because ").partition(".")[0]

    assert reason() == "the table has changed"
    fill_column(table, "group", GROUPS)
    fill_column(table, "age", range(14))  # This column was not used.
    assert reason() == ""
    assert study.node in visible_nodes()

    # The table is edited in another module.
    table_view = host.scene.AddNewNodeByClass("vtkMRMLTableViewNode")
    table_view.SetTableNodeID(study.tables["regions"].GetID())
    user.widget.exit()
    fill_column(table, "group", ["patient"])
    user.wait()
    assert not visible_nodes()
    assert table_view.GetTableNode() is None
    user.widget.enter()
    user.press("Show")
    assert reason() == "the table has changed"
    assert study.node in visible_nodes()

    user.logic.settings.covariates = add_editable_table({"Case": NAMES[::-1], "Group": GROUPS[::-1]}, "The same")
    assert reason() == ""
    user.untick_case("p3")
    assert reason() == "other cases are ticked"
    user.logic.settings.model = ShapeModel.add(egg_model(), "Other").node
    assert reason() == "another model is chosen"
    user.logic.build(method="pca", in_correspondence=True)
    assert reason() == "its cases were built again or removed"
    host.scene.RemoveNode(model)
    assert reason() == "its model was deleted"


def test_a_spreadsheets_table_is_the_same_in_a_reopened_scene(user, tmp_path, answer_file_dialogs):
    path = tmp_path / "patients.csv"
    lines = [
        "Lung study;;;",
        "Case;Größe (cm);Notes;Stage",
        '001;171,5;"a 1"" nodule,\nleft\tlobe";',
        '002;;"""old"" scan";II',
        "003;180;C:\\new\\table;",
    ]
    path.write_text("\n".join(lines), encoding="utf-8-sig", newline="\r\n")
    answer_file_dialogs(path)
    user.press("Load CSV…")
    user.logic.settings.covariates.SetCellText(2, 1, "180\r")  # as it is pasted from a spreadsheet
    user.wait()
    columns = table_columns(user.logic.settings.covariates)
    assert list(columns.values())[:2] == [["001", "002", "003"], ["171,5", "", "180"]]
    assert columns["stage"] == ["", "II", ""]

    user.save_and_reopen_scene(tmp_path / "scene.mrb")
    assert table_columns(user.logic.settings.covariates) == columns


def test_errors_name_the_controls_of_the_panel(user, model, tmp_path):
    user.press("Compare")
    assert "Press New table or Load CSV" in user.message
    user.press("New table")
    user.press("Compare")
    assert "has no variable yet" in user.message

    table = user.logic.settings.covariates
    fill_column(table, "group", GROUPS[:-1])
    user.press("Compare")
    assert user.message == "The group of p13 is missing. Fill it in, or untick the case in the Build tab."
    table.RenameColumn(table.GetColumnIndex("other"), "Group")
    user.press("Compare")
    assert "two columns named group" in user.message
    table.RenameColumn(0, "name")
    user.press("Compare")
    assert "no column named case" in user.message
    save_as_stl_and_read_again(scene_cases()[0].fit, tmp_path)
    user.press("Compare")
    assert "does not keep the order of its points" in user.message


def test_each_of_three_groups_has_a_map_and_points_beyond_a_scan_are_grey(user, model):
    lowest = arrayFromModelPoints(model)[:, 2].argsort()[:10]
    point_values(scene_cases()[0].fit, OBSERVED)[lowest] = 0
    table = add_editable_table({"case": NAMES, "stage": list("abc" * 5)[:14]}, "Stages")
    assert column_names(table) == ["case", "stage"]
    study = SceneStudy(user.logic.compare(model, table, by="stage", permutations=100).map)
    assert study.view_names[:2] == ["Map: b minus a", "Map: c minus a"]

    study.show("Map: c minus a")
    display = study.node.GetDisplayNode()
    assert display.GetActiveScalarName() == "effect_2"
    assert is_visible(study.untested)
    assert "Dark grey was not tested" in study.caption
    display.GetOutputMeshConnection().GetProducer().Update()
    drawn = display.GetOutputMesh()
    assert np.isfinite(np.array(drawn.GetPointData().GetArray("effect_2"))).all()
    face_count = study.node.GetMesh().GetNumberOfCells()
    assert drawn.GetNumberOfCells() + study.untested.GetMesh().GetNumberOfCells() == face_count
