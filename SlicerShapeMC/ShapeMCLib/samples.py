"""Synthetic cases to try things on."""

from functools import partial

import SimpleITK as sitk

from ShapeMCLib.calls.shapes import sample_scans
from ShapeMCLib.cases import Case, add_cases, cases
from ShapeMCLib.jobs.task import Task
from ShapeMCLib.nodes.scene import add_folder
from ShapeMCLib.nodes.volumes import add_volume


def sampling(count: int) -> Task[list[Case]]:
    """Make synthetic chest CTs and add them as cases. They go on from any that the scene has, so none repeats."""

    def finish(scans: dict[str, sitk.Image]) -> list[Case]:
        folder = add_folder("Synthetic chests", expanded=False)
        return add_cases(add_volume(scan, name, folder, derived=False) for name, scan in scans.items())[0]

    taken = {case.name for case in cases()}
    names = {f"Synthetic chest {seed}": seed for seed in range(1, len(taken) + count + 1)}
    seeds = dict([(name, seed) for name, seed in names.items() if name not in taken][:count])
    return Task("Making synthetic CTs", partial(sample_scans, seeds), finish)
