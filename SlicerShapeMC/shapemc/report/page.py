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
from shapemc.io.files import FilePath, replacing
from shapemc.models.evaluation import Evaluation, unit_of
from shapemc.models.model import Model
from shapemc.report.charts import METHOD_STYLES, Chart, evaluation_charts, score_chart, variance_chart
from shapemc.report.scene import scene_of, structure_litres
from shapemc.report.svg import figure
from shapemc.report.tables import quality_table, score_table, volume_unit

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
    with replacing(path) as draft:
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
        scene_of(model, MODES, MOST_POINTS),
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
