"""Landmarks that are placed once arrive on every case."""

import json

import numpy as np
import pytest

import shapemc
from beans import bean_image
from shapemc.cli.main import main
from shapemc.io.markups import write_markups
from shapemc.io.points import read_point_names
from shapemc.io.tables import read_table

SCALES = np.array([[1.0, 1.0, 1.0], [1.2, 0.9, 1.0], [0.9, 1.1, 1.3]])
SHIFTS = np.array([[0.0, 0, 0], [200, 0, 0], [0, -150, 400]])


@pytest.fixture(scope="module")
def atlas():
    cohort = shapemc.correspond([bean_image(seed, (2.0, 2.0, 2.0)) for seed in range(2)], points=300)
    return shapemc.Mesh(cohort.shapes[0], cohort.domain.faces)


@pytest.fixture(scope="module")
def build(atlas, tmp_path_factory):
    """A build of three affine copies of one shape, so that the true place of every landmark is known."""
    meshes = {f"p{index}": atlas.with_points(atlas.points * SCALES[index] + SHIFTS[index]) for index in range(3)}
    return shapemc.build(meshes, tmp_path_factory.mktemp("build"), in_correspondence=True, method="pca")


def test_landmarks_on_and_inside_one_case_arrive_as_markups_and_as_a_table(atlas, build, tmp_path):
    landmarks = np.array([atlas.face_centres[7], atlas.points.mean(axis=0)])
    write_markups(landmarks * SCALES[1] + SHIFTS[1], tmp_path / "given.mrk.json", ["=wall", "centre"])
    out = tmp_path / "landmarks"
    assert main(["propagate", str(build.folder), str(tmp_path / "given.mrk.json"), "--on", "p1", "-o", str(out)]) == 0

    expected = landmarks * SCALES[2] + SHIFTS[2]
    assert shapemc.read_points(out / "p2.mrk.json") == pytest.approx(expected, abs=1e-3)
    assert read_point_names(out / "p2.mrk.json") == ["=wall", "centre"]
    row = read_table(out / "landmarks.csv", "case")[2]
    assert float(row["centre_s"]) == pytest.approx(expected[1, 2], abs=1e-3)
    assert float(row["=wall to centre (mm)"]) == pytest.approx(np.linalg.norm(expected[0] - expected[1]), abs=1e-3)


def test_landmarks_on_the_mean_follow_its_points(build, tmp_path):
    (tmp_path / "given.csv").write_text(
        "label,x,y,z\n" + "".join(f"tip,{x},{y},{z}\n" for x, y, z in build.model.mean[:2])
    )
    landmarks = shapemc.transfer_landmarks(build, tmp_path / "given.csv")
    assert landmarks.positions == pytest.approx(build.cohort.shapes[:, :2], abs=1e-3)
    assert landmarks.names == ("tip 1", "tip 2")


def test_landmarks_of_another_case_are_refused(atlas, build):
    with pytest.raises(shapemc.InputError, match=r"landmark 1 lies .* outside the mean shape"):
        shapemc.transfer_landmarks(build, atlas.points[:1] + SHIFTS[2])
    with pytest.raises(shapemc.InputError, match="no case named 'p7'"):
        shapemc.transfer_landmarks(build, atlas.points[:1], on="p7")


def test_a_landmark_that_a_scan_does_not_show_is_not_placed(build, tmp_path):
    observed = np.ones((3, 300), bool)
    observed[2, 5] = False
    cohort = shapemc.Cohort(build.cohort.names, build.cohort.shapes, observed, build.cohort.domain)
    landmarks = shapemc.transfer_landmarks(cohort, cohort.shapes[0, [5, 200]], on="p0")
    assert np.isnan(landmarks.distances["1 to 2"]).tolist() == [False, False, True]
    control_points = json.loads((landmarks.save(tmp_path) / "p2.mrk.json").read_text())["markups"][0]["controlPoints"]
    assert control_points[0]["positionStatus"] == "missing"
    assert landmarks.notes == ["p2 was not observed at 1, so those cells are empty."]
