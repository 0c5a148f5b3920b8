"""The initial alignment of a template with a target, by the iterative closest point (ICP) method.

`find_orientation` decides whether the target is rotated or mirrored. It compares these candidates:

1. No rotation. Scans are stored in the patient's frame, so this is nearly always right.
2. The two common mistakes: RAS coordinates taken for LPS, and the organ of the other side of the body.
3. The rotations and reflections that map the template's principal axes onto the target's.

A symmetric organ, such as a vertebra, is nearly its own mirror image. So a reflection needs more evidence there.

`find_affine` then finds the affine map to a target that has the template's orientation.

The *residual* of a pose is the mean squared point-to-plane distance that remains after ICP, in mm².
The thresholds for the orientation were set on sixteen LIDC lungs and on other organs (see docs/benchmarks.md).
The numbers of samples and of iterations were set by trial during development.
"""

from itertools import permutations, product
from typing import NamedTuple

import numpy as np

from shapemc.arrays import Floats, dot_products, unit_vectors
from shapemc.geometry.affine import MIRROR, RAS_TO_LPS, Affine, fit_pose
from shapemc.registration.matching import ClosestPointMatcher, OrientedPoints
from shapemc.registration.surface_samples import POSE_SAMPLES, SurfaceSamples

# Ratios of two residuals.
MUCH_BETTER = 0.6  # another orientation is accepted only if it leaves less than this fraction of the residual
CLEARLY_BETTER = 0.75  # the same for a left-right mirror image, and for the comparison of affine fits
NOT_MUCH_WORSE = 1.2  # a left-right mirror image is preferred to the best rotation up to this ratio

# The residual between the same organ of two patients is mostly below this fraction of the squared radius.
TYPICAL_RESIDUAL = 0.011

MAX_PATIENT_TILT = np.radians(45)  # a larger rotation is not explained by how the patient lay in the scanner
MAX_UNCORRECTED_TILT = np.radians(25)  # the few ICP iterations of `find_affine` do not always undo a larger rotation

# A template is symmetric if it lies within this fraction of its radius from its mirror image (root mean square). Ten
# vertebrae gave 0.037 to 0.056. Twelve each of lungs, three kinds of lobe, and hippocampi gave 0.067 or more.
MAX_ASYMMETRY = 0.065

CUT_OFF_STRETCHES = (1.1, 1.25, 1.5)  # how many times longer than its visible part a cut-off structure may be

ORIENTATION_SAMPLES = 300  # of each structure, to compare orientations
SHORTLIST_SAMPLES = 100  # of each structure, to rank the 24 alignments of the principal axes
SHORTLIST_LENGTH = 4  # the number of those alignments that are compared with more samples

SHORT_ICP = 4  # iterations
LONG_ICP = 6  # iterations
NORMAL_SCALE = 0.3  # the weight of normals in matching, in radii of the target
MIN_MATCHES = 12  # an affine map has twelve parameters
AFFINE_REGULARIZATION = 0.02  # the weight of a point's squared displacement against its squared gap


class _Alignment(NamedTuple):
    """A map from the template to the target, and its residual in mm²."""

    pose: Affine
    residual: float


def find_affine(template: SurfaceSamples, target: SurfaceSamples) -> Affine:
    """Return the affine map from the template to a target that has roughly the same orientation."""
    template = template.subsampled(POSE_SAMPLES)
    target = target.subsampled(POSE_SAMPLES)
    return refine_to_affine(template, target, find_similarity(template, target))


def find_similarity(template: SurfaceSamples, target: SurfaceSamples) -> Affine:
    """Return the similarity transform to a target that has roughly the template's orientation. It uses all samples."""
    return _align_from_rotation(template, target, np.eye(3), SHORT_ICP).pose


def refine_to_affine(template: SurfaceSamples, target: SurfaceSamples, similarity: Affine) -> Affine:
    """Return the affine map that ICP reaches from a similarity transform. It uses all samples."""
    return _icp(template, target, similarity, LONG_ICP, affine=True).pose


def moved_samples(samples: SurfaceSamples, pose: Affine) -> OrientedPoints:
    """Return the samples after an affine map. Normals transform with the inverse transpose of its matrix."""
    normals = unit_vectors(samples.normals @ np.linalg.inv(pose.matrix))
    return OrientedPoints(pose(samples.points), normals, samples.structures)


def find_orientation(template: SurfaceSamples, target: SurfaceSamples) -> Affine:
    """Return the rotation or reflection about the origin that gives the template the target's orientation.

    The result is the identity unless the target is clearly tilted, or another orientation fits much better.
    """
    coarse_template = template.subsampled(ORIENTATION_SAMPLES)
    coarse_target = target.subsampled(ORIENTATION_SAMPLES)

    def align(rotation: Floats) -> _Alignment:
        return _align_from_rotation(coarse_template, coarse_target, rotation, LONG_ICP)

    unrotated = align(np.eye(3))
    rotated = align(RAS_TO_LPS.matrix)
    mirrored = align(MIRROR.matrix)
    fits_well = unrotated.residual < TYPICAL_RESIDUAL * coarse_target.size**2
    if fits_well and unrotated.residual < MUCH_BETTER * min(rotated.residual, mirrored.residual):
        return _large_tilt(unrotated, coarse_template, coarse_target)

    # The principal axes of a cut-off structure are not those of the whole, so they are of no use.
    if not target.on_border.any():
        rotations, reflections = _principal_axis_alignments(coarse_template.points, coarse_target.points)
        rotated = _best([rotated, *map(align, _shortlist(template, target, rotations))])
        mirrored = _best([mirrored, *map(align, _shortlist(template, target, reflections))])

    def affine_residual(candidate: _Alignment) -> float:
        return _icp(coarse_template, coarse_target, candidate.pose, SHORT_ICP, affine=True).residual

    def is_better_as_affine(candidate: _Alignment) -> bool:
        # A lobe of unusual proportions, or a symmetric organ that leans the other way, can favour a wrong orientation.
        # That advantage disappears once the template may stretch and shear.
        return affine_residual(candidate) < CLEARLY_BETTER * affine_residual(unrotated)

    # The organ of the other side is only a rough mirror image, so less evidence is needed for a left-right reflection.
    reflection = _without_scale_and_shift(mirrored.pose)
    is_left_right = not is_rotated(reflection.then(MIRROR))
    other_side_limit = min(CLEARLY_BETTER * unrotated.residual, NOT_MUCH_WORSE * rotated.residual)
    is_other_side = is_left_right and mirrored.residual < other_side_limit
    is_any_reflection = mirrored.residual < MUCH_BETTER * min(unrotated.residual, rotated.residual)
    if (is_other_side or is_any_reflection) and is_better_as_affine(mirrored):
        symmetry = _best_self_reflection(coarse_template)
        if symmetry.residual > (MAX_ASYMMETRY * coarse_template.size) ** 2:
            return reflection
        # Two reflections make a rotation. If the organ is symmetric, that fits about as well as the reflection does.
        rotated = _best([rotated, align(_without_scale_and_shift(symmetry.pose).then(reflection).matrix)])
        if affine_residual(mirrored) < MUCH_BETTER * affine_residual(rotated):
            return reflection
    if rotated.residual < MUCH_BETTER * unrotated.residual and is_better_as_affine(rotated):
        return _without_scale_and_shift(rotated.pose)

    # A rotation by less than a right angle exchanges no axes, so it is enough that it fits better.
    is_acute = rotation_angle(_without_scale_and_shift(rotated.pose)) < np.pi / 2
    is_tilted = rotation_angle(_without_scale_and_shift(unrotated.pose)) > MAX_UNCORRECTED_TILT
    return _large_tilt(
        _best([unrotated, rotated]) if is_acute and is_tilted else unrotated, coarse_template, coarse_target
    )


def _large_tilt(alignment: _Alignment, template: SurfaceSamples, target: SurfaceSamples) -> Affine:
    """Return the alignment's rotation if it is large and an affine map needs it, and otherwise the identity.

    A cut-off target has no sure tilt. A lobe of unusual proportions only seems tilted until the template may stretch.
    """
    rotation = _without_scale_and_shift(alignment.pose)
    if rotation_angle(rotation) <= MAX_UNCORRECTED_TILT or target.on_border.any():
        return Affine.identity()
    upright = _icp(template, target, _match_centroid_and_size(template, target, np.eye(3)), SHORT_ICP, affine=True)
    tilted = _icp(template, target, alignment.pose, SHORT_ICP, affine=True)
    return rotation if tilted.residual < CLEARLY_BETTER * upright.residual else Affine.identity()


def _best_self_reflection(samples: SurfaceSamples) -> _Alignment:
    """Return the reflection that best maps a surface onto itself. A plane of symmetry is normal to a principal axis."""
    axes = np.linalg.eigh(np.cov(samples.points.T)).eigenvectors.T
    reflections = [np.eye(3) - 2 * np.outer(axis, axis) for axis in axes]
    return _best([_align_from_rotation(samples, samples, reflection, LONG_ICP) for reflection in reflections])


def is_mirrored(orientation: Affine) -> bool:
    """Return whether the map includes a reflection."""
    return bool(np.linalg.det(orientation.matrix) < 0)


def is_rotated(orientation: Affine) -> bool:
    """Return whether a rotation is larger than the tilt by which patients differ."""
    return rotation_angle(orientation) > MAX_PATIENT_TILT


def rotation_angle(rotation: Affine) -> float:
    """Return the angle of a rotation in radians. The trace of a rotation by the angle θ is 1 + 2 cos θ."""
    return float(np.arccos(np.clip((np.trace(rotation.matrix) - 1) / 2, -1, 1)))


def _align_from_rotation(
    template: SurfaceSamples, target: SurfaceSamples, rotation: Floats, iterations: int
) -> _Alignment:
    """Return the best similarity transform that ICP reaches from a (3, 3) rotation or reflection."""
    start = _match_centroid_and_size(template, target, rotation)
    if not target.on_border.any():
        return _icp(template, target, start, iterations)
    # The centroid and size of a cut-off target are wrong, so ICP gets several starts and more iterations.
    starts = [start, *_stretch_across_border(start, target)]
    return _best([_icp(template, target, pose, 2 * iterations) for pose in starts])


def _best(alignments: list[_Alignment]) -> _Alignment:
    return min(alignments, key=lambda alignment: alignment.residual)


def _match_centroid_and_size(template: SurfaceSamples, target: SurfaceSamples, rotation: Floats) -> Affine:
    """Return the similarity transform with this (3, 3) rotation that matches the centroids and the radii."""
    matrix = rotation * target.size / template.size
    return Affine(matrix, target.points.mean(axis=0) - matrix @ template.points.mean(axis=0))


def _stretch_across_border(start: Affine, target: SurfaceSamples) -> list[Affine]:
    """Return versions of `start` that extend beyond the scan's border, and keep the target's other end fixed."""
    outward = unit_vectors(target.normals[target.on_border].sum(axis=0))
    centroid = target.points.mean(axis=0)
    opposite_end = centroid + ((target.points - centroid) @ outward).min() * outward
    poses = []
    for stretch in CUT_OFF_STRETCHES:
        matrix = np.eye(3) + (stretch - 1) * np.outer(outward, outward)
        poses.append(start.then(Affine(matrix, opposite_end - matrix @ opposite_end)))
    return poses


def _principal_axis_alignments(source: Floats, target: Floats) -> tuple[list[Floats], list[Floats]]:
    """Return the 24 rotations and the 24 reflections that map the principal axes of one point set to another's."""
    source_axes = np.linalg.eigh(np.cov(source.T)).eigenvectors
    target_axes = np.linalg.eigh(np.cov(target.T)).eigenvectors
    rotations = []
    reflections = []
    for order, signs in product(permutations(range(3)), product((1, -1), repeat=3)):
        signed_permutation = np.eye(3)[list(order)] * signs
        matrix = target_axes @ signed_permutation @ source_axes.T
        if np.linalg.det(matrix) > 0:
            rotations.append(matrix)
        else:
            reflections.append(matrix)
    return rotations, reflections


def _shortlist(template: SurfaceSamples, target: SurfaceSamples, rotations: list[Floats]) -> list[Floats]:
    """Return the most promising of the (3, 3) rotations, as judged by a short ICP on few samples."""
    template = template.subsampled(SHORTLIST_SAMPLES)
    target = target.subsampled(SHORTLIST_SAMPLES)

    def residual(rotation: Floats) -> float:
        return _icp(template, target, _match_centroid_and_size(template, target, rotation), SHORT_ICP).residual

    return sorted(rotations, key=residual)[:SHORTLIST_LENGTH]


def _without_scale_and_shift(similarity: Affine) -> Affine:
    scale = np.cbrt(abs(np.linalg.det(similarity.matrix)))
    return Affine(similarity.matrix / scale, np.zeros(3))


def _icp(
    template: SurfaceSamples, target: SurfaceSamples, pose: Affine, iterations: int, *, affine: bool = False
) -> _Alignment:
    """Improve the pose by ICP with matches in both directions. The result is a similarity, unless `affine` is set."""
    matcher = ClosestPointMatcher(target, NORMAL_SCALE * target.size, exact=True)
    # `fit_pose` never reflects, so a reflection in the start is applied separately.
    reflection = MIRROR if is_mirrored(pose) else Affine.identity()
    reflected_points = reflection(template.points)
    for _ in range(iterations):
        matches = matcher.both_ways(moved_samples(template, pose))
        usable = matches.usable_at_border()
        if usable.sum() < MIN_MATCHES:
            return _Alignment(pose, np.inf)
        source_indices = matches.moving_indices[usable]
        target_indices = matches.target_indices[usable]
        source_points = template.points.take(source_indices, axis=0)
        target_points = target.points.take(target_indices, axis=0)
        target_normals = target.normals.take(target_indices, axis=0)
        pose = reflection.then(fit_pose(reflected_points.take(source_indices, axis=0), target_points, "similarity"))
        if affine:
            pose = pose.then(_point_to_plane_affine(pose(source_points), target_points, target_normals))
    gaps = dot_products(pose(source_points) - target_points, target_normals)
    return _Alignment(pose, float(np.mean(gaps**2)))


def _point_to_plane_affine(source_points: Floats, target_points: Floats, target_normals: Floats) -> Affine:
    """Return the affine map that brings (n, 3) points nearest to the tangent planes of their partners.

    The unknown is the (3, 4) matrix D that displaces each point by D · (point − centroid, 1). A small penalty on the
    displacements keeps the surface from sliding along itself, which the tangent planes would not prevent.
    """
    centroid = source_points.mean(axis=0)
    homogeneous = np.column_stack([source_points - centroid, np.ones(len(source_points))])
    design = (target_normals[:, :, None] * homogeneous[:, None]).reshape(-1, 12)
    gaps = dot_products(target_points - source_points, target_normals)
    normal_matrix = design.T @ design + AFFINE_REGULARIZATION * np.kron(np.eye(3), homogeneous.T @ homogeneous)
    change = np.linalg.lstsq(normal_matrix, design.T @ gaps)[0].reshape(3, 4)
    linear_change = change[:, :3]
    return Affine(np.eye(3) + linear_change, change[:, 3] - linear_change @ centroid)
