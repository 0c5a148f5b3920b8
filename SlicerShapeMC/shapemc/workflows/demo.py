"""The whole job on synthetic chests, which needs no data."""

from pathlib import Path
from typing import Any

from shapemc.imaging.phantom import chest_phantom
from shapemc.io.files import FilePath
from shapemc.io.images import write_image
from shapemc.progress import Progress, silent
from shapemc.workflows.build import Build, build


def write_phantoms(folder: FilePath, count: int = 8, *, seed: int = 0, progress: Progress = silent) -> list[Path]:
    """Write CTs of synthetic chests, named and tagged as such."""
    seeds = range(seed + 1, seed + count + 1)
    paths = [Path(folder) / f"synthetic_chest_{number:02}.nrrd" for number in seeds]
    for done, (number, path) in enumerate(zip(seeds, paths, strict=True)):
        progress("Making synthetic CTs", done, count)
        write_image(chest_phantom(number).ct, path)
    progress("Making synthetic CTs", count, count)
    return paths


def demo(out: FilePath, count: int = 8, *, progress: Progress = silent, **options: Any) -> Build:
    """Make synthetic CTs in `out/synthetic_scans`, and build their model in `out`."""
    return build(
        write_phantoms(Path(out) / "synthetic_scans", count, progress=progress), out, progress=progress, **options
    )
