"""The whole job on synthetic chests, which needs no data."""

from pathlib import Path
from typing import Any

from shapemc.imaging.phantom import anatomy, chest_phantom
from shapemc.io.files import FilePath, expand_home
from shapemc.io.images import write_image
from shapemc.parallel import worker_pool
from shapemc.progress import Progress, no_progress
from shapemc.workflows.build import Build, build


def write_phantoms(folder: FilePath, count: int = 8, *, seed: int = 0, progress: Progress = no_progress) -> list[Path]:
    """Write CTs of synthetic chests, named and tagged as such."""
    seeds = range(seed + 1, seed + count + 1)
    paths = [expand_home(folder) / f"synthetic_chest_{number:02}.nrrd" for number in seeds]
    anatomy()  # once, before the threads ask for it

    def write(index: int) -> None:
        write_image(chest_phantom(seeds[index]).ct, paths[index])

    with worker_pool(None, None, progress) as runner:
        runner.map("Making synthetic CTs", write, range(count))
    return paths


def demo(out: FilePath, count: int = 8, *, progress: Progress = no_progress, **options: Any) -> Build:
    """Make synthetic CTs in `out/synthetic_scans`, and build their model in `out`."""
    paths = write_phantoms(expand_home(out) / "synthetic_scans", count, progress=progress)
    return build(paths, out, progress=progress, **options)
