"""Group tests, against published results, SciPy's tests, and effects that were planted."""

import csv

import numpy as np
import pytest
from scipy import stats
from scipy.spatial import ConvexHull
from scipy.spatial.transform import Rotation

import shapemc
from shapemc.cli.main import main
from shapemc.io.meshes import read_mesh_with_data
from shapemc.io.tables import read_table

GROUPS = ["control", "patient"] * 10
IS_PATIENT = np.arange(20) % 2 == 1
BUMP_POINT = 100


def ellipsoid(count=500):
    """Return an ellipsoid of about a lung's size, with evenly spread points."""
    heights = np.linspace(-1, 1, count + 2)[1:-1]
    angles = np.arange(count) * np.pi * (3 - np.sqrt(5))
    radii = np.sqrt(1 - heights**2)
    directions = np.column_stack([radii * np.cos(angles), radii * np.sin(angles), heights])
    faces = ConvexHull(directions).simplices
    faces_inward = np.linalg.det(directions[faces]) < 0
    faces[faces_inward] = faces[faces_inward, ::-1]
    return shapemc.Mesh(directions * (60, 80, 110), faces)


MEAN = ellipsoid()
DISTANCES = np.linalg.norm(MEAN.points - MEAN.points[BUMP_POINT], axis=1)
BUMP = np.exp(-((DISTANCES / 20) ** 2) / 2)[:, None] * MEAN.point_normals


def population(count=20, seed=0):
    """Return shapes that differ by a random linear map and by noise."""
    random = np.random.default_rng(seed)
    stretches = np.eye(3) + 0.02 * random.standard_normal((count, 3, 3))
    return MEAN.points @ stretches + 0.5 * random.standard_normal((count, *MEAN.points.shape))


def compare(shapes, table=None, by="group", **options):
    return shapemc.compare(shapes, table or {"group": GROUPS}, by=by, faces=MEAN.faces, permutations=200, **options)


@pytest.mark.parametrize(("height", "direction"), [(8, "outward"), (-8, "inward")])
def test_a_bump_is_found_in_its_place_with_its_sign_and_height(height, direction):
    study = compare(population() + height * IS_PATIENT[:, None, None] * BUMP)
    region = study.regions[0]
    assert region.p == 1 / 200 and study.p < 0.01
    assert (region.direction, region.contrast, region.is_relative) == (direction, "patient minus control", False)
    assert DISTANCES[region.peak] < 15
    assert study.effect[BUMP_POINT] == pytest.approx(height, rel=0.3)  # alignment absorbs a little
    assert all(other.is_relative for other in study.regions[1:])
    difference = study.group_means["patient"] - study.group_means["control"]
    assert np.allclose(difference, study.effects["patient minus control"].vectors)


def test_a_stretch_is_found_by_the_anova_and_a_note_says_why_it_may_have_no_region():
    shapes = population()
    assert not compare(shapes).notes
    shapes[IS_PATIENT] *= (1, 1, 1.2)
    study = compare(shapes)
    assert study.anova["group"].p == 1 / 200
    assert study.effect[MEAN.points[:, 2].argmax()] > 5
    assert "stretch of the whole organ" in study.notes[0]


def test_pose_size_and_the_winding_of_faces_change_no_result():
    shapes = population() + 5 * IS_PATIENT[:, None, None] * BUMP
    rotations = Rotation.random(20, rng=1).as_matrix()
    moved = shapes @ rotations * np.where(IS_PATIENT, 1.2, 1.0)[:, None, None] + 100 * np.arange(20)[:, None, None]
    expected = compare(shapes)
    study = shapemc.compare(moved, {"group": GROUPS}, by="group", faces=MEAN.faces[:, ::-1], permutations=200)
    assert study.anova["group"].f == pytest.approx(expected.anova["group"].f, rel=1e-5)
    assert np.allclose(study.effect / study.sizes.mean(), expected.effect / expected.sizes.mean(), atol=1e-5)
    assert study.size_effects["patient minus control"] == pytest.approx(1.2, rel=0.02)
    assert study.size_anova["group"].p == 1 / 200
    assert np.mean(compare(moved, size="keep").effect) > 10


def test_the_size_test_and_the_intervals_agree_with_scipy():
    shapes = population()
    study = compare(shapes)
    log_sizes = np.log(np.sqrt(shapes.var(axis=1).sum(axis=1)))
    assert study.size_anova["group"].f == pytest.approx(stats.f_oneway(log_sizes[::2], log_sizes[1::2]).statistic)
    paired = compare(shapes, {"group": GROUPS, "patient": np.arange(20) // 2}, paired="patient")
    assert paired.size_anova["group"].f == pytest.approx(stats.ttest_rel(log_sizes[::2], log_sizes[1::2])[0] ** 2)

    values = np.random.default_rng(0).standard_normal((20, 5, 1))
    field = shapemc.compare(values + 10 * IS_PATIENT[:, None, None], {"group": GROUPS}, by="group", size="keep")
    expected = stats.ttest_ind(values[1::2, :, 0] + 10, values[::2, :, 0]).confidence_interval()
    assert np.allclose(field.effects["patient minus control"].interval.T, expected)


def test_adjusting_removes_the_effect_of_a_confounder():
    ages = 55 + 12 * IS_PATIENT + 6 * np.random.default_rng(0).standard_normal(20)
    shapes = population() + 0.5 * (ages - 60)[:, None, None] * BUMP
    table = {"group": GROUPS, "age": ages}
    assert compare(shapes, table).anova["group"].f > 2 * compare(shapes, table, adjust="age").anova["group"].f
    assert not compare(shapes, table, adjust="age").regions
    assert compare(shapes, table, by="age").effect[BUMP_POINT] == pytest.approx(0.5, rel=0.25)


def test_pairing_finds_a_change_that_the_patients_hide():
    random = np.random.default_rng(0)
    patients = np.repeat(population(10) + 8 * random.standard_normal((10, 1, 1)) * BUMP, 2, axis=0)
    shapes = patients + 2 * IS_PATIENT[:, None, None] * BUMP + 0.3 * random.standard_normal(patients.shape)
    table = {"group": GROUPS, "patient": np.arange(20) // 2}
    assert compare(shapes, table).p > 0.05
    assert DISTANCES[compare(shapes, table, paired="patient").regions[0].peak] < 15


def test_three_groups_and_an_interaction_name_their_contrasts():
    stages = np.arange(24) % 3 + 1
    sexes = np.array(["f", "m"] * 12)
    table = {"stage": stages, "sex": sexes}
    study = compare(population(24) + 8 * (stages == 3)[:, None, None] * BUMP, table, by="stage")
    assert (study.anova["stage"].df, study.regions[0].contrast) == (2, "3 minus 1")
    assert compare(population(24), table, by="stage", continuous="stage").anova["stage"].df == 1

    has_bump = (stages == 3) & (sexes == "m")
    study = compare(population(24) + 8 * has_bump[:, None, None] * BUMP, table, by="stage:sex", groups=[2, 3])
    assert (len(study.names), study.regions[0].contrast) == (16, "(3 minus 2) by (m minus f)")
    assert study.effect[BUMP_POINT] == pytest.approx(8, rel=0.3)


def test_points_that_a_scan_cut_off_create_no_finding():
    shapes = population()
    observed = ~(IS_PATIENT[:, None] & (MEAN.points[:, 2] < -50))
    guessed = np.where(observed[..., None], shapes, 1.5 * shapes)
    names = tuple(f"p{index:02}" for index in range(20))
    study = compare(shapemc.Cohort(names, guessed, observed, shapemc.Domain(faces=MEAN.faces)))
    assert study.p > 0.05 and not study.regions
    assert study.size_effects["patient minus control"] == pytest.approx(1, abs=0.02)
    assert np.isnan(study.effect[~observed[1]]).all() and "p01" in study.notes[0]
    assert compare(np.where(observed[..., None], shapes, np.nan)).p == study.p


def test_false_alarms_come_at_the_stated_rate():
    random = np.random.default_rng(0)
    landmarks = MEAN.points[::60]
    p_values = []
    for seed in range(200):
        ages = 12 * IS_PATIENT + 8 * random.standard_normal(20)
        shapes = landmarks + random.standard_normal((20, *landmarks.shape))
        shapes[:, 0, 0] += ages
        table = {"group": GROUPS, "age": ages}
        study = shapemc.compare(shapes, table, by="group", adjust="age", permutations=100, seed=seed)
        p_values.append([study.p, study.point_p.min()])
    assert np.mean(p_values, axis=0) == pytest.approx([0.5, 0.5], abs=0.06)
    assert (np.mean(np.array(p_values) <= 0.05, axis=0) < 0.09).all()


def test_a_motion_field_is_tested_without_alignment():
    positions = np.mgrid[0:80:10, 0:80:10, 0:80:10].reshape(3, -1).T.astype(float)
    fields = np.random.default_rng(0).normal((0, 0, 10), 1, (20, len(positions), 3))
    is_near_corner = np.linalg.norm(positions, axis=1) < 30
    fields[1::2, is_near_corner, 0] += 4
    names = tuple(map(str, range(100, 120)))
    cohort = shapemc.Cohort(names, fields, np.ones(fields.shape[:2], bool), shapemc.Domain(positions=positions))
    study = shapemc.compare(cohort, {"group": GROUPS}, by="group", permutations=200)
    assert is_near_corner[study.regions[0].peak]
    assert study.effect[is_near_corner].mean() == pytest.approx(4, rel=0.1)


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        ({"group": ["contorl", *GROUPS[1:]]}, {}, "Only case_001 has the group 'contorl'"),
        ({"age": ["NA", *range(19)]}, {"adjust": "age"}, "age of case_001 is missing"),
        ({"age": [999, *range(50, 69)]}, {"adjust": "age"}, "age of case_001 is missing. It is 999"),
        ({"age": ["6o", *range(19)]}, {"adjust": "age"}, "'6o', which is not a number"),
        ({"ml": ["1,200", *range(900, 919)]}, {"adjust": "ml"}, "'1,200', whose comma may separate thousands"),
        ({"site": ["a", "b"] * 10}, {"adjust": "site"}, "group is confounded with site"),
        ({"patient": np.arange(20) % 10}, {"paired": "patient"}, "group is confounded with patient"),
        ({"sex": ["f", "m", "m", "m"] * 5}, {"by": "group*sex"}, "a combination of its groups has no cases"),
        ({"group": [*"aaabbb", *"c" * 14]}, {"groups": ["a", "b"]}, "3 cases of a and 3 cases of b"),
        ({}, {"by": "grp"}, "no column named 'grp'. The columns are group"),
        ({}, {"size": "drop"}, "remove"),
        ({"group": ["a"] * 20}, {}, "the same group"),
    ],
)
def test_a_study_that_cannot_be_answered_is_refused_with_its_cause(table, options, message):
    with pytest.raises(shapemc.InputError, match=message):
        compare(population(), {"group": GROUPS} | table, **options)


def test_five_pairs_are_too_few_and_six_are_enough():
    table = {"group": GROUPS[:12], "patient": np.arange(12) // 2}
    assert compare(population(12), table, paired="patient").anova["residual"].df == 5
    with pytest.raises(shapemc.InputError, match=r"5 values of patient, no p-value can be below 0\.062"):
        compare(population(12), table, paired="patient", exclude=["case_001", "case_002"])


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_a_table_is_read_as_utf8_and_another_encoding_is_named_as_the_cause(tmp_path, encoding):
    path = tmp_path / "patients.csv"
    text = "Case\tÂge\r\nMüller\t61\r\n"
    path.write_bytes(text.encode("utf-8-sig"))
    assert read_table(path, "case") == [{"case": "Müller", "âge": "61"}]
    path.write_bytes(text.encode(encoding))
    with pytest.raises(shapemc.InputError, match="CSV UTF-8"):
        read_table(path, "case")


def test_a_column_with_a_colon_in_its_name_is_no_interaction():
    first, second = np.random.default_rng(1).uniform(2, 4, (2, 20))
    study = compare(population(), {"FEV1": first, "FVC": second, "FEV1:FVC": first / second}, by="FEV1:FVC")
    (variable,) = study.design.by
    assert variable.values == pytest.approx(first / second)


def test_the_command_goes_from_a_build_and_a_spreadsheet_to_a_report(tmp_path, capsys):
    shapes = population() + 8 * IS_PATIENT[:, None, None] * BUMP
    meshes = {f"p{index}": MEAN.with_points(shape) for index, shape in enumerate(shapes)}
    build = shapemc.build(meshes, tmp_path / "out", in_correspondence=True, method="pca").folder
    rows = [f"P{index}.vtp;{['Control ', '<b>ill</b>'][index % 2]};{50 + index},5" for index in range(20)]
    table = tmp_path / "patients.csv"
    table.write_text("\r\n".join(["Case;Group;Age", *reversed(rows)]), encoding="utf-8-sig")
    assert main(["compare", str(build), str(table), "--by", "group", "--adjust", "age"]) == 0
    assert "The shape depends on group, after adjusting for age (p = 0.00056)" in capsys.readouterr().out

    folder = build / "study"
    _, arrays = read_mesh_with_data(folder / "map.vtp")
    assert arrays["region"][BUMP_POINT] == 1
    assert arrays["effect_low"][BUMP_POINT] < arrays["effect"][BUMP_POINT] < arrays["effect_high"][BUMP_POINT]
    assert read_table(folder / "regions.csv", "region")[0]["direction"] == "outward"
    assert len(list((folder / "means").iterdir())) == 2
    assert (folder / "effect.png").read_bytes().startswith(b"\x89PNG")
    page = (folder / "report.html").read_text(encoding="utf-8")
    assert "<b>" not in page and "&lt;b&gt;ill&lt;/b&gt; minus Control" in page and "Posterior" in page

    table.write_text(table.read_text(encoding="utf-8-sig").replace("P17", "P71"))
    assert main(["compare", str(build), str(table), "--by", "group"]) == 2
    assert "no row for p17. The row 'P71.vtp' matches no case" in capsys.readouterr().err


def landmark_set(data, name):
    with (data / "shape_groups" / f"{name}.csv").open() as file:
        rows = list(csv.DictReader(file))
    coordinates = [column for column in rows[0] if column[1:].isdigit()]
    shapes = np.array([[float(row[column]) for column in coordinates] for row in rows])
    return shapes.reshape(len(rows), -1, 3 if "z1" in coordinates else 2), rows


@pytest.mark.parametrize(
    ("name", "groups", "goodall_f", "p"),
    [
        ("apes", ["gorf", "gorm"], 22.238, 0.0005),
        ("apes", ["panf", "panm"], 2.591, 0.017),
        ("schizophrenia", [], 1.893, 0.037),
        ("macaques", [], 2.381, 0.006),
    ],
)
def test_goodalls_f_agrees_with_the_r_package_shapes(data, name, groups, goodall_f, p):
    study = shapemc.compare(*landmark_set(data, name), by="group", groups=groups)
    assert study.anova["group"].f == pytest.approx(goodall_f, rel=0.005)
    assert study.p == pytest.approx(p, abs=0.015)


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        (
            "plethodon",
            {"by": "species*site"},
            {"species": (0.029258, 14.544), "site": (0.064375, 32.0), "species:site": (0.030885, 15.352)},
        ),
        (
            "brains",
            {"by": "handed", "adjust": ["sex", "age"]},
            {"sex": (0.011133, 0.890), "age": (0.017424, 1.393), "handed": (0.012750, 1.019)},
        ),
    ],
)
def test_sums_of_squares_agree_with_the_r_package_geomorph(data, name, options, expected):
    study = shapemc.compare(*landmark_set(data, name), **options)
    for term, (ss, f) in expected.items():
        assert (study.anova[term].ss, study.anova[term].f) == pytest.approx((ss, f), rel=0.005)
    assert study.anova["total"].ss == pytest.approx({"plethodon": 0.196940, "brains": 0.716937}[name], rel=0.005)


def test_a_fine_mesh_gives_the_same_finding_as_a_coarse_one():
    fine = ellipsoid(4500)
    distances = np.linalg.norm(fine.points - MEAN.points[BUMP_POINT], axis=1)
    bump = np.exp(-((distances / 20) ** 2) / 2)[:, None] * fine.point_normals
    random = np.random.default_rng(0)
    shapes = (
        fine.points @ (np.eye(3) + 0.02 * random.standard_normal((20, 3, 3))) + 8 * IS_PATIENT[:, None, None] * bump
    )
    shapes += 0.5 * random.standard_normal(shapes.shape)
    region = shapemc.compare(shapes, {"group": GROUPS}, by="group", faces=fine.faces, permutations=200).regions[0]
    assert (region.direction, region.is_relative) == ("outward", False)
    assert distances[list(region.points)].min() < 5


def test_a_small_group_that_only_varies_more_is_not_found_to_differ():
    """With permutations alone, all 20 of these studies are significant."""
    is_patient = np.arange(30) < 6
    noise_levels = np.where(is_patient, 2.0, 0.5)[:, None, None]
    table = {"group": np.where(is_patient, "patient", "control")}
    false_alarms = 0
    covered = []
    for seed in range(20):
        noise = np.random.default_rng(seed).standard_normal((30, *MEAN.points.shape))
        study = compare(MEAN.points + noise_levels * noise, table, seed=seed)
        false_alarms += study.p <= 0.05
        low, high = study.effects["patient minus control"].interval.T
        covered.append((low < 0) & (high > 0))
    assert false_alarms <= 3
    assert 0.92 < np.mean(covered) < 0.97

    shapes = population(30) + 8 * is_patient[:, None, None] * BUMP
    assert compare(shapes, table).point_p[BUMP_POINT] <= 0.05
