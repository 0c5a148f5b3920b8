"""The titles and units that Slicer shows for the columns of the library's tables.

A column keeps the name that it has in the library's CSV files, so that scripts can find it. Slicer shows the title and
the unit in the header, and the description in the tooltip of each cell.
"""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class ColumnTitle:
    """How a column is shown. Slicer's header is "text [unit]"."""

    text: str
    unit: str = ""
    description: str = ""


_STANDARD_ERROR = "The standard error over the test cases."
_TRANSLATION = "The translation of the whole patient from the inhale scan to the exhale scan."

TITLES = {
    # Several tables
    "case": ColumnTitle("Case"),
    "status": ColumnTitle("Status"),
    "notes": ColumnTitle("Notes"),
    # The quality of a shape build
    "model_to_case_mean_mm": ColumnTitle("Fit to case, mean", "mm", "The distance from the fit to the case's surface."),
    "model_to_case_95_mm": ColumnTitle("Fit to case, 95th percentile", "mm"),
    "case_to_model_mean_mm": ColumnTitle("Case to fit, mean", "mm", "The distance from the case's surface to the fit."),
    "case_to_model_95_mm": ColumnTitle("Case to fit, 95th percentile", "mm"),
    "least_jacobian": ColumnTitle(
        "Smallest Jacobian", "", "The strongest local compression, relative to the median. 0 or less is a fold."
    ),
    "folded_points": ColumnTitle("Folded points", "", "The number of points where the fit intersects itself."),
    "volume_l": ColumnTitle("Volume", "litres", "The volume of the fit, including any part beyond the scan."),
    "cut_off": ColumnTitle("Cut off by the scan", "1 = yes"),
    "unobserved_percent": ColumnTitle("Not observed", "%", "The share of the points that the scan does not show."),
    "missing_tissue_ml": ColumnTitle("Missing tissue", "mL", "The volume of suspected dents in the segmentation."),
    "unusualness": ColumnTitle(
        "Unusualness", "", "The distance from the mean shape, divided by the median distance of all cases."
    ),
    # The quality of a motion build
    "source": ColumnTitle("Motion measured from"),
    "inhale_litres": ColumnTitle("Volume at inhale", "litres"),
    "tidal_litres": ColumnTitle("Tidal volume", "litres"),
    "depth": ColumnTitle("Depth of breath", "", "The tidal volume as a fraction of the volume at inhale."),
    "motion_mm": ColumnTitle("Mean motion", "mm", "The mean displacement of the lungs' surfaces, without the shift."),
    "surface_gap_mm": ColumnTitle("Surface error", "mm", "The mean distance between the registered surfaces."),
    "landmark_error_mm": ColumnTitle("Landmark error", "mm", "The mean distance between the registered landmarks."),
    "shift_mm": ColumnTitle("Shift of the patient", "mm", _TRANSLATION),
    "shift_l_mm": ColumnTitle("Shift, left", "mm", _TRANSLATION),
    "shift_p_mm": ColumnTitle("Shift, posterior", "mm", _TRANSLATION),
    "shift_s_mm": ColumnTitle("Shift, superior", "mm", _TRANSLATION),
    "shift_source": ColumnTitle("Shift measured on"),
    # An evaluation
    "method": ColumnTitle("Method"),
    "cases": ColumnTitle("Training cases"),
    "completion": ColumnTitle(
        "Completion error", "mm", "The error of predicting a test case from a few of its points."
    ),
    "completion_se": ColumnTitle("Completion, standard error", "mm", _STANDARD_ERROR),
    "generalization": ColumnTitle("Generalization error", "mm", "The error of the instance nearest to a test case."),
    "generalization_se": ColumnTitle("Generalization, standard error", "mm", _STANDARD_ERROR),
    "specificity": ColumnTitle("Specificity error", "mm", "The error between a random instance and the nearest case."),
    "compactness": ColumnTitle("Modes for 95% of the variance"),
    "modes": ColumnTitle("All modes"),
    # The tests of a study
    "test": ColumnTitle("Tested"),
    "term": ColumnTitle("Variable"),
    "df": ColumnTitle("Degrees of freedom"),
    "sum_of_squares": ColumnTitle("Sum of squares"),
    "r2": ColumnTitle("R²", "", "The fraction of the variation that the variable explains."),
    "f": ColumnTitle("F"),
    "size": ColumnTitle("Size", "mm", "The root mean square radius of a shape, or displacement of a breath."),
    # The regions of a study
    "region": ColumnTitle("Region"),
    "location": ColumnTitle("Location"),
    "contrast": ColumnTitle("Comparison"),
    "direction": ColumnTitle("Direction"),
    "effect_mm": ColumnTitle("Effect", "mm", "The effect at the most significant point of the region."),
    "low_95_mm": ColumnTitle("95% interval, from", "mm"),
    "high_95_mm": ColumnTitle("95% interval, to", "mm"),
    "only_relative": ColumnTitle("Only relative", "1 = yes", "The region may differ only from its surroundings."),
    "scale_mm": ColumnTitle("Filter width", "mm", "The width of the filter that found the region. 0 is no filter."),
    "points": ColumnTitle("Points"),
    "position_l": ColumnTitle("Position, left", "mm"),
    "position_p": ColumnTitle("Position, posterior", "mm"),
    "position_s": ColumnTitle("Position, superior", "mm"),
    # The path of a point through a breath
    "point": ColumnTitle("Point"),
    "phase": ColumnTitle("Phase"),
    "left_mm": ColumnTitle("Displacement, left", "mm"),
    "posterior_mm": ColumnTitle("Displacement, posterior", "mm"),
    "superior_mm": ColumnTitle("Displacement, superior", "mm"),
    "distance_mm": ColumnTitle("Distance", "mm"),
}

AXIS_NAMES = {"l": "left", "p": "posterior", "s": "superior", "x": "x", "y": "y"}

P_VALUE = ColumnTitle("p-value")


def column_titles(names: list[str]) -> dict[str, ColumnTitle]:
    """Return the titles of those columns of one table that the library has named. Other columns show their names."""
    titles = {}
    for name in names:
        title = TITLES.get(name) or _title_by_pattern(name, names)
        if title is not None:
            titles[name] = title
    return titles


def _title_by_pattern(name: str, names: list[str]) -> ColumnTitle | None:
    """Return the title of a column whose name holds that of a landmark or a structure, or has several meanings."""
    subject, _, axis = name.rpartition("_")
    prefix = name.removesuffix(axis)
    # "p" is a p-value and "l" is litres, unless the table also has the other coordinates of the same point.
    if axis in AXIS_NAMES and any(all(prefix + other in names for other in axes) for axes in ("lps", "xy")):
        return ColumnTitle(f"{subject or 'Position'}, {AXIS_NAMES[axis]}", "mm")
    if name == "p":
        return P_VALUE
    if match := re.fullmatch(r"volume_(.+)_l", name):
        return ColumnTitle(f"Volume of {match[1].replace('_', ' ')}", "litres")
    if name.endswith("_units") and f"{subject}_mm" in TITLES:  # The unit of a study's data is not known.
        return ColumnTitle(TITLES[f"{subject}_mm"].text)
    if name.endswith(" (mm)"):
        return ColumnTitle(name.removesuffix(" (mm)"), "mm")
    return None
