"""`report.html`: one page that holds its own data, style and script, and that can load nothing else.

This module fills the template assets/page.html. The tables and charts are plain HTML and SVG. Only the picture of the
model needs the script (assets/painter.js and assets/viewer.js), which reads the model from JSON inside the page.
"""

import json
from base64 import b64encode
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from hashlib import sha256
from html import escape
from pathlib import Path
from string import Template
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shapemc import __version__
from shapemc.analysis.evaluation import Evaluation, length_unit
from shapemc.io.files import FilePath, atomic_write
from shapemc.io.tables import parse_number
from shapemc.models.domain import CUBIC_MM_PER_LITRE
from shapemc.models.model import Model
from shapemc.report.charts import METHOD_STYLES, Chart, evaluation_charts, score_chart, variance_chart, with_unit
from shapemc.report.display_geometry import MAX_DISPLAY_POINTS, display_geometry, structure_litres
from shapemc.report.svg import chart_html

ASSETS = Path(__file__).with_name("assets")
SLIDER_COUNT = 8  # The number of leading modes that the page holds.

# The smallest volumes, in litres, that are shown in litres and in millilitres. Smaller ones are shown in mm³.
MIN_VOLUME_IN_LITRES = 0.5
MIN_VOLUME_IN_MILLILITRES = 1e-4

STATUS_LABELS = {"ok": "OK", "check": "Check", "skipped": "Skipped"}


class NumberColumn(NamedTuple):
    """How the report shows a column of numbers."""

    heading: str
    tooltip: str
    number_format: str


# The columns of cases.csv that the report shows.
QUALITY_COLUMNS = {
    "volume_l": NumberColumn("Volume", "Inside the fitted surface", ".2f"),
    "model_to_case_mean_mm": NumberColumn("Mean fit (mm)", "From the fitted surface to the case", ".2f"),
    "case_to_model_95_mm": NumberColumn("95% within (mm)", "From the case to the fitted surface", ".2f"),
    "tidal_litres": NumberColumn("Breath (L)", "From exhale to inhale", ".2f"),
    "motion_mm": NumberColumn("Motion (mm)", "The mean displacement", ".1f"),
    "landmark_error_mm": NumberColumn("Landmark error (mm)", "Of the registration", ".2f"),
    "unobserved_percent": NumberColumn("Not seen (%)", "Landmarks beyond the scan", ".1f"),
    "unusualness": NumberColumn("Unusualness", "Distance from the average shape; 1 is typical", ".2f"),
}


def write_report(
    path: FilePath,
    model: Model,
    names: Sequence[str] = (),
    quality: Sequence[Mapping[str, Any]] = (),
    evaluation: Evaluation | None = None,
) -> None:
    """Write the report of a model.

    Args:
        path: The HTML file to write.
        model: The model to show.
        names: The names of its training cases. Without them, the cases are numbered.
        quality: The rows of `cases.csv`, with numbers or with their text.
        evaluation: The comparison of learning methods, if one was made.

    Example:
        >>> write_report("report.html", shapemc.learn(cohort), cohort.names)
    """
    charts = [variance_chart(model)]
    if model.scores is not None:
        names = names or [f"Case {index + 1}" for index in range(len(model.scores))]
        flagged_names = {row["case"] for row in quality if row.get("status") == "check"}
        charts.append(score_chart(model.scores[:, :2].tolist(), names, flagged_names))

    # The page's content security policy lets only the script with this hash run.
    script = _read_asset("painter.js") + _read_asset("viewer.js")
    script_hash = b64encode(sha256(script.encode()).digest()).decode()
    # A name that contains "</script>" must not end the element that holds the JSON.
    scene_json = json.dumps(_viewer_data(model)).replace("<", "\\u003c")

    page = Template(_read_asset("page.html")).substitute(
        title=escape(_title(model)),
        summary=_summary(model, len(names)),
        evaluation=_evaluation_section(evaluation) if evaluation else "",
        quality=_quality_section(quality) if quality else "",
        charts=_chart_grid(charts),
        version=__version__,
        style=_read_asset("page.css"),
        scene=scene_json,
        script=script,
        script_hash=script_hash,
    )
    with atomic_write(path) as draft:
        draft.write_text(page, encoding="utf-8", errors="replace")


def volume_unit(litres: float) -> tuple[str, float]:
    """Return the name of the unit that suits a volume, and how many of that unit make a litre."""
    if litres >= MIN_VOLUME_IN_LITRES:
        return "L", 1.0
    if litres >= MIN_VOLUME_IN_MILLILITRES:
        return "mL", 1e3
    return "mm³", CUBIC_MM_PER_LITRE


def _read_asset(name: str) -> str:
    return (ASSETS / name).read_text(encoding="utf-8")


def _title(model: Model) -> str:
    if model.domain.kind == "motion":
        title = "Motion model"
    elif model.domain.holds_coordinates(model.mean.shape[1]):
        title = "Shape model"
    else:
        title = "Model"
    names = _structure_names(model)
    return f"{title}: {' and '.join(names)}" if names else title


def _structure_names(model: Model) -> list[str]:
    return [structure.name.replace("-", " ") for structure in model.domain.structures]


def _summary(model: Model, case_count: int) -> str:
    """Return the line below the title, such as "10 cases · 2,000 points · 9 modes · Method: PCA"."""
    facts = []
    if case_count:
        facts.append(f"{case_count} cases")
    facts.append(f"{len(model.mean):,} points")
    facts.append("1 mode" if model.rank == 1 else f"{model.rank} modes")
    method = model.settings.get("method")
    if method in METHOD_STYLES:
        facts.append(f"Method: {METHOD_STYLES[method].name}")
    return " · ".join(facts)


# The sections with tables.


def _evaluation_section(evaluation: Evaluation) -> str:
    introduction = (
        f"The {evaluation.cases} cases were split at random ({evaluation.draws}×). Each method learned from some and "
        "was tested on the others. Lower is better in every chart, and the bars show one standard error."
    )
    if "prior" in evaluation.methods:
        introduction += (
            " The prior alone learns no patterns of variation from the cases, so the gap to it is what those add."
        )
    content = _chart_grid(evaluation_charts(evaluation)) + _score_table(evaluation)
    return _section("How well it fits new cases", introduction, content)


def _score_table(evaluation: Evaluation) -> str:
    """Return a table with a row for each number of training cases and each method."""
    number_headings = [with_unit(name, evaluation.unit) for name in ("Completion", "Generalization", "Specificity")]
    number_headings += ["Modes for 95%", "Modes in all"]
    header = ["<th>Training cases</th>", "<th>Method</th>"]
    header += [f'<th class="number">{heading}</th>' for heading in number_headings]

    body = []
    for score in sorted(evaluation.scores, key=lambda score: score.cases):
        cells = [f"<td>{score.cases}</td>", f"<td>{METHOD_STYLES[score.method].name}</td>"]
        cells += [_number_cell(error, "#.3g") for error in (score.completion, score.generalization, score.specificity)]
        cells += [_number_cell(count, ".0f") for count in (score.compactness, score.modes)]
        body.append(cells)
    return _table("scores", header, body)


def _quality_section(rows: Sequence[Mapping[str, Any]]) -> str:
    status_counts = Counter(row.get("status") for row in rows)
    if status_counts["check"]:
        introduction = f"Check {status_counts['check']} of {len(rows)}, from the top."
    else:
        introduction = "No case was flagged."
    if status_counts["skipped"]:
        introduction += f" {status_counts['skipped']} could not be used."
    return _section("Cases", introduction, _quality_table(rows))


def _quality_table(rows: Sequence[Mapping[str, Any]]) -> str:
    """Return a table of the rows of `cases.csv`. A column in which nothing was measured is left out."""
    header = ["<th>Case</th>", "<th>Status</th>", "<th>What to check</th>"]
    body = [_case_cells(row) for row in rows]
    for key, column in QUALITY_COLUMNS.items():
        values = [parse_number(str(row.get(key))) for row in rows]
        measured_values = [value for value in values if value is not None]
        if not measured_values:
            continue
        heading = column.heading
        if key == "volume_l":
            unit, units_per_litre = volume_unit(max(measured_values))
            heading = with_unit(heading, unit)
            values = [None if litres is None else litres * units_per_litre for litres in values]

        header.append(f'<th class="number" title="{column.tooltip}">{heading}</th>')
        for cells, value in zip(body, values, strict=True):
            cells.append(_number_cell(value, column.number_format))
    return _table("quality", header, body)


def _case_cells(row: Mapping[str, Any]) -> list[str]:
    """Return the cells with a case's name, status and notes."""
    status = row["status"] if row.get("status") in STATUS_LABELS else "check"
    # The reason for skipping a case quotes the path of its file, which must not be shared with the page.
    notes = "could not be used" if status == "skipped" else row.get("notes", "")
    return [
        f'<td class="name">{escape(row["case"])}</td>',
        f'<td><b class="{status}">{STATUS_LABELS[status]}</b></td>',
        f"<td>{escape(notes)}</td>",
    ]


def _number_cell(value: float | None, number_format: str) -> str:
    text = "" if value is None else format(value, number_format)
    return f'<td class="number">{text}</td>'


def _table(element_id: str, header_cells: list[str], body_rows: list[list[str]]) -> str:
    header = f"<tr>{''.join(header_cells)}</tr>"
    body = "".join(f"<tr>{''.join(cells)}</tr>" for cells in body_rows)
    return f'<div class="table"><table id="{element_id}"><thead>{header}</thead><tbody>{body}</tbody></table></div>'


def _section(title: str, introduction: str, content: str) -> str:
    return f'<section><h2>{title}</h2><p class="lead">{introduction}</p>{content}</section>'


def _chart_grid(charts: Iterable[Chart]) -> str:
    figures = "".join(chart_html(chart) for chart in charts)
    return f'<div class="charts">{figures}</div>'


# The data for the picture.


def _viewer_data(model: Model) -> dict[str, Any]:
    """Return the object that viewer.js reads as `scene`. The mean is centred on the origin."""
    geometry = display_geometry(model, SLIDER_COUNT, MAX_DISPLAY_POINTS)
    centre = (geometry.points.min(axis=0) + geometry.points.max(axis=0)) / 2
    litres = structure_litres(model)
    volume_unit_name, units_per_litre = volume_unit(sum(litres))
    return {
        "points": _encode_array(geometry.points - centre),
        "modes": [_encode_array(mode) for mode in geometry.modes],
        "variation": _encode_array(geometry.variation),
        "structures": _encode_array(geometry.structures),
        "faces": _encode_array(geometry.faces),
        "lines": _encode_array(geometry.lines),
        "shares": (100 * model.shares[:SLIDER_COUNT]).tolist(),
        "names": _structure_names(model),
        "volumes": [units_per_litre * volume for volume in litres],
        "volumeUnit": volume_unit_name,
        "unit": length_unit(model.domain, model.mean.shape[1]),
        "moves": geometry.moves,
        "flat": geometry.is_flat,
    }


def _encode_array(array: NDArray[Any]) -> dict[str, Any]:
    """Return the values as 16-bit multiples of a step, in base64. This keeps the page small."""
    step: float = 1
    if array.dtype.kind == "f":
        step = float(np.abs(array).max() / np.iinfo(np.int16).max) or 1.0
    multiples = np.rint(array / step).astype("<i2")
    return {"step": step, "base64": b64encode(multiples.tobytes()).decode()}
