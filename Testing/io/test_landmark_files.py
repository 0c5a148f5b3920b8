"""Landmarks and tables as other programs write them."""

import json

import numpy as np
import pytest

import shapemc
from beans import bean
from shapemc import InputError
from shapemc.io.points import read_point_names, read_points, write_points
from shapemc.io.shapeworks import read_project
from shapemc.io.tables import read_table


@pytest.mark.parametrize("unit", ["cm", "µm", ["m", "UCUM", "metre"]])
def test_markups_are_in_millimetres_whatever_their_display_unit(tmp_path, unit):
    markup = {"coordinateSystem": "LPS", "coordinateUnits": unit, "controlPoints": [{"position": [1, 2, 3]}]}
    (tmp_path / "a.mrk.json").write_text(json.dumps({"markups": [markup]}))
    assert read_points(tmp_path / "a.mrk.json").tolist() == [[1, 2, 3]]


def test_scalismo_landmarks_are_read_with_their_names(tmp_path):
    landmarks = [{"id": "apex", "coordinates": [1, 2, 3], "uncertainty": {}}, {"id": "base", "coordinates": [4, 5, 6]}]
    (tmp_path / "a.json").write_text(json.dumps(landmarks))
    assert read_points(tmp_path / "a.json").tolist() == [[1, 2, 3], [4, 5, 6]]
    assert read_points(tmp_path / "a.json", space="RAS")[0].tolist() == [-1, -2, 3]
    assert read_point_names(tmp_path / "a.json") == ["apex", "base"]


def test_a_tps_file_is_scaled_and_may_lack_landmarks(tmp_path):
    text = "LM=2\n10 20\n-1 -1\nCURVES=1\nPOINTS=1\n30,0 40,0\nIMAGE=a b.jpg\nID=0\nSCALE=0.5\n"
    (tmp_path / "a.TPS").write_text(text)
    assert np.array_equal(read_points(tmp_path / "a.TPS"), [[5, 10], [np.nan] * 2, [15, 20]], equal_nan=True)
    for content, cause in ((text * 2, "2 specimens"), ("LM3=2\n1 2 3\n", "not a whole TPS file")):
        (tmp_path / "a.TPS").write_text(content)
        with pytest.raises(InputError, match=cause):
            read_points(tmp_path / "a.TPS")


@pytest.mark.parametrize("name", ["a.csv", "a.mrk.json"])
@pytest.mark.parametrize(
    ("value", "rows", "is_whole", "is_placeholder"),
    [
        (-1, [3], False, True),
        (-1, [3], True, False),
        (-1, [3, 5], True, True),
        (9999, [3], True, True),
        (0, [3, 5], False, True),
        (0, [3], False, False),
        (0, [0, 11], False, False),
        (7, [3, 5], False, False),
    ],
)
def test_a_placeholder_is_not_observed(tmp_path, name, value, rows, is_whole, is_placeholder):
    points = bean(0, 0).points - bean(0, 0).points.mean(axis=0)
    points = points.round() if is_whole else points
    points[rows] = value
    write_points(points, tmp_path / name)
    points[rows] = np.nan if is_placeholder else value
    assert np.array_equal(read_points(tmp_path / name), points, equal_nan=True)


@pytest.mark.parametrize("excluded", ["true", True])
def test_the_excluded_subjects_of_a_shapeworks_project_are_left_out(tmp_path, excluded):
    write_points([[1, 2, 3]], tmp_path / "a.particles")
    subjects = [
        {"name": "a", "excluded": "false", "local_particles_1": "a.particles"},
        {"name": "b", "excluded": excluded, "local_particles_1": "a.particles"},
        {"name": "c", "excluded": excluded, "local_particles_1": ""},
    ]
    (tmp_path / "a.swproj").write_text(json.dumps({"data": subjects}))
    assert list(read_project(tmp_path / "a.swproj")) == ["a"]


@pytest.mark.parametrize(
    ("text", "cases"),
    [
        ("case,inhale\na,a.nrrd\nTotal,1\nAverage:,\n", ["a"]),
        ("site,case\nx,a\nTotal,\n", ["a"]),
        ("case,inhale\na,a.nrrd\ntotal,total.nrrd\nSum,2\n", ["a", "total"]),
        ("case,mode_1\na,0.7\naverage,-0.7\n", ["a", "average"]),
    ],
)
def test_a_last_row_is_a_summary_only_if_it_is_unlike_a_case(tmp_path, text, cases):
    (tmp_path / "a.csv").write_text(text)
    assert [row["case"] for row in read_table(tmp_path / "a.csv", "case")] == cases


@pytest.mark.parametrize(("unit", "factor"), [(" (cm)", 10), ("_m", 1000), (" [µm]", 0.001), ("mm", 1), (" (mm)", 1)])
def test_a_unit_in_the_names_of_columns_is_converted(tmp_path, unit, factor):
    (tmp_path / "a.csv").write_text(f"z{unit},y{unit},x{unit}\n3,2,1\n", "utf-8")
    assert read_points(tmp_path / "a.csv") == pytest.approx(factor * np.array([[1, 2, 3]]))


def test_a_tps_file_of_several_specimens_is_a_cohort(tmp_path):
    shapes = [bean(seed, 0).points for seed in range(3)]
    blocks = ["LM3=12\n" + "".join(f"{x} {y} {z}\n" for x, y, z in points) for points in shapes]
    (tmp_path / "a.tps").write_text(f"{blocks[0]}ID=ann\n{blocks[1]}IMAGE=c:\\photos\\bob.jpg\n{blocks[2]}")
    cohort = shapemc.correspond(tmp_path / "a.tps")
    assert cohort.names == ("ann", "bob", "specimen_3")
    assert np.array_equal(cohort.shapes, shapes)


def test_a_point_at_the_origin_is_a_placeholder_unless_the_other_cases_have_it_there():
    shapes = np.stack([bean(seed, 1).points - bean(seed, 1).points.mean(axis=0) for seed in range(5)])
    assert shapemc.correspond(list(shapes - shapes[:, [7]])).observed.all()
    shapes[[1, 3], 7] = 0
    assert np.argwhere(~shapemc.correspond(list(shapes)).observed).tolist() == [[1, 7], [3, 7]]


def test_a_folder_of_an_unknown_format_is_refused_by_its_ending(tmp_path):
    (tmp_path / "a.nts").write_text("1 2 3")
    with pytest.raises(InputError, match=r"only files that end in \.nts"):
        shapemc.correspond(tmp_path)
