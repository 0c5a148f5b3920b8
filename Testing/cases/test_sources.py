"""Finding and naming the cases that the user points at."""

import json

import pytest

from shapemc import InputError
from shapemc.cases.sources import find_cases, names_for

DICOM_PREAMBLE = bytes(128) + b"DICM"


def create_files(folder, *file_names):
    """Create small files and return their paths. A file with "IM" in its name looks like DICOM."""
    paths = []
    for name in file_names:
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(DICOM_PREAMBLE if "IM" in name else b"x")
        paths.append(path)
    return paths


def case_names(inputs, **options):
    sources, _ = find_cases(inputs, **options)
    return [source.name for source in sources]


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (["1.2.3.nii.gz", "b.SEG.NRRD", "c.v2.mrk.json"], ["1.2.3", "b", "c.v2"]),
        (["p01/ct.nii.gz", "p02/CT.nii.gz", "other.nrrd"], ["p01_ct", "p02_CT", "other"]),
        (["p01/scan/ct.nrrd", "p02/scan/ct.nrrd"], ["p01_ct", "p02_ct"]),
        (["a.nrrd", "a.nii"], ["a", "a_2"]),
        (["肺" * 60 + "12.nrrd"], ["肺" * 32 + "12"]),
        (["con.nrrd", "ab:?.nrrd", "Müller.nrrd"], ["_con", "ab__", "Müller"]),
    ],
)
def test_cases_get_distinct_names_that_windows_accepts(tmp_path, files, expected):
    assert names_for([tmp_path / file for file in files]) == expected


def test_a_folder_gives_its_cases_and_says_what_it_passed_over(tmp_path):
    create_files(
        tmp_path, "a.nrrd", "b.mhd", "b.raw", "._a.nrrd", "ages.csv", "c/study/IM1", "c/study/IM2", "masks/a.nrrd"
    )
    create_files(tmp_path, "out/.shapemc-work/lock", "out/atlas.vtp", "out/model.shapemc")
    sources, (note,) = find_cases(tmp_path)
    assert [source.data for source in sources] == [tmp_path / "a.nrrd", tmp_path / "b.mhd", tmp_path / "c" / "study"]
    assert note.endswith(": ages.csv, masks/a.nrrd.")


def test_a_folder_of_patients_gives_each_patients_file(tmp_path):
    create_files(tmp_path, "p1/ct.nii.gz", "p2/ct.nii.gz", "p3/ct.nii.gz", "ages.csv")
    assert case_names(tmp_path) == case_names(str(tmp_path / "*" / "ct.nii.gz")) == ["p1_ct", "p2_ct", "p3_ct"]


def test_excluding_a_case_does_not_change_the_anonymous_numbers_of_the_others(tmp_path):
    paths = create_files(tmp_path, "c.nrrd", "a.nrrd", "b.nrrd")
    assert case_names(paths, anonymize=True) == ["case_003", "case_001", "case_002"]
    assert case_names(paths, anonymize=True, exclude=["case_002"]) == ["case_003", "case_001"]


def test_a_case_is_excluded_by_name_or_path_and_a_typo_is_an_error(tmp_path):
    paths = create_files(tmp_path, "a.nrrd", "b.nrrd", "c.nrrd", "d.nrrd")
    assert case_names(paths, exclude=["a", "b.nrrd", str(paths[2])]) == ["d"]
    decomposed_name = "Mu\u0308ller"  # as macOS spells it, with the accent as a character of its own
    assert case_names(create_files(tmp_path, f"{decomposed_name}.nrrd", "d.nrrd"), exclude=[decomposed_name]) == ["d"]
    with pytest.raises(InputError, match="Cannot exclude e"):
        find_cases(paths, exclude=["e"])


def test_numbered_lung_files_are_several_cases_and_lobe_files_are_one_case(tmp_path):
    create_files(
        tmp_path,
        "a/right_lung_01.nrrd",
        "a/right_lung_02.nrrd",
        "b/p1/lung_upper_lobe_left.nii.gz",
        "b/p1/liver.nii.gz",
    )
    assert case_names(tmp_path / "a") == ["right_lung_01", "right_lung_02"]
    assert case_names(tmp_path / "b") == ["p1"]


@pytest.mark.parametrize("keeps_work_folder", [True, False])
def test_a_build_among_the_patients_files_adds_no_case_and_hides_none(tmp_path, keeps_work_folder):
    site = tmp_path / "a"
    results = ["model.shapemc", "atlas.vtp", "scores.csv", "cases.csv", "shapes/p1.vtp", "segmentations/p1.seg.nrrd"]
    create_files(site, "p1.nrrd", "p2.nrrd", "kept/1/atlas.vtp", *results)
    create_files(tmp_path, "b/q1.nrrd")
    (site / "cases.csv").write_text("case,status\np1,ok\n")
    if keeps_work_folder:
        (manifest,) = create_files(site, ".shapemc-work/build-files.json")
        manifest.write_text(json.dumps([[name, "digest"] for name in results]))

    assert find_cases(tmp_path)[1] == []
    assert case_names(tmp_path) == ["p1", "p2", "q1"]
    assert case_names(site) == case_names(str(site / "*")) == ["p1", "p2"]
    assert case_names(site / "segmentations") == case_names(str(site / "shapes" / "*")) == ["p1"]


def test_a_folder_of_results_alone_is_not_a_case(tmp_path):
    create_files(tmp_path, "p1.nrrd", "out/model.shapemc", "out/atlas.vtp")
    assert case_names(str(tmp_path / "*")) == ["p1"]
    with pytest.raises(InputError, match="only ShapeMC's results"):
        find_cases(tmp_path / "out")
