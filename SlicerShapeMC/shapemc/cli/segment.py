"""`shapemc segment`."""

from shapemc.cli.arguments import Commands, add_command


def add_to(commands: Commands) -> None:
    parser = add_command(commands, "segment", run)
    parser.add_argument("ct", metavar="CT", help="a NIfTI, NRRD or MetaImage file, or a DICOM folder")
    parser.add_argument("-o", "--out", required=True, metavar="FILE", help="such as lungs.seg.nrrd or lungs.nii.gz")


def run(ct: str, out: str) -> None:
    """Label the lungs of a chest CT: 1 right, 2 left."""
    import numpy as np
    import SimpleITK as sitk

    from shapemc.io.files import check_distinct
    from shapemc.io.images import write_image
    from shapemc.workflows.segment import segment_lungs

    check_distinct(out, ct)
    lungs = segment_lungs(ct)
    write_image(lungs, out)
    voxels, litres = sitk.GetArrayViewFromImage(lungs), np.prod(lungs.GetSpacing()) / 1e6
    right, left = (np.count_nonzero(voxels == label) * litres for label in (1, 2))
    print(f"Right lung {right:.2f} L, left lung {left:.2f} L, in {out}")
