"""The options that say how cases become a cohort."""

from collections.abc import Iterable
from concurrent.futures import Executor
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from shapemc.errors import InputError
from shapemc.geometry.spaces import Space
from shapemc.progress import Progress, silent
from shapemc.workflows.selection import Labels, StructureNames

POINT_LIMITS = (50, 200_000)


@dataclass(frozen=True, kw_only=True)
class Options:
    """The keywords of `shapemc.correspond`, which `shapemc.build` takes too.

    Attributes:
        structure: "right-lung", "left-lung", "lungs", a segment's name, or a list of these. By default a file's only
            structure, or the right lung.
        labels: the label values that make up the structure, or a list of such lists for several structures.
        points: landmarks on each structure.
        space: "LPS" or "RAS", for meshes and points that do not state theirs.
        in_correspondence: take meshes' points as they are, without registering them.
        template: a mesh to use as the atlas as it is, or a label map to mesh for one.
        fields: deformations from the template to the cases, to use in place of registration: a folder of files
            named after the cases, or a mapping from case names.
        exclude: names or paths of cases to leave out.
        skip_bad: go on without the cases that cannot be used, and list them.
        mirror: reflect cases of the other side, such as left lungs among right ones.
        anonymize: number the cases in the order of their names, and use the numbers for names.
        jobs: cases at a time; by default one for each core, up to four.
        executor: runs the per-case work in place of this process's threads; a string is a Dask scheduler's address.
        progress: told of each step; it may cancel.
    """

    structure: StructureNames = None
    labels: Labels = None
    points: int = 2000
    space: Space | None = None
    in_correspondence: bool = False
    template: Any = None
    fields: Any = None
    exclude: Iterable[str] = ()
    skip_bad: bool = False
    mirror: bool = False
    anonymize: bool = False
    jobs: int | None = None
    executor: Executor | str | None = None
    progress: Progress = silent

    def __post_init__(self) -> None:
        least, most = POINT_LIMITS
        if not isinstance(self.points, Integral) or not least <= self.points <= most:
            raise InputError(f"`points` must be a whole number from {least} to {most:,}, not {self.points!r}.")
        if self.space not in (None, "LPS", "RAS"):
            raise InputError(f'space must be "LPS" or "RAS", not {self.space!r}.')
        if not callable(self.progress):
            raise InputError(f"progress must be a function of (stage, done, total), not {self.progress!r}.")
        if self.fields is not None and self.template is None:
            raise InputError("Fields start from a template. Give the template that they were computed for.")
