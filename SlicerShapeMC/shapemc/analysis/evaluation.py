"""One trial learns from some cases and is scored on others. Many trials make an evaluation's rows."""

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

# What an evaluation found. docs/evaluate.md defines the measures; for each of them, less is better.


@dataclass(frozen=True)
class Score:
    """One method, trained on `cases` cases. Each `_se` is a standard error over the test cases, if there were two."""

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
    """A point of the generalization-against-specificity curve: the model with its deviations times `scale`."""

    method: str
    cases: int
    scale: float
    generalization: float
    specificity: float


@dataclass(frozen=True)
class Evaluation:
    """The rows of `evaluation.csv` and of `tradeoff.csv`, from `draws` splits of `cases` cases.

    `unit` is "mm", or empty where the data's unit is not known. `notes` name the inputs that were left out.

    Example:
        >>> evaluation.score("local", 10).completion
    """

    scores: tuple[Score, ...]
    tradeoff: tuple[TradeOff, ...]
    cases: int
    draws: int
    unit: str
    notes: tuple[str, ...] = ()

    @property
    def methods(self) -> list[str]:
        return list(dict.fromkeys(score.method for score in self.scores))

    @property
    def sizes(self) -> list[int]:
        return sorted({score.cases for score in self.scores})

    def score(self, method: str, cases: int) -> Score:
        return {(score.method, score.cases): score for score in self.scores}[method, cases]


def unit_of(domain: Domain, dims: int) -> str:
    """Shapes in space and breaths are in millimetres. Contours may be in pixels, and other fields in anything."""
    return "mm" if domain.hull is not None or (dims == 3 and domain.holds_coordinates(dims)) else ""


# Which cases train a model, and which test it.


FOLDS = 5
MOST_TESTED = 30
_LADDER = (2, 3, 5, 10, 20, 40, 80, 160)


@dataclass(frozen=True, eq=False)
class Draw:
    """The cases in a random order. Training takes from the front and testing from the back, so they never meet."""

    number: int
    order: Ints

    def training(self, size: int) -> Ints:
        return self.order[:size]

    def test(self, size: int) -> Ints:
        return self.order[size:][-MOST_TESTED:]


def random_draws(cases: Ints, count: int, seed: int) -> Iterator[Draw]:
    """Draws in rounds of `FOLDS` turns of one shuffle, so that a round brings every fifth of the cases to the back."""
    rng, folds = np.random.default_rng(seed), min(FOLDS, len(cases))
    for number in range(count):
        if number % folds == 0:
            shuffled = rng.permutation(cases)
        yield Draw(number, np.roll(shuffled, number % folds * len(cases) // folds))


def default_sizes(cases: int) -> list[int]:
    """Training sizes that about double, up to the four fifths of the cases that leave a whole fold to test."""
    largest = min(cases - math.ceil(cases / FOLDS), _LADDER[-1])
    least = 2 if largest < 10 else 3
    return [*(size for size in _LADDER if least <= size < 0.85 * largest), largest]


# One trial learns from some cases and is scored on others. Many trials make an evaluation's rows.


SCALES = np.array([0, 0.05, 0.1, 0.2, 0.35, 0.5, 0.75, 1, 1.5])
PLAUSIBLE = 3.0  # standard deviations


@dataclass(frozen=True, eq=False)
class Outcome:
    """A trial's errors for each of the cases `tested`, and its (2, scales) generalization and specificity."""

    tested: Ints
    completion: Floats
    generalization: Floats
    specificity: float
    compactness: int
    modes: int
    tradeoff: Floats | None


@dataclass(frozen=True, eq=False)
class Trial:
    """`learning` holds the keywords of `learn`."""

    cohort: Cohort
    draw: Draw
    size: int
    learning: Mapping[str, Any]
    with_tradeoff: bool = False

    def train(self) -> tuple[Model, Ints]:
        """The model of the training cases alone, and its points: those for which some of them have a position."""
        rows, domain = self.draw.training(self.size), self.cohort.domain
        shapes, observed = self.cohort.shapes[rows], self.cohort.observed[rows]
        points = np.flatnonzero(~np.isnan(shapes[..., 0]).all(axis=0))
        if len(points) < shapes.shape[1]:
            domain = Domain(
                parts=None if domain.parts is None else domain.parts[points],
                positions=None if domain.positions is None else domain.positions[points],
            )
        names = tuple(self.cohort.names[row] for row in rows)
        return learn(Cohort(names, shapes[:, points], observed[:, points], domain), **self.learning), points

    def run(self) -> Outcome:
        model, points = self.train()
        usable = self.cohort.observed[:, points].sum(axis=1) > (model.align == "similarity")
        order, tested = (rows[usable[rows]] for rows in (self.draw.order, self.draw.test(self.size)))
        if not len(tested):
            raise InputError(f"{self.size} training cases saw none of the points that the rest saw. Use larger sizes.")
        everyone = measures.posed(model, self.cohort.samples[order][:, points])
        cases = everyone[len(everyone) - len(tested) :]
        seed = [self.learning["seed"], self.draw.number]  # every method gets the same random numbers
        rng = np.random.default_rng(seed)
        known = [measures.known_points(case, rng) for case in cases[::-1]][::-1]
        scales = SCALES if self.with_tradeoff else np.ones(1)
        specificity = measures.specificity(model, everyone, scales, np.random.default_rng(seed))
        limits = [np.inf, *(PLAUSIBLE * SCALES if self.with_tradeoff else [])]
        errors = measures.generalization(model, cases, np.array(limits))
        return Outcome(
            tested,
            np.array([measures.completion(model, *pair) for pair in zip(cases, known, strict=True)]),
            errors[0],
            specificity[scales == 1].item(),
            measures.compactness(model),
            model.rank,
            np.stack([errors[1:].mean(axis=1), specificity]) if self.with_tradeoff else None,
        )


def score_of(method: str, size: int, outcomes: Sequence[Outcome]) -> Score:
    tested = np.concatenate([outcome.tested for outcome in outcomes])
    completion = _over_cases(tested, np.concatenate([outcome.completion for outcome in outcomes]))
    generalization = _over_cases(tested, np.concatenate([outcome.generalization for outcome in outcomes]))
    rest = np.mean([(outcome.specificity, outcome.compactness, outcome.modes) for outcome in outcomes], axis=0)
    return Score(method, size, *completion, *generalization, *map(_rounded, rest))


def tradeoff_of(method: str, size: int, outcomes: Sequence[Outcome]) -> list[TradeOff]:
    curve = np.mean([outcome.tradeoff for outcome in outcomes if outcome.tradeoff is not None], axis=0)
    return [TradeOff(method, size, *map(_rounded, row)) for row in zip(SCALES, *curve, strict=True)]


def _over_cases(tested: Ints, errors: Floats) -> tuple[Any, Any]:
    """The mean and its standard error. A case counts once, however often it was tested."""
    measured = ~np.isnan(errors)
    cases = np.unique(tested[measured], return_inverse=True)[1]
    means = np.bincount(cases, errors[measured]) / np.bincount(cases)
    return (
        _rounded(means.mean()) if len(means) else None,
        _rounded(means.std(ddof=1) / np.sqrt(len(means))) if len(means) > 1 else None,
    )


def _rounded(value: float) -> float:
    return float(f"{value:.5g}")
