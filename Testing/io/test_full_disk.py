"""A write that finds no room raises OSError, and leaves the earlier file whole."""

from contextlib import contextmanager

import numpy as np
import pytest
import SimpleITK as sitk

import shapemc
from beans import bean
from shapemc.io import transforms
from shapemc.io.meshes import write_mesh

resource = pytest.importorskip("resource", reason="Windows cannot limit the size of files.")

MESH = bean(0, 2)
IMAGE = sitk.GetImageFromArray(np.random.default_rng(0).integers(0, 3, (20, 20, 20), np.uint8))
MODEL = shapemc.learn([bean(seed, 1).points for seed in range(3)], method="pca")
TRANSFORM = sitk.CompositeTransform([sitk.AffineTransform(3), sitk.BSplineTransformInitializer(IMAGE, [4, 4, 4])])
WRITERS = {
    **dict.fromkeys(
        ["a.nrrd", "a.seg.nrrd", "a.nii", "a.nii.gz", "a.mha"], lambda path: shapemc.write_image(IMAGE, path)
    ),
    **dict.fromkeys(["a.vtp", "a.vtk", "a.ply", "a.stl", "a.obj"], lambda path: write_mesh(MESH, path)),
    **dict.fromkeys(["a.csv", "a.mrk.json", "a.particles"], lambda path: shapemc.write_points(MESH, path)),
    **dict.fromkeys(["a.shapemc", "a.h5"], lambda path: shapemc.export(MODEL, path)),
    "a.tfm": lambda path: transforms.write_transform(TRANSFORM, path),
}


@contextmanager
def room_for(byte_count):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("name", WRITERS)
def test_a_full_disk_leaves_the_earlier_file(tmp_path, name, monkeypatch):
    monkeypatch.setattr(transforms, "to_itk", lambda transform: transform)
    path = tmp_path / name
    WRITERS[name](path)
    earlier = path.read_bytes()
    for byte_count in (0, 100, len(earlier) // 2, len(earlier) - 1):
        with pytest.raises(OSError, match=f"{name}: the disk seems to be full"), room_for(byte_count):
            WRITERS[name](path)
        assert [file.read_bytes() for file in tmp_path.iterdir()] == [earlier]
