"""Building a motion model from phantoms: its inputs, its results and the cases that it refuses."""

import numpy as np
import pytest
import pyvista as pv
import SimpleITK as sitk
from scipy.stats import chi2

import shapemc
from shapemc import InputError
from shapemc.cli.main import main
from shapemc.geometry.field import DisplacementField
from shapemc.imaging.images import grid_of, image_from_array
from shapemc.imaging.phantom import chest_phantom
from shapemc.io.tables import read_table
from shapemc.io.transforms import read_transform
from shapemc.models.cohort import Cohort
from shapemc.models.domain import Domain
from shapemc.motion import MotionCase
from shapemc.motion.learning import LearningOptions, learn_motion
from shapemc.parallel import worker_pool
from shapemc.progress import no_progress


def quality_column(folder, column):
    """Return one column of a build's cases.csv, by the names of the cases."""
    return {row["case"]: row[column] for row in read_table(folder / "cases.csv", "case")}


def test_each_kind_of_case_gives_its_true_field(motion_build, training_patients):
    assert quality_column(motion_build.folder, "source") == {"a": "masks and landmarks", "b": "field", "c": "masks"}
    max_errors = {"a": 0.3, "b": 0.1, "c": 2.5}
    for name, patient in zip("abc", training_patients, strict=True):
        field = read_transform(motion_build.folder / "fields" / f"{name}.nrrd")
        assert patient.error(field) < max_errors[name]


def test_the_folder_records_the_reference_phase_the_lungs_and_the_vectors(motion_build):
    model = shapemc.load(motion_build.folder / "model.shapemc")
    assert model.settings["reference"] == "inhale"
    assert [structure.name for structure in model.domain.structures] == ["right-lung", "left-lung"]

    litres_of_nodes = len(model.mean) * 12**3 / 1e6
    mean_litres = np.mean([row.inhale_litres for row in motion_build.quality])
    assert litres_of_nodes == pytest.approx(mean_litres, rel=0.1)

    stored_vectors = pv.read(motion_build.folder / "vectors" / "b.vtp")["displacement"]
    assert stored_vectors == pytest.approx(motion_build.cohort.shapes[1])


def test_a_motion_build_is_evaluated_as_an_object_or_from_its_folder(motion_build, tmp_path):
    expected = shapemc.evaluate(motion_build.cohort, methods="pca")
    assert shapemc.evaluate(motion_build, methods="pca") == expected
    assert shapemc.evaluate(motion_build.folder, tmp_path, methods="pca").scores == expected.scores
    assert expected.unit == "mm"
    assert "Motion model" in (tmp_path / "report.html").read_text("utf-8")


def test_the_widened_ellipsoids_hold_95_percent_of_new_cases_whose_errors_are_not_gaussian():
    # Each field is one Gaussian bump at a random place, so most of its vectors are small and a few are large.
    rng = np.random.default_rng(0)
    positions = 8.0 * np.indices((7, 7, 7)).reshape(3, -1).T
    centres = rng.uniform(0, 48, (220, 1, 3))
    bumps = np.exp(-np.sum((positions - centres) ** 2, axis=-1) / 200)
    fields = bumps[..., None] * rng.normal(0, 10, (220, 1, 3))
    new_fields, training_fields = np.split(fields, [200])

    names = tuple(str(number) for number in range(20))
    observed = np.ones(training_fields.shape[:2], bool)
    cohort = Cohort(names, training_fields, observed, Domain(positions=positions))
    options = LearningOptions(method="local", rank=None, seed=0)
    with worker_pool(1, None, no_progress) as pool:
        model = learn_motion(cohort, options, pool, depths=np.full(20, 0.2), registration_variance=0, spacing=8)

    modes = (model.basis * model.deviations).reshape(-1, 3, model.rank)
    covariances = modes @ modes.mT + model.noise * np.eye(3)
    errors = (new_fields - model.mean)[..., None]
    squared_distances = errors.mT @ np.linalg.solve(covariances, errors)
    plain_coverage = np.mean(squared_distances < chi2.ppf(0.95, 3))
    widened_coverage = np.mean(squared_distances < model.settings["widening"] * chi2.ppf(0.95, 3))
    assert plain_coverage < 0.94 < widened_coverage < 0.98


def test_vectors_rotate_with_the_patient_and_those_outside_the_lungs_are_ignored(patient, tmp_path):
    field = patient.to_inhale.inverse()
    in_lungs = sitk.GetArrayFromImage(patient.inhale.labels)[..., None] > 0
    masked_field = DisplacementField(field.vectors * in_lungs, field.grid)

    # The second case is the same patient, rotated, with a breath that is 10% deeper.
    rotation = sitk.Euler3DTransform((0, 0, 0), 0, 0.4, 0)
    matrix = np.reshape(rotation.GetMatrix(), (3, 3))
    rotated_labels = sitk.Image(patient.inhale.labels)
    rotated_labels.SetOrigin(rotation.TransformPoint(rotated_labels.GetOrigin()))
    rotated_labels.SetDirection(rotation.GetMatrix())
    rotated_field = DisplacementField(1.1 * field.vectors @ matrix.T, grid_of(rotated_labels))

    cases = [
        MotionCase("upright", patient.inhale.labels, exhale=patient.exhale.labels, field=masked_field),
        MotionCase("rotated", rotated_labels, field=rotated_field),
    ]
    result = shapemc.motion.build(cases, tmp_path, method="pca", spacing=15, keep_shift=True)
    upright, rotated = result.cohort.shapes
    depths = np.array(result.model.settings["depths"])
    patterns = result.cohort.shapes * (depths.mean() / depths)[:, None, None]
    assert result.model.noise > np.mean((patterns[0] - patterns[1]) ** 2)
    mean_difference = np.linalg.norm(rotated - 1.1 * upright, axis=1).mean()
    assert mean_difference < 0.04 * np.linalg.norm(upright, axis=1).mean()


def test_every_faulty_case_is_named_with_its_cause(patient, tmp_path):
    inhale = patient.inhale.labels
    exhale = patient.exhale.labels
    field = patient.to_inhale.inverse()
    distant_exhale = sitk.Image(exhale)
    distant_exhale.SetOrigin((0, 0, 900))
    inputs_by_cause = {
        "phases look swapped": {"inhale": exhale, "exhale": inhale},
        "phases do not overlap": {"exhale": distant_exhale},
        "grid does not overlap": {"field": image_from_array(grid_of(distant_exhale), field.vectors)},
        "field looks to be in voxels": {"exhale": exhale, "field": image_from_array(field.grid, field.vectors / 4)},
        "so it looks to be in voxels": {"field": image_from_array(field.grid, field.vectors / 12)},
        "the other way": {"exhale": exhale, "field": patient.to_inhale},
        "larger at exhale": {"landmarks": (patient.at_exhale, patient.at_inhale)},
        "outside the lungs": {"landmarks": (patient.at_inhale + 300, patient.at_exhale)},
        "no such file": {"exhale": tmp_path / "missing.nrrd"},
    }
    cases = []
    for number, inputs in enumerate(inputs_by_cause.values()):
        cases.append({"case": f"p{number}", "inhale": inhale, **inputs})

    with pytest.raises(InputError, match="9 of 9 cases") as caught:
        shapemc.motion.build(cases, tmp_path)
    lines = str(caught.value).splitlines()[1:]
    for number, (cause, line) in enumerate(zip(inputs_by_cause, lines, strict=True)):
        assert line.startswith(f"  p{number}: ")
        assert cause in line


def test_a_table_is_read_relative_to_its_folder_and_is_never_overwritten(training_patients, tmp_path, capsys):
    (tmp_path / "scans").mkdir()
    for number, patient in enumerate(training_patients[:2]):
        sitk.WriteImage(patient.inhale.labels, tmp_path / "scans" / f"in{number}.nrrd")
        sitk.WriteImage(patient.exhale.labels, tmp_path / "scans" / f"ex{number}.nrrd")
    rows = [
        "Case;Inhale;Exhale;Age",
        "Ann;scans/in0.nrrd;scans/ex0.nrrd;61",
        r"Bo;scans\in1.nrrd;scans\ex1.nrrd;",
        "Cy;scans/in0.nrrd;scans/Cy.nrrd;50",
    ]
    table = tmp_path / "cases.csv"
    table.write_text("\r\n".join(rows))
    command = ["motion", "build", str(table), "--method", "pimc", "--spacing", "20", "--rank", "8", "--skip-bad"]

    assert main([*command, "-o", str(tmp_path)]) == 2
    assert "would be overwritten" in capsys.readouterr().err

    out = tmp_path / "out"
    assert main([*command, "-o", str(out), "--anonymize"]) == 0
    assert quality_column(out, "status") == {"case_001": "ok", "case_002": "ok", "case_003": "skipped"}
    assert "Cy" not in (out / "cases.csv").read_text()
    assert "Passed over the columns age" in capsys.readouterr().out
    assert shapemc.load(out).rank == 8


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ("a,i,e,\na,i,e,", "Two cases are named 'a'"),
        ("a,i,,", "a: Nothing shows"),
        (",i,e,", "no name"),
        ("a,i,,p", "a: There are both phases and inhale"),
    ],
)
def test_a_faulty_table_is_refused(rows, cause, tmp_path):
    (tmp_path / "table.csv").write_text(f"case,inhale,exhale,phases\n{rows}\n")
    with pytest.raises(InputError, match=cause):
        shapemc.motion.build(tmp_path / "table.csv", tmp_path / "out")


def test_a_table_gives_a_4d_ct_as_a_folder_or_a_pattern(training_patients, tmp_path, capsys):
    for seed, (name, patient) in enumerate(zip("ab", training_patients, strict=False)):
        (tmp_path / name).mkdir()
        between = chest_phantom(seed, 4, inhale=0.8)
        for number, phase in enumerate([between, patient.exhale, patient.inhale], start=1):
            sitk.WriteImage(phase.labels, tmp_path / name / f"phase{number}.nrrd")
    table = tmp_path / "table.csv"
    table.write_text("case,phases\na,a\nb,b/phase*.nrrd\nc,a/phase1.nrrd\n")

    out = tmp_path / "out"
    assert main(["motion", "build", str(table), "-o", str(out), "--method", "pca", "--spacing=20", "--skip-bad"]) == 0
    assert "b: Of 3 phases, number 3 is inhale and number 2 is exhale." in capsys.readouterr().out
    assert quality_column(out, "notes")["c"].startswith("phases: Fewer than two phases")
    for name, patient in zip("ab", training_patients, strict=False):
        assert patient.error(read_transform(out / "fields" / f"{name}.nrrd")) < 2.5


def test_phases_in_memory_give_the_same_model_as_the_two_extreme_phases(training_patients, tmp_path):
    a, b, _ = training_patients
    four_dimensional = sitk.JoinSeries([b.inhale.labels, b.exhale.labels])
    phases = [MotionCase("a", phases=[a.exhale.labels, a.inhale.labels]), MotionCase("b", phases=four_dimensional)]
    pairs = [MotionCase("a", a.inhale.labels, a.exhale.labels), MotionCase("b", b.inhale.labels, b.exhale.labels)]
    from_phases = shapemc.motion.build(phases, tmp_path, method="pca", spacing=20)
    from_pairs = shapemc.motion.build(pairs, tmp_path, method="pca", spacing=20)
    assert from_phases.model.mean == pytest.approx(from_pairs.model.mean)
