import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import shapemc
from beans import distances_to
from dents import ML, ball, surface, voxels, wall_ball, wrong
from populations import distance
from shapemc import Cancelled
from shapemc.imaging.images import grid_of, image_from_array
from shapemc.io.segmentations import segments_of, with_segments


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
    given = image_from_array(grid_of(healthy), labels)
    assert wrong(shapemc.correct(model, given).labels, healthy) < 0.1 * wrong(given, healthy)


def test_lobes_layers_and_segment_names_survive(model, faulty, corrected):
    labels = voxels(faulty)
    labels[:60][labels[:60] == 1] = 3
    layers = np.stack([ball(labels, (60, 50, 40), 30).astype(np.uint8), labels], axis=-1)
    names = {9: "region", 1: "right upper lobe", 2: "left lung", 3: "right lower lobe"}
    given = with_segments(image_from_array(grid_of(faulty), layers * np.uint8([9, 1])), names)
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

    images = [image_from_array(grid_of(phantom.labels), lobes(phantom)[0]) for phantom in phantoms]
    model = shapemc.learn(shapemc.correspond(images[:3], labels=[[1], [2]], points=1500))
    labels, middle = lobes(phantoms[5])
    labels[ball(labels, middle, 8) & (labels == 1)] = 2
    given = image_from_array(grid_of(images[5]), labels)
    result = shapemc.correct(model, given)
    assert ((voxels(result.labels) > 0) == (labels > 0)).all()
    assert wrong(result.labels, images[5]) < 0.2 * wrong(given, images[5])
    again = shapemc.fit(model, shapemc.fit(model, images[5]).mesh)  # one mesh of touching lobes
    assert again.volume == pytest.approx(result.volume, rel=0.05)


def test_a_turned_mesh_is_corrected_in_its_own_frame(model, faulty, truth):
    turn, given = Rotation.from_rotvec([2.0, 0.5, 0]), surface(faulty)
    result = shapemc.correct(model, given.with_points(turn.apply(given.points)))
    gaps = np.abs(distances_to(truth, turn.inv().apply(result.mesh.points[::20])))
    assert gaps.max() < 5
    assert np.median(gaps) < 0.01


def test_a_model_with_few_modes_corrects_too(cohort, faulty, healthy):
    result = shapemc.correct(shapemc.learn(cohort, method="pca"), faulty)
    assert wrong(result.labels, healthy) < 0.25 * wrong(faulty, healthy)
    assert len(result.coefficients) == 4


def test_correction_can_be_cancelled(model, faulty):
    def cancel(stage, done, total):
        if done:
            raise Cancelled

    with pytest.raises(Cancelled):
        shapemc.correct(model, faulty, progress=cancel)


def test_a_surface_in_correspondence_moves_only_in_its_dent(model, healthy):
    mesh = shapemc.fit(model, healthy).detailed
    spans = np.linalg.norm(mesh.points - mesh.points[mesh.points[:, 0].argmin()], axis=1)
    given = mesh.points - mesh.point_normals * np.sqrt((25**2 - spans**2).clip(0))[:, None] * 0.8
    result = shapemc.correct(model, given).mesh.points
    assert distance(result[spans < 25], mesh.points[spans < 25]) < 2
    assert (result[spans > 45] == given[spans > 45]).all()


def test_a_build_does_not_learn_a_tumour_from_a_ct(phantoms, tmp_path):
    hu, tumour = voxels(phantoms[0].ct), wall_ball(voxels(phantoms[0].labels))
    hu[tumour] = 30
    grid = grid_of(phantoms[0].ct)
    built = shapemc.build(
        [image_from_array(grid, hu), phantoms[1].ct, phantoms[2].ct], tmp_path, structure="right-lung"
    )
    missing = {row.case: row.missing_tissue_ml for row in built.quality}
    assert [missing[name] for name in built.cohort.names] == pytest.approx([ML * tumour.sum(), 0, 0], rel=0.3)
    hidden = built.cohort.shapes[0][~built.cohort.observed[0]]
    assert len(hidden) > 10
    assert np.linalg.norm(hidden - grid.points()[tumour].mean(axis=0), axis=1).max() < 45
    assert built.cohort.observed[1:].all()
