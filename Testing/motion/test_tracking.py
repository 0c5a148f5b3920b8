"""Following a tumour and points through the phases of a phantom whose motion is known."""

import numpy as np
import pytest
import SimpleITK as sitk

import shapemc
from dicom_files import write_ct
from manual import guide_text, run_examples, split_at_section
from shapemc import InputError
from shapemc.cli.main import main
from shapemc.geometry.field import DisplacementField
from shapemc.imaging.images import grid_of, image_from_array
from shapemc.imaging.phantom import chest_phantom, positions_at_inhale
from shapemc.io.segmentations import with_segments
from shapemc.io.tables import read_table
from shapemc.motion import measure

VOXEL_SIZE = 4  # mm
DEPTHS = {"phase_00": 0.3, "phase_25": 0.0, "phase_50": 0.7}  # the fraction of a full breath that has been breathed out
CENTRE_AT_INHALE = np.array([[-70.0, 15.0, -25.0]])  # low in the right lung
RADIUS = 13  # mm


class Phantom4D:
    """The CTs of three phases with a solid tumour, and the tumour's true mask and centre in each."""

    def __init__(self):
        self.cts = {}
        self.tumours = {}
        self.centres = {}
        for name, depth in DEPTHS.items():
            ct = chest_phantom(3, VOXEL_SIZE, inhale=1 - depth).ct
            grid = grid_of(ct)
            to_inhale = DisplacementField.from_map(lambda points, depth=depth: positions_at_inhale(points, depth), grid)
            inside = np.linalg.norm(grid.points() + to_inhale.vectors - CENTRE_AT_INHALE, axis=-1) < RADIUS
            self.cts[name] = image_from_array(grid, np.where(inside, np.int16(30), sitk.GetArrayFromImage(ct)))
            self.tumours[name] = with_segments(image_from_array(grid, inside.astype(np.uint8)), {1: "GTV"})
            self.centres[name] = to_inhale.inverse_points(CENTRE_AT_INHALE)[0]
        self.path = np.array(list(self.centres.values()))


@pytest.fixture(scope="module")
def phantom():
    return Phantom4D()


@pytest.fixture(scope="module")
def measured(phantom):
    """The motion of a tumour that was drawn at exhale, which `measure` is not told."""
    points = [phantom.centres["phase_50"], [np.nan] * 3]
    return measure(phantom.cts, tumour=phantom.tumours["phase_50"], points=points)


def voxels_on(image, reference):
    return sitk.GetArrayFromImage(sitk.Resample(image, reference, interpolator=sitk.sitkNearestNeighbor)) > 0


def test_the_phase_of_a_tumour_is_recognised_and_its_path_is_measured(measured, phantom):
    assert (measured.start, measured.drawn_on) == ("phase_25", "phase_50")
    true_amplitude = np.ptp(phantom.path, axis=0)
    assert true_amplitude[2] > 8
    assert measured.tumour.amplitude == pytest.approx(true_amplitude, abs=1)
    assert measured.tumour.path == pytest.approx(phantom.path, abs=1.5)
    assert measured.paths[:, 0] == pytest.approx(phantom.path, abs=1.5)
    assert np.isnan(measured.paths[:, 1]).all()


def test_the_itv_holds_the_tumour_of_every_phase_and_little_else(measured, phantom):
    itv = voxels_on(measured.tumour.itv, phantom.cts["phase_00"])
    tumours = [sitk.GetArrayFromImage(tumour) > 0 for tumour in phantom.tumours.values()]
    assert min(itv[tumour].mean() for tumour in tumours) > 0.93
    assert itv.sum() < 1.25 * np.any(tumours, axis=0).sum()
    assert measured.tumour.itv_ml == pytest.approx(itv.sum() * VOXEL_SIZE**3 / 1000)


def test_a_dicom_folder_gives_the_same_fields_and_an_itv_as_a_structure_set(measured, phantom, tmp_path, capsys):
    for name, ct in phantom.cts.items():
        write_ct(ct, tmp_path / "4d" / name[::-1], SeriesDescription=f"Gated, {name[-2:]}%", FrameOfReferenceUID="1.2")
    shapemc.write_image(phantom.tumours["phase_00"], tmp_path / "4d/rs.dcm", ct=tmp_path / "4d/00_esahp")
    arguments = [tmp_path / "4d", "-o", tmp_path / "field.nrrd", "--tumour", tmp_path / "4d/rs.dcm"]
    assert main(["motion", "register", *map(str, arguments), "--itv", str(tmp_path / "itv.dcm")]) == 0
    assert "drawn on phase_00, to which its contours refer" in capsys.readouterr().out

    for name, breath in measured.breaths.items():
        assert np.array_equal(
            sitk.GetArrayFromImage(sitk.ReadImage(tmp_path / f"field-{name}.nrrd")), breath.to_exhale.vectors
        )
    rows = read_table(tmp_path / "field-tumour.csv", "phase")
    assert [row["phase"] for row in rows] == list(DEPTHS)
    assert [float(row["s"]) for row in rows] == pytest.approx(phantom.path[:, 2], abs=1.5)
    itv = voxels_on(shapemc.read_image(tmp_path / "itv.dcm"), phantom.cts["phase_00"])
    assert itv[sitk.GetArrayFromImage(phantom.tumours["phase_50"]) > 0].mean() > 0.9


def test_points_of_a_stated_phase_are_followed_between_two_scans(phantom):
    scans = [phantom.cts["phase_25"], phantom.cts["phase_50"]]
    pair = measure(scans, points=[phantom.centres["phase_50"]], drawn_on="exhale")
    assert pair.paths[:, 0] == pytest.approx(phantom.path[1:], abs=1.5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"points": [[0, 0, 900]]}, "outside the scan"),
        ({"points": [[0, 0, 0]], "drawn_on": "75%"}, "Give one of phase_00, phase_25, phase_50"),
        ({"landmarks": ([[0, 0, 0]], [[0, 0, 1]])}, "belong to one pair"),
    ],
)
def test_bad_input_is_refused(options, message, phantom):
    with pytest.raises(InputError, match=message):
        measure(phantom.cts, **options)


def test_the_examples_of_the_guide_run(phantom, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, phase in (("inhale", "phase_25"), ("exhale", "phase_50")):
        labels = shapemc.segment_lungs(phantom.cts[phase])  # Masks are registered more quickly than CTs.
        shapemc.write_image(labels, f"{name}.nii.gz")
        shapemc.write_image(labels, f"4dct/{phase}.nrrd")
    shapemc.write_image(phantom.tumours["phase_25"], "tumour.seg.nrrd")
    (tmp_path / "clips.csv").write_text("name,l,p,s\nclip,-70,15,-25\n")

    section, _ = split_at_section(guide_text("motion.md"), "Measure the motion of one patient")
    variables = run_examples(section)
    rows = read_table("field-paths.csv", "phase")
    assert [(row["point"], row["phase"]) for row in rows] == [("clip", "phase_25"), ("clip", "phase_50")]
    assert variables["measured"].tumour.itv_ml > variables["measured"].tumour.volume_ml
