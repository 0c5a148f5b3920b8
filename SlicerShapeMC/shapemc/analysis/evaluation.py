"""Evaluation of learning methods by repeated random splits into training and test cases.

1. `random_draws` puts the cases into several random orders.
2. A `Trial` learns a model from the first cases of one order, and applies the `measures` to the last ones.
3. `average_score` and `average_tradeoff` average the trials of one method and training size into an `Evaluation`.

docs/methods/evaluation.md defines the measures. For each of them, a smaller value is better.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from shapemc.analysis import measures
from shapemc.arrays import Floats, Ints
from shapemc.errors import InputError
from shapemc.models.cohort import Cohort
from shapemc.models.domain import Domain
from shapemc.models.learn import learn
from shapemc.models.model import Model

# These numbers define the protocol of docs/methods/evaluation.md.
FOLDS = 5  # This many consecutive draws test different cases, as in cross-validation.
MAX_TEST_CASES = 30  # in one trial
TRAINING_SIZES = (2, 3, 5, 10, 20, 40, 80, 160)
TRADEOFF_SCALES = np.array([0, 0.05, 0.1, 0.2, 0.35, 0.5, 0.75, 1, 1.5])  # factors on the standard deviations
PLAUSIBLE_DEVIATIONS = 3.0  # On the trade-off curve, a fit stays within this many scaled standard deviations.
SIGNIFICANT_DIGITS = 5  # of the reported figures

# These two keep the default sizes apart on a chart. They were set by trial during development.
MAX_SIZE_RATIO = 0.85  # A size above this fraction of the largest one is left out.
MIN_SIZE_WITHOUT_PAIRS = 10  # If the largest size is at least this, training on two cases is left out.


@dataclass(frozen=True)
class Score:
    """The measures of one method at one training size, averaged over the draws. It is a row of `evaluation.csv`.

    Attributes:
        method: the learning method.
        cases: the number of training cases.
        completion: the error of predicting a test case from 20 of its points. None if the cases have too few points.
        completion_se: its standard error over the test cases. None if there was only one.
        generalization: the error of the instance that is nearest to a test case.
        generalization_se: its standard error over the test cases. None if there was only one.
        specificity: the error between a random instance and its nearest real case.
        compactness: the number of modes that explain 95% of the variance.
        modes: the number of modes of the model.
    """

    method: str
    cases: int
    completion: float | None
    completion_se: float | None
    generalization: float
    generalization_se: float | None
    specificity: float
    compactness: float
    modes: float


@dataclass(frozen=True)
class TradeOff:
    """A point on the curve of generalization against specificity. It is a row of `tradeoff.csv`.

    The point belongs to the model of `cases` training cases, with its standard deviations multiplied by `scale`.
    """

    method: str
    cases: int
    scale: float
    generalization: float
    specificity: float


@dataclass(frozen=True, repr=False)
class Evaluation:
    """How well each method models a cohort. `evaluate` and `load_evaluation` return one.

    Args:
        scores: a `Score` for each method and training size.
        tradeoff: the points of each method's curve of generalization against specificity.
        cases: the number of cases in the cohort.
        draws: the number of random splits at each training size.
        unit: the unit of the errors. It is "mm", or empty if the unit of the data is not known.
        notes: sentences that name the inputs that were left out.

    Example:
        >>> evaluation = shapemc.evaluate("out", methods=["pca"], sizes=[3], draws=2)
        >>> evaluation
        Evaluation(pca; trained on 3 of 4 cases; 2 draws)
        >>> error_in_mm = evaluation.score("pca", 3).completion
    """

    scores: tuple[Score, ...]
    tradeoff: tuple[TradeOff, ...]
    cases: int
    draws: int
    unit: str
    notes: tuple[str, ...] = ()

    def __repr__(self) -> str:
        methods = ", ".join(self.methods)
        sizes = ", ".join(map(str, self.sizes))
        return f"Evaluation({methods}; trained on {sizes} of {self.cases} cases; {self.draws} draws)"

    @property
    def methods(self) -> list[str]:
        """The methods, in the order in which they were given."""
        return list(dict.fromkeys(score.method for score in self.scores))

    @property
    def sizes(self) -> list[int]:
        """The numbers of training cases, smallest first."""
        return sorted({score.cases for score in self.scores})

    def score(self, method: str, cases: int) -> Score:
        """Return the measures of one method at one training size.

        Args:
            method: one of `methods`.
            cases: one of `sizes`.
        """
        scores = {(score.method, score.cases): score for score in self.scores}
        return scores[method, cases]


def length_unit(domain: Domain, dims: int) -> str:
    """Return "mm" for 3D shapes and for motion, and an empty string for data whose unit is not known.

    Contours may be in pixels, and other fields may have any unit.
    """
    is_3d_shape = dims == 3 and domain.holds_coordinates(dims)
    return "mm" if is_3d_shape or domain.kind == "motion" else ""


# Splitting the cases


@dataclass(frozen=True, eq=False)
class Draw:
    """The cases in one random order. Training cases come from its start, and test cases from its end.

    Attributes:
        number: which draw this is, counted from 0.
        order: (N,) the numbers of the cases.
    """

    number: int
    order: Ints

    def training(self, size: int) -> Ints:
        """Return the numbers of `size` training cases."""
        return self.order[:size]

    def test(self, size: int) -> Ints:
        """Return the numbers of the test cases for a training set of `size` cases. No training case is among them."""
        return self.order[size:][-MAX_TEST_CASES:]


def random_draws(cases: Ints, count: int, seed: int) -> Iterator[Draw]:
    """Yield `count` random orders of the (N,) case numbers.

    `FOLDS` consecutive draws are cyclic shifts of one shuffle, so that each fold of the cases is at the end once.
    """
    rng = np.random.default_rng(seed)
    folds = min(FOLDS, len(cases))
    for number in range(count):
        fold = number % folds
        if fold == 0:
            shuffled = rng.permutation(cases)
        yield Draw(number, np.roll(shuffled, fold * len(cases) // folds))


def default_sizes(cases: int) -> list[int]:
    """Return training sizes that about double, up to the largest that leaves a whole fold of the cases for testing."""
    largest = min(cases - math.ceil(cases / FOLDS), TRAINING_SIZES[-1])
    smallest = 2 if largest < MIN_SIZE_WITHOUT_PAIRS else 3
    smaller_sizes = [size for size in TRAINING_SIZES if smallest <= size < MAX_SIZE_RATIO * largest]
    return [*smaller_sizes, largest]


# Training and testing one model


@dataclass(frozen=True, eq=False)
class TrialResult:
    """The measures of one trial.

    Attributes:
        test_cases: (n,) the numbers of the test cases.
        completion: (n,) the completion error of each, or NaN if it has too few points.
        generalization: (n,) the generalization error of each.
        specificity: the model's specificity.
        compactness: the number of modes that explain 95% of the variance.
        modes: the model's rank.
        tradeoff: (2, scales) the generalization and the specificity at `TRADEOFF_SCALES`, if they were asked for.
    """

    test_cases: Ints
    completion: Floats
    generalization: Floats
    specificity: float
    compactness: int
    modes: int
    tradeoff: Floats | None


@dataclass(frozen=True, eq=False)
class Trial:
    """One model to learn and to score.

    Attributes:
        cohort: all cases.
        draw: their order, which decides the training and test cases.
        size: the number of training cases.
        learning: the keyword arguments of `learn`.
        with_tradeoff: whether to compute the trade-off curve too.
    """

    cohort: Cohort
    draw: Draw
    size: int
    learning: Mapping[str, Any]
    with_tradeoff: bool = False

    def run(self) -> TrialResult:
        """Learn the model from the training cases, and return its measures."""
        model, points = self.train()
        min_observed_points = 2 if model.align == "similarity" else 1  # One point has no size to align.
        is_usable = self.cohort.observed[:, points].sum(axis=1) >= min_observed_points
        usable_cases = self.draw.order[is_usable[self.draw.order]]
        test_cases = self.draw.test(self.size)
        test_cases = test_cases[is_usable[test_cases]]
        if len(test_cases) == 0:
            raise InputError(
                f"The {self.size} training cases and the test cases have no observed point in common. Use larger sizes."
            )
        all_shapes = measures.align_to_model(model, self.cohort.samples[usable_cases][:, points])
        test_shapes = all_shapes[-len(test_cases) :]

        # Every method gets the same random numbers. The known points are drawn from the last case backwards,
        # so that a test case has the same ones at every training size.
        seed = [self.learning["seed"], self.draw.number]
        rng = np.random.default_rng(seed)
        completion = np.empty(len(test_shapes))
        for index in reversed(range(len(test_shapes))):
            known = measures.known_points(test_shapes[index], rng)
            completion[index] = measures.completion(model, test_shapes[index], known)

        # The first limit gives the plain generalization, and the others give the trade-off curve.
        scales = TRADEOFF_SCALES if self.with_tradeoff else np.ones(1)
        limits = np.r_[np.inf, PLAUSIBLE_DEVIATIONS * scales] if self.with_tradeoff else np.array([np.inf])
        generalization = measures.generalization(model, test_shapes, limits)
        specificity = measures.specificity(model, all_shapes, scales, np.random.default_rng(seed))
        return TrialResult(
            test_cases=test_cases,
            completion=completion,
            generalization=generalization[0],
            specificity=specificity[scales == 1].item(),
            compactness=measures.compactness(model),
            modes=model.rank,
            tradeoff=np.stack([generalization[1:].mean(axis=1), specificity]) if self.with_tradeoff else None,
        )

    def train(self) -> tuple[Model, Ints]:
        """Return the model of the training cases alone, and the numbers of the cohort's points that it covers.

        A point that is NaN in every training case is left out.
        """
        training_cases = self.draw.training(self.size)
        shapes = self.cohort.shapes[training_cases]
        observed = self.cohort.observed[training_cases]
        points = np.flatnonzero(~np.isnan(shapes[..., 0]).all(axis=0))
        domain = self.cohort.domain
        if len(points) < shapes.shape[1]:  # Faces and structures refer to all points, so they are dropped.
            domain = Domain(
                parts=None if domain.parts is None else domain.parts[points],
                positions=None if domain.positions is None else domain.positions[points],
            )
        names = tuple(self.cohort.names[case] for case in training_cases)
        training_cohort = Cohort(names, shapes[:, points], observed[:, points], domain)
        return learn(training_cohort, **self.learning), points


# Averaging the trials


def average_score(method: str, size: int, results: Sequence[TrialResult]) -> Score:
    """Return the average of the trials of one method with `size` training cases."""
    test_cases = np.concatenate([result.test_cases for result in results])
    completion_errors = np.concatenate([result.completion for result in results])
    generalization_errors = np.concatenate([result.generalization for result in results])
    completion, completion_se = _mean_and_standard_error(test_cases, completion_errors)
    generalization, generalization_se = _mean_and_standard_error(test_cases, generalization_errors)
    assert generalization is not None  # Every test case has an observed point.
    return Score(
        method=method,
        cases=size,
        completion=completion,
        completion_se=completion_se,
        generalization=generalization,
        generalization_se=generalization_se,
        specificity=_round(np.mean([result.specificity for result in results])),
        compactness=_round(np.mean([result.compactness for result in results])),
        modes=_round(np.mean([result.modes for result in results])),
    )


def average_tradeoff(method: str, size: int, results: Sequence[TrialResult]) -> list[TradeOff]:
    """Return the average trade-off curve of the trials of one method with `size` training cases."""
    curves = [result.tradeoff for result in results if result.tradeoff is not None]
    generalizations, specificities = np.mean(curves, axis=0)
    return [
        TradeOff(method, size, _round(scale), _round(generalization), _round(specificity))
        for scale, generalization, specificity in zip(TRADEOFF_SCALES, generalizations, specificities, strict=True)
    ]


def _mean_and_standard_error(test_cases: Ints, errors: Floats) -> tuple[float | None, float | None]:
    """Return the mean of (n,) errors over the (n,) test cases, and its standard error, or None where undefined.

    A case counts once, however often it was tested. Errors that are NaN are ignored.
    """
    is_measured = ~np.isnan(errors)
    _, case_indices = np.unique(test_cases[is_measured], return_inverse=True)
    case_means = np.bincount(case_indices, errors[is_measured]) / np.bincount(case_indices)
    if len(case_means) == 0:
        return None, None
    if len(case_means) == 1:
        return _round(case_means[0]), None
    return _round(case_means.mean()), _round(case_means.std(ddof=1) / np.sqrt(len(case_means)))


def _round(value: float | np.floating[Any]) -> float:
    return float(f"{value:.{SIGNIFICANT_DIGITS}g}")
