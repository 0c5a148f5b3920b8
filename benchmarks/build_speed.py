"""The time of whole builds, beside the registrations of greedy and demons and an earlier version. Needs Linux.

    python benchmarks/build_speed.py [--earlier CHECKOUT] [--peer-cases 5] [--repeats 3] [WORD...]

With words, only the cohorts whose titles hold one of them are built. greedy needs `pip install picsl-greedy`.

- A build is the whole command, from the start of Python to the written model and report, in an empty folder. Its time
  is the median of the repeats, in which the versions take turns.
- A peer only registers our atlas to a case, as two blurred masks that are made for it beforehand. Its time is the mean
  of a few cases that are spread over the cohort.
- Every program may use all cores. The processor time shows what the comparison would be on one core.
- The fit is the mean distance between the landmarks' mesh and the case's surface in both directions, by an independent
  scorer. It is measured on the same few cases for all programs. On CTs it includes the parts that a scan cuts off.
"""

import resource
import sys
from argparse import ArgumentParser
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import pyvista

import shapemc
from common import measured_command, scorer
from jobs import LOBES, RIGHT_LUNG_LABELS, Job, job_that_writes
from peers import register
from shapemc.cases.reader import ReadSettings, read_case
from shapemc.cases.sources import case_stem
from shapemc.cases.structures import Selection
from shapemc.geometry.mesh import Mesh, join_meshes
from shapemc.geometry.polydata import to_polydata
from shapemc.registration.atlas import evenly_spaced_subset
from soft_masks import soft_mask

THIS_CHECKOUT = Path(__file__).resolve().parents[1]
PEERS = ("greedy", "demons")

# Each cohort, with the size in mm of the voxels on which the peers work. They do not segment, so they get no CTs.
COHORTS = (
    (Job("build", "15 right lungs", LOBES[-15:], "right", {"labels": RIGHT_LUNG_LABELS}), 2.0),
    (job_that_writes("hippocampi"), 1.0),
    (job_that_writes("fine"), 2.0),
    (job_that_writes("both"), None),
)


class Measurement(NamedTuple):
    """One program on one cohort: the wall time and the processor time for each case in seconds, and the fit in mm."""

    program: str
    seconds: float
    cpu_seconds: float
    fit: float


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--earlier", metavar="CHECKOUT", type=Path, help="the folder of an earlier version's source")
    parser.add_argument("--peer-cases", type=int, default=5, help="the number of cases that each peer registers")
    parser.add_argument("--repeats", type=int, default=3, help="of each build")
    options = parser.parse_args()
    checkouts = {"ShapeMC": THIS_CHECKOUT}
    if options.earlier:
        if not (options.earlier / "SlicerShapeMC" / "shapemc").is_dir():
            parser.error(f"{options.earlier} is not a checkout of ShapeMC.")
        checkouts["earlier version"] = options.earlier.resolve()

    print("| cohort | program | s for each case | over ShapeMC's | the same in processor time | fit, mm |")
    print("|---|---|---|---|---|---|")
    for job, voxel_size in COHORTS:
        if options.words and not any(word in job.description for word in options.words):
            continue
        surfaces = {path: case_surface(job, path) for path in evenly_spaced_subset(job.inputs, options.peer_cases)}
        with TemporaryDirectory() as folder:
            rows = list(measure_builds(job, checkouts, Path(folder), options.repeats, surfaces))
            atlas = shapemc.read_mesh(Path(folder, "ShapeMC", "0", "atlas.vtp"))
        if voxel_size:
            rows += [measure_peer(peer, atlas, list(surfaces.values()), voxel_size) for peer in PEERS]
        ours = rows[0]
        for row in rows:
            ratios = f"{row.seconds / ours.seconds:.1f}× | {row.cpu_seconds / ours.cpu_seconds:.1f}×"
            print(f"| {job.description} | {row.program} | {row.seconds:.3f} | {ratios} | {row.fit:.3f} |", flush=True)


def case_surface(job: Job, path: Path) -> Mesh:
    """Return the surface that the build makes from this file. It is the target of every program."""
    selection = Selection.parse(job.options.get("structure"), job.options.get("labels"))
    surfaces = read_case(path, ReadSettings(selection)).require_surfaces()
    return join_meshes([surface.mesh for surface in surfaces])


def measure_builds(
    job: Job, checkouts: dict[str, Path], folder: Path, repeats: int, surfaces: dict[Path, Mesh]
) -> Iterator[Measurement]:
    """Yield the measurement of each version. The builds stay in the subfolders `version/repeat`."""
    times: dict[str, list[tuple[float, float]]] = {version: [] for version in checkouts}
    for repeat in range(repeats):
        for version, checkout in checkouts.items():
            command = Job(job.verb, "", job.inputs, str(folder / version / str(repeat)), job.options).command()
            cpu_start = cpu_seconds_of_children()
            seconds, _ = measured_command(["env", f"PYTHONPATH={checkout / 'SlicerShapeMC'}", *command])
            times[version].append((seconds, cpu_seconds_of_children() - cpu_start))

    for version in checkouts:
        seconds, cpu_seconds = np.median(times[version], axis=0) / len(job.inputs)
        fits = []
        for path, surface in surfaces.items():
            shape = shapemc.read_mesh(folder / version / "0" / "shapes" / f"{case_stem(path)}.vtp")
            fits.append(mean_distance(shape, surface))
        yield Measurement(version, seconds, cpu_seconds, float(np.mean(fits)))


def measure_peer(peer: str, atlas: Mesh, surfaces: list[Mesh], voxel_size: float) -> Measurement:
    """Let the peer register the atlas to each surface, and return the means."""
    fixed = soft_mask(atlas, voxel_size)
    rows = []
    for surface in surfaces:
        field, seconds, cpu_seconds = register(sys.executable, peer, fixed, soft_mask(surface, voxel_size))
        shape = atlas.with_points(shapemc.propagate(atlas.points, field))
        rows.append((seconds, cpu_seconds, mean_distance(shape, surface)))
    return Measurement(peer, *np.mean(rows, axis=0))


def mean_distance(shape: Mesh, surface: Mesh) -> float:
    mean, _ = scorer("surfaces").surface_error(pyvista.wrap(to_polydata(shape)), pyvista.wrap(to_polydata(surface)))
    return float(mean)


def cpu_seconds_of_children() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


if __name__ == "__main__":
    main()
