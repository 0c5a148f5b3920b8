"""What an evaluation found. docs/evaluate.md defines the measures; for each of them, less is better."""

from dataclasses import dataclass

from shapemc.models.domain import Domain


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
