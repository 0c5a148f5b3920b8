import re

import numpy as np
import pytest
import pyvista as pv
import SimpleITK as sitk
from scipy.spatial.transform import Rotation

import shapemc
from beans import distances_to
from populations import distance
from shapemc import Cancelled, InputError
from shapemc.cli.main import main
from shapemc.imaging.images import grid_of, image_on
from shapemc.imaging.phantom import chest_phantom
from shapemc.io.points import write_points
from shapemc.io.segmentations import segments_of, with_segments
from shapemc.workflows.reading import Reading, read_surfaces
from shapemc.workflows.selection import Selection

voxels = sitk.GetArrayFromImage
ML = 3**3 / 1e3


@pytest.fixture(scope="module")
def phantoms():
    return [chest_phantom(seed, 3) for seed in range(6)]


@pytest.fixture(scope="module")
def cohort(phantoms):
    return shapemc.correspond([phantom.labels for phantom in phantoms[:5]], labels=[1], structure="right-lung")


@pytest.fixture(scope="module")
def model(cohort):
    return shapemc.learn(cohort)


@pytest.fixture(scope="module")
def healthy(phantoms):
    return phantoms[5].labels


@pytest.fixture(scope="module")
def truth(healthy):
    return surface(healthy)


@pytest.fixture(scope="module")
def faulty(healthy):
    """A dent in the chest wall, and a leak below the diaphragm."""
    labels = voxels(healthy)
    _, j, i = np.argwhere(labels == 1).mean(axis=0).astype(int)
    leak = ball(labels, (np.argmax(labels[:, j, i] == 1) - 3, j, i), 7) & (labels == 0)
    labels[wall_ball(labels)] = 0
    labels[leak] = 1
    return image_on(grid_of(healthy), labels)


@pytest.fixture(scope="module")
def corrected(model, faulty):
    return shapemc.correct(model, faulty)


def ball(labels, centre, radius):
    return np.linalg.norm(np.moveaxis(np.indices(labels.shape), 0, -1) - centre, axis=-1) < radius


def wall_ball(labels):
    k, j, _ = np.argwhere(labels == 1).mean(axis=0).astype(int)
    return ball(labels, (k + 8, j, np.argmax(labels[k + 8, j] == 1)), 8) & (labels == 1)


def surface(labels):
    return read_surfaces(labels, Reading(Selection.of(labels=[1]))).outlines[0].mesh


def wrong(image, healthy):
    return np.count_nonzero(voxels(image) != voxels(healthy))


def test_a_healthy_lung_comes_back_voxel_for_voxel(model, healthy):
    result = shapemc.correct(model, healthy)
    assert wrong(result.labels, healthy) == 0
    assert result.faults == []
    assert result.suspicion.max() < 1


def test_a_dent_and_a_leak_are_replaced_and_nothing_else(corrected, faulty, healthy):
    before, after, true = voxels(faulty), voxels(corrected.labels), voxels(healthy)
    assert wrong(corrected.labels, healthy) < 0.2 * wrong(faulty, healthy)
    assert ((after == 2) == (true == 2)).all()
    assert sorted(fault.kind for fault in corrected.faults) == ["dent", "leak"]
    assert corrected.added_ml == pytest.approx(ML * np.sum(after > before))
    assert corrected.removed_ml == pytest.approx(ML * np.sum(after < before))
    assert corrected.volume == pytest.approx(ML * np.sum(after == 1) / 1e3)


def test_suspicion_marks_the_faults(corrected, truth):
    gaps = np.abs(distances_to(truth, corrected.original.points[::5]))
    assert corrected.original_suspicion[::5][gaps > 4].min() >= 1
    assert np.mean(corrected.original_suspicion[::5][gaps < 0.1] >= 1) < 0.05


def test_a_tumour_with_a_narrow_mouth_is_filled(model, healthy):
    labels = voxels(healthy)
    k, j, _ = np.argwhere(labels == 1).mean(axis=0).astype(int)
    wall = np.argmax(labels[k + 8, j] == 1)
    labels[ball(labels, (k + 8, j, wall + 9), 6.5)] = labels[k + 7 : k + 10, j - 1 : j + 2, : wall + 9] = 0
    given = image_on(grid_of(healthy), labels)
    assert wrong(shapemc.correct(model, given).labels, healthy) < 0.1 * wrong(given, healthy)


def test_lobes_layers_and_segment_names_survive(model, faulty, corrected):
    labels = voxels(faulty)
    labels[:60][labels[:60] == 1] = 3
    layers = np.stack([ball(labels, (60, 50, 40), 30).astype(np.uint8), labels], axis=-1)
    names = {9: "region", 1: "right upper lobe", 2: "left lung", 3: "right lower lobe"}
    given = with_segments(image_on(grid_of(faulty), layers * np.uint8([9, 1])), names)
    for number in (1, 2, 3):
        given.SetMetaData(f"Segment{number}_Layer", "1")
    result = shapemc.correct(model, given, structure="right-lung").labels
    after = voxels(result)
    assert segments_of(result) == segments_of(given)
    assert (after[..., 0] == 9 * layers[..., 0]).all()
    assert (np.isin(after[..., 1], [1, 3]) == (voxels(corrected.labels) == 1)).all()
    assert np.argwhere(after[..., 1] == 3)[:, 0].max() < 70 < np.argwhere(after[..., 1] > labels)[:, 0].max()
    assert (voxels(given)[..., 1] == labels).all()


def test_a_leak_into_the_next_lobe_is_handed_over_and_leaves_no_hole(phantoms):
    def lobes(phantom):
        inside = voxels(phantom.labels) == 1
        middle = np.argwhere(inside).mean(axis=0).astype(int)
        return inside * (1 + (np.indices(inside.shape)[0] < middle[0])).astype(np.uint8), middle

    images = [image_on(grid_of(phantom.labels), lobes(phantom)[0]) for phantom in phantoms]
    model = shapemc.learn(shapemc.correspond(images[:3], labels=[[1], [2]], points=1500))
    labels, middle = lobes(phantoms[5])
    labels[ball(labels, middle, 8) & (labels == 1)] = 2
    given = image_on(grid_of(images[5]), labels)
    result = shapemc.correct(model, given)
    assert ((voxels(result.labels) > 0) == (labels > 0)).all()
    assert wrong(result.labels, images[5]) < 0.2 * wrong(given, images[5])
    again = shapemc.fit(model, shapemc.fit(model, images[5]).mesh)  # one mesh of touching lobes
    assert again.volume == pytest.approx(result.volume, rel=0.05)


def test_a_turned_mesh_is_corrected_in_its_own_frame(model, faulty, truth):
    turn, given = Rotation.from_rotvec([2.0, 0.5, 0]), surface(faulty)
    result = shapemc.correct(model, given.at(turn.apply(given.points)))
    gaps = np.abs(distances_to(truth, turn.inv().apply(result.mesh.points[::20])))
    assert gaps.max() < 5
    assert np.median(gaps) < 0.01


def test_a_model_with_few_modes_corrects_too(cohort, faulty, healthy):
    result = shapemc.correct(shapemc.learn(cohort, method="pca"), faulty)
    assert wrong(result.labels, healthy) < 0.25 * wrong(faulty, healthy)
    assert len(result.coefficients) == 4


@pytest.mark.parametrize("verb", [shapemc.fit, shapemc.correct])
def test_the_wrong_side_organ_or_units_are_refused(model, healthy, truth, verb):
    block = pv.Cube(x_length=60, y_length=200, z_length=200).triangulate().subdivide(3)
    egg = pv.Sphere().scale(np.ptp(truth.points, axis=0))
    small = truth.at(truth.points / 10)
    for source, cause in (
        (healthy == 2, "other side"),
        (block, "far outside"),
        (egg, "another organ"),
        (small, "wide"),
    ):
        with pytest.raises(InputError, match=cause):
            verb(model, source, space="LPS")


def test_correction_can_be_cancelled(model, faulty):
    def cancel(stage, done, total):
        if done:
            raise Cancelled

    with pytest.raises(Cancelled):
        shapemc.correct(model, faulty, progress=cancel)


@pytest.mark.parametrize("erased", [False, True])
def test_what_the_scan_cut_off_is_predicted(model, healthy, truth, erased):
    labels = voxels(healthy) == 1
    slices = np.flatnonzero(labels.any(axis=(1, 2)))
    first, litres, given = int(slices[len(slices) // 3]), ML * labels.sum() / 1e3, sitk.Image(healthy)
    given[:, :, :first] = 0
    result = shapemc.fit(model, given if erased else given[:, :, first:])
    assert ML * labels[first:].sum() / 1e3 < 0.9 * litres
    assert result.volume_interval[0] < litres < result.volume_interval[1] < 1.1 * litres
    assert np.abs(distances_to(truth, result.mesh.points[~result.observed])).mean() < 4
    assert result.uncertainty[~result.observed].mean() > 1.5 * result.uncertainty[result.observed].mean()
    assert ML * voxels(result.labels).sum() / 1e3 == pytest.approx(litres, rel=0.04)
    assert result.mesh.points == pytest.approx(result.pose(model.instance(result.coefficients)))


def test_a_ct_a_partial_surface_and_landmarks_are_fitted(model, phantoms, truth):
    upper = truth.only(truth.face_centres[:, 2] > np.quantile(truth.face_centres[:, 2], 0.3))
    landmarks = np.random.default_rng(0).permutation(truth.points)[:30]
    for source, limit in ((phantoms[5].ct, 1.2), (upper, 2), (landmarks, 3)):
        assert np.abs(distances_to(truth, shapemc.fit(model, source).mesh.points)).mean() < limit


def test_numbered_landmarks_find_any_pose(model):
    shape = Rotation.from_rotvec([0, 2.5, 1]).apply(model.instance([1, -1, 1])) + 300
    indices = np.arange(0, 2000, 100)
    assert distance(shapemc.fit(model, shape[indices], indices=indices).mesh.points, shape) < 1.5


def test_a_surface_in_correspondence_moves_only_in_its_dent(model, healthy):
    mesh = shapemc.fit(model, healthy).detailed
    spans = np.linalg.norm(mesh.points - mesh.points[mesh.points[:, 0].argmin()], axis=1)
    given = mesh.points - mesh.point_normals * np.sqrt((25**2 - spans**2).clip(0))[:, None] * 0.8
    result = shapemc.correct(model, given).mesh.points
    assert distance(result[spans < 25], mesh.points[spans < 25]) < 2
    assert (result[spans > 45] == given[spans > 45]).all()


def test_contours_are_fitted_in_any_order_and_corrected_point_by_point():
    rng, angles = np.random.default_rng(0), np.linspace(0, 2 * np.pi, 80, endpoint=False)
    waves = np.cos(np.arange(2, 5)[:, None] * angles + [[0], [1], [3]])
    radii = 50 + rng.normal([12, 8, 4], 1.5, (13, 3)) @ waves
    *shapes, true = radii[..., None] * np.c_[np.cos(angles), np.sin(angles)]
    model, true = shapemc.learn(shapes), true @ [[0, 1], [-1, 0]] + 40
    assert distance(shapemc.fit(model, rng.permutation(true)).mesh.points, true) < 1.5
    given = true.copy()
    given[20:26] += 20
    result = shapemc.correct(model, given).mesh.points
    assert np.abs(result - true).max() < 1.5
    assert (np.delete(result, np.s_[20:26], 0) == np.delete(true, np.s_[20:26], 0)).all()


def test_a_build_does_not_learn_a_tumour_from_a_ct(phantoms, tmp_path):
    hu, tumour = voxels(phantoms[0].ct), wall_ball(voxels(phantoms[0].labels))
    hu[tumour] = 30
    grid = grid_of(phantoms[0].ct)
    built = shapemc.build([image_on(grid, hu), phantoms[1].ct, phantoms[2].ct], tmp_path, structure="right-lung")
    missing = {row.case: row.missing_tissue_ml for row in built.quality}
    assert [missing[name] for name in built.cohort.names] == pytest.approx([ML * tumour.sum(), 0, 0], rel=0.3)
    hidden = built.cohort.shapes[0][~built.cohort.observed[0]]
    assert len(hidden) > 10
    assert np.linalg.norm(hidden - grid.points()[tumour].mean(axis=0), axis=1).max() < 45
    assert built.cohort.observed[1:].all()


def test_the_commands_fit_correct_and_edit(model, faulty, corrected, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    model.save("m.shapemc")
    sitk.WriteImage(faulty, "in.nrrd")
    assert main(["correct", "m.shapemc", "in.nrrd", "-o", "c.nii.gz", "-o", "c.vtp", "--suspicion", "s.vtp"]) == 0
    assert wrong(sitk.ReadImage("c.nii.gz"), corrected.labels) == 0
    assert pv.read("s.vtp")["suspicion"] == pytest.approx(corrected.original_suspicion)
    assert main(["fit", "m.shapemc", "c.vtp", "-o", "f.vtp"]) == 0
    start = pv.read("f.vtp").points[[50]]
    write_points(start, "from.csv")
    write_points(start + 8, "to.mrk.json")
    assert main(["edit", "m.shapemc", "f.vtp", "--from", "from.csv", "--to", "to.mrk.json", "-o", "e.vtp"]) == 0
    assert pv.read("e.vtp").points[[50]] == pytest.approx(start + 8, abs=0.01)
    assert "90% interval" in capsys.readouterr().out
    assert main(["edit", "m.shapemc", "c.nii.gz", "--to", "to.mrk.json", "-o", "e.nrrd"]) == 0
    assert 0 < wrong(sitk.ReadImage("e.nrrd"), corrected.labels == 1) < 0.1 * np.sum(voxels(corrected.labels) == 1)
    write_points(start + 400, "far.csv")
    assert main(["edit", "m.shapemc", "f.vtp", "--from", "far.csv", "--to", "to.mrk.json", "-o", "e.vtp"]) == 2
    assert main(["fit", "in.nrrd", "m.shapemc", "-o", "f.vtp"]) == 2
    assert main(["correct", "m.shapemc", "in.nrrd", "-o", "s.vtp", "--suspicion", "s.vtp"]) == 2
    assert re.search("from the shape.*model first.*same name", capsys.readouterr().err, re.DOTALL)

    saved = (tmp_path / "in.nrrd").read_bytes()
    assert main(["correct", "m.shapemc", "in.nrrd", "-o", "in.nrrd"]) == 2
    assert main(["fit", "m.shapemc", "c.vtp", "-o", "no.nrrd"]) == 2
    assert (tmp_path / "in.nrrd").read_bytes() == saved
    assert "never overwritten" in capsys.readouterr().err
