"""No command loses an input or a user's file, and an anonymous build leaves no name."""

import shutil

import numpy as np
import pytest

import shapemc
from beans import bean, write_beans
from shapemc import InputError
from shapemc.cases.build_folder import locked_output, read_build
from shapemc.workflows.demo import demo, write_phantoms

NAMES = ("Smith", "Jones", "Müller", "O'Neil", "total")
QUICK_OPTIONS = {"in_correspondence": True, "method": "pca"}


def build(folder, names=NAMES, **options):
    return shapemc.build({name: bean(NAMES.index(name), 1) for name in names}, folder, **QUICK_OPTIONS, **options)


def contents(folder):
    return {path.read_bytes() for path in folder.rglob("*") if path.is_file() and ".shapemc-work" not in path.parts}


@pytest.fixture
def out(tmp_path):
    return build(tmp_path / "out").folder


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("scores.csv", shapemc.export),
        ("mean.vtp", shapemc.export),
        ("a_shapes/Smith.vtk", lambda out, folder: shapemc.export(out, folder / "a.swproj")),
        ("coefficients_0.csv", shapemc.sample),
        ("synthetic_chest_01.nrrd", lambda _, folder: write_phantoms(folder, 1)),
    ],
)
def test_a_users_file_that_is_in_the_way_is_kept(out, tmp_path, name, write):
    mine = tmp_path / "results" / name
    mine.parent.mkdir(parents=True)
    mine.write_text("mine")
    with pytest.warns(UserWarning, match=f"kept/1/{mine.name}"):
        write(out, tmp_path / "results")
    assert (tmp_path / "results/kept/1" / mine.name).read_text() == "mine"
    assert mine.read_bytes() != b"mine"


def test_an_export_replaces_its_own_files_and_deletes_none(out, tmp_path):
    shapemc.export(out, tmp_path / "figures", format="stl")
    shapemc.export(out, tmp_path / "figures")
    build(out, NAMES[:4])
    shapemc.export(out, tmp_path / "figures")
    assert "total" not in (tmp_path / "figures/scores.csv").read_text("utf-8")
    assert (tmp_path / "figures/mean.stl").exists()
    assert not (tmp_path / "figures/kept").exists()


def test_an_export_changes_no_file_of_its_build(out, tmp_path):
    (tmp_path / "ages.csv").write_text("case,age\n" + "".join(f"{name},50\n" for name in NAMES), "utf-8")
    before = contents(out)
    for target, join in (("scores.csv", None), ("shapes/Smith.vtp", None), ("", tmp_path / "ages.csv")):
        with pytest.raises(InputError, match="overwritten"):
            shapemc.export(out, out / target, join=join)
    assert contents(out) == before


def test_the_demo_does_not_replace_a_real_model(out):
    with pytest.raises(InputError, match="holds a model"):
        demo(out)


def test_coefficients_must_be_finite(out, tmp_path):
    with pytest.raises(InputError, match="finite"):
        shapemc.export(out, tmp_path / "a.csv", coefficients=[1, np.nan])


def test_a_case_named_total_is_joined_and_a_misspelt_one_is_named(out, tmp_path):
    (tmp_path / "ages.csv").write_text(
        "case,age,sex\nSmith,1,m\nJonse,2,f\nMüller,3,m\nO'Neil,4,f\ntotal,5,\n", "utf-8"
    )
    with pytest.warns(UserWarning, match="No row names Jones, .* Jonse"):
        shapemc.export(out, tmp_path / "figures", join=tmp_path / "ages.csv")
    rows = [line.split(",")[:2] for line in (tmp_path / "figures/scores.csv").read_text("utf-8").splitlines()[1:]]
    assert dict(rows) == {"Smith": "1", "Jones": "", "Müller": "3", "O'Neil": "4", "total": "5"}


def test_results_in_a_folder_of_inputs_are_not_deleted(tmp_path):
    for names, inputs in ((["masks/a", "masks/b", "old"], set()), (["new"], {tmp_path / "masks/a"})):
        with locked_output(tmp_path) as output:
            (output.drafts / "masks").mkdir(parents=True)
            for name in names:
                (output.drafts / name).write_text(name)
            output.publish(inputs)
    assert contents(tmp_path) == {b"masks/a", b"masks/b", b"new"}


def test_a_build_keeps_its_own_template_and_fields_and_forgets_a_removed_case(tmp_path):
    paths = write_beans(tmp_path / "in", 3)
    out = shapemc.build(paths, tmp_path / "out", points=200, method="pca", save_transforms=True).folder
    inputs = contents(out / "transforms") | {(out / "atlas.vtp").read_bytes()}
    shapemc.build(paths[:2], out, template=out / "atlas.vtp", fields=out / "transforms", method="pca")
    assert inputs <= contents(out)
    assert len(list(out.glob(".shapemc-work/surfaces-*"))) == len(list(out.glob(".shapemc-work/case-*"))) == 2
    assert not list(out.glob(".shapemc-work/deformation-*"))


def test_a_build_without_its_work_folder_is_repeated_without_clutter(out):
    shutil.rmtree(out / ".shapemc-work")
    assert build(out).notes == []
    shutil.rmtree(out / ".shapemc-work")
    build(out, NAMES[:3])
    assert set(read_build(out).cohort.names) == set(NAMES[:3])


def evaluate(out):
    shapemc.evaluate(out, out, methods="pca", sizes=3, draws=1)


@pytest.mark.parametrize(
    "leave_names",
    [
        lambda out: shutil.rmtree(out / ".shapemc-work"),
        lambda out: (out / "cases.csv").write_text("case,remark\nSmith,smoker\n"),
        lambda out: shapemc.export(out, out / "figures"),
        lambda out: shapemc.export(out, out / "a.swproj"),
        evaluate,
    ],
)
def test_an_anonymous_build_is_refused_if_a_name_would_remain(out, leave_names):
    leave_names(out)
    before = contents(out)
    with pytest.raises(InputError, match="names a case"):
        build(out, anonymize=True)
    assert contents(out) == before


def test_an_anonymous_build_replaces_a_named_one_and_can_be_repeated_among_other_files(out):
    (out / "notes.txt").write_text("mine")
    build(out, anonymize=True)
    assert not [content for content in contents(out) if b"Smith" in content]
    evaluate(out)
    shapemc.export(out, out / "figures")
    shutil.rmtree(out / ".shapemc-work")
    assert build(out, anonymize=True).cohort.names[0].startswith("case_")
