"""A NIfTI header whose vox_offset is too low."""

import gzip

import numpy as np
import pytest
import SimpleITK as sitk

import shapemc


@pytest.mark.parametrize(("name", "encode"), [("b.nii", bytes), ("b.nii.gz", gzip.compress)])
def test_an_offset_of_zero_means_that_the_voxels_follow_the_header(tmp_path, name, encode):
    voxels = np.arange(120, dtype=np.int16).reshape(4, 5, 6)
    sitk.WriteImage(sitk.GetImageFromArray(voxels), tmp_path / "a.nii")
    content = bytearray((tmp_path / "a.nii").read_bytes())
    content[108:112] = bytes(4)
    (tmp_path / name).write_bytes(encode(content))
    assert np.array_equal(sitk.GetArrayFromImage(shapemc.read_image(tmp_path / name)), voxels)
