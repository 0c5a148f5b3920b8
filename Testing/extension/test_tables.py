"""The titles and units of the tables that ShapeMC adds to the scene."""

from dataclasses import fields

import numpy as np
import pytest
import slicer

import shapemc
from shapemc.analysis.evaluation import Score
from shapemc.motion import MotionQuality
from shapemc.motion.measured_motion import PATH_COLUMNS
from ShapeMCLib.nodes.column_titles import ColumnTitle, column_titles
from ShapeMCLib.nodes.tables import add_table, add_table_of_rows, column_names
from slicer_host.specimens import egg_model


def headers(table):
    """Return the title and the unit of each column, by its name."""
    return {name: (table.GetColumnTitle(name), table.GetColumnUnitLabel(name)) for name in column_names(table)}


def test_each_column_of_the_library_has_a_title():
    model = egg_model()
    shapes = model.sample(16)
    shapes[8:, :, 2] *= 2
    groups = {"group": ["control"] * 8 + ["tall"] * 8}
    tables = [
        shapemc.Quality("a", structure_volumes_l={"left lung": 2.0}).columns(),
        MotionQuality("a").columns(),
        [field.name for field in fields(Score)],
        ["point", "phase", *PATH_COLUMNS],
        shapemc.TransferredLandmarks(("a",), ("apex", "volume_1"), np.zeros((1, 2, 3))).table()[0],
    ]
    for cases, faces in ((shapes, model.domain.faces), (shapes[:, ::20, 1:], None)):
        study = shapemc.compare(cases, groups, by="group", faces=faces, permutations=200)
        tables += [rows[0] for rows in study.tables().values()]
    for names in map(list, tables):
        assert list(column_titles(names)) == names


@pytest.mark.parametrize(
    ("names", "name", "title"),
    [
        (["f", "p"], "p", ColumnTitle("p-value")),
        (["l", "p", "s"], "p", ColumnTitle("Position, posterior", "mm")),
        (["volume_left_lung_l"], "volume_left_lung_l", ColumnTitle("Volume of left lung", "litres")),
        (["volume_1_l", "volume_1_p", "volume_1_s"], "volume_1_l", ColumnTitle("volume_1, left", "mm")),
    ],
)
def test_the_other_columns_decide_what_an_ambiguous_name_means(names, name, title):
    assert column_titles(names)[name] == title


def test_titles_are_saved_with_the_scene_and_the_names_stay(user, tmp_path):
    columns = {"completion_se": [0.5], "r2": [0.1], "Mode 1 (SD)": [1.0], "dose": [2.0]}
    add_table(columns, "Scores", titles={"dose": ColumnTitle("Dose", "Gy")})
    user.save_and_reopen_scene(tmp_path / "scene.mrb")
    assert headers(slicer.util.getNode("Scores")) == {
        "completion_se": ("Completion, standard error", "mm"),
        "r2": ("R²", ""),
        "Mode 1 (SD)": ("", ""),
        "dose": ("Dose", "Gy"),
    }


def test_lengths_of_an_unknown_unit_are_not_called_millimetres():
    table = add_table_of_rows([{"completion": 1.0, "volume_l": 2.0}], "Scores", length_unit="")
    assert headers(table) == {"completion": ("Completion error", ""), "volume_l": ("Volume", "litres")}
