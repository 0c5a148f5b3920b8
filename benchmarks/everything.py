"""Each feature through the command line, Python and Slicer's logic, on small and large inputs. Needs Linux.

    python benchmarks/everything.py [--peers PYTHON] [WORD...]     only the jobs that hold one of the words

Each cell runs in a process of its own. A command's time includes starting Python; the others' leaves out the imports.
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
from jobs import BREATHS, HIPPOCAMPI, JOBS, Job, in_python, in_slicer

INTERFACES = {"Python": in_python, "Slicer": in_slicer}


def apart(work: Callable[..., Any], *arguments: object) -> Any:
    """Call it in another process. This one must stay small, as Linux counts its size towards each child's peak."""
    with ProcessPoolExecutor(1) as pool:
        return pool.submit(work, *arguments).result()


def prepare(job: Job) -> None:
    """Make the inputs that are not among the data."""
    for given in job.inputs:
        if Path(given).exists():
            continue
        if given == "breaths.csv":
            rows = (f"{number},{inhale},{exhale}\n" for number, (inhale, exhale) in enumerate(BREATHS))
            Path(given).write_text("case,inhale,exhale\n" + "".join(rows))
        elif given == "rescaled":
            apart(write_rescaled, Path(given), 360)
        else:
            earlier = next(other for other in JOBS if other.out == given)
            prepare(earlier)
            measured_command(earlier.command())


def write_rescaled(folder: Path, count: int) -> None:
    """Hippocampi with other voxel sizes, so that none is refused as a copy."""
    import SimpleITK as sitk

    folder.mkdir()
    for number, sizes in enumerate(np.random.default_rng(0).uniform(0.94, 1.06, (count, 3))):
        image = sitk.ReadImage(HIPPOCAMPI[number % len(HIPPOCAMPI)])
        image.SetSpacing(sizes * image.GetSpacing())
        sitk.WriteImage(image, folder / f"{number}.nii.gz")


def call_cell(interface: str, job: Job) -> str:
    gigabytes = measured_command([sys.executable, __file__, "--one", interface, JOBS.index(job)])[1]
    seconds = Path("seconds").read_text()
    return seconds and f"{seconds} ({gigabytes:.1f})"


def time_call(interface: str, job: Job) -> None:
    call, start = INTERFACES[interface](job), time.perf_counter()
    if call:
        call()
    Path("seconds").write_text(f"{time.perf_counter() - start:.2f}" if call else "")


def peer_cell(python: str, job: Job, seconds: float) -> str:
    """Each peer's time over ours. For a cohort, its time to lay the atlas on the first case, times the cases.

    In brackets is how far that leaves the landmarks from the surface, on average.
    """
    import SimpleITK as sitk

    from peers import register
    from shapemc import propagate, segment_lungs
    from shapemc.geometry.closest_points import signed_distances
    from shapemc.imaging.surfaces import equivalent_radius
    from shapemc.io.meshes import read_mesh
    from soft_masks import soft_mask

    if job.verb == "motion register":
        inhale, exhale = map(sitk.ReadImage, job.inputs)
        return f"elastix {register(python, 'elastix', inhale, exhale, segment_lungs(inhale) > 0)[1] / seconds:.1f}×"
    if not Path(job.out, "atlas.vtp").exists() or job.verb != "build":
        return ""
    cases, cells = sorted(Path(job.out).glob("shapes/*.vtp")), []
    atlas, case = read_mesh(Path(job.out, "atlas.vtp")), read_mesh(cases[0])
    voxel = float(np.clip(equivalent_radius(atlas.volume) / 30, 1, 2))  # mm
    for method in ("elastix", "demons"):
        field, taken = register(python, method, soft_mask(atlas, voxel), soft_mask(case, voxel))
        error = np.abs(signed_distances(case, propagate(atlas, field))).mean()
        cells.append(f"{method} {len(cases) * taken / seconds:.1f}× ({error:.2f} mm)")
    return ", ".join(cells)


def main(words: list[str], peers: str | None) -> None:
    print("| job | command | Python | Slicer | the peer's time over the command's |\n|---|---|---|---|---|")
    for job in JOBS:
        if not words or any(word in str(job) for word in words):
            prepare(job)
            seconds, gigabytes = measured_command(job.command())
            cells = [f"{seconds:.2f} ({gigabytes:.1f})", *(call_cell(interface, job) for interface in INTERFACES)]
            cells.append(apart(peer_cell, peers, job, seconds) if peers else "")
            print("|", " | ".join([str(job), *cells]), "|", flush=True)


if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--peers", metavar="PYTHON", help="an interpreter whose SimpleITK has elastix")
    parser.add_argument("--one", nargs=2, help=SUPPRESS)
    options = parser.parse_args()
    if options.one:
        time_call(options.one[0], JOBS[int(options.one[1])])
    else:
        with TemporaryDirectory() as scratch, chdir(scratch):
            main(options.words, options.peers)
