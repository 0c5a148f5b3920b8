"""Permutation tests of a linear model, by the method of Freedman and Lane (1983).

To test a term, the data are replaced by their residuals under the terms before it. Those residuals are permuted
among the cases, and the whole model is fitted again. Winkler et al. (NeuroImage 2014) describe the method for images.

Permuting the residuals is the same as permuting the rows of the design. So the statistics of many permutations
come from one matrix product, and the time is linear in the cases, the features and the permutations.
"""

from collections.abc import Iterator
from dataclasses import dataclass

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


def draw_permutations(blocks: Ints, count: int, seed: Seed) -> Ints:
    """Return (count, N) orders of the cases in which each case stays in its block. The first is the identity."""
    random_keys = np.random.default_rng(seed).random((count, len(blocks)))
    orders = np.empty(random_keys.shape, int)
    orders[:, np.argsort(blocks, kind="stable")] = np.argsort(blocks + random_keys, axis=1)
    orders[0] = np.arange(len(blocks))
    return orders


def anova(design: Design, data: Floats, orders: Ints) -> dict[str, AnovaRow]:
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
        statistics = np.concatenate(list(_f_statistics(design, term, reduced[:, :, None], orders)))[:, 0]
        term_ss = float(np.sum((basis.T @ reduced) ** 2))
        rows[term] = row(basis.shape[1], term_ss, float(statistics[0]), float(p_values(statistics[0], statistics)))
    rows["residual"] = row(design.residual_df, float(np.sum(design.residuals(reduced) ** 2)))
    rows["total"] = row(len(data) - 1, total_ss)
    return rows


def max_statistic_test(
    design: Design, features: Floats, orders: Ints, progress: Progress = no_progress
) -> tuple[Floats, Floats]:
    """Test each of m features, given as (N, components, m) values, for the design's tested term.

    Comparing a feature's F with the largest F of each permutation controls the family-wise error rate
    (Nichols and Holmes 2002).

    Returns:
        The (m,) F of the features, and the largest F under each of the `orders`.
    """
    observed = np.zeros(0)
    maxima: list[float] = []
    for statistics in _f_statistics(design, design.tested, features.astype(np.float32), orders):
        if not maxima:
            observed = statistics[0]
        maxima.extend(statistics.max(axis=1).tolist())
        progress("Permuting", len(maxima), len(orders))
    return observed, np.array(maxima)


def p_values(statistics: Floats | float, null_statistics: Floats) -> Floats:
    """Return the share of the null statistics that are at least as large as each statistic."""
    smaller = np.searchsorted(np.sort(null_statistics), np.multiply(statistics, 1 - TIE_TOLERANCE))
    return (len(null_statistics) - smaller) / len(null_statistics)


def _f_statistics(design: Design, term: str, features: Floats, orders: Ints) -> Iterator[Floats]:
    """Yield (orders, m) F statistics of one term, for (N, components, m) features and a chunk of orders at a time."""
    case_count, component_count, feature_count = features.shape
    residuals = design.residuals(features.reshape(case_count, -1), before=term).astype(features.dtype)
    total_ss = (residuals**2).reshape(-1, feature_count).sum(axis=0)
    min_residual_ss = MIN_RESIDUAL_SHARE * total_ss + np.finfo(features.dtype).tiny

    # The tested columns come first. The blocks' means need no column, as permuting within blocks leaves them zero.
    term_df = design.bases[term].shape[1]
    other_bases = [basis for name, basis in design.bases.items() if name != term]
    model_basis = np.hstack([design.bases[term], *other_bases]).T.astype(features.dtype)

    chunk_size = max(1, CHUNK_VALUES // (len(model_basis) * residuals.shape[1]))
    for start in range(0, len(orders), chunk_size):
        permuted_basis = model_basis[:, orders[start : start + chunk_size]]  # (columns, chunk, N)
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
