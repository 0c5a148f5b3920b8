"""Building a shape model from files, and bringing cases into correspondence."""

import csv
import inspect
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
from shapemc.cases.correspondence import CohortOptions
from shapemc.geometry.affine import MIRROR, RAS_TO_LPS, Affine
from shapemc.geometry.mesh_repair import self_intersecting_faces
from shapemc.io.meshes import read_mesh

QUICK_OPTIONS = {"points": 300, "method": "pca"}


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    return write_beans(tmp_path_factory.mktemp("beans"))


@pytest.fixture(scope="module")
def built(paths, tmp_path_factory):
    return shapemc.build(paths, tmp_path_factory.mktemp("built"), save_transforms=True, **QUICK_OPTIONS)


@pytest.fixture
def folder(built, tmp_path):
    """A finished build that was moved, to build in again."""
    return shutil.copytree(built.folder, tmp_path / "moved")


def quality_rows(folder):
    text = (folder / "cases.csv").read_text("utf-8-sig")
    return list(csv.DictReader(text.splitlines()))


def result_files(folder):
    """Return the content of each file in the folder by its path, except for the cache."""
    files = [path for path in folder.rglob("*") if path.is_file() and ".shapemc-" not in str(path)]
    return {path: path.read_bytes() for path in files}


def test_each_shape_lies_on_its_case_and_its_transform_takes_the_atlas_there(built):
    atlas = pv.read(built.folder / "atlas.vtp")
    for seed, name in enumerate(built.cohort.names):
        shape = pv.read(built.folder / "shapes" / f"{name}.vtp")
        assert shape.n_points == 300
        assert shape.field_data["SPACE"][0] == "LPS"
        assert np.abs(height_over_bean(np.array(shape.points), seed)).mean() < 0.4
        transform = sitk.ReadTransform(str(built.folder / "transforms" / f"{name}.h5"))
        moved_atlas = np.array([transform.TransformPoint(point) for point in atlas.points.tolist()])
        assert moved_atlas == pytest.approx(shape.points)
        assert shapemc.propagate(atlas, built.cohort.deformations[seed]) == pytest.approx(shape.points)


def test_the_quality_table_has_the_status_and_volume_of_each_case(built):
    rows = {row["case"]: row for row in quality_rows(built.folder)}
    for seed in range(3):
        row = rows[f"bean_{seed}"]
        assert (row["status"], row["cut_off"], row["folded_points"]) == ("ok", "no", "0")
        assert float(row["volume_l"]) == pytest.approx(bean(seed).volume / 1e6, rel=0.03)


def test_the_model_file_holds_the_model_and_no_names(built):
    assert np.array_equal(shapemc.load(built.folder / "model.shapemc").basis, built.model.basis)
    assert b"bean" not in zipfile.ZipFile(built.folder / "model.shapemc").read("model.json")


def test_the_model_depends_neither_on_the_order_of_the_cases_nor_on_the_number_of_jobs(built, paths, tmp_path):
    model = shapemc.build(paths[::-1], tmp_path, jobs=1, **QUICK_OPTIONS).model
    assert np.array_equal(model.mean, built.model.mean)
    assert np.array_equal(model.basis, built.model.basis)


def assert_same_but_for_pose(model, other, tolerance):
    """Check that the mean surfaces lie within `tolerance` mm on average, and that the variances agree."""
    mean_surface = Mesh(model.mean, model.domain.faces)
    assert np.abs(distances_to(mean_surface, other.mean)).mean() < tolerance
    assert other.variances == pytest.approx(model.variances, rel=0.1)


def test_saving_in_another_format_and_axis_order_makes_no_difference(built, paths, tmp_path):
    copies = [tmp_path / f"{seed}.nii.gz" for seed in range(3)]
    for path, copy, axis_order in zip(paths, copies, ("RAS", "ASL", "IRP"), strict=True):
        sitk.WriteImage(sitk.DICOMOrient(sitk.ReadImage(path), axis_order), copy)
    cohort = shapemc.correspond(copies, points=300)
    assert np.abs(cohort.shapes - built.cohort.shapes).max() < 0.05


@pytest.mark.parametrize("seed", range(2))
def test_translating_and_rotating_the_cases_changes_only_the_pose(built, paths, seed):
    random = np.random.default_rng(seed)
    images = [sitk.ReadImage(path) for path in paths]
    poses = []
    for image in images:
        pose = Affine(Rotation.random(random_state=random).as_matrix(), random.normal(0, 200, 3))
        image.SetOrigin(pose(np.array(image.GetOrigin())).tolist())
        image.SetDirection(pose.matrix.ravel().tolist())
        poses.append(pose)
    cohort = shapemc.correspond(images, points=300)
    moved_back = np.stack([pose.inverse()(shape) for pose, shape in zip(poses, cohort.shapes, strict=True)])
    assert_same_but_for_pose(built.model, shapemc.learn(moved_back, method="pca"), 0.3)


def test_one_error_names_every_bad_input_and_the_earlier_results_stay(paths, folder, tmp_path):
    bad_paths = {
        name: tmp_path / name for name in ("absent.nrrd", "junk.nii.gz", "blank.nrrd", "twin.mha", "metres.nrrd")
    }
    bad_paths["junk.nii.gz"].write_text("junk")
    sitk.WriteImage(bean_image(0) * 0, bad_paths["blank.nrrd"])
    sitk.WriteImage(bean_image(1), bad_paths["twin.mha"])
    in_metres = bean_image(7)
    in_metres.SetSpacing([spacing / 1000 for spacing in in_metres.GetSpacing()])
    sitk.WriteImage(in_metres, bad_paths["metres.nrrd"])
    before = result_files(folder)
    with pytest.raises(InputError) as caught:
        shapemc.build([*paths, *bad_paths.values()], folder, **QUICK_OPTIONS)
    causes = ("no such file", "damaged", "empty", "same as", "millimetres")
    lines_of_cases = str(caught.value).splitlines()[1:]
    for line, name, cause in zip(lines_of_cases, bad_paths, causes, strict=True):
        assert name in line
        assert cause in line
    assert result_files(folder) == before

    result = shapemc.build([*paths, *bad_paths.values()], folder, skip_bad=True, **QUICK_OPTIONS)
    assert len(result.cohort) == 3
    assert [row["status"] for row in quality_rows(folder)] == ["skipped"] * 5 + ["ok"] * 3


@pytest.mark.parametrize("options", [{"points": 3}, {"method": "magic"}, {"labels": [0]}, {"jobs": 0}, {"rank": 0}])
def test_a_bad_option_is_refused_before_any_work(paths, tmp_path, options):
    with pytest.raises(InputError, match=next(iter(options))):
        shapemc.build(paths, tmp_path, progress=lambda *_: pytest.fail("work began"), **options)


def test_an_anonymous_build_writes_no_name_even_of_a_skipped_case(paths, tmp_path):
    twin = tmp_path / "bean_twin.mha"
    junk = tmp_path / "bean_junk.nrrd"
    sitk.WriteImage(bean_image(1), twin)
    junk.write_text("junk")
    shapemc.build([*paths, twin, junk], tmp_path / "out", anonymize=True, skip_bad=True, **QUICK_OPTIONS)
    written = result_files(tmp_path / "out")
    assert len(written) > 5
    assert not [path for path, content in written.items() if b"bean_" in content or "bean_" in path.name]


def test_one_case_is_not_enough(paths, tmp_path):
    with pytest.raises(InputError, match="at least two"):
        shapemc.build(paths[:1], tmp_path)


def test_an_excluded_case_leaves_no_stale_file_and_the_users_files_stay(paths, folder):
    (folder / "shapes" / "mine.vtp").write_text("mine")
    (folder / "cases.csv").write_text("my remarks")
    result = shapemc.build(paths, folder, exclude=["bean_1"], **QUICK_OPTIONS)
    assert sorted(path.name for path in (folder / "shapes").iterdir()) == ["bean_0.vtp", "bean_2.vtp", "mine.vtp"]
    assert (folder / "kept" / "1" / "cases.csv").read_text() == "my remarks"
    assert "kept/1/cases.csv" in result.notes[0]


def test_inputs_are_never_overwritten(folder):
    before = result_files(folder)
    with pytest.raises(InputError, match="would be overwritten"):
        shapemc.build(folder / "shapes", folder, in_correspondence=True, method="pca")
    assert result_files(folder) == before


def test_a_mirror_image_is_refused_unless_mirroring_is_allowed(tmp_path):
    mirror_image = bean(2).with_points(MIRROR(bean(2).points)).reversed()
    meshes = [bean(0), bean(1), mirror_image]
    with pytest.raises(InputError, match="case_003: It is a mirror image"):
        shapemc.build(meshes, tmp_path, **QUICK_OPTIONS)
    result = shapemc.build(meshes, tmp_path, mirror=True, **QUICK_OPTIONS)
    written_shape = read_mesh(tmp_path / "shapes" / "case_003.vtp")
    assert np.abs(distances_to(mirror_image, written_shape.points)).mean() < 0.3
    assert written_shape.volume > 0
    assert np.abs(height_over_bean(result.cohort.shapes[2], 2)).mean() < 0.3
    assert (result.quality[0].case, result.quality[0].notes) == ("case_003", "mirrored")


def test_a_case_in_ras_among_cases_in_lps_is_rotated_back_and_noted(tmp_path):
    in_ras = bean(1).with_points(RAS_TO_LPS(bean(1).points))
    result = shapemc.build([bean(0), in_ras, bean(2)], tmp_path, **QUICK_OPTIONS)
    assert result.quality[0].case == "case_002"
    assert "RAS" in result.quality[0].notes
    assert result.model.variability().max() < 5


def test_a_cut_off_case_is_flagged_and_its_points_beyond_the_scan_are_unobserved(paths, tmp_path):
    cropped = bean_image(5)[:, :, 20:]
    result = shapemc.build([*paths, cropped], tmp_path, **QUICK_OPTIONS)
    assert result.quality[0].case == "case_004"
    assert result.quality[0].cut_off is True
    beyond_scan = result.cohort.shapes[3, :, 2] < cropped.GetOrigin()[2] - 1
    assert beyond_scan.sum() > 20
    assert not pv.read(tmp_path / "shapes" / "case_004.vtp")["observed"][beyond_scan].any()


def test_neighbouring_structures_share_one_deformation():
    images = [bean_image(seed) for seed in range(3)]
    for seed, image in enumerate(images):
        image[:, :, 27 + seed :] *= 2
    cohort = shapemc.correspond(images, labels=[[1], [2]], points=400)
    point_ranges = [(structure.name, structure.start, structure.stop) for structure in cohort.domain.structures]
    assert point_ranges == [("label 1", 0, 400), ("label 2", 400, 800)]
    for image, shape, deformation in zip(images, cohort.shapes, cohort.deformations, strict=True):
        assert deformation(cohort.domain.atlas) == pytest.approx(shape)
        lower, upper = cohort.domain.meshes(shape)
        mask_volume = (sitk.GetArrayViewFromImage(image) == 1).sum() * np.prod(image.GetSpacing())
        assert lower.volume == pytest.approx(mask_volume, rel=0.04)
        assert distances_to(lower, upper.points).min() > -0.5


def test_a_structure_with_a_true_hole_keeps_it(tmp_path):
    rings = [torus(30 + seed, 10 - seed) for seed in range(3)]
    oval_rings = [ring.with_points(ring.points * [1.3, 1, 1]) for ring in rings]
    result = shapemc.build(oval_rings, tmp_path, points=400, method="pimc")
    assert Mesh(result.model.mean, result.model.domain.faces).handles == 1


def test_the_users_template_and_fields_are_used_as_they_are(built, paths, tmp_path):
    template = built.folder / "atlas.vtp"
    fields = built.folder / "transforms"
    assert shapemc.correspond(paths, template=template, fields=fields).shapes == pytest.approx(built.cohort.shapes)
    assert np.array_equal(shapemc.correspond(paths, template=bean(9, 2)).domain.faces, bean(9, 2).faces)
    wrong_fields = dict.fromkeys(built.cohort.names, sitk.TranslationTransform(3, [20, 0, 0]))
    with pytest.raises(InputError, match=r"(?s)bean_0.*leaves the template.*bean_2"):
        shapemc.correspond(paths, template=template, fields=wrong_fields)


def test_a_displacement_field_moves_points_as_simpleitk_does(built, paths):
    transform = sitk.ReadTransform(str(built.folder / "transforms" / "bean_0.h5"))
    field = sitk.TransformToDisplacementField(
        transform,
        sitk.sitkVectorFloat64,
        size=(40, 40, 40),
        outputOrigin=(-30, -120, 20),
        outputSpacing=(4, 4, 4),
        outputDirection=Rotation.from_rotvec([0, 0, 0.2]).as_matrix().ravel().tolist(),
    )
    atlas = built.cohort.domain.atlas
    itk_field = sitk.DisplacementFieldTransform(sitk.Image(field))
    expected = np.array([itk_field.TransformPoint(point) for point in atlas.tolist()])
    assert shapemc.propagate(atlas, field) == pytest.approx(expected)


@pytest.mark.parametrize("dims", [2, 3])
def test_point_sets_are_taken_as_they_are_but_not_out_of_order(tmp_path, dims):
    point_sets = [bean(seed, 1).points[:, :dims] + seed for seed in range(5)]
    assert np.array_equal(shapemc.build(point_sets, tmp_path, method="pca").cohort.shapes, point_sets)
    swapped = point_sets[3].copy()
    ends = np.array([swapped[:, 0].argmin(), swapped[:, 0].argmax()])
    swapped[ends] = swapped[ends[::-1]]
    for wrong in (swapped, np.random.default_rng(0).permutation(point_sets[3])):
        with pytest.raises(InputError, match="case_004: Its points are not in the others' order"):
            shapemc.build([*point_sets[:3], wrong, point_sets[4]], tmp_path)
    with pytest.raises(InputError, match=f"case_005: It holds 41 points in {dims}D"):
        shapemc.build([*point_sets[:4], point_sets[4][1:]], tmp_path)


def test_landmarks_lie_on_the_surfaces_of_real_lungs(data, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(data.parent / "checks")
    import surfaces

    masks = sorted((data / "lidc_lobe_masks").glob("*.nrrd"))[5:24:6]
    right_lung_labels = [4, 5, 6, 516, 517, 518]
    result = shapemc.build(masks, tmp_path, structure="right-lung")
    for mask in masks:
        path = tmp_path / "shapes" / f"{mask.stem}.vtp"
        reference = surfaces.outer_surface(surfaces.soft_mask(mask, right_lung_labels))
        mean_error, error_95 = surfaces.surface_error(pv.read(path), reference)
        assert mean_error < 0.35
        assert error_95 < 1.2
        assert not self_intersecting_faces(read_mesh(path)).any()
    assert Mesh(result.cohort.domain.atlas, result.cohort.domain.faces).is_sphere


def test_a_real_left_lung_among_right_ones_is_refused(data):
    images = [sitk.ReadImage(path) for path in sorted((data / "lidc_lobe_masks").glob("*.nrrd"))[5:9]]
    masks = [sitk.BinaryThreshold(image, 4, 6) for image in images]  # the right lobes
    masks[2] = sitk.BinaryThreshold(images[2], 7, 8)  # the left lobes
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
def test_common_mistakes_in_a_script_get_a_clear_message(inputs, options, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        shapemc.correspond(tmp_path if inputs is None else inputs, **options)


def test_the_verbs_list_every_cohort_option_with_the_same_default():
    defaults = vars(CohortOptions())
    for verb in (shapemc.build, shapemc.correspond, shapemc.evaluate):
        parameters = inspect.signature(verb).parameters
        assert {name: parameters[name].default for name in defaults} == defaults
        assert not [name for name in parameters if f"{name}: " not in verb.__doc__]
