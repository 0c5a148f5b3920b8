import csv
import shutil
import zipfile

import numpy as np
import pytest
import pyvista as pv
import SimpleITK as sitk
from scipy.spatial.transform import Rotation

import shapemc
from beans import bean, bean_image, distances_to, height_over_bean, torus, write_beans
from shapemc import InputError, Mesh
from shapemc.geometry.affine import MIRROR, RAS_TO_LPS, Affine
from shapemc.geometry.mesh_repair import self_intersecting_faces
from shapemc.io.meshes import read_mesh

QUICK = {"points": 300, "method": "pca"}


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    return write_beans(tmp_path_factory.mktemp("beans"))


@pytest.fixture(scope="module")
def built(paths, tmp_path_factory):
    return shapemc.build(paths, tmp_path_factory.mktemp("built"), save_transforms=True, **QUICK)


@pytest.fixture
def folder(built, tmp_path):
    """A finished build that was moved, to build in again."""
    return shutil.copytree(built.folder, tmp_path / "moved")


def table(folder):
    return list(csv.DictReader((folder / "cases.csv").read_text("utf-8-sig").splitlines()))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and ".shapemc-" not in str(path)}


def test_each_shape_lies_on_its_case_and_its_transform_takes_the_atlas_there(built):
    atlas = pv.read(built.folder / "atlas.vtp")
    for seed, name in enumerate(built.cohort.names):
        shape = pv.read(built.folder / "shapes" / f"{name}.vtp")
        assert (shape.n_points, shape.field_data["SPACE"][0]) == (300, "LPS")
        assert np.abs(height_over_bean(np.array(shape.points), seed)).mean() < 0.4
        transform = sitk.ReadTransform(str(built.folder / "transforms" / f"{name}.h5"))
        assert np.array([transform.TransformPoint(p) for p in atlas.points.tolist()]) == pytest.approx(shape.points)
        assert shapemc.propagate(atlas, built.cohort.deformations[seed]) == pytest.approx(shape.points)


def test_the_table_measures_each_case(built):
    rows = {row["case"]: row for row in table(built.folder)}
    for seed in range(3):
        row = rows[f"bean_{seed}"]
        assert (row["status"], row["cut_off"], row["folded_points"]) == ("ok", "no", "0")
        assert float(row["volume_l"]) == pytest.approx(bean(seed).volume / 1e6, rel=0.03)


def test_the_model_file_holds_the_model_and_no_names(built):
    assert np.array_equal(shapemc.load(built.folder / "model.shapemc").basis, built.model.basis)
    assert b"bean" not in zipfile.ZipFile(built.folder / "model.shapemc").read("model.json")


def test_order_and_jobs_make_no_difference(built, paths, tmp_path):
    model = shapemc.build(paths[::-1], tmp_path, jobs=1, **QUICK).model
    assert np.array_equal(model.mean, built.model.mean)
    assert np.array_equal(model.basis, built.model.basis)


def assert_same_but_for_pose(model, other, tolerance):
    mean, mesh = other.mean, Mesh(model.mean, model.domain.faces)
    assert np.abs(distances_to(mesh, mean)).mean() < tolerance
    assert other.variances == pytest.approx(model.variances, rel=0.1)


def test_saving_in_another_format_and_axis_order_makes_no_difference(built, paths, tmp_path):
    again = [tmp_path / f"{seed}.nii.gz" for seed in range(3)]
    for path, copy, order in zip(paths, again, ("RAS", "ASL", "IRP"), strict=True):
        sitk.WriteImage(sitk.DICOMOrient(sitk.ReadImage(path), order), copy)
    assert_same_but_for_pose(built.model, shapemc.learn(shapemc.correspond(again, points=300), method="pca"), 0.3)


@pytest.mark.parametrize("seed", range(2))
def test_moving_and_turning_the_cases_changes_only_the_pose(built, paths, seed):
    random, images, poses = np.random.default_rng(seed), list(map(sitk.ReadImage, paths)), []
    for image in images:
        poses.append(Affine(Rotation.random(random_state=random).as_matrix(), random.normal(0, 200, 3)))
        image.SetOrigin(poses[-1](np.array(image.GetOrigin())).tolist())
        image.SetDirection(poses[-1].matrix.ravel().tolist())
    cohort = shapemc.correspond(images, points=300)
    back = np.stack([pose.inverse()(shape) for pose, shape in zip(poses, cohort.shapes, strict=True)])
    assert_same_but_for_pose(built.model, shapemc.learn(back, method="pca"), 0.3)


def test_every_bad_input_is_named_and_nothing_is_damaged(paths, folder, tmp_path):
    bad = {name: tmp_path / name for name in ("absent.nrrd", "junk.nii.gz", "blank.nrrd", "twin.mha", "metres.nrrd")}
    bad["junk.nii.gz"].write_text("junk")
    sitk.WriteImage(bean_image(0) * 0, bad["blank.nrrd"])
    sitk.WriteImage(bean_image(1), bad["twin.mha"])
    small = bean_image(7)
    small.SetSpacing([spacing / 1000 for spacing in small.GetSpacing()])
    sitk.WriteImage(small, bad["metres.nrrd"])
    before = contents(folder)
    with pytest.raises(InputError) as caught:
        shapemc.build([*paths, *bad.values()], folder, **QUICK)
    causes = ("no such file", "damaged", "empty", "same as", "millimetres")
    for line, name, cause in zip(str(caught.value).splitlines()[1:], bad, causes, strict=True):
        assert name in line and cause in line
    assert contents(folder) == before

    result = shapemc.build([*paths, *bad.values()], folder, skip_bad=True, **QUICK)
    assert len(result.cohort) == 3
    assert [row["status"] for row in table(folder)] == ["skipped"] * 5 + ["ok"] * 3


@pytest.mark.parametrize("options", [{"points": 3}, {"method": "magic"}, {"labels": [0]}, {"jobs": 0}, {"rank": 0}])
def test_a_bad_option_is_refused_before_any_work(paths, tmp_path, options):
    with pytest.raises(InputError, match=next(iter(options))):
        shapemc.build(paths, tmp_path, progress=lambda *_: pytest.fail("work began"), **options)


def test_an_anonymous_build_writes_no_name_even_of_a_skipped_case(paths, tmp_path):
    twin, junk = tmp_path / "bean_twin.mha", tmp_path / "bean_junk.nrrd"
    sitk.WriteImage(bean_image(1), twin)
    junk.write_text("junk")
    shapemc.build([*paths, twin, junk], tmp_path / "out", anonymize=True, skip_bad=True, **QUICK)
    written = contents(tmp_path / "out")
    assert len(written) > 5
    assert not [path for path, content in written.items() if b"bean_" in content or "bean_" in path.name]


def test_one_case_is_not_enough(paths, tmp_path):
    with pytest.raises(InputError, match="at least two"):
        shapemc.build(paths[:1], tmp_path)


def test_an_excluded_case_leaves_no_stale_file_and_the_users_files_stay(paths, folder):
    (folder / "shapes" / "mine.vtp").write_text("mine")
    (folder / "cases.csv").write_text("my remarks")
    result = shapemc.build(paths, folder, exclude=["bean_1"], **QUICK)
    assert sorted(path.name for path in (folder / "shapes").iterdir()) == ["bean_0.vtp", "bean_2.vtp", "mine.vtp"]
    assert (folder / "kept" / "1" / "cases.csv").read_text() == "my remarks"
    assert "kept/1/cases.csv" in result.notes[0]


def test_inputs_are_never_overwritten(folder):
    before = contents(folder)
    with pytest.raises(InputError, match="would be overwritten"):
        shapemc.build(folder / "shapes", folder, in_correspondence=True, method="pca")
    assert contents(folder) == before


def test_the_other_side_is_refused_or_mirrored(tmp_path):
    meshes = [bean(0), bean(1), bean(2).with_points(MIRROR(bean(2).points)).reversed()]
    with pytest.raises(InputError, match="case_003: It is a mirror image"):
        shapemc.build(meshes, tmp_path, **QUICK)
    result = shapemc.build(meshes, tmp_path, mirror=True, **QUICK)
    own = read_mesh(tmp_path / "shapes" / "case_003.vtp")
    assert np.abs(distances_to(meshes[2], own.points)).mean() < 0.3
    assert own.volume > 0
    assert np.abs(height_over_bean(result.cohort.shapes[2], 2)).mean() < 0.3
    assert (result.quality[0].case, result.quality[0].notes) == ("case_003", "mirrored")


def test_ras_among_lps_is_turned_back_and_noted(tmp_path):
    result = shapemc.build([bean(0), bean(1).with_points(RAS_TO_LPS(bean(1).points)), bean(2)], tmp_path, **QUICK)
    assert (result.quality[0].case, "RAS" in result.quality[0].notes) == ("case_002", True)
    assert result.model.variability().max() < 5


def test_a_cut_off_case_is_flagged_and_its_lost_points_are_unobserved(paths, tmp_path):
    cropped = bean_image(5)[:, :, 20:]
    result = shapemc.build([*paths, cropped], tmp_path, **QUICK)
    assert (result.quality[0].case, result.quality[0].cut_off) == ("case_004", True)
    lost = result.cohort.shapes[3, :, 2] < cropped.GetOrigin()[2] - 1
    assert lost.sum() > 20
    assert not pv.read(tmp_path / "shapes" / "case_004.vtp")["observed"][lost].any()


def test_neighbouring_structures_share_one_deformation():
    images = [bean_image(seed) for seed in range(3)]
    for seed, image in enumerate(images):
        image[:, :, 27 + seed :] *= 2
    cohort = shapemc.correspond(images, labels=[[1], [2]], points=400)
    assert [(s.name, s.start, s.stop) for s in cohort.domain.structures] == [("label 1", 0, 400), ("label 2", 400, 800)]
    for image, shape, deformation in zip(images, cohort.shapes, cohort.deformations, strict=True):
        assert deformation(cohort.domain.atlas) == pytest.approx(shape)
        lower, upper = cohort.domain.meshes(shape)
        assert lower.volume == pytest.approx((sitk.GetArrayViewFromImage(image) == 1).sum() * 4.5, rel=0.04)
        assert distances_to(lower, upper.points).min() > -0.5


def test_a_structure_with_a_true_hole_keeps_it(tmp_path):
    rings = [torus(30 + seed, 10 - seed) for seed in range(3)]
    result = shapemc.build(
        [ring.with_points(ring.points * [1.3, 1, 1]) for ring in rings], tmp_path, points=400, method="pimc"
    )
    assert Mesh(result.model.mean, result.model.domain.faces).handles == 1


def test_the_users_template_and_fields_are_used_as_they_are(built, paths, tmp_path):
    template, fields = built.folder / "atlas.vtp", built.folder / "transforms"
    assert shapemc.correspond(paths, template=template, fields=fields).shapes == pytest.approx(built.cohort.shapes)
    assert np.array_equal(shapemc.correspond(paths, template=bean(9, 2)).domain.faces, bean(9, 2).faces)
    astray = dict.fromkeys(built.cohort.names, sitk.TranslationTransform(3, [20, 0, 0]))
    with pytest.raises(InputError, match=r"(?s)bean_0.*leaves the template.*bean_2"):
        shapemc.correspond(paths, template=template, fields=astray)


def test_a_displacement_field_moves_points_as_simpleitk_does(built, paths):
    transform = sitk.ReadTransform(str(built.folder / "transforms" / "bean_0.h5"))
    turned = Rotation.from_rotvec([0, 0, 0.2]).as_matrix().ravel().tolist()
    field = sitk.TransformToDisplacementField(
        transform, sitk.sitkVectorFloat64, [40] * 3, (-30, -120, 20), [4] * 3, turned
    )
    atlas, oracle = built.cohort.domain.atlas, sitk.DisplacementFieldTransform(sitk.Image(field))
    assert shapemc.propagate(atlas, field) == pytest.approx(
        np.array([oracle.TransformPoint(p) for p in atlas.tolist()])
    )


@pytest.mark.parametrize("dims", [2, 3])
def test_point_sets_are_taken_as_they_are_but_not_out_of_order(tmp_path, dims):
    sets = [bean(seed, 1).points[:, :dims] + seed for seed in range(5)]
    assert np.array_equal(shapemc.build(sets, tmp_path, method="pca").cohort.shapes, sets)
    swapped = sets[3].copy()
    ends = np.array([swapped[:, 0].argmin(), swapped[:, 0].argmax()])
    swapped[ends] = swapped[ends[::-1]]
    for wrong in (swapped, np.random.default_rng(0).permutation(sets[3])):
        with pytest.raises(InputError, match="case_004: Its points are not in the others' order"):
            shapemc.build([*sets[:3], wrong, sets[4]], tmp_path)
    with pytest.raises(InputError, match=f"case_005: It holds 41 points in {dims}D"):
        shapemc.build([*sets[:4], sets[4][1:]], tmp_path)


def test_real_lungs_meet_the_surface_targets(data, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(data.parent / "checks")
    import surfaces

    masks, labels = sorted((data / "lidc_lobe_masks").glob("*.nrrd"))[5:24:6], [4, 5, 6, 516, 517, 518]
    result = shapemc.build(masks, tmp_path, structure="right-lung")
    for mask in masks:
        path = tmp_path / "shapes" / f"{mask.stem}.vtp"
        mean, tail = surfaces.surface_error(pv.read(path), surfaces.outer_surface(surfaces.soft_mask(mask, labels)))
        assert mean < 0.35 and tail < 1.2
        assert not self_intersecting_faces(read_mesh(path)).any()
    assert Mesh(result.cohort.domain.atlas, result.cohort.domain.faces).is_sphere


def test_a_real_left_lung_among_right_ones_is_caught(data):
    images = [sitk.ReadImage(path) for path in sorted((data / "lidc_lobe_masks").glob("*.nrrd"))[5:9]]
    masks = [sitk.BinaryThreshold(image, *((7, 8) if i == 2 else (4, 6))) for i, image in enumerate(images)]
    with pytest.raises(InputError, match=r"1 of 4(?s:.*)case_003: It is a mirror image"):
        shapemc.correspond(masks)


def test_real_landmarks_and_contours_pass_the_checks(data):
    assert shapemc.correspond(data / "slicer_files" / "mouse_mrk_json").shapes.shape == (62, 51, 3)
    assert shapemc.correspond(data / "imm_faces").shapes.shape == (240, 58, 2)
    assert shapemc.correspond(data / "hands_statismo", exclude=["hand-0-part"]).shapes.shape[:2] == (17, 1590)


@pytest.mark.parametrize(
    ("inputs", "options", "cause"),
    [
        ([np.ones((9, 9, 9))] * 2, {}, "no spacing or orientation"),
        (None, {}, "folder is empty"),
        ([], {"structure": 1}, "numbers as `labels`"),
        ([], {"progress": True}, "must be a function"),
    ],
)
def test_a_scripters_first_mistakes_are_explained(inputs, options, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        shapemc.correspond(tmp_path if inputs is None else inputs, **options)
