"""Reading and writing displacement fields, transforms and tables of landmark pairs."""

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk

from shapemc import InputError
from shapemc.geometry.field import DisplacementField
from shapemc.geometry.grid import Grid
from shapemc.io.points import read_point_pairs
from shapemc.io.transforms import read_transform, write_field

ORIGIN = np.zeros((1, 3))


@pytest.fixture
def shift():
    """A field that moves every point by (1, 2, 3) mm."""
    return DisplacementField.from_map(lambda points: points + np.array([1, 2, 3]), Grid.around(ORIGIN, 5, 10))


@pytest.mark.parametrize("name", ["f.nrrd", "f.nii.gz", "f.mha"])
def test_a_written_field_has_lps_vectors_in_simpleitk(shift, name, tmp_path):
    write_field(shift, tmp_path / name, "modeling", "a note")
    assert sitk.ReadImage(tmp_path / name)[0, 0, 0] == (1, 2, 3)
    assert read_transform(tmp_path / name)(ORIGIN).tolist() == [[1, 2, 3]]


def test_a_nrrd_field_records_its_intent_and_role_for_slicer(shift, tmp_path):
    write_field(shift, tmp_path / "f.nrrd", "modeling", "a note")
    header = (tmp_path / "f.nrrd").read_bytes().split(b"\n\n")[0].splitlines()
    assert {b"intent_code:=1006", b"displacement field type:=modeling"} <= set(header)


@pytest.mark.parametrize(("code", "expected"), [(1006, [-1, -2, 3]), (1007, [1, 2, 3])])
@pytest.mark.parametrize("slope", [1, 2])
def test_the_intent_code_of_a_nifti_field_decides_whether_its_vectors_are_ras(code, expected, slope, tmp_path):
    image = nibabel.Nifti1Image(np.tile(np.float32([1, 2, 3]) / slope, (4, 4, 4, 1, 1)), np.eye(4))
    image.header["intent_code"] = code
    image.header.set_slope_inter(slope, 0)
    nibabel.save(image, tmp_path / "f.nii.gz")
    for source in (tmp_path / "f.nii.gz", nibabel.load(tmp_path / "f.nii.gz")):
        assert (read_transform(source).vectors == expected).all()


@pytest.mark.parametrize(
    ("space", "expected"),
    [
        (b"right-anterior-superior", [-1, -2, 3]),
        (b"LAS", [1, -2, 3]),
        (b"RAS\nmeasurement frame: (0,1,0) (0,0,1) (1,0,0)", [-3, -1, 2]),
    ],
)
def test_nrrd_vectors_are_converted_from_the_space_and_measurement_frame_of_the_file(shift, tmp_path, space, expected):
    path = tmp_path / "f.nrrd"
    write_field(shift, path, "modeling", "a note")
    path.write_bytes(path.read_bytes().replace(b"left-posterior-superior", space))
    assert (read_transform(path).vectors == expected).all()


def test_a_truncated_text_transform_is_refused(tmp_path):
    path = tmp_path / "a.tfm"
    sitk.WriteTransform(sitk.CompositeTransform([sitk.TranslationTransform(3, (1, 2, 3))]), path)
    path = path.rename(tmp_path / "b.TFM")
    assert read_transform(path)(ORIGIN).tolist() == [[1, 2, 3]]
    path.write_text(path.read_text().partition("Parameters")[0])
    with pytest.raises(InputError, match="lacks its Parameters"):
        read_transform(path)


def test_a_transform_type_that_simpleitk_lacks_is_named_in_the_error(tmp_path):
    text = "Transform: InverseBSplineTransform_double_3_3\nParameters: 0\nFixedParameters: 0\n"  # Slicer's own
    (tmp_path / "a.tfm").write_text(text)
    with pytest.raises(InputError, match="no InverseBSplineTransform"):
        read_transform(tmp_path / "a.tfm")


@pytest.mark.parametrize(
    "text",
    [
        "inhale_l,inhale_p,inhale_s,exhale_l,exhale_p,exhale_s\n1,2,3.5,4,5,6\n7,8,9,,,\n",
        "Patient 1\nname;Exp L (mm);Exp P (mm);Exp S (mm);Insp L;Insp P;Insp S\na;4;5;6;1;2;3,5\n",
        "inhale_r\tinhale_a\tinhale_s\texhale_r\texhale_a\texhale_s\n-1\t-2\t3.5\t-4\t-5\t6\n",
    ],
)
def test_landmark_pairs_are_found_by_the_names_of_their_columns(text, tmp_path):
    (tmp_path / "pairs.csv").write_text(text)
    assert np.array(read_point_pairs(tmp_path / "pairs.csv")).tolist() == [[[1, 2, 3.5]], [[4, 5, 6]]]


def test_pairs_whose_phases_are_not_named_are_refused(tmp_path):
    (tmp_path / "pairs.csv").write_text("1,2,3,4,5,6\n")
    with pytest.raises(InputError, match=r"pairs\.csv: Name the columns inhale_l"):
        read_point_pairs(tmp_path / "pairs.csv")
