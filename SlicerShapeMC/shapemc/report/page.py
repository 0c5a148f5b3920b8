"""`report.html`: one page that holds its own data, style and script, and can ask for nothing else."""

import json
from base64 import b64encode
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from hashlib import sha256
from html import escape
from pathlib import Path
from string import Template
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shapemc import __version__
from shapemc.analysis.evaluation import Evaluation, unit_of
from shapemc.io.files import FilePath, atomic_write
from shapemc.io.tables import number
from shapemc.models.model import Model
from shapemc.report.charts import METHOD_STYLES, Chart, evaluation_charts, figure, score_chart, variance_chart
from shapemc.report.display_geometry import display_geometry, structure_litres

# The report's tables.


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


# `report.html`: one page that holds its own data, style and script, and can ask for nothing else.


MODES = 8
MOST_POINTS = 6000
_ASSETS = Path(__file__).with_name("assets")


def write_report(
    path: FilePath,
    model: Model,
    names: Sequence[str] = (),
    quality: Sequence[Mapping[str, Any]] = (),
    evaluation: Evaluation | None = None,
) -> None:
    """Write the page for a model. `names` are its cases', and `quality` the rows of `cases.csv`.

    Example:
        >>> write_report("report.html", shapemc.learn(cohort), cohort.names)
    """
    script = _asset("painter.js") + _asset("viewer.js")
    charts = [variance_chart(model)]
    if model.scores is not None:
        names = names or [f"Case {number + 1}" for number in range(len(model.scores))]
        doubtful = {row["case"] for row in quality if row.get("status") == "check"}
        charts.append(score_chart(model.scores[:, :2].tolist(), names, doubtful))
    page = Template(_asset("page.html")).substitute(
        title=escape(_title(model)),
        summary=_summary(model, len(names)),
        evaluation=_evaluation_section(evaluation) if evaluation else "",
        quality=_quality_section(quality) if quality else "",
        charts=_figures(charts),
        version=__version__,
        style=_asset("page.css"),
        scene=json.dumps(_scene_data(model)).replace("<", "\\u003c"),
        script=script,
        script_hash=b64encode(sha256(script.encode()).digest()).decode(),
    )
    with atomic_write(path) as draft:
        draft.write_text(page, encoding="utf-8", errors="replace")


def _title(model: Model) -> str:
    dims = model.mean.shape[1]
    kind = "Shape model" if model.domain.holds_coordinates(dims) else "Motion model" if dims > 1 else "Model"
    return f"{kind}: {' and '.join(_structure_names(model))}" if model.domain.structures else kind


def _structure_names(model: Model) -> list[str]:
    return [structure.name.replace("-", " ") for structure in model.domain.structures]


def _summary(model: Model, cases: int) -> str:
    facts = [f"{cases} cases"] * bool(cases) + [
        f"{len(model.mean):,} points",
        f"{model.rank} mode{'s' * (model.rank > 1)}",
    ]
    if (method := model.settings.get("method")) in METHOD_STYLES:
        facts.append(f"Method: {METHOD_STYLES[method][0]}")
    return " · ".join(facts)


def _evaluation_section(evaluation: Evaluation) -> str:
    text = (
        f"The {evaluation.cases} cases were split at random ({evaluation.draws}×). Each method learned from some and "
        "was tested on the others. Lower is better in every chart, and the bars show one standard error."
    )
    if "prior" in evaluation.methods:
        text += " The prior alone learns no patterns of variation from the cases, so the gap to it is what those add."
    content = _figures(evaluation_charts(evaluation)) + score_table(evaluation)
    return _section("How well it fits new cases", text, content)


def _quality_section(rows: Sequence[Mapping[str, Any]]) -> str:
    counts = Counter(row.get("status") for row in rows)
    text = f"Check {counts['check']} of {len(rows)}, from the top." if counts["check"] else "No case was flagged."
    if counts["skipped"]:
        text += f" {counts['skipped']} could not be used."
    return _section("Cases", text, quality_table(rows))


def _section(title: str, text: str, content: str) -> str:
    return f'<section><h2>{title}</h2><p class="lead">{text}</p>{content}</section>'


def _figures(charts: Iterable[Chart]) -> str:
    return f'<div class="charts">{"".join(map(figure, charts))}</div>'


def _scene_data(model: Model) -> dict[str, Any]:
    """What viewer.js reads."""
    scene, litres, unit = (
        display_geometry(model, MODES, MOST_POINTS),
        structure_litres(model),
        unit_of(model.domain, model.mean.shape[1]),
    )
    volume_name, factor = volume_unit(sum(litres))
    return {
        "points": _packed(scene.points - (scene.points.min(axis=0) + scene.points.max(axis=0)) / 2),
        "modes": [_packed(mode) for mode in scene.modes],
        **{name: _packed(getattr(scene, name)) for name in ("variation", "structures", "faces", "lines")},
        "shares": (100 * model.shares[:MODES]).tolist(),
        "names": _structure_names(model),
        "volumes": [factor * volume for volume in litres],
        "volumeUnit": volume_name,
        "unit": unit,
        "moves": scene.moves,
        "flat": scene.is_flat,
    }


def _packed(array: NDArray[Any]) -> dict[str, Any]:
    """The values as 16-bit multiples of a step."""
    step = float(np.abs(array).max() / 32767 or 1) if array.dtype.kind == "f" else 1
    return {"step": step, "base64": b64encode(np.rint(array / step).astype("<i2").tobytes()).decode()}


def _asset(name: str) -> str:
    return (_ASSETS / name).read_text(encoding="utf-8")
