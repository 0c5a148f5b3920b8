"""Whether shapes or breaths depend on a variable, and where.

`run_study` takes these steps, on the cases' own points and never on a model's reconstruction of them:

1. Keep the points that every case observed. A point that one scan cut off takes part in no later step.
2. Measure each case's size and test it. Then remove pose and, by default, size.
3. Test the shape as a whole by Procrustes ANOVA.
4. Test every point at several scales, corrected for all points and scales by the maximum statistic.
5. Estimate the effect at each point from the unfiltered shapes, and join the significant points into regions.

Steps 1, 2 and the filtering in step 4 do not use the variables, so the permutation tests stay valid.
"""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from scipy.sparse.csgraph import connected_components
from scipy.special import stdtrit

from shapemc.analysis.band_pass import band_pass
from shapemc.analysis.design import SIGNIFICANCE_LEVEL, Design
from shapemc.analysis.permutation import (
    MIN_RESIDUAL_SHARE,
    AnovaRow,
    anova,
    draw_rearrangements,
    max_statistic_test,
    p_values,
)
from shapemc.arrays import Bools, Floats, Ints, dot_products, unit_vectors
from shapemc.errors import InputError
from shapemc.geometry.affine import fit_pose, observed_mean, procrustes
from shapemc.geometry.mesh import Mesh, neighbour_graph
from shapemc.models.cohort import Cohort
from shapemc.models.domain import Domain
from shapemc.progress import Progress, no_progress

SizeOption = Literal["remove", "keep"]

# With fewer points, each is a landmark that is tested by itself, and there are no neighbours to smooth over.
MIN_DENSE_POINTS = 100

# A study of less than this share of the points would not describe the organ.
MIN_TESTED_SHARE = 0.3

# The band-pass filter of width w has its opposite sign out to about this many times w.
RING_RADIUS = 5

# The p-value of the whole shape combines the map with Procrustes ANOVA, which gets this share of the error rate.
# The map finds far more of the bumps that were planted in real lungs, so a larger share lowered the power.
ANOVA_SHARE = 0.1


@dataclass(frozen=True, eq=False)
class Effect:
    """One coefficient of the tested term at every point. It is NaN at the points that were not tested.

    Attributes:
        vectors: (points, dims) in mm, or in mm for each unit of a continuous variable.
        values: (points,) on a surface, the part along the outward normal; otherwise the vector's length.
        interval: (points, 2) the 95% confidence interval of each value by itself, from Student's t.
    """

    vectors: Floats
    values: Floats
    interval: Floats


@dataclass(frozen=True)
class Region:
    """Connected points with a significant effect. The measures are those of its most significant point.

    Attributes:
        structure: the name of the structure, if it has one.
        points: the indices of its points.
        peak: the index of its most significant point.
        position: where that point lies on the mean, in LPS mm.
        p: corrected for all points and scales.
        scale: the width of the filter that found it, in mm. It is 0 if no filter was used.
        contrast: the coefficient that is largest there, such as "patient minus control".
        direction: on a surface, "outward" or "inward" relative to its surroundings; otherwise "".
        effect: the unfiltered effect, in mm.
        interval: the effect's 95% confidence interval. It does not allow for the point having been selected.
        is_relative: whether the region may differ only from its surroundings. That is so if its own effect may be
            zero or opposite, or if it lies in the ring of the opposite sign that a band-pass filter gives around a
            stronger effect.
    """

    structure: str
    points: tuple[int, ...]
    peak: int
    position: tuple[float, ...]
    p: float
    scale: float
    contrast: str
    direction: str
    effect: float
    interval: tuple[float, float]
    is_relative: bool


@dataclass(frozen=True, eq=False, repr=False)
class StudyResults:
    """The numbers of a study. `shapemc.Study` describes them."""

    design: Design
    names: tuple[str, ...]
    domain: Domain
    size: SizeOption
    permutations: int
    p: float
    anova: dict[str, AnovaRow]
    point_p: Floats
    tested: Bools
    scales: Floats
    effects: dict[str, Effect]
    regions: list[Region]
    mean: Floats
    group_means: dict[str, Floats]
    sizes: Floats
    size_anova: dict[str, AnovaRow]
    size_effects: dict[str, float]
    notes: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class _Features:
    """The m quantities that the map tests: (N, components, m) values, and the (m,) point and scale of each."""

    values: Floats
    points: Ints
    scales: Floats


def run_study(
    cohort: Cohort, design: Design, size: SizeOption, permutations: int, seed: int, progress: Progress = no_progress
) -> StudyResults:
    """Test a cohort of shapes in any pose, or of fields, whose cases are in the order of the design's rows."""
    domain = cohort.domain
    case_count, _, dims = cohort.shapes.shape
    is_shape = domain.holds_coordinates(dims)
    schemes = draw_rearrangements(design, permutations, seed)
    tested, notes = _points_to_test(cohort)

    sizes = _sizes(cohort.shapes[:, tested], is_shape)
    if not sizes.all():
        raise InputError(f"{cohort.names[sizes.argmin()]} has a size of zero. Leave it out.")
    log_sizes = np.log(sizes)[:, None]
    size_anova = anova(design, log_sizes, schemes)
    size_factors = np.exp(design.estimator @ log_sizes)[:, 0]

    normalized = _normalize(cohort.shapes, tested, sizes, size, is_shape)
    mean = observed_mean(np.where(cohort.observed[..., None], normalized, np.nan))
    mean = np.where(np.isnan(mean), observed_mean(normalized), mean)  # a guess, where no case observed a point
    samples = normalized[:, tested]
    whole_data = _tangent_coordinates(samples) if is_shape and size == "remove" else samples.reshape(case_count, -1)
    anova_rows = anova(design, whole_data, schemes)

    sites = domain.sites(mean)
    normals = None
    if is_shape and dims == 3 and domain.faces is not None:
        normals = _outward_normals(mean, domain.faces)
    # A field has no pose to remove, and a size that was kept is a broad difference. Both need an unfiltered test too.
    with_unfiltered = not is_shape or size == "keep"
    features = _map_features(normalized - mean, sites, normals, tested, domain, with_unfiltered)
    feature_values = features.values.astype(np.float32)
    feature_f, max_statistics = max_statistic_test(design, design.tested, feature_values, schemes, progress)
    feature_p = p_values(feature_f, max_statistics)
    point_p = np.ones(len(mean))
    np.minimum.at(point_p, features.points, feature_p)

    whole_p = anova_rows[design.tested].p
    if features.scales.any():
        # The weighted Bonferroni method gives each of the two tests its share of the error rate.
        whole_p = min(whole_p / ANOVA_SHARE, float(point_p.min()) / (1 - ANOVA_SHARE), 1.0)
        if not with_unfiltered and anova_rows[design.tested].p <= SIGNIFICANCE_LEVEL:
            notes.append(
                "The regions mark local differences. A broad difference, such as a stretch of the whole organ, "
                "shows in the colours of the map and in the ANOVA, and may have no region."
            )

    effects = _effects(design, samples, normals, tested)
    regions = _regions(design, features, feature_f, feature_p, effects, sites, domain, normals is not None)
    group_means = {}
    for name, group_mean in design.adjusted_means(samples.reshape(case_count, -1)).items():
        group_means[name] = mean.copy()
        group_means[name][tested] = group_mean.reshape(-1, dims)
    return StudyResults(
        design=design,
        names=cohort.names,
        domain=domain,
        size=size,
        permutations=permutations,
        p=whole_p,
        anova=anova_rows,
        point_p=point_p,
        tested=tested,
        scales=np.unique(features.scales[features.scales > 0]),
        effects=effects,
        regions=regions,
        mean=mean,
        group_means=group_means,
        sizes=sizes,
        size_anova=size_anova,
        size_effects=dict(zip(design.contrasts, size_factors.tolist(), strict=True)),
        notes=(*design.notes, *notes),
    )


# Steps 1 and 2: the points, the sizes and the alignment


def _points_to_test(cohort: Cohort) -> tuple[Bools, list[str]]:
    """Return the (points,) that every case observed, and a note that names the cases that lack the most."""
    untested = np.count_nonzero(~cohort.observed, axis=0) > 0
    if not untested.any():
        return ~untested, []
    if cohort.domain.faces is not None:
        # The normal at a point depends on its neighbours, so the neighbours of a cut are left out too.
        untested |= Mesh(cohort.shapes[0], cohort.domain.faces).adjacency @ untested > 0

    missing_shares = 1 - cohort.observed.mean(axis=1)
    worst_cases = [case for case in np.argsort(-missing_shares)[:5] if missing_shares[case] > 0]
    listed = ", ".join(f"{cohort.names[case]} ({missing_shares[case]:.1%})" for case in worst_cases)
    tested_count = np.count_nonzero(~untested)
    if tested_count < max(MIN_TESTED_SHARE * len(untested), cohort.shapes.shape[2] + 1):
        raise InputError(
            f"Only {tested_count} of the {len(untested)} points were observed in every case, which is too few. "
            f"Leave out the cases that lack the most with `exclude`: {listed}."
        )
    note = (
        f"{untested.mean():.1%} of the points were not tested, because at least one case did not observe them. "
        f"The cases that lack the most are {listed}. Exclude those to test more."
    )
    return ~untested, [note]


def _sizes(samples: Floats, is_shape: bool) -> Floats:
    """Return (N,) the root mean square radius of each shape, or the root mean square length of a field's vectors."""
    if is_shape:
        samples = samples - samples.mean(axis=1, keepdims=True)
    return np.sqrt(np.mean(dot_products(samples, samples), axis=1))


def _normalize(samples: Floats, tested: Bools, sizes: Floats, size: SizeOption, is_shape: bool) -> Floats:
    """Return the (N, points, dims) samples at their mean size, unless size is kept, and shapes without their pose."""
    if size == "remove":
        samples = samples * (sizes.mean() / sizes)[:, None, None]
    if not is_shape:
        return samples
    mean = procrustes(samples[:, tested], "rigid").mean(axis=0)
    return np.stack([fit_pose(shape[tested], mean, "rigid")(shape) for shape in samples])


def _tangent_coordinates(shapes: Floats) -> Floats:
    """Return aligned shapes at centroid size 1, projected onto the tangent space at their mean, as (N, m) rows."""
    rows = (shapes - shapes.mean(axis=1, keepdims=True)).reshape(len(shapes), -1)
    rows = unit_vectors(rows)
    pole = unit_vectors(rows.mean(axis=0))
    return rows - np.outer(rows @ pole, pole)


def _outward_normals(points: Floats, faces: Ints) -> Floats:
    """Return (points, 3) unit normals that point outward, even if the user's triangles face inward."""
    mesh = Mesh(points - np.nanmean(points, axis=0), faces)
    enclosed_volume = np.nansum(dot_products(mesh.face_centres, mesh.face_vectors))
    return -mesh.point_normals if enclosed_volume < 0 else mesh.point_normals


# Step 4: the map


def _map_features(
    offsets: Floats, sites: Floats, normals: Floats | None, tested: Bools, domain: Domain, with_unfiltered: bool
) -> _Features:
    """Return what to test, from the cases' (N, points, dims) offsets from the mean."""
    values = []
    points = []
    scales = []
    for rows in [structure.rows for structure in domain.structures] or [slice(None)]:
        indices = np.arange(len(sites))[rows]
        is_dense = len(indices) >= MIN_DENSE_POINTS
        radius = float(np.sqrt(np.nanvar(sites[indices], axis=0).sum()))
        indices = indices[tested[indices]]
        if not len(indices):
            continue
        own_normals = None if normals is None else normals[indices]
        bands: list[tuple[Floats, float]] = []
        if is_dense:
            bands += zip(*band_pass(offsets[:, indices], sites[indices], own_normals, radius), strict=True)
        if with_unfiltered or not is_dense:
            bands.append((offsets[:, indices], 0.0))
        for band, scale in bands:
            values.append(band.swapaxes(1, 2) if own_normals is None else dot_products(band, own_normals)[:, None])
            points.append(indices)
            scales.append(np.full(len(indices), scale))
    return _Features(np.concatenate(values, axis=2), np.concatenate(points), np.concatenate(scales))


# Step 5: effects and regions


def _effects(design: Design, samples: Floats, normals: Floats | None, tested: Bools) -> dict[str, Effect]:
    """Return each coefficient of the tested term, from the (N, tested points, dims) normalized samples."""
    residuals = design.residuals(samples.reshape(len(samples), -1)).reshape(samples.shape)

    def at_all_points(values: Floats) -> Floats:
        result = np.full((len(tested), *values.shape[1:]), np.nan)
        result[tested] = values
        return result

    effects = {}
    for contrast, case_weights in zip(design.contrasts, design.estimator, strict=True):
        vectors = np.tensordot(case_weights, samples, 1)
        directions = unit_vectors(vectors) if normals is None else normals[tested]
        values = dot_products(vectors, directions)
        half_widths = _half_widths(design, case_weights, dot_products(residuals, directions))
        interval = np.column_stack([values - half_widths, values + half_widths])
        effects[contrast] = Effect(at_all_points(vectors), at_all_points(values), at_all_points(interval))
    return effects


def _half_widths(design: Design, case_weights: Floats, residuals: Floats) -> Floats:
    """Return the (m,) half widths of the confidence intervals of a coefficient, given the (N, m) residuals.

    The coefficient is the sum of the cases' values with the (N,) weights. In an unbalanced design, each case has its
    own variance (the estimator HC2 of MacKinnon and White 1985), with Satterthwaite's degrees of freedom.
    """
    if design.paired is not None or design.is_balanced:
        degrees_of_freedom = float(design.residual_df)
        variances = np.sum(residuals**2, axis=0) / degrees_of_freedom * np.sum(case_weights**2)
    else:
        # A residual keeps only this share of its case's variance.
        shares = np.diag(design.residuals(np.eye(len(residuals)))).clip(MIN_RESIDUAL_SHARE)
        degrees_of_freedom = min(np.sum(case_weights**2) ** 2 / np.sum(case_weights**4 / shares), design.residual_df)
        variances = (case_weights**2 / shares) @ residuals**2
    return stdtrit(max(degrees_of_freedom, 1), 1 - SIGNIFICANCE_LEVEL / 2) * np.sqrt(variances)


def _regions(
    design: Design,
    features: _Features,
    feature_f: Floats,
    feature_p: Floats,
    effects: dict[str, Effect],
    sites: Floats,
    domain: Domain,
    is_surface: bool,
) -> list[Region]:
    """Return the connected significant points that share a direction, largest first and relative ones last."""
    # Each significant point is represented by its most significant scale.
    by_f = np.argsort(-feature_f)
    significant = by_f[feature_p[by_f] <= SIGNIFICANCE_LEVEL]
    best_features = significant[np.sort(np.unique(features.points[significant], return_index=True)[1])]
    if not len(best_features):
        return []
    points = features.points[best_features]
    filtered = np.tensordot(design.estimator, features.values[:, :, best_features], 1)  # (contrasts, components, n)
    contrast_indices = (filtered**2).sum(axis=1).argmax(axis=0)
    filtered = filtered[contrast_indices, :, np.arange(len(points))]  # (n, components)
    is_outward = (filtered[:, 0] > 0) & is_surface

    region_labels = np.arange(len(points))
    if features.scales.any():
        links = neighbour_graph(np.nan_to_num(sites), domain.faces)[points][:, points].tocoo()
        links.data = links.data * (is_outward[links.row] == is_outward[links.col])
        links.eliminate_zeros()
        region_labels = connected_components(links, directed=False)[1]

    regions: list[Region] = []
    for label in dict.fromkeys(region_labels.tolist()):
        members = np.flatnonzero(region_labels == label)
        first = members[0]
        peak = int(points[first])
        contrast = design.contrasts[contrast_indices[first]]
        effect = effects[contrast]
        low, high = effect.interval[peak].tolist()
        if is_surface:
            direction = "outward" if is_outward[first] else "inward"
            agrees = low > 0 if is_outward[first] else high < 0
        else:
            direction = ""
            agrees = low > 0 and filtered[first] @ effect.vectors[peak] > 0
        region = Region(
            structure=next((s.name for s in domain.structures if s.start <= peak < s.stop), ""),
            points=tuple(sorted(points[members].tolist())),
            peak=peak,
            position=tuple(sites[peak].tolist()),
            p=float(feature_p[best_features[first]]),
            scale=float(features.scales[best_features[first]]),
            contrast=contrast,
            direction=direction,
            effect=float(effect.values[peak]),
            interval=(low, high),
            is_relative=not agrees,
        )
        regions.append(region)

    for index, region in enumerate(regions):
        if any(_lies_in_ring_of(region, other) for other in regions if not other.is_relative):
            regions[index] = replace(region, is_relative=True)
    return sorted(regions, key=lambda region: (region.is_relative, -len(region.points), region.p))


def _lies_in_ring_of(region: Region, other: Region) -> bool:
    """Return whether the filter's response to the other region could explain this one."""
    is_opposite = region.direction != other.direction and region.structure == other.structure
    distance = np.linalg.norm(np.subtract(region.position, other.position))
    return bool(is_opposite and abs(region.effect) < abs(other.effect) and distance < RING_RADIUS * region.scale)
