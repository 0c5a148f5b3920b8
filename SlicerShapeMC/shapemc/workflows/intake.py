"""Reading and checking all cases, before any long work."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from shapemc.errors import InputError
from shapemc.geometry.alignment import Affine
from shapemc.imaging.registration.pose import find_turn, is_mirrored, is_turned
from shapemc.workflows.cases import Case, Sketch, open_case
from shapemc.workflows.consistency import inconsistent, most_common, size_of
from shapemc.workflows.reading import PointSet, Reading
from shapemc.workflows.runner import Runner
from shapemc.workflows.sources import Source
from shapemc.workflows.store import Store, key_of

_MIRRORED = "It is a mirror image of the others, like a left lung among right ones. Leave it out, or use `mirror`."


@dataclass(frozen=True, eq=False)
class Intake:
    """The usable cases, in the order given.

    Attributes:
        sketches: for cases that are surfaces; otherwise empty.
        point_sets: for cases that are points in correspondence; otherwise empty.
        typical: the surface case that is most like the others.
        turns: what lays the typical case the same way up as each surface case.
        skipped: the name of each case that was left out, and why.
    """

    sketches: dict[Case, Sketch]
    point_sets: dict[Case, PointSet]
    typical: Case | None
    turns: dict[Case, Affine]
    skipped: dict[str, str]

    @property
    def cases(self) -> list[Case]:
        return [*self.sketches, *self.point_sets]


def take_in(
    sources: Sequence[Source], reading: Reading, store: Store, runner: Runner, *, skip_bad: bool, mirror: bool
) -> Intake:
    """Read every case. Unless `skip_bad`, any fault raises one InputError that names them all."""
    opened = dict(zip(sources, runner.map("Reading", partial(open_case, reading, store), sources), strict=True))
    faults = {source: str(result) for source, result in opened.items() if isinstance(result, InputError)}
    summaries = dict(result for result in opened.values() if not isinstance(result, InputError))
    odd = inconsistent(summaries)
    sketches = {case: s for case, s in summaries.items() if isinstance(s, Sketch) and case not in odd}
    typical, turns = _orient(sketches, runner) if sketches else (None, {})
    if not mirror:
        odd |= {case: _MIRRORED for case, turn in turns.items() if is_mirrored(turn)}
    faults |= {case.source: f"{case.source}: {fault}" for case, fault in odd.items()}

    causes = [faults[source] for source in sources if source in faults]
    check_usable(causes, len(sources), skip_bad=skip_bad)
    return Intake(
        {case: sketch for case, sketch in sketches.items() if case not in odd},
        {case: s for case, s in summaries.items() if isinstance(s, PointSet) and case not in odd},
        typical,
        turns,
        {source.name: faults[source].removeprefix(f"{source}: ") for source in sources if source in faults},
    )


def check_usable(causes: Sequence[str], count: int, *, skip_bad: bool) -> None:
    """Stop with every cause, unless the bad ones among `count` cases may be skipped and two are left.

    Each of the `causes` begins with its case. One that many share is said once.
    """
    culprits = defaultdict(list)
    for name, _, cause in (message.partition(": ") for message in causes):
        culprits[cause].append(name)
    listed = "".join(f"\n  {', '.join(names)}{cause and ': '}{cause}" for cause, names in culprits.items())
    left = count - len(causes)
    if causes and not skip_bad:
        remedy = " (`skip_bad` goes on without them)" * (left >= 2)
        raise InputError(f"{len(causes)} of {count} cases cannot be used{remedy}:{listed}")
    if left < 2:
        raise InputError(f"A model needs at least two cases, but got {left} that can be used. Add more.{listed}")


def by_size(sketches: Mapping[Case, Sketch]) -> list[Case]:
    """An order that does not depend on names, formats or poses."""
    return sorted(sketches, key=lambda case: (sketches[case].volume, case.key))


def _orient(sketches: Mapping[Case, Sketch], runner: Runner) -> tuple[Case, dict[Case, Affine]]:
    """The typical case, chosen again if it proves to be the one that is mirrored or turned."""
    candidates = by_size(sketches)
    for _ in range(2):
        typical = _most_typical(candidates, sketches)
        turns = _turns(typical, sketches, runner)
        mirrored = [case for case in candidates if is_mirrored(turns[case])]
        turned = [case for case in candidates if is_turned(turns[case])]
        candidates = next((group for group in (mirrored, turned) if 2 * len(group) > len(sketches)), [])
        if not candidates:
            break
    return typical, turns


def _turns(typical: Case, sketches: Mapping[Case, Sketch], runner: Runner) -> dict[Case, Affine]:
    def find() -> tuple[Affine, ...]:
        samples = [sketch.samples for sketch in sketches.values()]
        return tuple(runner.map("Checking", partial(find_turn, sketches[typical].samples), samples))

    kept = typical.store.remember("turns", key_of(typical.key, [case.key for case in sketches]), find)
    return dict(zip(sketches, kept, strict=True))


def _most_typical(cases: list[Case], sketches: Mapping[Case, Sketch]) -> Case:
    """Among whole cases of the usual topology, the one nearest to the median in size and compactness."""
    pieces = most_common([sketches[case].pieces for case in cases])
    handles = np.quantile([sketches[case].handles for case in cases], 0.5, axis=0, method="lower")
    traits = np.log([[size_of(sketches[case]), np.cbrt(sketches[case].volume)] for case in cases])
    strangeness = np.abs(traits - np.median(traits, axis=0)).sum(axis=1).round(6)

    def unfitness(index: int) -> tuple[bool, float, float, float]:
        sketch = sketches[cases[index]]
        cut = round(sketch.cut_share / 0.02)
        return sketch.pieces != pieces, cut, np.abs(sketch.handles - handles).sum(), strangeness[index]

    return cases[min(range(len(cases)), key=unfitness)]
