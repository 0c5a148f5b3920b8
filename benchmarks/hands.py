"""Figs. 4 to 7 of Lewis et al., "Shape priors by kernel density modeling of PCA residual structure", on hands.

Usage: python benchmarks/hands.py

It prints the tables of docs/benchmarks.md and writes docs/images/hands.png. Each hand is left out in turn. As in the
paper, the PCA model is learned from the other hands after they are augmented by interpolation and warping.
"KD" marks a model with a kernel density.
"""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pyvista as pv
from scipy.sparse import coo_array
from scipy.sparse.csgraph import depth_first_order

import shapemc
from common import DATA
from shapemc.arrays import Floats, Ints, lengths
from shapemc.geometry.affine import procrustes
from shapemc.models.density_learning import augment_shapes

CREDIT = "Hands: Stegmann and Gomez, DTU 2002 (above); University of Basel, statismo (below)"
IMAGE = Path(__file__).parents[1] / "docs/images/hands.png"

# The protocol that docs/benchmarks.md describes. Lengths are in percent of the hand's radius.
RADIUS = 100
STATISMO_POINT_STRIDE = 20
PCA_MODES = 8
AUGMENTED_SHAPES = 400
TRIALS_PER_HAND = 3
SPIKE_LENGTHS = np.array([120, 40, 40, 40])
DISPLACED_POINTS = 10
DISPLACEMENT = 70
MARKED_POINTS = 8  # Fig. 6 marks this many of the most implausible points.

SPIKES = "4: spikes"
TEN_POINTS = "5: ten points"
IMPLAUSIBLE = "6: implausible"
ONE_TARGET = "7A: one point"
TWO_TARGETS = "7B: two points"

Models = dict[str, shapemc.Model]


@dataclass(frozen=True)
class HandTrial:
    """One experiment on one hand.

    Attributes:
        figure: the paper's figure that shows this experiment.
        truth: (points, 2) the left-out hand.
        start: (points, 2) the shape that the methods start from.
        marked: the numbers of the points that were displaced, or that are dragged.
        results: each method's (points, 2) result.
    """

    figure: str
    truth: Floats
    start: Floats
    marked: Ints
    results: dict[str, Floats]


@dataclass
class HandSetResults:
    """Everything that is measured on one set of hands.

    Attributes:
        trials: all experiments on all hands.
        log_likelihood_gains: for each hand, its log density with the kernel density less that without.
        has_default_density: for each hand, whether `learn` kept a density for the other hands.
        detected_fractions: the fraction of the displaced points that each trial detects, by figure and criterion.
    """

    trials: list[HandTrial] = field(default_factory=list)
    log_likelihood_gains: list[Floats] = field(default_factory=list)
    has_default_density: list[bool] = field(default_factory=list)
    detected_fractions: dict[tuple[str, str], list[float]] = field(default_factory=lambda: defaultdict(list))


def main() -> None:
    figure, panels = plt.subplots(2, 5, figsize=(11, 5), layout="constrained")
    hand_sets = {"stegmann": read_stegmann_hands(), "statismo": read_statismo_hands()}
    for (name, outlines), row_of_panels in zip(hand_sets.items(), panels, strict=True):
        hands = normalize(outlines)
        results = leave_each_hand_out(hands)
        print_results(name, hands, results)
        draw_examples(row_of_panels, hands, results.trials)
    figure.legend(*panels[0, 0].get_legend_handles_labels(), fontsize=8, loc="outside upper center", ncols=3)
    figure.supxlabel(CREDIT, size=8)
    figure.savefig(IMAGE, dpi=80)


def read_stegmann_hands() -> Floats:
    """Return (40, 56, 2) outlines. Each column of the file holds the x and then the y coordinates of one hand."""
    return np.loadtxt(DATA / "hands_stegmann/shapes.txt").T.reshape(40, 2, 56).swapaxes(1, 2)


def read_statismo_hands() -> Floats:
    """Return (17, points, 2) outlines. The files store the points row by row, so they are sorted along the outline."""
    files = [pv.read(DATA / f"hands_statismo/hand-{number}.vtk") for number in range(17)]
    point_count = files[0].n_points
    starts, ends = files[0].lines.reshape(-1, 3)[:, 1:].T
    links = coo_array((np.ones(len(starts)), (starts, ends)), shape=(point_count, point_count))
    end_of_outline = np.bincount(np.r_[starts, ends]).argmin()
    order, _ = depth_first_order(links, end_of_outline, directed=False)
    return np.array([file.points[order[::STATISMO_POINT_STRIDE], :2] for file in files], float)


def normalize(outlines: Floats) -> Floats:
    """Return (N, points, 2) outlines aligned to each other, and scaled so that their mean has the radius `RADIUS`."""
    aligned = procrustes(outlines, "similarity")
    return RADIUS * aligned / np.sqrt(aligned.mean(axis=0).var(axis=0).sum())


def leave_each_hand_out(hands: Floats) -> HandSetResults:
    """Run all experiments on each of the (N, points, 2) hands, with models of the other hands."""
    rng = np.random.default_rng(0)
    results = HandSetResults()
    for number, hand in enumerate(hands):
        models = learn_models(np.delete(hands, number, axis=0))
        coefficients = models["local"].coefficients(hand)
        gain = models["local+KD"].prior.log(coefficients) - models["local"].prior.log(coefficients)
        results.log_likelihood_gains.append(gain)
        results.has_default_density.append(models["default"].density is not None)
        for _ in range(TRIALS_PER_HAND):
            corrections = correction_trials(models, hand, rng)
            results.trials += corrections + editing_trials(models, hand, rng)
            for trial in corrections:
                for criterion, residual in (("Eq. 1", False), ("Eq. 1 and residual", True)):
                    detected = most_implausible_points(models["PCA+KD"], trial.start, residual)
                    fraction = np.isin(detected, trial.marked).sum() / min(MARKED_POINTS, len(trial.marked))
                    results.detected_fractions[trial.figure, criterion].append(fraction)
    return results


def learn_models(hands: Floats) -> Models:
    """Return the paper's PCA model and the default model, each with and without a kernel density."""
    pca = shapemc.learn(augment_shapes(hands, AUGMENTED_SHAPES), method="pca", rank=PCA_MODES, align="none")
    default = shapemc.learn(hands, align="none")
    return {
        "PCA": replace(pca, density=None),
        "PCA+KD": shapemc.with_density(pca, samples="cases", width="paper"),
        "local": replace(default, density=None),
        "local+KD": shapemc.with_density(default),
        "default": default,
    }


def correction_trials(models: Models, hand: Floats, rng: np.random.Generator) -> list[HandTrial]:
    """Figs. 4 and 5: displace four separate points, or ten consecutive points together, and correct the hand."""
    spikes = rng.choice(len(hand), len(SPIKE_LENGTHS), replace=False)
    consecutive = rng.integers(len(hand) - DISPLACED_POINTS) + np.arange(DISPLACED_POINTS)
    faults = [(SPIKES, spikes, SPIKE_LENGTHS), (TEN_POINTS, consecutive, np.array([DISPLACEMENT]))]
    trials = []
    for figure, points, distances in faults:
        angles = rng.uniform(0, 2 * np.pi, len(distances))
        faulty = hand.copy()
        faulty[points] += distances[:, None] * np.c_[np.cos(angles), np.sin(angles)]
        results = {"PCA": models["PCA"].project(faulty), "PCA+KD": shapemc.ascend(models["PCA+KD"], faulty)[-1]}
        for name in ("PCA", "PCA+KD"):
            results[f"{name}, 3 steps"] = shapemc.ascend(models[name], faulty, steps=3)[-1]
        for name in ("local", "local+KD"):
            results[f"correct, {name}"] = shapemc.correct(models[name], faulty).mesh.points
        trials.append(HandTrial(figure, truth=hand, start=faulty, marked=points, results=results))
    return trials


def editing_trials(models: Models, hand: Floats, rng: np.random.Generator) -> list[HandTrial]:
    """Fig. 7: drag one or two points of the mean hand to where the left-out hand has them.

    The points come from the quarter that varies most, such as the fingertips.
    """
    variable_points = np.argsort(-models["PCA"].variability())[: len(hand) // 4]
    one_point = rng.choice(variable_points, 1)
    two_points = rng.choice(variable_points, 2, replace=False)
    start = models["PCA"].mean
    trials = []
    for figure, points in ((ONE_TARGET, one_point), (TWO_TARGETS, two_points)):
        editors = {
            "PCA": shapemc.Editor(models["PCA"], start, paper=True, steps=0),
            "PCA+KD": shapemc.Editor(models["PCA+KD"], start, paper=True),
            "edit, local": shapemc.Editor(models["local"], start, reach=np.inf),
            "edit, local+KD": shapemc.Editor(models["local+KD"], start, reach=np.inf),
        }
        results = {name: editor.move(points, hand[points]).points for name, editor in editors.items()}
        trials.append(HandTrial(figure, truth=hand, start=start, marked=points, results=results))
    return trials


def most_implausible_points(model: shapemc.Model, shape: Floats, residual: bool) -> Ints:
    return np.argsort(-shapemc.implausibility(model, shape, residual=residual))[:MARKED_POINTS]


def intersects_itself(outline: Floats) -> bool:
    """Return whether two segments of an open (points, 2) polyline cross."""
    starts = outline[:-1]
    directions = np.diff(outline, axis=0)

    def sides(points: Floats) -> Floats:
        """Return the (segments, n) cross products, whose signs say on which side of each segment the points are."""
        offsets = points[None] - starts[:, None]
        return directions[:, None, 0] * offsets[..., 1] - directions[:, None, 1] * offsets[..., 0]

    # Two segments cross if each has its ends on different sides of the other. Neighbouring segments are skipped.
    separates_ends = sides(outline[:-1]) * sides(outline[1:]) < 0
    return bool((np.triu(separates_ends, 2) & separates_ends.T).any())


def print_results(name: str, hands: Floats, results: HandSetResults) -> None:
    gain = np.mean(results.log_likelihood_gains)
    print(f"\n{name}: the density adds {gain:.2f} nats a hand; default in {np.mean(results.has_default_density):.0%}")
    print(f"{np.mean([intersects_itself(hand) for hand in hands]):.0%} of the true outlines intersect themselves")

    measurements = defaultdict(list)
    for trial in results.trials:
        for method, shape in trial.results.items():
            measurements[trial.figure, method].append([lengths(shape - trial.truth).mean(), intersects_itself(shape)])
    print("| figure | method | error, % of radius | self-intersecting |")
    for (figure, method), values in measurements.items():
        error, intersecting = np.mean(values, axis=0)
        print(f"| {figure} | {method} | {error:.1f} | {intersecting:.0%} |")
    for (figure, criterion), fractions in results.detected_fractions.items():
        print(f"| 6, on {figure} | {criterion} | {np.mean(fractions):.0%} found |")


def draw_examples(panels: Any, hands: Floats, trials: list[HandTrial]) -> None:
    """Draw one trial of each figure: the first in which the result of PCA intersects itself, or else the first."""
    examples = {}
    for figure in (SPIKES, TEN_POINTS, ONE_TARGET, TWO_TARGETS):
        candidates = [trial for trial in trials if trial.figure == figure]
        examples[figure] = next(
            (trial for trial in candidates if intersects_itself(trial.results["PCA"])), candidates[0]
        )

    spiked = examples[SPIKES]
    other_hands = hands[(hands != spiked.truth).any(axis=(1, 2))]
    implausible = most_implausible_points(learn_models(other_hands)["PCA+KD"], spiked.start, residual=True)
    examples[IMPLAUSIBLE] = replace(spiked, figure=IMPLAUSIBLE, marked=implausible, results={})

    for panel, (figure, trial) in zip(panels, sorted(examples.items()), strict=True):
        panel.plot(*trial.start.T, "k--", linewidth=0.7, label="input")
        for method, colour in (("PCA", "tab:blue"), ("PCA+KD", "red")):
            if method in trial.results:
                panel.plot(*trial.results[method].T, color=colour, linewidth=1, label=method)
        marked_shape = trial.truth if figure in (ONE_TARGET, TWO_TARGETS) else trial.start
        panel.plot(*marked_shape[trial.marked].T, "o", color="tab:green", markersize=3)
        panel.set(title=f"Fig. {figure}", aspect="equal")
        panel.axis("off")


if __name__ == "__main__":
    main()
