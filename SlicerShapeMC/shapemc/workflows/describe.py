"""A short description of a model, as `shapemc info` prints it."""

import numpy as np

from shapemc.analysis.evaluation import length_unit
from shapemc.arrays import Floats
from shapemc.io.files import FilePath
from shapemc.io.models import load
from shapemc.models.model import COHORT_VARIANCE, Model
from shapemc.report.display_geometry import structure_litres
from shapemc.report.wording import volume_unit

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
    volumes = structure_litres(model)
    unit, units_per_litre = volume_unit(sum(volumes))

    facts = {
        "structures": ", ".join(structure.name for structure in domain.structures),
        "cases": "" if model.scores is None else str(len(model.scores)),
        "points": f"{point_count}, with {dims} values each",
        "triangles": "" if domain.faces is None else str(len(domain.faces)),
        "mean volume": ", ".join(f"{volume * units_per_litre:.3g} {unit}" for volume in volumes),
        "modes": f"{model.rank}; {_compactness(model.shares)} of the {model.shares_of}'s variance",
        "first modes": f"{_percentages(model.shares)} of the {model.shares_of}'s variance",
        "model's own": _own_shares(model),
        "noise": f"{np.sqrt(model.noise):.3g} {length_unit(domain, dims)}",
        "alignment": model.align,
    }
    for name, value in model.settings.items():
        if isinstance(value, str | int | float) and name != COHORT_VARIANCE:
            facts[name] = str(value)
    return {name: value for name, value in facts.items() if value}


def _compactness(shares: Floats) -> str:
    """Return words such as "the first 6 hold 95%"."""
    count = np.count_nonzero(shares.cumsum() < VARIANCE_SHARE) + 1
    if count > len(shares):
        return f"together they hold {shares.sum():.1%}"
    return f"the first {count} hold {VARIANCE_SHARE:.0%}" if count > 1 else f"the first holds {shares[0]:.0%}"


def _percentages(shares: Floats) -> str:
    return ", ".join(f"{share:.1%}" for share in shares[:LISTED_MODES])


def _own_shares(model: Model) -> str:
    """Return the shares of the model's own variance, or nothing if they repeat the line before."""
    percentages = _percentages(model.model_shares)
    if percentages == _percentages(model.shares):
        return ""
    return f"{percentages} of the model's variance, which includes what it adds to the cases"
