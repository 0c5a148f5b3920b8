"""The whole job on synthetic chests, which needs no data."""

from pathlib import Path
from typing import Any

from shapemc.imaging.phantom import chest_phantom
from shapemc.imaging.phantom_anatomy import anatomy
from shapemc.io.files import FilePath, expanded
from shapemc.io.images import write_image
from shapemc.progress import Progress, silent
from shapemc.workflows.build import Build, build
from shapemc.workflows.runner import running


def write_phantoms(folder: FilePath, count: int = 8, *, seed: int = 0, progress: Progress = silent) -> list[Path]:
    """Write CTs of synthetic chests, named and tagged as such."""
    seeds = range(seed + 1, seed + count + 1)
    paths = [expanded(folder) / f"synthetic_chest_{number:02}.nrrd" for number in seeds]
    anatomy()  # once, before the threads ask for it

    def write(index: int) -> None:
        write_image(chest_phantom(seeds[index]).ct, paths[index])

    with running(None, None, progress) as runner:
        runner.map("Making synthetic CTs", write, range(count))
    return paths


def demo(out: FilePath, count: int = 8, *, progress: Progress = silent, **options: Any) -> Build:
    """Make synthetic CTs in `out/synthetic_scans`, and build their model in `out`."""
    paths = write_phantoms(expanded(out) / "synthetic_scans", count, progress=progress)
    return build(paths, out, progress=progress, **options)
