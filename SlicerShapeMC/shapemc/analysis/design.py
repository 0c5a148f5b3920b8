"""The design of a study: which variable is tested, what it is adjusted for, and which cases are paired.

A design is a linear model. Its terms are fitted in order, and the last one is tested:

1. the mean of all cases or, in a paired design, the mean of each patient;
2. the variables to adjust for;
3. the variables of interest, and then their interaction if there are two.

Groups are coded against a reference group, so a coefficient is the difference from that group.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from shapemc.arrays import Floats, Ints
from shapemc.errors import InputError

SIGNIFICANCE_LEVEL = 0.05  # The conventional level, at which regions and sentences are reported.

# A column counts as explained by the earlier terms when less than this share of its length is left: rounding error.
COLLINEARITY_TOLERANCE = 1e-7

# With this share of the tested term explained by the other terms, its variance is inflated five times.
# Five is a common limit for the variance inflation factor.
STRONG_CONFOUNDING = 0.8


@dataclass(frozen=True, eq=False)
class Variable:
    """One column of the user's table.

    Attributes:
        name: the column's name.
        values: (N,) a number for each case or, for groups, the index of its group in `levels`.
        levels: the names of the groups, with the reference group first. A continuous variable has none.
    """

    name: str
    values: Floats
    levels: tuple[str, ...] = ()

    def columns(self, values: Floats) -> dict[str, Floats]:
        """Return the columns of the design matrix for these (n,) values, each under the name of its coefficient."""
        if not self.levels:
            return {f"per unit of {self.name}": values - self.values.mean()}
        reference = self.levels[0]
        return {
            f"{level} minus {reference}": (values == index).astype(float)
            for index, level in enumerate(self.levels)
            if index > 0
        }

    def typical_values(self) -> dict[str, float]:
        """Return the values at which mean shapes are shown: each group, or the mean ± one standard deviation."""
        if self.levels:
            return {level: float(index) for index, level in enumerate(self.levels)}
        mean = self.values.mean()
        deviation = self.values.std(ddof=1)
        return {f"{self.name} {value:.4g}": value for value in (mean - deviation, mean + deviation)}


@dataclass(frozen=True, eq=False)
class Design:
    """A checked linear model for N cases.

    Attributes:
        by: one variable of interest, or two whose interaction is tested.
        adjust: the variables to adjust for.
        paired: the variable that names each case's patient, in a paired design.
        blocks: (N,) cases are permuted only within a block. A block is a patient, or else all cases.
        bases: for each term in order, (N, df) orthonormal columns that span what it adds to the earlier terms.
        contrasts: the names of the tested term's coefficients.
        estimator: (df, N) gives the tested term's coefficients when it is multiplied by (N, ...) data.
        notes: sentences for the user.
    """

    by: tuple[Variable, ...]
    adjust: tuple[Variable, ...]
    paired: Variable | None
    blocks: Ints
    bases: dict[str, Floats]
    contrasts: tuple[str, ...]
    estimator: Floats
    notes: tuple[str, ...]

    @property
    def tested(self) -> str:
        """The name of the tested term, such as "group" or "group:sex"."""
        return list(self.bases)[-1]

    @property
    def residual_df(self) -> int:
        """The degrees of freedom that no term uses."""
        used = int(self.blocks.max()) + 1 + sum(basis.shape[1] for basis in self.bases.values())
        return len(self.blocks) - used

    @property
    def is_balanced(self) -> bool:
        """Whether the variables of interest divide the cases into groups of one size, which is more than one case."""
        counts = set(Counter(zip(*(variable.values.tolist() for variable in self.by), strict=True)).values())
        return len(counts) == 1 and counts != {1}

    def residuals(self, data: Floats, *, before: str | None = None) -> Floats:
        """Return what is left of (N, m) data after fitting all terms, or only those `before` the named one."""
        residuals = _centre_blocks(data, self.blocks)
        for name, basis in self.bases.items():
            if name == before:
                break
            residuals -= basis @ (basis.T @ residuals)
        return residuals

    def adjusted_means(self, data: Floats) -> dict[str, Floats]:
        """Return the (m,) prediction from (N, m) data for each group, with the other variables at their means."""
        observed_columns = _interest_matrix(self.by, [variable.values for variable in self.by])
        other_columns = [column for variable in self.adjust for column in variable.columns(variable.values).values()]
        matrix = np.column_stack([observed_columns, *other_columns])
        mean = data.mean(axis=0)
        coefficients = np.linalg.lstsq(matrix - matrix.mean(axis=0), data - mean)[0][: observed_columns.shape[1]]

        means = {}
        for combination in product(*(variable.typical_values().items() for variable in self.by)):
            name = ", ".join(label for label, _ in combination)
            row = _interest_matrix(self.by, [np.array([value]) for _, value in combination])[0]
            means[name] = mean + (row - observed_columns.mean(axis=0)) @ coefficients
        return means


def make_design(by: Sequence[Variable], adjust: Sequence[Variable], paired: Variable | None) -> Design:
    """Return the design, or raise an InputError that says why these cases cannot answer the question."""
    case_count = len(by[0].values)
    blocks = np.zeros(case_count, int) if paired is None else paired.values.astype(int)
    terms = {variable.name: variable.columns(variable.values) for variable in adjust}
    terms |= _interest_terms(by, [variable.values for variable in by])
    tested = list(terms)[-1]

    bases: dict[str, Floats] = {}
    notes = []
    for name, named_columns in terms.items():
        columns = np.column_stack(list(named_columns.values()))
        centred = _centre_blocks(columns, blocks)
        remainder = centred
        for earlier_basis in bases.values():
            remainder = remainder - earlier_basis @ (earlier_basis.T @ remainder)
        basis = _orthonormal_basis(remainder, np.linalg.norm(columns))
        if name == tested and basis.shape[1] < columns.shape[1]:
            raise _confounding_error(name, terms, blocks, paired, is_interaction=len(by) == 2)
        if basis.shape[1] == 0:
            notes.append(f"{name} has no row in the table of results, because the terms before it determine it.")
            continue
        bases[name] = basis

    # The loop ends at the tested term, so `centred` and `remainder` are that term's.
    explained = 1 - np.sum(remainder**2) / np.sum(centred**2)
    if explained > STRONG_CONFOUNDING and len(by) == 1:
        notes.append(f"The other variables explain {explained:.0%} of {tested}, so this study has little power.")

    estimator = np.linalg.pinv(remainder)  # the Frisch-Waugh theorem
    design = Design(tuple(by), tuple(adjust), paired, blocks, bases, tuple(terms[tested]), estimator, tuple(notes))
    _check_enough_cases(design)
    return design


def _interest_terms(by: Sequence[Variable], values: Sequence[Floats]) -> dict[str, dict[str, Floats]]:
    """Return the named columns of each variable of interest at these values, and then those of their interaction."""
    terms = {variable.name: variable.columns(own_values) for variable, own_values in zip(by, values, strict=True)}
    if len(by) == 2:
        first, second = terms.values()
        terms[":".join(terms)] = {f"({a}) by ({b})": first[a] * second[b] for a, b in product(first, second)}
    return terms


def _interest_matrix(by: Sequence[Variable], values: Sequence[Floats]) -> Floats:
    terms = _interest_terms(by, values)
    return np.column_stack([column for columns in terms.values() for column in columns.values()])


def _centre_blocks(data: Floats, blocks: Ints) -> Floats:
    """Return (N, m) data less the mean of each row's block."""
    centred = np.array(data, float)
    for block in range(blocks.max() + 1):
        centred[blocks == block] -= centred[blocks == block].mean(axis=0)
    return centred


def _orthonormal_basis(columns: Floats, original_length: float | np.floating[Any]) -> Floats:
    vectors, singular_values, _ = np.linalg.svd(columns, full_matrices=False)
    return vectors[:, singular_values > COLLINEARITY_TOLERANCE * original_length]


def _confounding_error(
    tested: str,
    terms: Mapping[str, Mapping[str, Floats]],
    blocks: Ints,
    paired: Variable | None,
    *,
    is_interaction: bool,
) -> InputError:
    """Return an error that names the terms from which the tested one cannot be told apart."""

    def rank(*names: str) -> int:
        columns = np.column_stack([column for name in names for column in terms[name].values()])
        return _orthonormal_basis(_centre_blocks(columns, blocks), np.linalg.norm(columns)).shape[1]

    if paired is not None and rank(tested) < len(terms[tested]):
        return InputError(
            f"{tested} is confounded with {paired.name}: it does not change among the cases of one {paired.name}. "
            "A paired design tests a variable that does. To compare patients, give one case of each, without `paired`."
        )
    if is_interaction:
        return InputError(
            f"The interaction {tested} is confounded, because a combination of its groups has no cases. "
            "Test one variable, and adjust for the other."
        )
    others = [name for name in terms if name != tested]
    causes = [name for name in others if rank(name, tested) < rank(name) + len(terms[tested])]
    return InputError(
        f"{tested} is confounded with {' and '.join(causes or others)}, so no test can tell their effects apart. "
        "Add cases in which they differ."
    )


def _check_enough_cases(design: Design) -> None:
    """Refuse a design in which no data could give a p-value below the significance level."""
    if design.residual_df < 1:
        raise InputError(
            f"{len(design.blocks)} cases are too few for the terms {', '.join(design.bases)}. "
            "Add cases, or adjust for fewer variables."
        )
    smallest_p = _smallest_possible_p(design)
    if smallest_p < SIGNIFICANCE_LEVEL:
        return
    if design.paired is not None:
        sizes = f"{design.blocks.max() + 1} values of {design.paired.name}"
    elif design.by[0].levels:
        counts = Counter(design.by[0].values.astype(int).tolist())
        sizes = " and ".join(f"{counts[index]} cases of {level}" for index, level in enumerate(design.by[0].levels))
    else:
        sizes = f"{len(design.blocks)} cases"
    raise InputError(
        f"The study is too small: with {sizes}, no p-value can be below {smallest_p:.2g}. "
        "Add cases. Two groups need four cases each, and a paired design needs six pairs."
    )


def _smallest_possible_p(design: Design) -> float:
    """Return the share of all permutations that give the same statistic as the real labels, whatever the data."""
    labels = list(zip(*(variable.values.tolist() for variable in design.by), strict=True))
    arrangements = 1
    sizes_by_label: dict[tuple[float, ...], list[int]] = {label: [] for label in labels}
    for block in range(design.blocks.max() + 1):
        counts = Counter(labels[case] for case in np.flatnonzero(design.blocks == block))
        arrangements *= math.factorial(counts.total()) // math.prod(map(math.factorial, counts.values()))
        for label, sizes in sizes_by_label.items():
            sizes.append(counts[label])
    if len(design.by) > 1 or not design.by[0].levels:
        return 1 / arrangements
    # Exchanging the names of two groups of equal size does not change the statistic.
    equal_groups = Counter(tuple(sizes) for sizes in sizes_by_label.values())
    return math.prod(map(math.factorial, equal_groups.values())) / arrangements
