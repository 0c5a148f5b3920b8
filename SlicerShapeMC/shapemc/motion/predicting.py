"""Predicting a new patient's motion from one scan, any measurements, and a motion model if there is one.

The steps are:

1. Find the lungs in the scan. They give the physical prior for quiet breathing (`quiet_breathing`).
2. Register the lungs of the model's atlas to them, which brings the model into the patient's space (`ModelInPatient`).
3. Estimate the depth of the breath (`measurements`), and mix the prior and the model for that depth (`depth`).
4. Condition that breath on the measurements, and sample it on a grid.
"""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from numbers import Real
from os import PathLike
from typing import Any

import numpy as np

from shapemc.arrays import Floats
from shapemc.cases.contours import without_contours
from shapemc.cases.reader import ReadSettings, read_case
from shapemc.cases.structures import Labels, StructureNames
from shapemc.errors import InputError, error_context
from shapemc.geometry.affine import Space
from shapemc.geometry.field import DisplacementField
from shapemc.geometry.grid import Grid
from shapemc.geometry.interpolation import blockwise_product
from shapemc.geometry.mesh import Mesh
from shapemc.geometry.remesh import remesh
from shapemc.io.models import load
from shapemc.io.points import read_point_pairs
from shapemc.models.model import Model
from shapemc.motion.checks import check_landmarks_in_lungs
from shapemc.motion.depth import SHIFT_DEVIATION, Patterns, TrainingBreaths, read_training_breaths, training_share
from shapemc.motion.fields import DEFAULT_ERROR, AtlasFrame, MotionModes, PointMotion, patient_variance_scale
from shapemc.motion.learning import DEFAULT_SPACING, check_spacing
from shapemc.motion.measurements import (
    CANDIDATE_DEPTHS,
    Measurements,
    condition_breath,
    diaphragm_dome,
    estimate_size,
    moved_lungs,
)
from shapemc.motion.phases import MM3_PER_LITRE, LandmarkPairs, Phase, lung_read_settings
from shapemc.motion.prediction import PhaseName, Prediction
from shapemc.motion.quiet_breathing import SUPERIOR, QuietBreathing
from shapemc.parallel import one_blas_thread
from shapemc.progress import Progress, no_progress
from shapemc.registration.affine import find_orientation, is_mirrored
from shapemc.registration.bspline import register_template
from shapemc.registration.surface_samples import SurfaceSamples, Template

# Generous limits on the measurements, which catch a wrong unit.
MAX_TIDAL_VOLUME = 6  # litres
MAX_EXHALED_FRACTION = 0.75  # of the volume of the lungs at inhale
MAX_DIAPHRAGM_MOTION = 120  # mm
MAX_ERROR = 50  # mm

# The settings below were set by trial during development.
GRID_MARGIN = 25.0  # mm of grid around the lungs, at both ends of the breath
ORIENTATION_SAMPLES = 400  # on each lung, for finding the patient's orientation
MIN_POINTS_FOR_VOLUME = 10  # tracked points from which the change of volume is taken as the depth
LUNG_POINTS = 1000  # on each lung if there is no model, which is as many as the atlas of a model has


@one_blas_thread()
def predict(
    model: Model | str | PathLike[str] | None,
    scan: Any,
    *,
    phase: PhaseName = "inhale",
    tidal_volume: float | None = None,
    diaphragm: float | None = None,
    landmarks: Any = None,
    error: float = DEFAULT_ERROR,
    structure: StructureNames = None,
    labels: Labels = None,
    space: Space | None = None,
    spacing: float = DEFAULT_SPACING,
    progress: Progress = no_progress,
) -> Prediction:
    """Return the motion of the population in the space of a new patient, given any combination of measurements.

    The breath has the depth that the measurements show. Its pattern comes from the training breaths of the model as
    far as they have that depth too, and otherwise from a physical prior for quiet breathing.

    Args:
        model: a motion model, its file, or the folder of its build. With None, the physical prior is used alone.
        scan: a CT, a mask or a mesh of the patient's lungs, or its path.
        phase: the end of the breath at which the scan was taken, "inhale" or "exhale".
        tidal_volume: the volume that the lungs gain from exhale to inhale, in litres. For one lung it is its part.
        diaphragm: the distance by which the top of the diaphragm rises from inhale to exhale, in mm. It is measured
            under the right lung, or under the only lung.
        landmarks: tracked points, in mm. They are a table of pairs, or a tuple of the (n, 3) inhale points and the
            (n, 3) exhale points.
        error: the standard deviation of a measured coordinate, in mm.
        structure: "lungs", "right-lung", "left-lung", or the name of a segment. The default is the structures of the
            model, and without a model both lungs.
        labels: the label values of each lung in a mask, such as [[4, 5, 6], [7, 8]].
        space: "LPS" or "RAS", for meshes and points that do not state theirs.
        spacing: the distance between the predicted vectors, in mm.
        progress: is called with the name of the stage, the steps done and the total. It may raise `Cancelled`.

    Example:
        >>> prediction = shapemc.motion.predict("motion_out", "exhale.nii.gz", phase="exhale", diaphragm=15)
        >>> prediction
        Prediction(from exhale, ... L, ...% from training breaths, ... modes; ShapeMC population prediction (...))
        >>> prediction.save("field.nrrd")
        >>> shapemc.motion.predict(None, "inhale.nii.gz", tidal_volume=0.5).training_share
        0.0
    """
    if phase not in ("inhale", "exhale"):
        raise InputError(f'The phase must be "inhale" or "exhale", not {phase!r}.')
    _check_range("tidal_volume", tidal_volume, MAX_TIDAL_VOLUME, "litres")
    _check_range("diaphragm", diaphragm, MAX_DIAPHRAGM_MOTION, "mm")
    _check_range("error", error, MAX_ERROR, "mm")
    check_spacing(spacing)
    pairs = None if landmarks is None else read_point_pairs(landmarks, space)
    sign = 1 if phase == "inhale" else -1

    stage = "Predicting the motion"
    progress(stage, 0, 2)
    if model is None:
        patient = _read_patient(scan, lung_read_settings(structure, labels, space))
        learned = None
        lungs = Template(tuple(remesh(lung.mesh, LUNG_POINTS) for lung in patient.lungs))
    else:
        with error_context(model):
            model = load(model)
            atlas = _atlas_lungs(model)
        # The modes are extrapolated on a second thread while this one finds the lungs.
        with ThreadPoolExecutor(1) as second_thread:
            model_in_atlas = second_thread.submit(read_training_breaths, model, atlas.mesh)
            patient = _read_patient(scan, ReadSettings.for_model(model, structure, labels, space))
        with error_context(scan):
            learned, lungs = ModelInPatient.register(*model_in_atlas.result(), atlas, patient, sign)

    progress(stage, 1, 2)
    measurements = _measurements_from_scan(lungs, sign, pairs, diaphragm, tidal_volume, error)
    if pairs is not None:
        with error_context(landmarks):
            check_landmarks_in_lungs(measurements.points[1:], patient, phase)
    known_depth = None
    if tidal_volume is not None:
        if phase == "inhale" and not patient.is_cut_off:
            max_litres = round(MAX_EXHALED_FRACTION * patient.litres, 1)
            _check_range("tidal_volume", tidal_volume, max_litres, "litres for these lungs")
        scanned_litres = lungs.mesh.volume / MM3_PER_LITRE
        inhale_litres = scanned_litres if phase == "inhale" else scanned_litres + tidal_volume
        known_depth = min(tidal_volume / inhale_litres, MAX_EXHALED_FRACTION)

    sources = PatternSources(QuietBreathing.for_lungs(lungs.mesh, sign), learned)
    modes, share, shift = _posterior_breath(sources, lungs.mesh, measurements, known_depth, spacing)
    progress(stage, 2, 2)
    return Prediction(modes, phase, lungs.mesh, patient.corners, training_share=share, shift=shift)


def _check_range(name: str, value: float | None, maximum: float, unit: str) -> None:
    """Refuse a value that was given but is not a positive number up to `maximum`."""
    if value is not None and not (isinstance(value, Real) and 0 < value <= maximum):
        raise InputError(f"Give `{name}` above 0 and at most {maximum:g} {unit}, not {value!r}.")


def _read_patient(scan: Any, settings: ReadSettings) -> Phase:
    return Phase.from_case(read_case(without_contours(scan, settings.selection), settings))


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


def _measurements_from_scan(
    lungs: Template,
    sign: int,
    pairs: LandmarkPairs | None,
    diaphragm: float | None,
    tidal_volume: float | None,
    error: float,
) -> Measurements:
    """Return the measurements in the direction away from the phase of the scan.

    `sign` is 1 for a scan at inhale, and -1 at exhale. `pairs` run from inhale to exhale.
    """
    # Labels may list the left lung first. In LPS, x grows towards the patient's left.
    right_lung = min(lungs.meshes, key=lambda lung: lung.points[:, 0].mean())
    points = diaphragm_dome(right_lung)[None]
    displacements = np.full((1, 3), np.nan)
    if diaphragm is not None:
        displacements[0, SUPERIOR] = sign * diaphragm
    if pairs is not None:
        start, end = pairs[::sign]
        points = np.vstack([points, start])
        displacements = np.vstack([displacements, end - start])
    volume_change = None if tidal_volume is None else -sign * tidal_volume
    return Measurements(points, displacements, volume_change, error)


@dataclass(frozen=True, eq=False)
class ModelInPatient:
    """A motion model, registered to one patient. Its vectors start at the phase of the scan.

    The atlas is at inhale. For an exhale scan it is first moved by the mean motion, and its vectors are negated, so
    that they lead back to inhale.

    Attributes:
        fields: the mean and the modes in the atlas.
        training: the breaths from which they were learned.
        to_scan_phase: moves the atlas to the phase of the scan, which gives the template.
        frame: the map from that template to the patient.
        sign: 1 for a scan at inhale, and -1 at exhale.
    """

    fields: MotionModes
    training: TrainingBreaths
    to_scan_phase: DisplacementField
    frame: AtlasFrame
    sign: int

    @classmethod
    def register(
        cls, fields: MotionModes, training: TrainingBreaths, atlas: Template, patient: Phase, sign: int
    ) -> tuple["ModelInPatient", Template]:
        """Return the model in the patient's space, and the lungs of the atlas in that space."""
        to_scan_phase = fields.mean_field(fraction=0 if sign == 1 else 1)
        template = atlas.with_points(to_scan_phase(atlas.mesh.points))
        target = SurfaceSamples.from_surfaces(patient.lungs)
        orientation = find_orientation(template.samples, target.subsampled(ORIENTATION_SAMPLES))
        if is_mirrored(orientation):
            raise InputError("The lungs are a mirror image of the model's. Check the scan's left and right.")
        frame = AtlasFrame.from_registration(register_template(template, target, orientation), template.mesh.points)
        lungs = template.with_points(frame.to_case(template.mesh.points))
        return cls(fields, training, to_scan_phase, frame, sign), lungs

    def at(self, points: Floats) -> PointMotion:
        """Return the mean and the modes at (n, 3) points of the patient."""
        in_template = self.frame.to_atlas(points)
        mean, modes = self.fields.at(self.to_scan_phase.inverse_points(in_template))
        reorient = blockwise_product(self.sign * self.frame.jacobians(in_template))
        for vectors in (mean, *modes):
            vectors[:] = reorient(vectors)  # in place, because the modes can take hundreds of MB
        # A determinant scales volumes, so a variance scales by its power 2/3.
        variance_scale = abs(np.linalg.det(self.frame.affine.matrix)) ** (2 / 3)
        return PointMotion(mean, modes, self.fields.noise * float(variance_scale))


@dataclass(frozen=True, eq=False)
class PatternSources:
    """The physical prior of one patient, and the model in that patient's space if there is one."""

    physical: QuietBreathing
    learned: ModelInPatient | None

    def at(self, points: Floats, depths: Iterable[float]) -> Patterns:
        """Return the sources at (n, 3) points. A source that has no share at any of the `depths` is not computed."""
        if self.learned is None:
            return Patterns(self.physical.at(points), None, None)
        shares = [training_share(self.learned.training, depth) for depth in depths]
        physical = self.physical.at(points) if min(shares) < 1 else None
        learned = self.learned.at(points) if max(shares) > 0 else None
        return Patterns(physical, learned, self.learned.training)


def _posterior_breath(
    sources: PatternSources, lungs: Mesh, measurements: Measurements, known_depth: float | None, spacing: float
) -> tuple[MotionModes, float, Floats]:
    """Return the distribution of fields, the share of the training breaths in it, and the (3,) shift that it holds.

    The fields lie on a grid of `spacing` mm that holds the lungs at both ends of the breath.
    """
    few_measurements = measurements.subsampled()
    candidates = CANDIDATE_DEPTHS if known_depth is None else [known_depth]
    patterns = sources.at(few_measurements.points, candidates)
    size = estimate_size(patterns, few_measurements, known_depth)

    def breath_at(points: Floats) -> PointMotion:
        return sources.at(points, [size.depth]).breath(size)

    at_lungs = breath_at(lungs.points)
    posterior = condition_breath(breath_at(measurements.points), at_lungs, lungs, measurements)
    if known_depth is None and len(measurements.points) > MIN_POINTS_FOR_VOLUME:
        # So many tracked points show the change of volume, which gives the depth better than their likelihood does.
        volumes = (lungs.volume, moved_lungs(lungs, at_lungs, posterior.mean).volume)
        depth = 1 - min(volumes) / max(volumes)
        size = replace(size, depth=float(np.clip(depth, size.depth / 2, 2 * size.depth)))
        at_lungs = breath_at(lungs.points)
        posterior = condition_breath(breath_at(measurements.points), at_lungs, lungs, measurements)
    shift = SHIFT_DEVIATION * posterior.mean[-3:] if size.is_shifted else np.zeros(3)

    other_end = moved_lungs(lungs, at_lungs, posterior.mean).points
    grid = Grid.around(np.vstack([lungs.points, other_end]), spacing, GRID_MARGIN)
    prior = MotionModes(*breath_at(grid.points().reshape(-1, 3)), grid)
    variance_scale = patient_variance_scale(posterior) * patterns.widening(size.depth)
    modes = prior.with_coefficient_distribution(posterior.mean, posterior.covariance_root(), variance_scale)
    return modes, training_share(patterns.training, size.depth), shift
