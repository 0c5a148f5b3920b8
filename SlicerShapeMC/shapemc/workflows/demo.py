"""A whole build on synthetic chest CTs, for trying ShapeMC without any data."""

from pathlib import Path
from typing import Any

from shapemc.cases.build_folder import is_build_folder
from shapemc.cases.result_files import adding_results
from shapemc.errors import InputError
from shapemc.imaging.phantom import anatomy, chest_phantom
from shapemc.io.files import FilePath, expand_home
from shapemc.io.images import write_image
from shapemc.parallel import worker_pool
from shapemc.progress import Progress, no_progress
from shapemc.workflows.build import Build, build


def demo(out: FilePath, count: int = 8, *, progress: Progress = no_progress, **options: Any) -> Build:
    """Make synthetic chest CTs, and build their model.

    Args:
        out: the folder of the build. The CTs are written to its subfolder `synthetic_scans`.
        count: the number of CTs.
        progress: a function of (stage, done, total). It may raise `Cancelled` to stop the work.
        **options: any other keywords of `shapemc.build`.

    Returns:
        The build.

    Example:
        >>> from shapemc.workflows.demo import demo
        >>> len(demo("demo_out", 2, points=200).cohort)
        2
    """
    scans_folder = expand_home(out) / "synthetic_scans"
    if is_build_folder(out) and not scans_folder.is_dir():
        raise InputError(f"{out}: This folder holds a model, which the demo would replace. Choose a new folder.")
    paths = write_phantoms(scans_folder, count, progress=progress)
    return build(paths, out, progress=progress, **options)


def write_phantoms(folder: FilePath, count: int = 8, *, seed: int = 0, progress: Progress = no_progress) -> list[Path]:
    """Write CTs of synthetic chests. Their names and their headers say that they are synthetic.

    Args:
        folder: where to write them.
        count: the number of CTs.
        seed: the chests are numbered from `seed + 1`, and the same number always gives the same chest.
        progress: a function of (stage, done, total). It may raise `Cancelled` to stop the work.

    Returns:
        The files that were written.

    Example:
        >>> from shapemc.workflows.demo import write_phantoms
        >>> [path.name for path in write_phantoms("chests", 1)]
        ['synthetic_chest_01.nrrd']
    """
    anatomy()  # All chests share this cached result. Computing it here keeps each thread from computing it again.

    folder = expand_home(folder)
    with adding_results(folder, with_manifest=False) as drafts, worker_pool(None, None, progress) as pool:

        def write_one(number: int) -> Path:
            name = f"synthetic_chest_{number:02}.nrrd"
            write_image(chest_phantom(number).ct, drafts / name)
            return folder / name

        return pool.map("Making synthetic CTs", write_one, range(seed + 1, seed + count + 1))
