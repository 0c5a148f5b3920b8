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
from shapemc.io.tables import read_table
from shapemc.io.transforms import read_transform
from shapemc.models.cohort import Cohort
from shapemc.models.domain import Domain
from shapemc.motion import MotionCase
from shapemc.motion.learning import learn_motion
from shapemc.parallel import worker_pool
from shapemc.progress import no_progress


def test_each_kind_of_case_gives_its_true_field(built, patients):
    sources = {row["case"]: row["source"] for row in read_table(built.folder / "cases.csv", "case")}
    assert sources == {"a": "masks and landmarks", "b": "field", "c": "masks"}
    for name, patient, limit in zip("abc", patients, (0.3, 0.1, 2.5), strict=False):
        assert patient.error(read_transform(built.folder / "fields" / f"{name}.nrrd")) < limit


def test_the_file_records_the_reference_phase_and_the_lungs(built):
    model = shapemc.load(built.folder / "model.shapemc")
    assert model.settings["reference"] == "inhale"
    assert [structure.name for structure in model.domain.structures] == ["right-lung", "left-lung"]
    litres = np.mean([row.inhale_litres for row in built.quality])
    assert len(model.mean) * 12**3 / 1e6 == pytest.approx(litres, rel=0.1)
    assert pv.read(built.folder / "vectors" / "b.vtp")["displacement"] == pytest.approx(built.cohort.shapes[1])


def test_the_widened_ellipsoids_hold_95_percent_of_new_cases_whose_errors_are_far_from_gaussian():
    rng, positions = np.random.default_rng(0), 8.0 * np.indices((7, 7, 7)).reshape(3, -1).T
    bumps = np.exp(-np.sum((positions - rng.uniform(0, 48, (220, 1, 3))) ** 2, axis=-1) / 200)
    new, known = np.split(bumps[..., None] * rng.normal(0, 10, (220, 1, 3)), [200])
    cohort = Cohort(tuple(map(str, range(20))), known, np.ones(known.shape[:2], bool), Domain(positions=positions))
    with worker_pool(1, None, no_progress) as runner:
        model = learn_motion(cohort, 0, 8, runner, method="local", rank=None, seed=0)
    modes, misses = (model.basis * model.deviations).reshape(-1, 3, model.rank), (new - model.mean)[..., None]
    squares = misses.mT @ np.linalg.solve(modes @ modes.mT + model.noise * np.eye(3), misses)
    plain, widened = (np.mean(squares < factor * chi2.ppf(0.95, 3)) for factor in (1, model.settings["widening"]))
    assert plain < 0.94 < widened < 0.98


def test_vectors_turn_with_the_patient_and_those_outside_the_lungs_do_not_count(patient, tmp_path):
    turn = sitk.Euler3DTransform((0, 0, 0), 0, 0.4, 0)
    matrix = np.reshape(turn.GetMatrix(), (3, 3))
    labels, field = sitk.Image(patient.inhale.labels), patient.to_inhale.inverse()
    labels.SetOrigin(turn.TransformPoint(labels.GetOrigin()))
    labels.SetDirection(turn.GetMatrix())
    inside = sitk.GetArrayFromImage(labels)[..., None] > 0
    masked = DisplacementField(field.vectors * inside, field.grid)
    cases = [
        MotionCase("upright", patient.inhale.labels, exhale=patient.exhale.labels, field=masked),
        MotionCase("tilted", labels, field=DisplacementField(1.1 * field.vectors @ matrix.T, grid_of(labels))),
    ]
    built = shapemc.motion.build(cases, tmp_path, method="pca", spacing=15)
    upright, tilted = built.cohort.shapes
    assert 1 < built.model.noise / np.mean((upright - tilted) ** 2) < 2
    assert np.linalg.norm(tilted - 1.1 * upright, axis=1).mean() < 0.04 * np.linalg.norm(upright, axis=1).mean()


def test_every_faulty_case_is_named_with_its_cause(patient, tmp_path):
    inhale, exhale, field = patient.inhale.labels, patient.exhale.labels, patient.to_inhale.inverse()
    far = sitk.Image(exhale)
    far.SetOrigin((0, 0, 900))
    pairs = patient.at_inhale, patient.at_exhale
    faults = {
        "phases look swapped": {"inhale": exhale, "exhale": inhale},
        "phases do not overlap": {"exhale": far},
        "grid does not overlap": {"field": image_from_array(grid_of(far), field.vectors)},
        "field looks to be in voxels": {"exhale": exhale, "field": image_from_array(field.grid, field.vectors / 4)},
        "so it looks to be in voxels": {"field": image_from_array(field.grid, field.vectors / 12)},
        "the other way": {"exhale": exhale, "field": patient.to_inhale},
        "larger at exhale": {"landmarks": pairs[::-1]},
        "outside the lungs": {"landmarks": (pairs[0] + 300, pairs[1])},
        "no such file": {"exhale": tmp_path / "missing.nrrd"},
    }
    cases = [{"case": f"p{number}", "inhale": inhale, **given} for number, given in enumerate(faults.values())]
    with pytest.raises(InputError, match="9 of 9 cases") as caught:
        shapemc.motion.build(cases, tmp_path)
    for number, (cause, line) in enumerate(zip(faults, str(caught.value).splitlines()[1:], strict=True)):
        assert line.startswith(f"  p{number}: ")
        assert cause in line


def test_a_table_is_read_beside_its_files_and_is_never_overwritten(patients, tmp_path, capsys):
    (tmp_path / "scans").mkdir()
    for number, patient in enumerate(patients[:2]):
        sitk.WriteImage(patient.inhale.labels, tmp_path / "scans" / f"in{number}.nrrd")
        sitk.WriteImage(patient.exhale.labels, tmp_path / "scans" / f"ex{number}.nrrd")
    rows = ["Case;Inhale;Exhale;Age", "Ann;scans/in0.nrrd;scans/ex0.nrrd;61", r"Bo;scans\in1.nrrd;scans\ex1.nrrd;"]
    (table := tmp_path / "cases.csv").write_text("\r\n".join([*rows, "Cy;scans/in0.nrrd;scans/Cy.nrrd;50"]))
    command = ["motion", "build", str(table), "--method", "pimc", "--spacing", "20", "--rank", "8", "--skip-bad", "-o"]
    assert main([*command, str(tmp_path)]) == 2
    assert "would be overwritten" in capsys.readouterr().err
    assert main([*command, str(tmp_path / "out"), "--anonymize"]) == 0
    statuses = {row["case"]: row["status"] for row in read_table(tmp_path / "out" / "cases.csv", "case")}
    assert statuses == {"case_001": "ok", "case_002": "ok", "case_003": "skipped"}
    assert "Cy" not in (tmp_path / "out" / "cases.csv").read_text()
    assert "Passed over the columns age" in capsys.readouterr().out
    assert shapemc.load(tmp_path / "out").rank == 8


@pytest.mark.parametrize(
    ("rows", "cause"), [("a,i,e\na,i,e", "Two cases are named 'a'"), ("a,i,", "a: Nothing shows"), (",i,e", "no name")]
)
def test_a_faulty_table_is_refused(rows, cause, tmp_path):
    (tmp_path / "table.csv").write_text(f"case,inhale,exhale\n{rows}\n")
    with pytest.raises(InputError, match=cause):
        shapemc.motion.build(tmp_path / "table.csv", tmp_path / "out")
