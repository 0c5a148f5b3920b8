"""The affine map that first lays a template on a target."""

from itertools import permutations, product

import numpy as np

from shapemc.arrays import Floats, dot_products, unit_vectors
from shapemc.geometry.affine import MIRROR, RAS_TO_LPS, Affine, fit_pose
from shapemc.geometry.closest_points import kd_tree
from shapemc.registration.surface_samples import SurfaceSamples, matching_features

_TURN_GAIN = 0.6  # a shape is turned over only if that leaves less than this share of the misfit
_SLIGHT_GAIN = 0.75
_CLOSE = 0.011  # of the squared size: the misfit between two patients' organs is mostly below this
_SAME_WAY = 1 + 2 * np.cos(np.radians(45))  # the trace of a rotation by 45°
_GROWTHS = (1.1, 1.25, 1.5)  # how much larger a structure may be than the part that the scan shows
_STIFFNESS = 0.02


def find_affine(template: SurfaceSamples, target: SurfaceSamples) -> Affine:
    """For a target that lies roughly the same way up as the template."""
    few = template.subsampled(400), target.subsampled(400)
    return _refine(*few, _settle(*few, np.eye(3), 4)[0], 6, stretch=True)[0]


def find_orientation(template: SurfaceSamples, target: SurfaceSamples) -> Affine:
    """The rotation or reflection about the origin that lays the template the same way up as the target.

    Scans are in the patient's frame, so this is the identity unless another fits far better.
    """
    few, fewer = (template.subsampled(300), target.subsampled(300)), (template.subsampled(100), target.subsampled(100))
    upright, misfit = _settle(*few, np.eye(3), 6)
    mistakes = [_settle(*few, usual.matrix, 6) for usual in (RAS_TO_LPS, MIRROR)]
    if misfit < min(_CLOSE * few[1].size ** 2, *(_TURN_GAIN * left for _, left in mistakes)):
        return Affine.identity()

    def best(usual: tuple[Affine, float], handed: int) -> tuple[Affine, float]:
        """Of the usual mistake, and the likeliest ways of its handedness to match principal axes."""
        turns = [] if target.on_border.any() else _axis_turns(few[0].points, few[1].points, handed)
        turns.sort(key=lambda turn: _refine(*fewer, _start(*fewer, turn), 4)[1])
        return min([usual, *(_settle(*few, turn, 6) for turn in turns[:4])], key=lambda tried: tried[1])

    def outlasts_stretching(pose: Affine) -> bool:
        """A lobe of other proportions, or a symmetric organ that leans the other way, fits as well unturned."""
        plain, tried = (_refine(*few, start, 4, stretch=True)[1] for start in (upright, pose))
        return tried < _SLIGHT_GAIN * plain

    (rotation, turned), (reflection, mirrored) = map(best, mistakes, (1, -1))
    # The other side's organ is a rough mirror image, but it is mirrored from left to right and no other way.
    sideways = not is_rotated(_turn_of(reflection).then(MIRROR))
    other_side = sideways and mirrored < min(_SLIGHT_GAIN * misfit, 1.2 * turned)
    if (other_side or mirrored < _TURN_GAIN * min(misfit, turned)) and outlasts_stretching(reflection):
        return _turn_of(reflection)
    return _turn_of(rotation) if turned < _TURN_GAIN * misfit and outlasts_stretching(rotation) else Affine.identity()


def is_mirrored(turn: Affine) -> bool:
    return bool(np.linalg.det(turn.matrix) < 0)


def is_rotated(turn: Affine) -> bool:
    """Whether this is more than the tilt that patients differ by."""
    return bool(np.trace(turn.matrix) < _SAME_WAY)


def _turn_of(similarity: Affine) -> Affine:
    return Affine(similarity.matrix / np.cbrt(abs(np.linalg.det(similarity.matrix))), np.zeros(3))


def _settle(template: SurfaceSamples, target: SurfaceSamples, turn: Floats, rounds: int) -> tuple[Affine, float]:
    """The best similarity near this rotation or reflection, and its misfit in mm²."""
    start = _start(template, target, turn)
    if not target.on_border.any():
        return _refine(template, target, start, rounds)
    tried = (_refine(template, target, pose, 2 * rounds) for pose in [start, *_grown(start, target)])
    return min(tried, key=lambda result: result[1])


def _start(template: SurfaceSamples, target: SurfaceSamples, turn: Floats) -> Affine:
    """The similarity with this rotation that matches centres and sizes."""
    matrix = turn * target.size / template.size
    return Affine(matrix, target.points.mean(axis=0) - matrix @ template.points.mean(axis=0))


def _grown(start: Affine, target: SurfaceSamples) -> list[Affine]:
    """The start enlarged across the scan's border, from the target's far end."""
    outward = unit_vectors(target.normals[target.on_border].sum(axis=0))
    centre = target.points.mean(axis=0)
    anchor = centre + ((target.points - centre) @ outward).min() * outward
    stretches = (np.eye(3) + (growth - 1) * np.outer(outward, outward) for growth in _GROWTHS)
    return [start.then(Affine(matrix, anchor - matrix @ anchor)) for matrix in stretches]


def _axis_turns(source: Floats, target: Floats, handed: int) -> list[Floats]:
    """The 24 rotations (`handed` 1) or reflections (−1) that lay principal axes on principal axes."""
    old, new = (np.linalg.eigh(np.cov(points.T))[1] for points in (source, target))
    flips = list(product((1, -1), repeat=3))
    swaps = (np.eye(3)[list(order)] * signs for order in permutations(range(3)) for signs in flips)
    return [turn for swap in swaps if handed * np.linalg.det(turn := new @ swap @ old.T) > 0]


def _refine(
    template: SurfaceSamples, target: SurfaceSamples, pose: Affine, rounds: int, stretch: bool = False
) -> tuple[Affine, float]:
    """Iterated closest points, both ways: a similarity, or with `stretch` an affine map, and the misfit it leaves."""
    reach = 0.3 * target.size
    fixed = target.features(reach)
    tree, base = kd_tree(fixed), MIRROR if np.linalg.det(pose.matrix) < 0 else Affine.identity()
    for _ in range(rounds):
        moved = pose(template.points)
        moving = matching_features(
            moved, unit_vectors(template.normals @ np.linalg.inv(pose.matrix)), template.structures, reach
        )
        ahead, behind = tree.query(moving)[1], kd_tree(moving).query(fixed)[1]
        ours, theirs = np.r_[np.arange(len(moving)), behind], np.r_[ahead, np.arange(len(fixed))]
        valid = ~target.on_border[theirs]
        valid[: len(moving)] &= target.inside_scan(moved)
        if valid.sum() < 12:
            return pose, np.inf
        sources, theirs = template.points[ours[valid]], theirs[valid]
        pose = base.then(fit_pose(base(sources), target.points[theirs], "similarity"))
        if stretch:
            pose = pose.then(_plane_fit(pose(sources), target.points[theirs], target.normals[theirs]))
    return pose, float(np.mean(dot_products(pose(sources) - target.points[theirs], target.normals[theirs]) ** 2))


def _plane_fit(sources: Floats, goals: Floats, normals: Floats) -> Affine:
    """The affine map, held near the identity, that brings points nearest to their partners' tangent planes."""
    centre = sources.mean(axis=0)
    places = np.c_[sources - centre, np.ones(len(sources))]
    rows = (normals[:, :, None] * places[:, None]).reshape(-1, 12)
    system = rows.T @ rows + _STIFFNESS * np.kron(np.eye(3), places.T @ places)
    change = np.linalg.lstsq(system, rows.T @ dot_products(goals - sources, normals))[0].reshape(3, 4)
    return Affine(np.eye(3) + change[:, :3], change[:, 3] - change[:, :3] @ centre)
