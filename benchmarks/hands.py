"""The kernel density paper's Figs. 4 to 7 on two sets of hands, as numbers and as docs/images/hands.png.

Each hand is left out in turn. As in the paper, the others are enlarged by interpolation and warping.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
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

MODES = 8
TRIALS = 3  # for each hand
CREDIT = "Hands: Stegmann and Gomez, DTU 2002 (above); University of Basel, statismo (below)"
Figure = tuple[Floats, Ints, dict[str, Floats]]  # the input, its marked points, and each method's result


def hand_sets() -> dict[str, Floats]:
    """(N, points, 2) aligned outlines, at a radius of 100."""
    stegmann = np.loadtxt(DATA / "hands_stegmann/shapes.txt").T.reshape(40, 2, 56).swapaxes(1, 2)
    files = [pv.read(DATA / f"hands_statismo/hand-{i}.vtk") for i in range(17)]
    starts, ends = files[0].lines.reshape(-1, 3)[:, 1:].T  # the points are stored row by row, not along the outline
    links = coo_array((np.ones(len(starts)), (starts, ends)), shape=(files[0].n_points,) * 2)
    order = depth_first_order(links, np.bincount(np.r_[starts, ends]).argmin(), directed=False)[0]
    statismo = np.array([file.points[order[::20], :2] for file in files], float)
    aligned = {"stegmann": procrustes(stegmann, "similarity"), "statismo": procrustes(statismo, "similarity")}
    return {name: 100 * hands / np.sqrt(hands.mean(axis=0).var(axis=0).sum()) for name, hands in aligned.items()}


def models(hands: Floats) -> dict[str, shapemc.Model]:
    paper = shapemc.learn(augment_shapes(hands, 400), method="pca", rank=MODES, align="none")
    default = shapemc.learn(hands, align="none")
    return {
        "PCA": replace(paper, density=None),
        "PCA+KD": shapemc.with_density(paper, samples="cases", width="paper"),
        "local": replace(default, density=None),
        "local+KD": shapemc.with_density(default),
        "default": default,
    }


def crosses(outline: Floats) -> bool:
    """Whether an open polyline cuts itself."""
    start, along = outline[:-1], np.diff(outline, axis=0)
    sides = (end[None] - start[:, None] for end in (outline[:-1], outline[1:]))
    first, second = (along[:, None, 0] * side[..., 1] - along[:, None, 1] * side[..., 0] for side in sides)
    straddles = np.triu(first * second < 0, 2) & (first * second < 0).T
    return bool(straddles.any())


def figures(made: dict[str, shapemc.Model], hand: Floats, rng: np.random.Generator) -> Iterator[tuple[str, Figure]]:
    count = len(hand)
    spikes, run = rng.choice(count, 4, replace=False), rng.integers(count - 10) + np.arange(10)
    for name, rows, sizes in (("4: spikes", spikes, [[120], [40], [40], [40]]), ("5: ten points", run, [[70]])):
        angles, faulty = rng.uniform(0, 2 * np.pi, len(sizes)), hand.copy()
        faulty[rows] += sizes * np.c_[np.cos(angles), np.sin(angles)]
        results = {"PCA": made["PCA"].project(faulty), "PCA+KD": shapemc.ascend(made["PCA+KD"], faulty)[-1]}
        results |= {f"{key}, 3 steps": shapemc.ascend(made[key], faulty, steps=3)[-1] for key in ("PCA", "PCA+KD")}
        results |= {f"correct, {key}": shapemc.correct(made[key], faulty).mesh.points for key in ("local", "local+KD")}
        yield name, (faulty, rows, results)
    # A point that varies much, such as a fingertip, is dragged to where this hand has it, from the mean hand.
    tips = np.argsort(-made["PCA"].variability())[: count // 4]
    for name, rows in (("7A: one point", rng.choice(tips, 1)), ("7B: two points", rng.choice(tips, 2, replace=False))):
        start = made["PCA"].mean
        editors = {"PCA": shapemc.Editor(made["PCA"], start, paper=True, steps=0)}
        editors["PCA+KD"] = shapemc.Editor(made["PCA+KD"], start, paper=True)
        editors |= {f"edit, {key}": shapemc.Editor(made[key], start, reach=np.inf) for key in ("local", "local+KD")}
        yield name, (start, rows, {key: editor.move(rows, hand[rows]).points for key, editor in editors.items()})


def draw(panels: Any, shown: dict[str, tuple[Floats, Figure]], model: shapemc.Model) -> None:
    spiked = shown["4: spikes"][1][0]
    shown["6: implausible"] = (
        shown["4: spikes"][0],
        (spiked, np.argsort(-shapemc.implausibility(model, spiked))[:8], {}),
    )
    for panel, (name, (hand, (given, rows, results))) in zip(panels, sorted(shown.items()), strict=True):
        panel.plot(*given.T, "k--", linewidth=0.7, label="input")
        for key, colour in (("PCA", "tab:blue"), ("PCA+KD", "red")):
            panel.plot(*results.get(key, given[:0]).T, color=colour, linewidth=1, label=key)
        panel.plot(*(hand if name[0] == "7" else given)[rows].T, "o", color="tab:green", markersize=3)
        panel.set(title=f"Fig. {name}", aspect="equal")
        panel.axis("off")


def main() -> None:
    figure, panels = plt.subplots(2, 5, figsize=(11, 5), layout="constrained")
    for (name, hands), row in zip(hand_sets().items(), panels, strict=True):
        table, found, likelihood, chosen = defaultdict(list), defaultdict(list), [], []
        rng, shown = np.random.default_rng(0), {}
        for number, hand in enumerate(hands):
            made = models(np.delete(hands, number, axis=0))
            place = made["local"].coefficients(hand)
            likelihood.append(made["local+KD"].prior.log(place) - made["local"].prior.log(place))
            chosen.append(made["default"].density is not None)
            for task, (given, rows, results) in (pair for _ in range(TRIALS) for pair in figures(made, hand, rng)):
                for method, result in results.items():
                    table[task, method].append([lengths(result - hand).mean(), crosses(result)])
                # The picture shows the first trial, or else the first in which PCA cuts itself.
                if task not in shown or crosses(results["PCA"]) > crosses(shown[task][1][2]["PCA"]):
                    shown[task] = hand, (given, rows, results)
                for residual in (False, True) if task[0] in "45" else ():
                    worst = np.argsort(-shapemc.implausibility(made["PCA+KD"], given, residual=residual))[:8]
                    found[task, residual].append(np.isin(worst, rows).sum() / min(8, len(rows)))
        print(f"\n{name}: the density adds {np.mean(likelihood):.2f} nats a hand; default in {np.mean(chosen):.0%}")
        print(f"{np.mean([crosses(hand) for hand in hands]):.0%} of the true outlines cut themselves")
        print("| figure | method | error, % of radius | self-intersecting |")
        for key, values in table.items():
            print("| {} | {} | {:.1f} | {:.0%} |".format(*key, *np.mean(values, axis=0)))
        for (task, residual), shares in found.items():
            print(f"| 6, on {task} | Eq. 1{' and residual' * residual} | {np.mean(shares):.0%} found |")
        others = (hands != shown["4: spikes"][0]).any(axis=(1, 2))
        draw(row, shown, models(hands[others])["PCA+KD"])
    figure.legend(*panels[0, 0].get_legend_handles_labels(), fontsize=8, loc="outside upper center", ncols=3)
    figure.supxlabel(CREDIT, size=8)
    figure.savefig(Path(__file__).parents[1] / "docs/images/hands.png", dpi=80)


if __name__ == "__main__":
    main()
