"""Which cases train a model, and which test it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from shapemc.arrays import Ints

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
