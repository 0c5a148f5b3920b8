"""Fitting a model through a drawing: painted slices, curves or clicked points.

1. A drawing of the wrong size is refused.
2. A coarse fit finds the position. It is repeated on the drawing's half turn and on its mirror images, which reveals
   points in RAS, a patient who lies the other way round, and the other side of the body. A refit skips this step if the
   last fit is still near the drawing.
3. Slices and curves are followed by ICP steps (see `drawing_solver`). The few points of clicks leave their matches in
   doubt, so their posterior is sampled instead (see `clicks`).
4. The posterior gives the uncertainty of each point and of the volume.

Lengths are in landmark spacings (see `solver`) unless marked as mm. The constants were set by trial, on the
development cases of benchmarks/fitting.py.
"""

from dataclasses import replace

import numpy as np

from shapemc.arrays import Floats
from shapemc.errors import InputError
from shapemc.fitting.clicks import sample_posterior
from shapemc.fitting.drawing import Drawing
from shapemc.fitting.drawing_solver import (
    COARSE_STEPS,
    FINE_STEPS,
    MAX_DRAWN_POINTS,
    MIDDLE_STEPS,
    DetailedState,
    DrawingStep,
    centred_mean,
    coarse_fit,
    landmark_spacing,
    normal_uncertainty,
    point_structures,
    refine,
)
from shapemc.fitting.solver import Z_90, FitState, FittedShape
from shapemc.fitting.working_model import extend_with_local_modes, to_single_precision
from shapemc.geometry.affine import Affine
from shapemc.geometry.closest_points import kd_tree
from shapemc.geometry.mesh_repair import self_intersecting_faces
from shapemc.models.model import Model
from shapemc.progress import Progress
from shapemc.registration.surface_samples import rms_radius

MAX_CLICKS = 60  # more points are treated as a curve
CLICK_STEPS = (DrawingStep(noise=0.02, outlier_distance=10.0, point_spacing=0.1),) * 4
REFIT_STEPS: tuple[DrawingStep, ...] = (MIDDLE_STEPS[-2], MIDDLE_STEPS[-1], FINE_STEPS[0], FINE_STEPS[-1])
MAX_REFIT_GAP = 3.0  # a refit starts anew if over a tenth of the drawing is farther than this from the last fit
OBSERVED_DISTANCE = 1.0  # a point of the surface that is nearer to the drawing counts as observed

# The radius of the drawing, divided by that of the model's mean.
MIN_SIZE = 0.15
MAX_SIZE = 2.0
MIN_POINTS_FOR_SIZE = 6

# The extent of painted slices along any axis, divided by that of the mean. Both lungs have over 2 for a model of one.
MAX_EXTENT = 1.8
EXTENT_QUANTILES = (0.02, 0.98)  # of the points, so that a stray mark does not count

# Orientations. Another one is believed if it lowers the cost of the coarse fit by this much, and by this factor.
HALF_TURN = np.diag([-1.0, -1.0, 1.0])  # It also turns RAS into LPS.
MIRRORS = (np.diag([-1.0, 1.0, 1.0]), np.diag([1.0, -1.0, 1.0]))
MIN_COST_GAIN = 25.0
MIN_RAS_COST_GAIN = 6.0  # is lower, because it costs the user little to state the space
MAX_COST_RATIO = 0.75

MAX_COEFFICIENT = 10  # standard deviations; a fit that needs more is refused
MAX_MEDIAN_DETAIL = 1.0  # so is one that leaves half of the drawing farther from the instance,
MAX_INTERSECTING_SHARE = 0.02  # and one in which more of a structure's faces cut each other
UNUSUAL_SQUARED_COEFFICIENTS = 150  # that test is slow, so it is made only if their sum is larger

MISSED_DISTANCE = 1.0  # the user is told if the surface stays this far from over `MAX_MISSED_SHARE` of the drawing
MAX_MISSED_SHARE = 0.03

# The posterior's standard deviation of the volume is multiplied by these factors. They were chosen so that about 90% of
# the intervals hold for each organ and each way of drawing, on the development cases of benchmarks/fitting.py.
OUTLINE_VOLUME_FACTOR = 2.6
PARALLEL_SLICES_FACTOR = 1.25  # a further factor, because such slices do not show where the structure ends
MIN_PARALLEL_COSINE = 0.95  # between the normals of two slices
# The style of clicking biases the volume by about this share, in any organ. The bias falls with more clicks.
CLICK_STYLE_ERROR = 0.07
CLICKS_OF_STYLE_ERROR = 12
MISFIT_DEGREES_OF_FREEDOM = 5
SHARED_NOISE = 0.08  # the fraction of the outlines' noise that all their points have in common
VOLUME_ERROR_FLOOR = 0.005  # of the volume; the voxels of a mask and its smooth surface differ by about this much


def fit_drawing(
    model: Model, drawing: Drawing, progress: Progress, start: DetailedState | None = None, *, may_be_ras: bool = False
) -> FittedShape:
    """Fit a model of surfaces through a drawing. The result's state has the model's own modes first, and maybe more.

    Args:
        model: the shape model.
        drawing: what was drawn.
        progress: a function that is called with (stage, done, total).
        start: the last fit to the same case, if this is a refit.
        may_be_ras: whether the points were only assumed to be in LPS.
    """
    if not len(drawing.points):
        raise InputError("What was painted has no outline inside the scan. Paint a whole slice of the structure.")
    progress("Fitting", 0, 2)
    working_model = to_single_precision(extend_with_local_modes(model)) if start is None else start.state.model
    _check_size(working_model, drawing)
    are_clicks = not drawing.planes and len(drawing.points) <= MAX_CLICKS
    notes: list[str] = []
    if start is not None and not are_clicks and _is_near(start, drawing):
        fit = start
        steps = REFIT_STEPS
    else:
        fit = DetailedState.without_detail(_oriented_start(working_model, drawing, may_be_ras, notes))
        steps = MIDDLE_STEPS + FINE_STEPS
    progress("Fitting", 1, 2)

    deviations = None
    if are_clicks:
        posterior = sample_posterior(fit.state, drawing.points, landmark_spacing(fit.state))
        if posterior.is_stray.mean() > 0.5:
            raise _refusal()
        notes += [_stray_note(point) for point in drawing.points[posterior.is_stray]]
        drawing = Drawing.from_points(drawing.points[~posterior.is_stray])
        fit = refine(DetailedState.without_detail(posterior.state), drawing, CLICK_STEPS, moves_instance=False)
        deviations = posterior.deviations
    else:
        fit = refine(fit, drawing, steps)
    notes += _check_result(fit, drawing)
    fitted = _finish(fit, drawing, deviations)
    progress("Fitting", 2, 2)
    return fitted._replace(notes=tuple(notes))


def _check_size(model: Model, drawing: Drawing) -> None:
    """Refuse a drawing that is far smaller or larger than the mean, unless the model has no size of its own."""
    if model.align == "similarity" or len(drawing.points) < MIN_POINTS_FOR_SIZE:
        return
    size = rms_radius(drawing.points) / rms_radius(model.mean)
    if not MIN_SIZE < size < MAX_SIZE:
        raise InputError(
            f"The drawing is far outside the model: it is {size:.2g} times as wide as the model's mean. "
            "Check the organ and the units, and draw across the whole structure."
        )
    extents = np.ptp(np.quantile(drawing.points, EXTENT_QUANTILES, axis=0), axis=0) / np.ptp(model.mean, axis=0)
    if drawing.planes and extents.max() > MAX_EXTENT:
        raise InputError(
            f"The painting is {extents.max():.2g} times as wide as the model's mean in one direction, so it holds more "
            "than the model's structure. Paint only that structure, or give each structure a label of its own."
        )


def _gaps(fit: DetailedState, drawing: Drawing) -> Floats:
    """Return the distances from a sample of the drawing's points to the fitted surface, in landmark spacings."""
    spacing = landmark_spacing(fit.state)
    sample = drawing.thinned(spacing, MAX_DRAWN_POINTS // 2).without_planes()
    return np.abs(sample.match(fit.mesh, point_structures(fit.state.model), spacing).gaps) / spacing


def _is_near(fit: DetailedState, drawing: Drawing) -> bool:
    return bool(np.quantile(_gaps(fit, drawing), 0.9) < MAX_REFIT_GAP)


def _oriented_start(model: Model, drawing: Drawing, may_be_ras: bool, notes: list[str]) -> FitState:
    """Return a coarse fit in the orientation that suits the drawing, and add to the `notes` if that is unusual."""
    spacing = landmark_spacing(centred_mean(model, drawing))
    drawing = drawing.thinned(COARSE_STEPS[0].point_spacing * spacing, MAX_DRAWN_POINTS)
    upright = coarse_fit(model, drawing)
    if upright.cost < MIN_RAS_COST_GAIN:
        return upright.state
    turned = coarse_fit(model, drawing.turned(HALF_TURN))
    is_turned = _is_clearly_lower(turned.cost, upright.cost, MIN_RAS_COST_GAIN if may_be_ras else MIN_COST_GAIN)

    mirrored_cost = min(coarse_fit(model, drawing.turned(mirror)).cost for mirror in MIRRORS)
    if _is_clearly_lower(mirrored_cost, min(upright.cost, turned.cost), MIN_COST_GAIN):
        spaces = " If the points are not in LPS or RAS, convert them." if may_be_ras else ""
        raise InputError(
            "The drawing is far outside the model: its mirror image fits far better, so it is probably from the other "
            f"side of the body. Use a model of that side.{spaces}"
        )
    if not is_turned:
        return upright.state
    if may_be_ras:
        raise InputError(
            "The points state no coordinate system, and they fit the model far better as RAS than as LPS. "
            "Say which they are in: give RAS or LPS as the `space`."
        )
    notes.append("The drawing fits only after a half turn about the body's axis. Check the orientation of its scan.")
    half_turn = Affine(HALF_TURN, drawing.centre - HALF_TURN @ drawing.centre)
    return replace(turned.state, pose=turned.state.pose.then(half_turn), keeps_orientation=False)


def _is_clearly_lower(cost: float, other_cost: float, min_gain: float) -> bool:
    return cost < min(other_cost - min_gain, MAX_COST_RATIO * other_cost)


def _check_result(fit: DetailedState, drawing: Drawing) -> list[str]:
    """Refuse a fit that is far outside the model, and return a note if the surface misses a part of the drawing."""
    instance_gaps = _gaps(DetailedState.without_detail(fit.state), drawing)
    if np.median(instance_gaps) > MAX_MEDIAN_DETAIL or np.abs(fit.state.coefficients).max() > MAX_COEFFICIENT:
        raise _refusal()
    is_unusual = np.sum(fit.state.coefficients**2) > UNUSUAL_SQUARED_COEFFICIENTS
    meshes = fit.state.model.domain.meshes(fit.mesh)
    if is_unusual and any(self_intersecting_faces(mesh).mean() > MAX_INTERSECTING_SHARE for mesh in meshes):
        raise InputError(
            "The model cannot follow what was drawn without folding its surface. Check the organ and the drawing, "
            "or use a model that has learned from cases like this one."
        )
    gaps = _gaps(fit, drawing)
    missed_share = np.mean(gaps > MISSED_DISTANCE)
    if missed_share <= MAX_MISSED_SHARE:
        return []
    largest_gap = gaps.max() * landmark_spacing(fit.state)
    return [
        f"The model cannot follow {missed_share:.0%} of what was drawn, and misses it by up to {largest_gap:.2g} mm. "
        "Check the drawing for stray marks and unfinished slices."
    ]


def _refusal() -> InputError:
    return InputError("What was drawn lies far outside the model. Check the organ, the side, the space and the units.")


def _stray_note(point: Floats) -> str:
    position = ", ".join(f"{coordinate:.0f}" for coordinate in point)
    return f"The point at LPS ({position}) is far from any shape that the other points allow, so it was left out."


def _finish(fit: DetailedState, drawing: Drawing, deviations: Floats | None) -> FittedShape:
    """Return the fit with its uncertainty. `deviations` are the samples of the posterior of clicks."""
    mesh = fit.mesh
    factor, detail_variances = normal_uncertainty(fit, deviations)
    litres = fit.state.model.domain.litres(mesh.points)
    # The volume changes by each point's share of the area, times its displacement along the normal.
    posterior_error = np.linalg.norm(factor @ mesh.point_areas) / 1e6
    if deviations is not None:
        style_error = CLICK_STYLE_ERROR * litres * np.sqrt(min(CLICKS_OF_STYLE_ERROR / len(drawing.points), 1))
        shape_error = np.hypot(posterior_error, style_error)
    else:
        # A case that is unusual where it was drawn is likely to be unusual elsewhere too.
        assert fit.state.posterior is not None
        misfit = fit.state.posterior.student_t_scale(MISFIT_DEGREES_OF_FREEDOM)
        shape_error = OUTLINE_VOLUME_FACTOR * np.sqrt(misfit) * posterior_error
        normals = np.array([plane.normal for plane in drawing.planes])
        if len(normals) and np.abs(normals @ normals[0]).min() > MIN_PARALLEL_COSINE:
            shape_error *= PARALLEL_SLICES_FACTOR
    outline_error = SHARED_NOISE * drawing.noise * mesh.area / 1e6
    half_width = Z_90 * float(np.linalg.norm([shape_error, outline_error, VOLUME_ERROR_FLOOR * litres]))

    reach = OBSERVED_DISTANCE * max(landmark_spacing(fit.state), mesh.spacing)
    distances, _ = kd_tree(drawing.points).query(mesh.points, distance_upper_bound=reach)
    return FittedShape(
        state=fit.state,
        detailed=mesh,
        observed=np.isfinite(distances),
        uncertainty=np.sqrt(np.einsum("mp,mp->p", factor, factor) + detail_variances),
        volume=litres,
        volume_interval=(max(litres - half_width, 0.0), litres + half_width),
        normal_factor=factor,
    )
