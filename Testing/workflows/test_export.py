"""Exporting shapes, tables and synthetic cohorts, and exchanging models with other programs."""

import csv
import json

import h5py
import numpy as np
import pytest
import pyvista as pv
import SimpleITK as sitk

import shapemc
from beans import bean
from shapemc import InputError
from shapemc.io.points import read_points


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    cases = {name: bean(seed, 2) for seed, name in enumerate(["007", "=two", "Three", "four"])}
    return shapemc.build(cases, tmp_path_factory.mktemp("built"), in_correspondence=True, method="pca")


def read_csv_rows(path):
    return list(csv.DictReader(path.read_text("utf-8-sig").splitlines()))


def covariance(model):
    return model.basis * model.variances @ model.basis.T


def test_a_shape_is_the_same_as_mesh_points_and_label_map(built, tmp_path):
    expected = built.model.instance([2, -1])
    for name in ("a.vtp", "a.mrk.json", "a.nii.gz"):
        shapemc.export(built.folder, tmp_path / name, coefficients=[2, -1])
    mesh = pv.read(tmp_path / "a.vtp")
    image = sitk.ReadImage(tmp_path / "a.nii.gz")
    assert np.array_equal(mesh.points, expected)
    assert np.array_equal(read_points(tmp_path / "a.mrk.json"), expected)
    statistics = sitk.LabelShapeStatisticsImageFilter()
    statistics.Execute(image)
    assert statistics.GetPhysicalSize(1) == pytest.approx(mesh.volume, rel=0.01)
    assert statistics.GetCentroid(1) == pytest.approx(expected.mean(axis=0), abs=3)


def test_a_folder_gets_the_modes_and_the_scores_beside_the_users_columns(built, tmp_path):
    (tmp_path / "mine.csv").write_text("Cohort A\n\nCase;Age\n7;61\nscans\\three.nii.gz;=1+1\nstranger;5\n")
    with pytest.warns(UserWarning, match="No row names =two, four"):
        shapemc.export(built.folder, tmp_path / "out", modes=2, join=tmp_path / "mine.csv")
    assert pv.read(tmp_path / "out" / "mode_2_minus_2sd.vtp").points == pytest.approx(built.model.instance([0, -2]))
    scores = read_csv_rows(tmp_path / "out" / "scores.csv")
    assert [(row["case"], row["age"]) for row in scores] == [
        ("007", "61"),
        ("'=two", ""),
        ("Three", "'=1+1"),
        ("four", ""),
    ]
    assert [float(row["mode_2"]) for row in scores] == pytest.approx(built.model.scores[:, 1], abs=1e-6)
    assert float(read_csv_rows(tmp_path / "out" / "variances.csv")[-1]["cumulative_share"]) == pytest.approx(1)


def test_a_synthetic_cohort_follows_its_seed_and_its_coefficients(built, tmp_path):
    paths = shapemc.sample(built.model, tmp_path / "a", 3, seed=4, format="csv")
    repeated_paths = shapemc.sample(built.model, tmp_path / "b", 3, seed=4, format="csv")
    assert [path.read_bytes() for path in paths] == [path.read_bytes() for path in repeated_paths]
    last_row = read_csv_rows(tmp_path / "a" / "coefficients_4.csv")[2]
    coefficients = [float(value) for column, value in last_row.items() if column != "case"]
    assert read_points(paths[2]) == pytest.approx(built.model.instance(coefficients), abs=1e-3)


def test_a_statismo_file_has_the_standard_layout_and_reads_back(built, tmp_path):
    shapemc.export(built.model, tmp_path / "a.h5")
    with h5py.File(tmp_path / "a.h5") as file:
        assert file["model/pcaBasis"].shape == (162 * 3, 3)
        assert file["model/pcaBasis"].dtype == np.float32
        assert file["representer/cells"].shape == (3, 320)
        assert file["representer/cells"].dtype == np.int32
        assert file["version/minorVersion"].shape == ()
        assert file["representer"].attrs["datasetType"] == b"POLYGON_MESH"
    model = shapemc.load(tmp_path / "a.h5")
    assert np.array_equal(model.domain.faces, built.model.domain.faces)
    assert covariance(model) == pytest.approx(covariance(built.model), abs=1e-4)
    assert model.instance([1, -2, 3]) == pytest.approx(built.model.instance([1, -2, 3]), abs=1e-3)


def write_hdf5_as_json(datasets, path):
    """Write arrays, given by their HDF5 paths, in the JSON form of HDF5 that Scalismo uses."""
    groups = {}
    for dataset_path in datasets:
        titles = dataset_path.split("/")
        for depth, title in enumerate(titles):
            parent = groups.setdefault("/".join(titles[:depth]), {"links": []})
            parent["links"].append({"title": title, "id": "/".join(titles[: depth + 1])})
    values = {dataset_path: {"value": array.tolist()} for dataset_path, array in datasets.items()}
    path.write_text(json.dumps({"root": "", "groups": groups, "datasets": values}))


@pytest.mark.parametrize(
    ("versions", "is_old_version"),
    [({}, True), ({"": 9}, False), ({"": 8}, True), ({"shape/": 9}, False), ({"": 9, "shape/": 8}, True)],
)
@pytest.mark.parametrize("name", ["a.h5", "a.h5.json"])
def test_an_imported_model_with_a_non_orthogonal_basis_keeps_its_covariance(tmp_path, versions, is_old_version, name):
    basis = np.random.default_rng(0).normal(size=(12, 2))
    variances = np.array([4.0, 1.0])
    datasets = {
        "shape/model/mean": np.arange(12.0),
        "shape/model/pcaBasis": basis * np.sqrt(variances) if is_old_version else basis,
        "shape/model/pcaVariance": variances,
        "shape/model/noiseVariance": np.array([0.5]),
        "shape/representer/points": np.zeros((3, 4)),
    }
    for group, minor_version in versions.items():
        datasets[f"{group}version/minorVersion"] = np.array(minor_version)
    if name == "a.h5":
        with h5py.File(tmp_path / name, "w") as file:
            file.update(datasets)
    else:
        write_hdf5_as_json(datasets, tmp_path / name)

    model = shapemc.load(tmp_path / name)
    assert model.basis.T @ model.basis == pytest.approx(np.eye(2))
    assert covariance(model) == pytest.approx(basis * variances @ basis.T)
    assert model.mean[1].tolist() == [3, 4, 5]
    assert model.noise == pytest.approx(0.5)


def test_an_imported_model_fits_a_new_case_in_another_place(built, tmp_path):
    shapemc.export(built.model, tmp_path / "a.h5")
    moved = bean(9).with_points(bean(9).points + np.array([80.0, 0, -50]))
    assert shapemc.fit(tmp_path / "a.h5", moved).volume == pytest.approx(moved.volume / 1e6, rel=0.1)


def test_an_hdf5_file_that_claims_too_much_data_or_holds_no_model_is_refused(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("model/mean", (10**9,), np.float32, chunks=True)
    sitk.WriteTransform(sitk.AffineTransform(3), str(tmp_path / "b.h5"))
    for name, cause in (("a.h5", "claims more data"), ("b.h5", "0 shape models")):
        with pytest.raises(InputError, match=cause):
            shapemc.load(tmp_path / name)


def test_a_shapeworks_project_reads_back_as_the_same_cohort(built, tmp_path):
    shapemc.export(built.folder, tmp_path / "a.swproj")
    assert (tmp_path / "a_particles" / "four_world.particles").read_bytes().endswith(b"\n")
    assert (tmp_path / json.loads((tmp_path / "a.swproj").read_text())["data"][0]["groomed_1"]).is_file()
    cohort = shapemc.correspond(tmp_path / "a.swproj")
    assert cohort.names == built.cohort.names
    assert cohort.shapes.tolist() == built.cohort.shapes.tolist()
    with pytest.warns(UserWarning, match="Passed over 4 files"):
        assert len(shapemc.correspond(tmp_path / "a_particles")) == 4


def test_a_model_is_not_written_over_itself(built):
    with pytest.raises(InputError, match="never overwritten"):
        shapemc.export(built.folder / "model.shapemc", built.folder / "model.shapemc")
