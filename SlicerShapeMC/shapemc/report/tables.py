"""The report's tables."""

from collections.abc import Iterable, Mapping, Sequence
from html import escape
from typing import Any

from shapemc.io.tables import number
from shapemc.models.evaluation import Evaluation
from shapemc.report.charts import METHOD_STYLES

_STATUSES = {"ok": "OK", "check": "Check", "skipped": "Skipped"}
# Each column of cases.csv that is shown: its heading, what it means, and its format.
_QUALITY_COLUMNS = {
    "volume_l": ("Volume", "Inside the fitted surface", ".2f"),
    "model_to_case_mean_mm": ("Mean fit (mm)", "From the fitted surface to the case", ".2f"),
    "case_to_model_95_mm": ("95% within (mm)", "From the case to the fitted surface", ".2f"),
    "tidal_litres": ("Breath (L)", "From exhale to inhale", ".2f"),
    "motion_mm": ("Motion (mm)", "The mean displacement", ".1f"),
    "landmark_error_mm": ("Landmark error (mm)", "Of the registration", ".2f"),
    "unobserved_percent": ("Not seen (%)", "Landmarks beyond the scan", ".1f"),
    "unusualness": ("Unusualness", "Distance from the average shape; 1 is typical", ".2f"),
}


def quality_table(rows: Sequence[Mapping[str, Any]]) -> str:
    """Rows of `cases.csv`, as values or as its text. Columns that were not measured are left out."""
    values = {key: [number(str(row.get(key))) for row in rows] for key in _QUALITY_COLUMNS}
    columns = {key: column for key, column in _QUALITY_COLUMNS.items() if any(v is not None for v in values[key])}
    if "volume_l" in columns:
        unit, factor = volume_unit(max(litres or 0 for litres in values["volume_l"]))
        values["volume_l"] = [litres and litres * factor for litres in values["volume_l"]]
        columns["volume_l"] = (f"Volume ({unit})", *columns["volume_l"][1:])
    head = "<th>Case</th><th>Status</th><th>What to check</th>"
    head += "".join(f'<th class="number" title="{meaning}">{title}</th>' for title, meaning, _ in columns.values())
    lines = []
    for index, row in enumerate(rows):
        status = row["status"] if row.get("status") in _STATUSES else "check"
        # A cause quotes the file's path, which must not travel with the page.
        notes = "could not be used" if status == "skipped" else row.get("notes", "")
        cells = [f'<td class="name">{escape(row["case"])}</td><td><b class="{status}">{_STATUSES[status]}</b></td>']
        cells += [f"<td>{escape(notes)}</td>", *(_number(values[key][index], columns[key][2]) for key in columns)]
        lines.append("".join(cells))
    return _table("quality", head, lines)


def score_table(evaluation: Evaluation) -> str:
    unit = f" ({evaluation.unit})" if evaluation.unit else ""
    titles = (f"Completion{unit}", f"Generalization{unit}", f"Specificity{unit}", "Modes for 95%", "Modes in all")
    head = "<th>Training cases</th><th>Method</th>" + "".join(f'<th class="number">{title}</th>' for title in titles)
    lines = [
        f"<td>{score.cases}</td><td>{METHOD_STYLES[score.method][0]}</td>"
        + "".join(_number(error, "#.3g") for error in (score.completion, score.generalization, score.specificity))
        + "".join(_number(count, ".0f") for count in (score.compactness, score.modes))
        for score in sorted(evaluation.scores, key=lambda score: score.cases)
    ]
    return _table("scores", head, lines)


def volume_unit(litres: float) -> tuple[str, float]:
    """The unit that suits a volume, and how many of it make a litre."""
    return ("L", 1.0) if litres >= 0.5 else ("mL", 1e3) if litres >= 1e-4 else ("mm³", 1e6)


def _number(value: float | None, layout: str) -> str:
    return f'<td class="number">{"" if value is None else format(value, layout)}</td>'


def _table(name: str, head: str, lines: Iterable[str]) -> str:
    body = "".join(f"<tr>{line}</tr>" for line in lines)
    return f'<div class="table"><table id="{name}"><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table></div>'
