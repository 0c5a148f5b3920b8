"""Permutation tests of a linear model, by the method of Freedman and Lane (1983).

To test a term, the data are replaced by their residuals under the terms before it. Those residuals are permuted
among the cases, and the whole model is fitted again. Winkler et al. (NeuroImage 2014) describe the method for images.

Permuting assumes that all cases vary equally. If a small group varies more than a large one, it finds differences that
do not exist. So an unbalanced design is also tested by flipping the signs of the residuals, which keeps each case's own
variance (the wild bootstrap of Wu 1986). The larger of the two p-values counts.

Permuting the residuals is the same as permuting the rows of the design. So the statistics of many permutations
come from one matrix product, and the time is linear in the cases, the features and the permutations.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from shapemc.analysis.design import Design
from shapemc.arrays import Floats, Ints, Seed
from shapemc.progress import Progress, no_progress

# Permutations are processed in chunks of about this many values (8 MB), which bounds the memory.
CHUNK_VALUES = 2_000_000

# Statistics that are equal but for single-precision rounding count as ties.
TIE_TOLERANCE = 1e-4

# The residual sum of squares is at least this share of the total, so that F is finite for data without noise.
MIN_RESIDUAL_SHARE = 1e-6


@dataclass(frozen=True)
class AnovaRow:
    """One term of an analysis of variance.

    Attributes:
        df: the term's degrees of freedom.
        ss: the sum of squares that it adds to the terms before it.
        r2: `ss` as a share of the total sum of squares.
        f: Goodall's F, the term's mean square over the residual mean square. NaN for "residual" and "total".
        p: the permutation p-value. NaN for "residual" and "total".
    """

    df: int
    ss: float
    r2: float
    f: float = np.nan
    p: float = np.nan


class Rearrangements(NamedTuple):
    """Random changes of N residuals. The first one changes nothing.

    Attributes:
        orders: (count, N) the orders of the cases.
        signs: (count, N) a factor of 1 or −1 for each case, or None if no sign is flipped.
    """

    orders: Ints
    signs: Ints | None = None


def draw_rearrangements(design: Design, count: int, seed: Seed) -> list[Rearrangements]:
    """Return permutations in which each case stays in its block and, if the design is unbalanced, also sign flips."""
    blocks = design.blocks
    rng = np.random.default_rng(seed)
    random_keys = rng.random((count, len(blocks)))
    orders = np.empty(random_keys.shape, int)
    orders[:, np.argsort(blocks, kind="stable")] = np.argsort(blocks + random_keys, axis=1)
    orders[0] = np.arange(len(blocks))
    if design.paired is not None or design.is_balanced:
        return [Rearrangements(orders)]

    signs = rng.choice([-1, 1], orders.shape)
    signs[0] = 1
    return [Rearrangements(orders), Rearrangements(np.broadcast_to(orders[0], orders.shape), signs)]


def anova(design: Design, data: Floats, schemes: Sequence[Rearrangements]) -> dict[str, AnovaRow]:
    """Return the sequential analysis of variance of (N, m) data, whose m columns are summed.

    For aligned shapes this is Procrustes ANOVA (Goodall 1991). The rows of the terms are followed by
    "residual" and "total".
    """
    # Sums of squares do not change under a rotation of the columns, so N columns can replace any number.
    centred = data - data.mean(axis=0)
    eigenvalues, eigenvectors = np.linalg.eigh(centred @ centred.T)
    reduced = eigenvectors * np.sqrt(eigenvalues.clip(0))
    total_ss = float(np.sum(centred**2))

    def row(df: int, ss: float, f: float = np.nan, p: float = np.nan) -> AnovaRow:
        return AnovaRow(df=df, ss=ss, r2=ss / total_ss if total_ss else 0.0, f=f, p=p)

    rows = {}
    if design.paired is not None:
        within_ss = float(np.sum(design.residuals(reduced, before=next(iter(design.bases))) ** 2))
        rows[design.paired.name] = row(int(design.blocks.max()), total_ss - within_ss)
    for term, basis in design.bases.items():
        (f,), null_statistics = max_statistic_test(design, term, reduced[:, :, None], schemes)
        term_ss = float(np.sum((basis.T @ reduced) ** 2))
        rows[term] = row(basis.shape[1], term_ss, float(f), float(p_values(f, null_statistics)))
    rows["residual"] = row(design.residual_df, float(np.sum(design.residuals(reduced) ** 2)))
    rows["total"] = row(len(data) - 1, total_ss)
    return rows


def max_statistic_test(
    design: Design, term: str, features: Floats, schemes: Sequence[Rearrangements], progress: Progress = no_progress
) -> tuple[Floats, Floats]:
    """Test each of m features, given as (N, components, m) values, for one term of the design.

    Comparing a feature's F with the largest F of each permutation controls the family-wise error rate
    (Nichols and Holmes 2002).

    Returns:
        The (m,) F of the features, and the null distribution of the largest F, in increasing order. At each rank it
        holds the largest value of the schemes, so it gives the largest of their p-values.
    """
    observed = np.zeros(0)
    maxima: list[float] = []
    total = sum(len(scheme.orders) for scheme in schemes)
    for scheme in schemes:
        for statistics in _f_statistics(design, term, features, scheme):
            if not maxima:
                observed = statistics[0]
            maxima.extend(statistics.max(axis=1).tolist())
            progress("Permuting", len(maxima), total)
    return observed, np.sort(np.reshape(maxima, (len(schemes), -1))).max(axis=0)


def p_values(statistics: Floats | float, null_statistics: Floats) -> Floats:
    """Return the share of the null statistics that are at least as large as each statistic."""
    smaller = np.searchsorted(np.sort(null_statistics), np.multiply(statistics, 1 - TIE_TOLERANCE))
    return (len(null_statistics) - smaller) / len(null_statistics)


def _f_statistics(design: Design, term: str, features: Floats, scheme: Rearrangements) -> Iterator[Floats]:
    """Yield (orders, m) F statistics of one term, for (N, components, m) features and a chunk of orders at a time."""
    orders, signs = scheme
    case_count, component_count, feature_count = features.shape
    residuals = design.residuals(features.reshape(case_count, -1), before=term).astype(features.dtype)
    total_ss = (residuals**2).reshape(-1, feature_count).sum(axis=0)
    min_residual_ss = MIN_RESIDUAL_SHARE * total_ss + np.finfo(features.dtype).tiny

    # The tested columns come first. The blocks' means need no column, as permuting within blocks leaves them zero.
    term_df = design.bases[term].shape[1]
    other_bases = [basis for name, basis in design.bases.items() if name != term]
    if signs is not None:  # Flipping signs does change the mean.
        other_bases.append(np.full((case_count, 1), case_count**-0.5))
    model_basis = np.hstack([design.bases[term], *other_bases]).T.astype(features.dtype)

    chunk_size = max(1, CHUNK_VALUES // (len(model_basis) * residuals.shape[1]))
    for start in range(0, len(orders), chunk_size):
        permuted_basis = model_basis[:, orders[start : start + chunk_size]]  # (columns, chunk, N)
        if signs is not None:
            permuted_basis *= signs[start : start + chunk_size]
        squares = permuted_basis.reshape(-1, case_count) @ residuals
        np.square(squares, out=squares)
        squares = squares.reshape(len(model_basis), -1, component_count, feature_count)
        term_ss = squares[:term_df].sum(axis=(0, 2))
        residual_ss = total_ss - term_ss
        if other_bases:
            residual_ss -= squares[term_df:].sum(axis=(0, 2))
        np.maximum(residual_ss, min_residual_ss, out=residual_ss)
        term_ss /= residual_ss
        term_ss *= design.residual_df / term_df
        yield term_ss
