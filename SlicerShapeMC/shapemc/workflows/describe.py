"""A short description of a model, as `shapemc info` prints it."""

import numpy as np

from shapemc.analysis.evaluation import length_unit
from shapemc.io.files import FilePath
from shapemc.io.models import load
from shapemc.models.model import Model
from shapemc.report.display_geometry import structure_litres
from shapemc.report.page import volume_unit

LISTED_MODES = 5
VARIANCE_SHARE = 0.95  # The usual level at which a model's compactness is reported.


def describe(model: Model | FilePath) -> dict[str, str]:
    """Return the main facts about a model, as text.

    Args:
        model: a model, its file, or the folder of its build.

    Returns:
        The facts by name, in the order in which to show them. Facts that do not apply are left out.

    Example:
        >>> shapemc.describe("out")["structures"]
        'right-lung'
    """
    model = load(model)
    domain = model.domain
    point_count, dims = model.mean.shape
    percentages = 100 * model.shares
    leading_modes = np.count_nonzero(percentages.cumsum() < VARIANCE_SHARE * percentages.sum()) + 1
    volumes = structure_litres(model)
    unit, units_per_litre = volume_unit(sum(volumes))

    facts = {
        "structures": ", ".join(structure.name for structure in domain.structures),
        "cases": "" if model.scores is None else str(len(model.scores)),
        "points": f"{point_count}, with {dims} values each",
        "triangles": "" if domain.faces is None else str(len(domain.faces)),
        "mean volume": ", ".join(f"{volume * units_per_litre:.3g} {unit}" for volume in volumes),
        "modes": f"{model.rank}; the first {leading_modes} hold {VARIANCE_SHARE:.0%} of their variance",
        "first modes": ", ".join(f"{percentage:.1f}%" for percentage in percentages[:LISTED_MODES]),
        "noise": f"{np.sqrt(model.noise):.3g} {length_unit(domain, dims)}",
        "alignment": model.align,
    }
    for name, value in model.settings.items():
        if isinstance(value, str | int | float):
            facts[name] = str(value)
    return {name: value for name, value in facts.items() if value}
