import pytest

from shapemc import InputError
from shapemc.cases.sources import find_cases, names_for


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(b"\0" * 128 + b"DICM" if "IM" in name else b"x")
    return [folder / name for name in names]


def names(inputs, **options):
    return [source.name for source in find_cases(inputs, **options)[0]]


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
    touch(tmp_path, "a.nrrd", "b.mhd", "b.raw", "._a.nrrd", "ages.csv", "c/study/IM1", "c/study/IM2", "masks/a.nrrd")
    touch(tmp_path, "out/.shapemc-work/lock", "out/atlas.vtp")
    sources, (note,) = find_cases(tmp_path)
    assert [source.data for source in sources] == [tmp_path / "a.nrrd", tmp_path / "b.mhd", tmp_path / "c" / "study"]
    assert note.endswith(": ages.csv, masks/a.nrrd.")


def test_a_folder_of_patients_gives_each_patients_file(tmp_path):
    touch(tmp_path, "p1/ct.nii.gz", "p2/ct.nii.gz", "p3/ct.nii.gz", "ages.csv")
    assert names(tmp_path) == names(str(tmp_path / "*" / "ct.nii.gz")) == ["p1_ct", "p2_ct", "p3_ct"]


def test_anonymous_numbers_survive_an_exclusion(tmp_path):
    paths = touch(tmp_path, "c.nrrd", "a.nrrd", "b.nrrd")
    assert names(paths, anonymize=True) == ["case_003", "case_001", "case_002"]
    assert names(paths, anonymize=True, exclude=["case_002"]) == ["case_003", "case_001"]


def test_a_case_is_excluded_by_name_or_path_and_a_typo_is_an_error(tmp_path):
    paths = touch(tmp_path, "a.nrrd", "b.nrrd", "c.nrrd", "d.nrrd")
    assert names(paths, exclude=["a", "b.nrrd", str(paths[2])]) == ["d"]
    assert names(touch(tmp_path, "Mu\u0308ller.nrrd", "d.nrrd"), exclude=["Mu\u0308ller"]) == [
        "d"
    ]  # as macOS spells it
    with pytest.raises(InputError, match="Cannot exclude e"):
        find_cases(paths, exclude=["e"])


def test_numbered_lungs_are_cases_and_named_lobes_are_one(tmp_path):
    touch(
        tmp_path,
        "a/right_lung_01.nrrd",
        "a/right_lung_02.nrrd",
        "b/p1/lung_upper_lobe_left.nii.gz",
        "b/p1/liver.nii.gz",
    )
    assert (names(tmp_path / "a"), names(tmp_path / "b")) == (["right_lung_01", "right_lung_02"], ["p1"])
