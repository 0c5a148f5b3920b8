"""The paths of DICOM contours, as cases of the panel and as arguments in the console."""

import numpy as np
import pytest
import SimpleITK as sitk

import shapemc
from dicom_files import as_clinic_file, write_ct
from shapemc.imaging.phantom import chest_phantom
from shapemc.io.segmentations import with_segments
from ShapeMCLib.cases import add_cases, segmentation_task
from ShapeMCLib.nodes.images import segment_names


@pytest.fixture(scope="module")
def patient(tmp_path_factory):
    """The folder of a CT that also holds a clinic's contours, and the volume of their right lung in litres."""
    phantom = chest_phantom(9, spacing=4)
    folder = write_ct(phantom.ct, tmp_path_factory.mktemp("patient"))
    shapemc.write_image(with_segments(phantom.labels, {1: "Lung R", 2: "Lung L"}), folder / "rs.dcm", ct=folder)
    as_clinic_file(folder / "rs.dcm")
    return folder, np.count_nonzero(sitk.GetArrayViewFromImage(phantom.labels) == 1) * 4**3 / 1e6


def test_the_segmentation_to_mend_is_the_contours_that_a_build_would_use(logic, patient):
    [case], _ = add_cases(patient[0])
    assert list(segment_names(logic.jobs.run(segmentation_task(case))).values()) == ["Lung R", "Lung L"]


def test_the_console_fits_a_model_to_the_path_of_contours(logic, patient, shape_example_folder):
    folder, litres = patient
    review = logic.fit(logic.open_model(shape_example_folder / "out"), folder / "rs.dcm", "Lung R")
    assert review.figures["litres"] == pytest.approx(litres, rel=0.02)
    assert review.scan is not None
