"""Reading and writing NRRD, NIfTI and MetaImage volumes, including damaged ones."""

import gzip
import os
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor

import nibabel
import numpy as np
import pytest
import pyvista as pv
import SimpleITK as sitk
from scipy.spatial.transform import Rotation

from beans import bean_image
from shapemc import InputError
from shapemc.io.images import read_image, write_image
from shapemc.io.segmentations import segments_of, with_segments

# Maps from voxel indices to RAS mm.
UPRIGHT = np.array([[2.0, 0, 0, 5], [0, 2, 0, -3], [0, 0, 3, 7], [0, 0, 0, 1]])
TILTED = UPRIGHT + np.outer([0, 1, 0, 0], [0, 0, 1, 0])
TILTED_AND_SHIFTED = TILTED + np.outer([40, 0, 0, 0], [0, 0, 0, 1])
# A small cube of ones, whose centre has the index (5.5, 11.5, 15.5).
BLOCK = np.pad(np.ones((4, 4, 4), np.int16), [(4, 12), (10, 6), (14, 2)])


def centre_of(image):
    """Return the centroid of the voxels that are not zero, in LPS mm."""
    indices = np.argwhere(sitk.GetArrayViewFromImage(image))[:, ::-1]
    return np.array(image.TransformContinuousIndexToPhysicalPoint(indices.mean(axis=0).tolist()))


@pytest.fixture(scope="module")
def oblique():
    """A label map whose axes are rotated and mirrored."""
    return bean_image(0, (3.0, 3.0, 4.0), Rotation.from_rotvec([0.2, 0.5, -0.3]).as_matrix() * [-1, 1, 1])


@pytest.mark.parametrize("ending", [".nrrd", ".nii", ".nii.gz", ".mha", ".mhd", ".nhdr"])
@pytest.mark.parametrize("change_case", [str.upper, str.title])
def test_every_format_gives_the_same_volume(oblique, tmp_path, ending, change_case):
    (tmp_path / "plain").mkdir()
    sitk.WriteImage(oblique, tmp_path / "plain" / f"a.b{ending}")
    folder = (tmp_path / "plain").rename(tmp_path / "Müller 肺")
    image = read_image((folder / f"a.b{ending}").rename(folder / f"a.b{change_case(ending)}"))
    assert np.array_equal(sitk.GetArrayViewFromImage(image), sitk.GetArrayViewFromImage(oblique))
    assert centre_of(image) == pytest.approx(centre_of(oblique), abs=1e-3)


def test_a_nibabel_image_has_the_same_position_as_its_file(oblique, tmp_path):
    sitk.WriteImage(oblique, tmp_path / "a.nii.gz")
    assert centre_of(read_image(nibabel.load(tmp_path / "a.nii.gz"))) == pytest.approx(centre_of(oblique), abs=1e-3)


@pytest.mark.parametrize(
    ("sform", "qform", "expected"),
    [
        ((TILTED, "aligned"), (UPRIGHT, "unknown"), TILTED),
        ((TILTED, "scanner"), (UPRIGHT, "scanner"), TILTED),
        ((TILTED, "aligned"), (UPRIGHT, "scanner"), TILTED),
        ((TILTED_AND_SHIFTED, "mni"), (UPRIGHT, "scanner"), UPRIGHT),
        ((UPRIGHT, "aligned"), (np.eye(4), "unknown"), UPRIGHT),  # the spacing's own field says 1 mm
        ((TILTED, "unknown"), (UPRIGHT, "scanner"), UPRIGHT),
    ],
)
def test_a_nifti_image_gets_perpendicular_axes_and_the_position_in_the_scanner(tmp_path, sform, qform, expected):
    saved = nibabel.Nifti1Image(BLOCK, None)
    saved.set_qform(*qform)
    saved.header.set_sform(*sform)
    nibabel.Nifti1Image(BLOCK, None, saved.header).to_filename(tmp_path / "a.nii.gz")
    image = read_image(tmp_path / "a.nii.gz")
    direction = np.reshape(image.GetDirection(), (3, 3))
    assert direction @ direction.T == pytest.approx(np.eye(3), abs=1e-6)
    assert centre_of(image) == pytest.approx((expected @ [5.5, 11.5, 15.5, 1])[:3] * [-1, -1, 1], abs=0.6)


@pytest.mark.parametrize("version", [nibabel.Nifti1Image, nibabel.Nifti2Image])
def test_the_unit_and_slope_of_a_nifti_header_apply_to_files_and_objects(tmp_path, version):
    saved = version(BLOCK, UPRIGHT * [[1e3], [1e3], [1e3], [1]])
    saved.header.set_xyzt_units("micron", "sec")
    saved.header.set_slope_inter(2, 0)
    saved.to_filename(tmp_path / "a.nii.gz")
    for image in map(read_image, (tmp_path / "a.nii.gz", nibabel.load(tmp_path / "a.nii.gz"))):
        assert centre_of(image) == pytest.approx([-16, -20, 53.5])
        assert sitk.GetArrayViewFromImage(image).max() == 2


def test_a_compressed_nifti_is_not_confused_with_an_uncompressed_one_of_the_same_name(tmp_path):
    nibabel.Nifti1Image(BLOCK, UPRIGHT).to_filename(tmp_path / "a.nii.gz")
    nibabel.Nifti1Image(7 * BLOCK, UPRIGHT).to_filename(tmp_path / "a.nii")
    assert [sitk.GetArrayFromImage(read_image(tmp_path / name)).max() for name in ("a.nii.gz", "a.nii")] == [1, 7]


def test_a_sheared_segmentation_keeps_its_names(tmp_path):
    image = sitk.GetImageFromArray(BLOCK)
    image.SetDirection([1, 0, 0, 0, 1, 0.6, 0, 0, 0.8])
    write_image(with_segments(image, {1: "Lünge"}), tmp_path / "a.seg.nrrd")
    assert [segment.name for segment in segments_of(read_image(tmp_path / "a.seg.nrrd"))] == ["Lünge"]


@pytest.mark.parametrize("name", ["a.nii.gz", "scaled.nii.gz", "a.nrrd", "a.nhdr", "a.mha", "a.mhd"])
def test_compressed_voxels_are_decompressed_once_and_refused_if_damaged(tmp_path, name, monkeypatch):
    random = np.random.default_rng(0)
    voxels = random.normal(0, 9, (20, 60, 60)).astype(np.int16)
    if name.startswith("scaled"):
        saved = nibabel.Nifti1Image(voxels.T + 1024, np.eye(4))
        saved.header.set_slope_inter(1, -1024)
        saved.to_filename(tmp_path / name)
    else:
        sitk.WriteImage(sitk.GetImageFromArray(voxels), tmp_path / name, useCompression=True)
    with monkeypatch.context() as patch:
        patch.delattr(gzip, "decompress")
        patch.delattr(zlib, "decompress")
        assert np.array_equal(sitk.GetArrayFromImage(read_image(tmp_path / name)), voxels)
    path = max(tmp_path.iterdir(), key=lambda path: path.stat().st_size)
    content = path.read_bytes()
    for start in random.integers(1000, len(content) - 600, 12):
        path.write_bytes(content[:start] + bytes(512) + content[start + 512 :])
        with pytest.raises(InputError, match=name):
            read_image(tmp_path / name)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems keep names in Unicode")
def test_a_file_name_that_is_not_utf8_is_refused(oblique, tmp_path):
    write_image(oblique, tmp_path / "a.nrrd")
    with pytest.raises(InputError, match="not in UTF-8"):
        read_image((tmp_path / "a.nrrd").rename(tmp_path / os.fsdecode(b"M\xfcller.nrrd")))


def test_a_4d_image_is_read_only_if_it_has_one_time_point(oblique):
    assert read_image(sitk.JoinSeries([oblique])).GetSize() == oblique.GetSize()
    with pytest.raises(InputError, match="one 3D volume"):
        read_image(sitk.JoinSeries([oblique, oblique]))


@pytest.mark.parametrize("ending", [".nrrd", ".nii", ".nii.gz", ".mha"])
@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("share", [0, 0.02, 0.7])
def test_a_file_cut_short_is_refused_by_name(oblique, tmp_path, ending, compress, share):
    path = tmp_path / f"short{ending}"
    sitk.WriteImage(oblique, path, useCompression=compress)
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(InputError, match=f"short{ending}"):
        read_image(path)


def test_reading_damaged_files_in_several_threads_does_not_crash(oblique, tmp_path):
    path = tmp_path / "short.nrrd"
    sitk.WriteImage(oblique, path, useCompression=True)
    path.write_bytes(path.read_bytes()[:-200])
    with ThreadPoolExecutor(4) as threads:
        results = [threads.submit(read_image, path) for _ in range(1000)]
    assert all(isinstance(result.exception(), InputError) for result in results)


def test_large_whole_and_truncated_files_can_be_read_in_several_threads(tmp_path):
    image = sitk.GetImageFromArray(np.tile(BLOCK, (4, 6, 6)))
    write_image(image, tmp_path / "whole.nrrd")
    (tmp_path / "short.nrrd").write_bytes((tmp_path / "whole.nrrd").read_bytes()[:-200])
    with ThreadPoolExecutor(4) as threads:
        results = [threads.submit(read_image, tmp_path / name) for name in ["whole.nrrd", "short.nrrd"] * 50]
    assert {sitk.Hash(result.result()) for result in results[::2]} == {sitk.Hash(image)}
    assert all(isinstance(result.exception(), InputError) for result in results[1::2])


def test_too_many_voxels_are_refused_from_the_header(tmp_path):
    (tmp_path / "huge.nrrd").write_text(
        "NRRD0004\ntype: uchar\ndimension: 3\nsizes: 4000 4000 4000\nencoding: raw\n\n1"
    )
    with pytest.raises(InputError, match="over the limit"):
        read_image(tmp_path / "huge.nrrd")


@pytest.mark.parametrize("source", [pv.ImageData(dimensions=(4, 4, 4)), type("vtkMRMLScalarVolumeNode", (), {})()])
def test_the_error_for_a_slicer_object_names_the_slicer_logic(source):
    with pytest.raises(InputError, match="ShapeMCLogic"):
        read_image(source)


@pytest.mark.parametrize(("unit", "factor"), [("mm", 1), ("cm", 10), ("microns", 1e-3), ("m", 1e3)])
def test_the_space_units_of_a_nrrd_file_are_converted(tmp_path, unit, factor):
    header = [
        "NRRD0004",
        "type: uint8",
        "dimension: 3",
        "space: left-posterior-superior",
        "sizes: 2 2 2",
        "space directions: (1,0,0) (0,2,0) (0,0,3)",
        f'space units: "{unit}" "{unit}" "{unit}"',
        "space origin: (4,5,6)",
        "encoding: raw",
    ]
    (tmp_path / "units.nrrd").write_bytes("\n".join(header).encode() + b"\n\n" + bytes(8))
    image = read_image(tmp_path / "units.nrrd")
    assert image.TransformIndexToPhysicalPoint((1, 1, 1)) == pytest.approx(np.multiply([5, 7, 9], factor))
