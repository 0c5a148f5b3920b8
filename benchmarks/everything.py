"""The time and memory of each feature through the command line, Python and Slicer's logic. Needs Linux.

    python benchmarks/everything.py [--slicer] [--peers PYTHON] [WORD...]

With words, only the jobs whose titles hold one of them are run. jobs.py lists the jobs, on small and large inputs.
Each cell of the table is measured in a process of its own, and shows seconds and, in brackets, the peak GB. A command's
time includes starting Python. The other interfaces' times leave out the imports.
"""

import sys
import time
from argparse import SUPPRESS, ArgumentParser
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from common import measured_command
from job_inputs import INPUT_WRITERS
from jobs import JOBS, Job, job_that_writes, python_call, slicer_call

INTERFACES = {"Python": python_call, "Slicer": slicer_call}
SECONDS_FILE = Path("seconds")  # where a child process leaves its time, in the working folder


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--slicer", action="store_true", help="add a column for Slicer's logic")
    parser.add_argument("--peers", metavar="PYTHON", help="an interpreter whose SimpleITK has elastix")
    parser.add_argument("--one", nargs=2, help=SUPPRESS)  # for child processes: an interface, and a job's index
    options = parser.parse_args()
    if options.one:
        interface, job_index = options.one
        time_call(interface, JOBS[int(job_index)])
    else:
        with TemporaryDirectory() as folder, chdir(folder):
            print_table(options.words, ["Python", "Slicer"] if options.slicer else ["Python"], options.peers)


def print_table(words: list[str], interfaces: list[str], peer_python: str | None) -> None:
    titles = ["job", "command", *interfaces]
    if peer_python:
        titles.append("the peer's time over the command's")
    print("|", " | ".join(titles), "|")
    print("|" + "---|" * len(titles))
    for job in JOBS:
        if words and not any(word in str(job) for word in words):
            continue
        prepare_inputs(job)
        seconds, gigabytes = measured_command(job.command())
        cells = [str(job), f"{seconds:.2f} ({gigabytes:.1f})"]
        cells += [interface_cell(interface, job) for interface in interfaces]
        if peer_python:
            cells.append(call_in_child_process(peer_cell, peer_python, job, seconds))
        print("|", " | ".join(cells), "|", flush=True)


def call_in_child_process(function: Callable[..., Any], *arguments: object) -> Any:
    """Return the function's result. This process must stay small, as Linux counts its size in each child's peak."""
    with ProcessPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()


def prepare_inputs(job: Job) -> None:
    """Make those of the job's inputs that are not among the data, and do not exist yet."""
    for name in [*job.inputs, *job.options.values()]:
        if not isinstance(name, str) or Path(name).exists():
            continue
        if name in INPUT_WRITERS:
            call_in_child_process(INPUT_WRITERS[name], Path(name))
        elif name in job.inputs:
            earlier_job = job_that_writes(name)
            prepare_inputs(earlier_job)
            measured_command(earlier_job.command())


def interface_cell(interface: str, job: Job) -> str:
    """Return the table's cell for one interface. It is empty if the interface does not have the job."""
    _, gigabytes = measured_command([sys.executable, __file__, "--one", interface, JOBS.index(job)])
    seconds = SECONDS_FILE.read_text()
    return f"{seconds} ({gigabytes:.1f})" if seconds else ""


def time_call(interface: str, job: Job) -> None:
    call = INTERFACES[interface](job)
    if call is None:
        SECONDS_FILE.write_text("")
        return
    start = time.perf_counter()
    call()
    SECONDS_FILE.write_text(f"{time.perf_counter() - start:.2f}")


def peer_cell(python: str, job: Job, command_seconds: float) -> str:
    """Return each peer's time over that of ShapeMC's command.

    For a build, a peer's time is that for registering the atlas to the first case, times the number of cases. In
    brackets is the mean distance that this leaves between the landmarks and the case's surface.
    """
    import SimpleITK as sitk

    from peers import register
    from shapemc import propagate, read_mesh, segment_lungs
    from shapemc.geometry.closest_points import signed_distances
    from shapemc.imaging.surfaces import equivalent_radius
    from soft_masks import soft_mask

    if job.verb == "motion register":
        inhale, exhale = map(sitk.ReadImage, job.inputs)
        seconds = register(python, "elastix", inhale, exhale, segment_lungs(inhale) > 0).seconds
        return f"elastix {seconds / command_seconds:.1f}×"
    if job.verb != "build" or not Path(job.out, "atlas.vtp").exists():
        return ""

    shape_paths = sorted(Path(job.out).glob("shapes/*.vtp"))
    atlas = read_mesh(Path(job.out, "atlas.vtp"))
    first_case = read_mesh(shape_paths[0])
    voxel_size = float(np.clip(equivalent_radius(atlas.volume) / 30, 1, 2))  # 2 mm for lungs, 1 mm for small organs
    cells = []
    for method in ("elastix", "demons"):
        field, seconds, _ = register(python, method, soft_mask(atlas, voxel_size), soft_mask(first_case, voxel_size))
        error = np.abs(signed_distances(first_case, propagate(atlas, field))).mean()
        cells.append(f"{method} {len(shape_paths) * seconds / command_seconds:.1f}× ({error:.2f} mm)")
    return ", ".join(cells)


if __name__ == "__main__":
    main()
