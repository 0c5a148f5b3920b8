"""Which structures the user wants."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

from shapemc.errors import InputError
from shapemc.imaging.lung_labels import LEFT_LUNG, RIGHT_LUNG

UNNAMED = "structure"
_LUNGS = {"right lung": RIGHT_LUNG, "left lung": LEFT_LUNG}
StructureNames = str | Sequence[str] | None
Labels = int | Sequence[int] | Sequence[Sequence[int]] | None


@dataclass(frozen=True)
class Selection:
    """The structures' names and, where the user gave them, their labels. With neither, each input decides."""

    names: tuple[str, ...] = ()
    labels: tuple[tuple[int, ...], ...] = ()

    @classmethod
    def of(cls, structure: StructureNames = None, labels: Labels = None) -> "Selection":
        """From "lungs", a name or several, and from one list of labels or one list for each structure."""
        given = [structure] if isinstance(structure, str | Integral) else list(structure or ())
        if not all(isinstance(name, str) for name in given):
            raise InputError(f"`structure` takes names, not {structure!r}. Give numbers as `labels`.")
        spelt = [_LUNGS.get(plain(name), name) for name in given]
        names = tuple(part for name in spelt for part in ((RIGHT_LUNG, LEFT_LUNG) if name == "lungs" else (name,)))
        groups = _label_groups(labels)
        names = names or tuple("label " + "+".join(map(str, group)) for group in groups)
        if groups and len(names) != len(groups):
            raise InputError(f"There are {len(names)} structures but {len(groups)} lists of labels. Give one for each.")
        if len(set(names)) < len(names):
            raise InputError(f"A structure is named twice in {list(names)}. Name each once.")
        return cls(names, groups)

    @property
    def is_lungs(self) -> bool:
        """Whether it names nothing but lungs, which can be found without labels."""
        return not self.labels and set(self.names) <= {RIGHT_LUNG, LEFT_LUNG}


def _label_groups(labels: Any) -> tuple[tuple[int, ...], ...]:
    if labels is None:
        return ()
    listed = list(labels) if np.iterable(labels) else [labels]
    groups = [list(g) if np.iterable(g) else [g] for g in listed] if any(map(np.iterable, listed)) else [listed]
    if not all(group and all(isinstance(label, Integral) and int(label) > 0 for label in group) for group in groups):
        raise InputError(f"labels must be positive whole numbers, such as [4, 5, 6] or [[1], [2]], not {labels!r}.")
    return tuple(tuple(sorted(set(map(int, group)))) for group in groups)


def plain(name: str) -> str:
    """A name without its letter case and punctuation."""
    return re.sub(r"[\W_]+", " ", name.casefold()).strip()
