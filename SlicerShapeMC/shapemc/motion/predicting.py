"""Predicting a new patient's motion from a motion model, one scan, and any measurements.

The steps are:

1. Find the lungs in the scan.
2. Register the lungs of the atlas to them, and resample the mean and the modes of the model in the patient's space.
   This is the prior distribution of the patient's motion (`_prior_in_patient`).
3. Write each measurement as a linear equation in the coefficients of the modes. Tracked points and the motion of the
   diaphragm are linear already. The tidal volume is linearized (`_add_volume_equation`).
4. Condition the Gaussian coefficients on these equations, and widen the result by the factor that the build found by
   cross-validation (`_condition_on_measurements`).
"""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from numbers import Real
from os import PathLike
from typing import Any

import numpy as np

from shapemc.arrays import Floats
from shapemc.cases.contours import without_contours
from shapemc.cases.reader import ReadSettings, read_case
from shapemc.cases.structures import Labels
from shapemc.errors import InputError, error_context
from shapemc.geometry.affine import Space
from shapemc.geometry.grid import Grid
from shapemc.geometry.mesh import Mesh
from shapemc.io.models import load
from shapemc.io.points import read_point_pairs
from shapemc.models.conditioning import condition
from shapemc.models.model import Model
from shapemc.motion.checks import check_landmarks_in_lungs
from shapemc.motion.fields import DEFAULT_ERROR, AtlasFrame, MotionModes, patient_variance_scale
from shapemc.motion.learning import DEFAULT_SPACING, check_spacing
from shapemc.motion.phases import MM3_PER_LITRE, LandmarkPairs, Phase
from shapemc.motion.prediction import PhaseName, Prediction
from shapemc.parallel import one_blas_thread
from shapemc.progress import Progress, no_progress
from shapemc.registration.affine import find_orientation, is_mirrored
from shapemc.registration.bspline import register_template
from shapemc.registration.surface_samples import SurfaceSamples, Template

SUPERIOR = 2  # the index of the LPS axis that points towards the head

# Generous limits on the measurements, which catch a wrong unit.
MAX_TIDAL_VOLUME = 6  # litres
MAX_EXHALED_FRACTION = 0.75  # of the volume of the lungs at inhale
MAX_DIAPHRAGM_MOTION = 120  # mm
MAX_ERROR = 50  # mm
MAX_GROWTH_AT_EXHALE = 0.01  # as a fraction of the lungs' volume; landmarks that cause more growth are swapped

# The settings below were set by trial during development.
GRID_MARGIN = 25.0  # mm of grid around the lungs, at both ends of the breath
ORIENTATION_SAMPLES = 400  # on each lung, for finding the patient's orientation
VOLUME_ERROR = 0.01  # litres, the standard deviation of a measured tidal volume
VOLUME_ITERATIONS = 4  # linearizations of the volume, which is cubic in the coefficients but nearly linear
DOME_NORMAL = -0.8  # the superior component of a normal on the level part of the diaphragm is below this value
DOME_MAX_HEIGHT = 0.55  # the diaphragm lies below this fraction of the lung's height
DOME_QUANTILE = 0.7  # the top of the diaphragm is the part above this quantile of its heights


@one_blas_thread()
def predict(
    model: Model | str | PathLike[str],
    scan: Any,
    *,
    phase: PhaseName = "inhale",
    tidal_volume: float | None = None,
    diaphragm: float | None = None,
    landmarks: Any = None,
    error: float = DEFAULT_ERROR,
    labels: Labels = None,
    space: Space | None = None,
    spacing: float = DEFAULT_SPACING,
    progress: Progress = no_progress,
) -> Prediction:
    """Return the motion of the population in the space of a new patient, given any combination of measurements.

    Args:
        model: a motion model, its file, or the folder of its build.
        scan: a CT, a mask or a mesh of the patient's lungs, or its path.
        phase: the end of the breath at which the scan was taken, "inhale" or "exhale".
        tidal_volume: the volume that the lungs of the model gain from exhale to inhale, in litres.
        diaphragm: the distance by which the top of the diaphragm rises from inhale to exhale, in mm. It is measured
            under the first lung of the model, which is the right lung if the model has both.
        landmarks: tracked points, in mm. They are a table of pairs, or a tuple of the (n, 3) inhale points and the
            (n, 3) exhale points.
        error: the standard deviation of a measured coordinate, in mm.
        labels: the label values of each lung in a mask, such as [[4, 5, 6], [7, 8]].
        space: "LPS" or "RAS", for meshes and points that do not state theirs.
        spacing: the distance between the predicted vectors, in mm.
        progress: is called with the name of the stage, the steps done and the total. It may raise `Cancelled`.

    Example:
        >>> prediction = shapemc.motion.predict("motion_out", "exhale.nii.gz", phase="exhale", diaphragm=15)
        >>> prediction
        Prediction(from exhale, ... L, ... modes; ShapeMC population prediction (not a measurement of this patient))
        >>> prediction.save("field.nrrd")
    """
    if phase not in ("inhale", "exhale"):
        raise InputError(f'The phase must be "inhale" or "exhale", not {phase!r}.')
    _check_range("tidal_volume", tidal_volume, MAX_TIDAL_VOLUME, "litres")
    _check_range("diaphragm", diaphragm, MAX_DIAPHRAGM_MOTION, "mm")
    _check_range("error", error, MAX_ERROR, "mm")
    check_spacing(spacing)
    with error_context(model):
        model = load(model)
        atlas = _atlas_lungs(model)
    pairs = None if landmarks is None else read_point_pairs(landmarks, space)

    stage = "Predicting the motion"
    progress(stage, 0, 3)
    # The modes are extrapolated on a second thread while this one finds the lungs.
    with ThreadPoolExecutor(1) as second_thread:
        atlas_modes = second_thread.submit(MotionModes.from_model, model)
        settings = ReadSettings.for_model(model, labels=labels, space=space)
        patient = Phase.from_case(read_case(without_contours(scan, settings.selection), settings))
    measurements = _measurements_from_scan(phase, pairs, diaphragm, tidal_volume, error)
    if measurements.landmarks is not None:
        with error_context(landmarks):
            check_landmarks_in_lungs(measurements.landmarks[0], patient, phase)
    if phase == "inhale" and tidal_volume is not None and not patient.is_cut_off:
        max_litres = round(MAX_EXHALED_FRACTION * patient.litres, 1)
        _check_range("tidal_volume", tidal_volume, max_litres, "litres for these lungs")

    progress(stage, 1, 3)
    with error_context(scan):
        prior, lungs = _prior_in_patient(atlas_modes.result(), atlas, patient, phase, spacing)

    progress(stage, 2, 3)
    widening = model.settings.get("widening", 1.0)  # Model files of format version 1 may not have it.
    posterior = _condition_on_measurements(prior, lungs, measurements, widening)
    prediction = Prediction(modes=posterior, phase=phase, lungs=lungs.mesh, corners=patient.corners)
    if pairs is not None and prediction.tidal_volume < -MAX_GROWTH_AT_EXHALE * patient.litres:
        raise InputError("The landmarks' phases look swapped: they make the lungs larger at exhale. Exchange them.")
    progress(stage, 3, 3)
    return prediction


def _check_range(name: str, value: float | None, maximum: float, unit: str) -> None:
    """Refuse a value that was given but is not a positive number up to `maximum`."""
    if value is not None and not (isinstance(value, Real) and 0 < value <= maximum):
        raise InputError(f"Give `{name}` above 0 and at most {maximum:g} {unit}, not {value!r}.")


def _atlas_lungs(model: Model) -> Template:
    """Return the surface of each lung of the model's atlas, at inhale. Any other kind of model is refused."""
    domain = model.domain
    if domain.kind != "motion" or domain.hull_parts is None:
        raise InputError("This is not a motion model. Build one from pairs of inhale and exhale scans.")
    if model.settings.get("reference") != "inhale":  # `build` records this, and `shapemc.learn` does not.
        raise InputError("The uncertainty of this motion model was not calibrated. Build it with `motion.build`.")
    assert domain.hull is not None and domain.hull_faces is not None
    hull = Mesh(domain.hull, domain.hull_faces)
    lung_of_face = domain.hull_parts[hull.faces[:, 0]]
    return Template(tuple(hull.submesh(lung_of_face == lung) for lung in np.unique(domain.hull_parts)))


@dataclass(frozen=True, eq=False)
class Measurements:
    """What is known of the motion from the phase of the scan to the other end of the breath. None means unknown.

    Attributes:
        landmarks: (n, 3) points of the scan, and the (n, 3) positions that they move to, in LPS mm.
        diaphragm_rise: the distance by which the top of the diaphragm moves towards the head, in mm.
        volume_change: the volume that the lungs gain, in litres.
        error: the standard deviation of a measured coordinate, in mm.
    """

    landmarks: LandmarkPairs | None
    diaphragm_rise: float | None
    volume_change: float | None
    error: float


def _measurements_from_scan(
    phase: PhaseName, pairs: LandmarkPairs | None, diaphragm: float | None, tidal_volume: float | None, error: float
) -> Measurements:
    """Return the measurements in the direction away from the phase of the scan. `pairs` run from inhale to exhale."""
    sign = 1 if phase == "inhale" else -1
    if pairs is not None and phase == "exhale":
        at_inhale, at_exhale = pairs
        pairs = (at_exhale, at_inhale)
    return Measurements(
        landmarks=pairs,
        diaphragm_rise=None if diaphragm is None else sign * diaphragm,
        volume_change=None if tidal_volume is None else -sign * tidal_volume,
        error=error,
    )


def _prior_in_patient(
    modes: MotionModes, atlas: Template, patient: Phase, phase: PhaseName, spacing: float
) -> tuple[MotionModes, Template]:
    """Return the model's distribution of fields in the patient's space, and the lungs of the atlas in that space.

    The fields start at the phase of the scan, and lie on a grid of `spacing` mm around the lungs.
    """
    # The atlas is at inhale. For an exhale scan it is first moved by the mean motion, and its vectors are negated, so
    # that they lead back to inhale.
    to_scan_phase = modes.mean_field(fraction=0 if phase == "inhale" else 1)
    sign = 1 if phase == "inhale" else -1
    template = atlas.with_points(to_scan_phase(atlas.mesh.points))
    template_points = template.mesh.points

    target = SurfaceSamples.from_surfaces(patient.lungs)
    orientation = find_orientation(template.samples, target.subsampled(ORIENTATION_SAMPLES))
    if is_mirrored(orientation):
        raise InputError("The lungs are a mirror image of the model's. Check the scan's left and right.")
    frame = AtlasFrame.from_registration(register_template(template, target, orientation), template_points)
    lungs = template.with_points(frame.to_case(template_points))

    # The grid must hold the lungs at both ends of the breath.
    mean_in_atlas, _ = modes.at(atlas.mesh.points)
    mean_in_patient = np.einsum("nij,nj->ni", frame.jacobians(template_points), sign * mean_in_atlas)
    both_ends = np.vstack([lungs.mesh.points, lungs.mesh.points + mean_in_patient])
    grid = Grid.around(both_ends, spacing, GRID_MARGIN)

    nodes_in_template = frame.to_atlas(grid.points().reshape(-1, 3))
    nodes_in_atlas = to_scan_phase.inverse_points(nodes_in_template)
    return modes.resample(grid, nodes_in_atlas, sign * frame.jacobians(nodes_in_template)), lungs


def _condition_on_measurements(
    prior: MotionModes, lungs: Template, measurements: Measurements, widening: float
) -> MotionModes:
    """Return the posterior distribution of fields, with `widening` times its variance.

    The measurements become the equations `design @ coefficients = values`. Each equation is divided by the standard
    deviation of its error, which comes from the measurement and from the motion that the modes leave out.
    """
    deviation = np.sqrt(measurements.error**2 + prior.noise)
    design: Floats = np.zeros((0, prior.rank))
    values: Floats = np.zeros(0)
    if measurements.landmarks is not None:
        start, end = measurements.landmarks
        mean, modes = prior.at(start)
        design = np.vstack([design, modes.reshape(prior.rank, -1).T / deviation])
        values = np.append(values, (end - start - mean).ravel() / deviation)
    if measurements.diaphragm_rise is not None:
        dome = _diaphragm_dome(lungs.meshes[0])
        mean, modes = prior.at(dome[None])
        design = np.vstack([design, modes[:, 0, SUPERIOR] / deviation])
        values = np.append(values, (measurements.diaphragm_rise - mean[0, SUPERIOR]) / deviation)
    if measurements.volume_change is not None:
        design, values = _add_volume_equation(design, values, prior, lungs.mesh, measurements.volume_change)

    posterior = condition(design, values)
    variance_scale = patient_variance_scale(posterior) * widening
    return prior.with_coefficient_distribution(posterior.mean, posterior.covariance_root(), variance_scale)


def _diaphragm_dome(lung: Mesh) -> Floats:
    """Return the (3,) top of the diaphragm: a central point of the highest level part of the lung's underside."""
    heights = lung.points[:, SUPERIOR]
    faces_down = lung.point_normals[:, SUPERIOR] < DOME_NORMAL
    is_low = heights < heights.min() + DOME_MAX_HEIGHT * np.ptp(heights)
    underside = lung.points[faces_down & is_low]
    if len(underside) == 0:
        return lung.points[heights.argmin()]
    top = underside[underside[:, SUPERIOR] >= np.quantile(underside[:, SUPERIOR], DOME_QUANTILE)]
    distances_from_median = np.abs(top - np.median(top, axis=0)).sum(axis=1)
    return top[distances_from_median.argmin()]


def _add_volume_equation(
    design: Floats, values: Floats, prior: MotionModes, lungs: Mesh, volume_change: float
) -> tuple[Floats, Floats]:
    """Return the (n, k) design and the (n,) values with one more equation: the lungs gain `volume_change` litres.

    The gain g(c) is not linear in the coefficients c. Around the most probable coefficients c₀ the equation is
    ∇g · c = volume_change − g(c₀) + ∇g · c₀. The equation changes c₀ in turn, so it is linearized a few times.
    """
    mean, modes = prior.at(lungs.points)
    all_design = design
    all_values = values
    for _ in range(VOLUME_ITERATIONS):
        coefficients = condition(all_design, all_values).mean
        moved = lungs.with_points(lungs.points + mean + np.tensordot(coefficients, modes, 1))
        gain = (moved.volume - lungs.volume) / MM3_PER_LITRE
        # The derivative of a closed mesh's volume by one point is a third of the area vectors of its triangles.
        gradient_at_points = moved.sum_at_points(moved.face_vectors) / (3 * MM3_PER_LITRE)
        gradient = np.tensordot(modes, gradient_at_points)
        value = volume_change - gain + gradient @ coefficients
        all_design = np.vstack([design, gradient / VOLUME_ERROR])
        all_values = np.append(values, value / VOLUME_ERROR)
    return all_design, all_values
