"""`correct` with a CT as evidence, and the review of its regions, on phantoms."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
import SimpleITK as sitk
from PIL import Image
from scipy import ndimage

import shapemc
from dents import VOXEL_ML, ball, chest_wall_tumour, count_differences, right_lung_centre, voxels
from shapemc import InputError
from shapemc.cli.main import main
from shapemc.fitting.ct_evidence import AERATED_LUNG, TissueMap
from shapemc.imaging.images import grid_of, image_from_array
from shapemc.models.model import HEALTHY_STATISTICS

SOFT_TISSUE_HU = 30
WATER_HU = 5
FAT_HU = -100


@pytest.fixture(scope="module")
def ct(phantoms):
    return phantoms[5].ct


def painted(image, where, value):
    """Return a copy of the image with this value in the voxels `where`."""
    return image_from_array(grid_of(image), np.where(where, value, voxels(image)).astype(voxels(image).dtype))


def test_a_healthy_ct_is_unchanged(model, ct):
    result = shapemc.correct(model, ct)
    assert result.regions == []
    assert count_differences(result.labels, shapemc.segment_lungs(ct)) == 0


def test_a_smooth_consolidation_along_the_ribs_is_filled_up_to_them(model, ct, healthy):
    lung = voxels(healthy) == 1
    depths = grid_of(ct).points() @ (1, 0.1, -0.2)
    zone = depths < np.quantile(depths[lung], 0.15)
    lesion = lung & zone
    diseased = painted(ct, zone & ndimage.binary_dilation(lung), SOFT_TISSUE_HU)

    result = shapemc.correct(model, diseased)

    after = voxels(result.labels) == 1
    assert after[lesion].mean() > 0.85
    assert np.count_nonzero(after & ~ndimage.binary_dilation(lung)) < 0.1 * lesion.sum()
    assert (result.faults[0].side, result.faults[0].evidence) == ("right", "chest wall")
    assert "lateral" in result.faults[0].location

    unreliable = shapemc.correct(replace(model, settings={HEALTHY_STATISTICS: [[4.5] * 10]}), diseased)
    assert unreliable.faults == []
    assert unreliable.suggestions[0].score > 1


def test_an_effusion_is_only_suggested_and_the_consolidation_beside_it_is_filled(model, ct, healthy):
    lung = voxels(healthy) == 1
    depths = grid_of(ct).points() @ (-0.3, 1, -0.1)
    zone = (depths > np.quantile(depths[lung], 0.85)) & ndimage.binary_dilation(lung)
    heights = grid_of(ct).points()[..., 2]
    is_fluid = heights > np.median(heights[zone])
    densities = np.where(is_fluid, WATER_HU, SOFT_TISSUE_HU) + np.random.default_rng(0).normal(0, 15, lung.shape)

    result = shapemc.correct(model, painted(ct, zone, densities))

    after = voxels(result.labels) == 1
    assert after[zone & lung & is_fluid].mean() < 0.15
    assert after[zone & lung & ~is_fluid].mean() > 0.7
    (effusion,) = result.suggestions
    assert effusion.resembles == "pleural effusion"
    assert f"Region {effusion.number} looks like a pleural effusion" in result.notes[0]
    assert voxels(result.apply("all").labels)[zone & lung & is_fluid].mean() > 0.8


@pytest.mark.parametrize(("density", "resembles"), [(SOFT_TISSUE_HU, ""), (WATER_HU, ""), (125, "blood vessel")])
def test_a_dent_at_the_mediastinum_is_filled_unless_it_holds_contrast_agent(model, ct, healthy, density, resembles):
    labels = voxels(healthy)
    k, j, _ = right_lung_centre(labels)
    dent = ball(labels, (k, j, np.flatnonzero(labels[k, j] == 1)[-1]), 8) & (labels == 1)
    around_dent = ndimage.binary_dilation(dent) & (voxels(ct) < 0)
    result = shapemc.correct(model, painted(healthy, dent, 0), ct=painted(ct, dent | around_dent, density))
    assert [(region.resembles, region.applied) for region in result.regions] == [(resembles, not resembles)]


def test_a_dent_that_holds_fat_is_not_filled(model, ct, healthy):
    dent = chest_wall_tumour(voxels(healthy))
    dented = painted(healthy, dent, 0)
    assert shapemc.correct(model, dented, ct=painted(ct, dent, SOFT_TISSUE_HU)).added_ml > 0.8 * VOXEL_ML * dent.sum()
    assert shapemc.correct(model, dented, ct=painted(ct, dent, FAT_HU)).faults == []


def test_an_airway_through_a_dent_stays_outside_the_lung(model, ct, healthy):
    labels = voxels(healthy)
    dent = chest_wall_tumour(labels)
    k, j, i = np.argwhere(dent).mean(axis=0).astype(int)
    tube = np.zeros_like(dent)
    tube[k - 1 : k + 2, j - 1 : j + 2, : i + 1] = True  # It leads to the air around the patient.
    scan = painted(painted(ct, dent, SOFT_TISSUE_HU), tube, -1000)
    dented = painted(healthy, dent, 0)
    assert voxels(shapemc.correct(model, dented).labels)[tube & dent].mean() > 0.5
    after = voxels(shapemc.correct(model, dented, ct=scan).labels)
    assert not after[tube & dent].any()
    assert after[dent].mean() > 0.5


def test_a_leak_is_kept_if_the_ct_shows_aerated_lung_in_it(model, ct, healthy, faulty):
    leak = (voxels(faulty) == 1) & (voxels(healthy) == 0)
    assert shapemc.correct(model, faulty, ct=ct).removed_ml > 0.7 * VOXEL_ML * leak.sum()
    assert shapemc.correct(model, faulty, ct=painted(ct, leak, -850)).removed_ml == 0


@pytest.mark.parametrize("orientation", ["RAS", "SLA", "PIR"])
def test_the_tissues_lie_in_the_same_place_for_any_axis_order_and_voxel_size(ct, healthy, orientation):
    fine = sitk.DICOMOrient(sitk.Expand(ct[::2, ::2, ::2], [9, 3, 1], sitk.sitkNearestNeighbor), orientation)
    lungs = sitk.Resample(healthy, fine, interpolator=sitk.sitkNearestNeighbor)
    tissues = TissueMap.from_ct(fine, lungs)
    centroid = tissues.grid.points()[tissues.classes == AERATED_LUNG].mean(axis=0)
    assert centroid == pytest.approx(grid_of(healthy).points()[voxels(healthy) > 0].mean(axis=0), abs=1)


def test_a_label_map_is_refused_as_the_ct_and_another_kind_of_scan_is_not_used(model, ct, healthy):
    with pytest.raises(InputError, match="not a CT"):
        shapemc.correct(model, healthy, ct=healthy)
    noise = np.random.default_rng(0).uniform(0, 700, voxels(ct).shape)
    assert "not used as evidence" in shapemc.correct(model, healthy, ct=image_from_array(grid_of(ct), noise)).notes[0]


def test_each_region_is_described_and_can_be_applied_alone(corrected, faulty):
    dent, leak = sorted(corrected.regions, key=lambda region: region.kind)
    assert (dent.side, dent.evidence) == ("right", "shape")
    assert "lateral" in dent.location
    assert "inferior" in leak.location
    assert 0.99 < dent.confidence <= 1

    # A result comes back from Slicer's worker process as a pickle.
    only_dent = pickle.loads(pickle.dumps(corrected)).apply([dent.number])
    assert (voxels(only_dent.labels) == np.maximum(voxels(corrected.labels), voxels(faulty))).all()
    assert (only_dent.added_ml, only_dent.removed_ml) == (dent.millilitres, 0)
    assert only_dent.suggestions == [replace(leak, applied=False)]
    assert count_differences(only_dent.apply("all").labels, corrected.labels) == 0
    unchanged = corrected.apply("none")
    assert count_differences(unchanged.labels, faulty) == 0
    assert unchanged.original_suspicion.max() < 1
    with pytest.raises(InputError, match="no region 3"):
        corrected.apply([3])


@pytest.mark.parametrize("sensitivity", [0, -1, float("nan"), "high"])
def test_a_bad_sensitivity_is_refused(model, healthy, sensitivity):
    with pytest.raises(InputError, match="sensitivity"):
        shapemc.correct(model, healthy, sensitivity=sensitivity)


def test_a_build_calibrates_its_model_and_a_model_without_calibration_corrects_too(model, faulty, tmp_path):
    model.save(tmp_path / "model.shapemc")
    assert np.shape(shapemc.load(tmp_path / "model.shapemc").settings[HEALTHY_STATISTICS]) == (1, 5)
    assert len(shapemc.correct(replace(model, settings={}), faulty).faults) == 2


def test_an_unreliable_structure_gets_only_suggestions(model, faulty):
    result = shapemc.correct(replace(model, settings={HEALTHY_STATISTICS: [[4.5] * 10]}), faulty)
    assert count_differences(result.labels, faulty) == 0
    assert max(region.score for region in result.suggestions) > 1
    assert "only suggestions" in result.notes[0]


def test_the_command_applies_the_chosen_region_and_draws_all(model, ct, faulty, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model.save("model.shapemc")
    sitk.WriteImage(faulty, "faulty.nrrd")
    sitk.WriteImage(ct, "ct.nrrd")
    arguments = ["correct", "model.shapemc", "faulty.nrrd", "--ct", "ct.nrrd"]

    assert main([*arguments, "-o", "ct.nrrd"]) == 2
    assert main([*arguments, "-o", "out.nrrd", "--apply", "2", "--pictures", "pictures"]) == 0

    printed = capsys.readouterr().out
    assert "Region 1, not applied" in printed
    assert "Region 2, applied" in printed
    differences = voxels(sitk.ReadImage("out.nrrd")).astype(int) - voxels(faulty)
    assert len(np.unique(differences)) == 2, "Only one kind of change was chosen."
    for number in (1, 2):
        pixels = np.asarray(Image.open(f"pictures/region_{number}.png")).astype(int)
        before, after = np.array_split(pixels[..., 0] - pixels[..., 2], 2)  # red minus blue
        assert before.min() < -200, "The upper row has no cyan outline."
        assert after.max() > 200, "The lower row has no orange outline."


def test_the_limit_on_the_changed_volume_counts_the_chosen_regions_that_have_no_ct(model, ct, faulty, monkeypatch):
    monkeypatch.setattr("shapemc.workflows.correct.MAX_CHANGED_FRACTION", 0.001)
    with pytest.raises(InputError, match="would change"):
        shapemc.correct(model, faulty)
    assert len(shapemc.correct(model, faulty, apply="none").suggestions) == 2
    assert shapemc.correct(model, faulty, ct=ct).faults != []

    only_suggestions = shapemc.correct(replace(model, settings={HEALTHY_STATISTICS: [[4.5] * 10]}), faulty)
    with pytest.raises(InputError, match="would change"):
        only_suggestions.apply("all")


def test_a_build_notes_a_leak_that_costs_a_ct_its_landmarks(phantoms, tmp_path, monkeypatch):
    # The leak is aerated, so the CT would protect it if the structure were recognized as a lung.
    monkeypatch.setattr(TissueMap, "evidence_for", lambda tissues, mesh: None)
    labels = voxels(phantoms[0].labels)
    _, j, i = right_lung_centre(labels)
    leak = ball(labels, (np.argmax(labels[:, j, i] == 1) - 3, j, i), 8) & (labels == 0)
    scans = [painted(phantoms[0].ct, leak, -850), *(phantom.ct for phantom in phantoms[1:5])]

    build = shapemc.build(scans, tmp_path, structure="right-lung")

    noted = [row.case for row in build.quality if "may include extra tissue" in row.notes]
    assert noted == [build.cohort.names[0]]
    assert not build.cohort.observed[0].all()
