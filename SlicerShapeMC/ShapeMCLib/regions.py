"""The regions of a correction, in the form in which the scene stores them and the table shows them."""

from dataclasses import asdict
from typing import Any, TypeAlias

from shapemc import Correction
from shapemc.interop import lps_to_ras

RegionRecord: TypeAlias = dict[str, Any]
"""The attributes of a `shapemc.Fault` by their names. Its "centre" is a list, in RAS mm."""

CAUTION = "A resection or a collapse looks like a fault. Compare with the CT before you accept."


def region_records(correction: Correction) -> list[RegionRecord]:
    """Return all regions of a correction, applied or not, the largest first."""
    return [{**asdict(region), "centre": lps_to_ras(region.centre).tolist()} for region in correction.regions]


def format_millilitres(millilitres: float) -> str:
    """Return the volume of a region as text, with two significant digits or as a whole number."""
    return f"{millilitres:.2g} mL" if millilitres < 10 else f"{millilitres:.0f} mL"
