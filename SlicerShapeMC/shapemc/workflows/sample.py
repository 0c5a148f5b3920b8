"""Synthetic cohorts: a model's random shapes, as files."""

from numbers import Integral
from pathlib import Path

import numpy as np

from shapemc.errors import InputError
from shapemc.io.files import FilePath, expanded
from shapemc.io.models import shape_model
from shapemc.io.shapes import write_shape
from shapemc.io.tables import write_table
from shapemc.models.model import Model
from shapemc.progress import Progress, silent
from shapemc.workflows.export import shape_ending
from shapemc.workflows.runner import running
from shapemc.workflows.score_tables import score_rows

_MOST_SAMPLES = 100_000


def sample(
    source: Model | FilePath,
    out: FilePath,
    count: int = 10,
    *,
    seed: int = 0,
    format: str = "vtp",
    spacing: float | None = None,
    progress: Progress = silent,
) -> list[Path]:
    """Write random shapes as files of `format` in the folder `out`, and their coefficients. Returns the shapes' files.

    Example:
        >>> shapemc.sample("out/model.shapemc", "synthetic", 100, seed=1, format="nii.gz")
    """
    model, kind, folder = shape_model(source), shape_ending(format), expanded(out)
    if not (isinstance(count, Integral) and 1 <= count <= _MOST_SAMPLES and seed >= 0):
        raise InputError(f"`count` must be from 1 to {_MOST_SAMPLES:,} and `seed` at least 0, not {count} and {seed}.")
    coefficients = np.random.default_rng(seed).standard_normal((count, model.rank))
    names = [f"synthetic_{seed}_{number:05}" for number in range(1, count + 1)]
    paths = [folder / f"{name}{kind}" for name in names]

    def write(index: int) -> None:
        write_shape(model.instance(coefficients[index]), model.domain, paths[index], spacing)

    with running(None, None, progress) as runner:
        runner.map("Sampling", write, range(count))
    write_table(folder / f"coefficients_{seed}.csv", score_rows(names, coefficients))
    return paths
