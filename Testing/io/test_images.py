from concurrent.futures import ThreadPoolExecutor

import nibabel
import numpy as np
import pytest
import pyvista as pv
import SimpleITK as sitk
from scipy.spatial.transform import Rotation

from beans import bean_image
from shapemc import InputError
from shapemc.io.images import read_image


def centre_of(image):
    places = np.argwhere(sitk.GetArrayViewFromImage(image))[:, ::-1]
    return np.array(image.TransformContinuousIndexToPhysicalPoint(places.mean(axis=0).tolist()))


@pytest.fixture(scope="module")
def oblique():
    return bean_image(0, (3.0, 3.0, 4.0), Rotation.from_rotvec([0.2, 0.5, -0.3]).as_matrix() * [-1, 1, 1])


@pytest.mark.parametrize("ending", [".nrrd", ".nii", ".nii.gz", ".mha", ".mhd", ".nhdr"])
@pytest.mark.parametrize("spell", [str.lower, str.upper])
def test_every_format_gives_the_same_volume(oblique, tmp_path, ending, spell):
    folder = tmp_path / "Müller 肺"
    folder.mkdir()
    sitk.WriteImage(oblique, folder / f"a.b{ending}")
    image = read_image((folder / f"a.b{ending}").rename(folder / f"a.b{spell(ending)}"))
    assert np.array_equal(sitk.GetArrayViewFromImage(image), sitk.GetArrayViewFromImage(oblique))
    assert centre_of(image) == pytest.approx(centre_of(oblique), abs=1e-3)


def test_a_nibabel_image_lies_where_its_file_does(oblique, tmp_path):
    sitk.WriteImage(oblique, tmp_path / "a.nii.gz")
    assert centre_of(read_image(nibabel.load(tmp_path / "a.nii.gz"))) == pytest.approx(centre_of(oblique), abs=1e-3)


def test_a_sheared_nifti_is_squared_in_place(tmp_path):
    voxels = np.zeros((30, 30, 20), np.uint8)
    voxels[8:14, 10:20, 12:18] = 1
    affine = np.array([[1.0, 0, 0, 5], [0, 1, 0.6, -3], [0, 0, 2, 7], [0, 0, 0, 1]])
    nibabel.Nifti1Image(voxels, affine).to_filename(tmp_path / "tilted.nii.gz")
    image = read_image(tmp_path / "tilted.nii.gz")
    direction = np.reshape(image.GetDirection(), (3, 3))
    assert direction @ direction.T == pytest.approx(np.eye(3), abs=1e-6)
    assert centre_of(image) == pytest.approx((affine @ [10.5, 14.5, 14.5, 1])[:3] * [-1, -1, 1], abs=0.3)


def test_a_volume_with_one_time_point_is_a_volume(oblique):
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


def test_many_damaged_files_at_once_do_not_crash(oblique, tmp_path):
    path = tmp_path / "short.nrrd"
    sitk.WriteImage(oblique, path, useCompression=True)
    path.write_bytes(path.read_bytes()[:-200])
    with ThreadPoolExecutor(4) as threads:
        results = [threads.submit(read_image, path) for _ in range(1000)]
    assert all(isinstance(result.exception(), InputError) for result in results)


def test_too_many_voxels_are_refused_from_the_header(tmp_path):
    (tmp_path / "huge.nrrd").write_text(
        "NRRD0004\ntype: uchar\ndimension: 3\nsizes: 4000 4000 4000\nencoding: raw\n\n1"
    )
    with pytest.raises(InputError, match="over the limit"):
        read_image(tmp_path / "huge.nrrd")


def test_bare_image_data_points_to_the_slicer_logic():
    with pytest.raises(InputError, match="ShapeMCLogic"):
        read_image(pv.ImageData(dimensions=(4, 4, 4)))
