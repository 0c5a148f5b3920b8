"""`report.html`: one page that holds its own data, style and script, and that can load nothing else.

This module fills the template assets/page.html. The tables, the charts and the text on each case are plain HTML and
SVG. The script draws the model and the chosen case from JSON inside the page, sorts the tables, and saves the charts.
"""

import json
from base64 import b64encode
from collections.abc import Mapping, Sequence
from hashlib import sha256
from html import escape
from pathlib import Path
from string import Template
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shapemc import __version__
from shapemc.analysis.evaluation import Evaluation, length_unit
from shapemc.geometry.affine import fit_pose
from shapemc.io.files import FilePath, atomic_write
from shapemc.models.model import Model
from shapemc.report.case_notes import Row, unseen_name
from shapemc.report.case_section import case_section
from shapemc.report.case_view import SUSPECT_COLOUR, UNSEEN_COLOUR, CaseView
from shapemc.report.charts import METHOD_STYLES, score_chart, share_note, variance_chart
from shapemc.report.display_geometry import MAX_DISPLAY_POINTS, DisplayGeometry, display_geometry, structure_litres
from shapemc.report.drawing import ANATOMICAL_VIEWS, SIGNED_COLOURS
from shapemc.report.evaluation_section import evaluation_section
from shapemc.report.svg import chart_grid_html
from shapemc.report.wording import volume_unit

ASSETS = Path(__file__).with_name("assets")
SCRIPTS = ("painter.js", "scene.js", "stage.js", "explorer.js", "cases.js", "page.js")  # Each uses those before it.
CONTENTS_WITH_CT = "names, shapes and slices of their CTs"  # The footer says this if the page shows a CT.
SLIDER_COUNT = 8  # The number of leading modes that the page holds.


def write_report(
    path: FilePath,
    model: Model,
    cases: Sequence[CaseView] = (),
    quality: Sequence[Row] = (),
    evaluation: Evaluation | None = None,
) -> None:
    """Write the report of a model.

    Args:
        path: The HTML file to write.
        model: The model to show.
        cases: Its training cases, in the order of its scores. Without them, the cases are only numbered dots.
        quality: The rows of `cases.csv`, with numbers or with their text.
        evaluation: The comparison of learning methods, if one was made.
    """
    view_of_name = {view.name: view for view in cases}
    rows = quality or [{"case": view.name, "status": "unchecked"} for view in cases]
    names = [view.name for view in cases]
    charts = [variance_chart(model)]
    if model.scores is not None:
        names = names or [f"Case {index + 1}" for index in range(len(model.scores))]
        flagged_names = {row["case"] for row in rows if row.get("status") == "check"}
        charts.append(score_chart(model.scores[:, :2].tolist(), names, flagged_names))

    # The page's content security policy lets only the script with this hash run.
    script = "".join(map(_read_asset, SCRIPTS))
    script_hash = b64encode(sha256(script.encode()).digest()).decode()
    scene = _scene(model, [view_of_name.get(row["case"]) for row in rows])
    has_ct = any(view.slices is not None and view.slices.has_ct for view in cases)
    stage = _read_asset("stage.html")

    page = Template(_read_asset("page.html")).substitute(
        title=escape(_title(model)),
        summary=_summary(model, len(names)),
        stage=stage,
        share_note=escape(share_note(model, SLIDER_COUNT)),
        evaluation=evaluation_section(evaluation) if evaluation else "",
        cases=case_section(model, rows, view_of_name, stage) if rows else "",
        charts=chart_grid_html(charts, {row["case"]: number for number, row in enumerate(rows)}),
        version=__version__,
        contents=CONTENTS_WITH_CT if has_ct else "names and shapes",
        style=_read_asset("page.css"),
        scene=json.dumps(scene).replace("<", "\\u003c"),  # A name that holds "</script>" must not end the element.
        script=script,
        script_hash=script_hash,
    )
    with atomic_write(path) as draft:
        draft.write_text(page, encoding="utf-8", errors="replace")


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


# The data for the pictures.


def _scene(model: Model, views: Sequence[CaseView | None]) -> dict[str, Any]:
    """Return the object that scene.js reads, with a view or None for each row. The mean is centred on the origin."""
    geometry = display_geometry(model, SLIDER_COUNT, MAX_DISPLAY_POINTS)
    centre = (geometry.points.min(axis=0) + geometry.points.max(axis=0)) / 2
    litres = structure_litres(model)
    volume_unit_name, units_per_litre = volume_unit(sum(litres))
    directions = geometry.positive_directions
    return {
        "points": _encode_array(geometry.points - centre),
        "modes": [_encode_array(mode) for mode in geometry.modes],
        "variation": _encode_array(geometry.variation),
        "structures": _encode_array(geometry.structures),
        "faces": _encode_array(geometry.faces),
        "lines": _encode_array(geometry.lines),
        "positiveDirections": None if directions is None else _encode_array(directions),
        "signWords": geometry.sign_words,
        "shares": (100 * model.shares[:SLIDER_COUNT]).tolist(),
        "names": _structure_names(model),
        "volumes": [units_per_litre * volume for volume in litres],
        "volumeUnit": volume_unit_name,
        "unit": length_unit(model.domain, model.mean.shape[1]),
        "moves": geometry.moves,
        "flat": geometry.is_flat,
        "views": [{"name": view.name, "right": view.right, "up": view.up} for view in ANATOMICAL_VIEWS],
        "colours": {"signed": SIGNED_COLOURS.tolist(), "suspect": SUSPECT_COLOUR, "unseen": UNSEEN_COLOUR},
        "cases": [None if view is None else _case_data(view, model, geometry) for view in views],
    }


def _case_data(view: CaseView, model: Model, geometry: DisplayGeometry) -> Mapping[str, Any]:
    """Return a case's change from the mean and its marks. A point that was never placed lies at the mean."""
    points = geometry.model_points
    shape = view.shape[points]
    mean = model.mean[points]
    seen_shape = np.where(view.unseen[points, None], np.nan, shape)
    if np.count_nonzero(~view.unseen[points]) < model.min_known_points:  # These are too few to give a pose.
        seen_shape = np.where(np.isnan(shape), mean, shape)
    change = np.nan_to_num(fit_pose(seen_shape, mean, model.align)(shape) - mean)
    suspect = np.zeros(len(points), bool) if view.suspect is None else view.suspect[points]
    return {
        "change": _encode_array(change @ geometry.values_to_3d),
        "suspect": b64encode(np.packbits(suspect).tobytes()).decode(),
        "unseen": b64encode(np.packbits(view.unseen[points]).tobytes()).decode(),
        "unseenName": unseen_name(view),
        "isMirrored": view.is_mirrored,
    }


def _encode_array(array: NDArray[Any]) -> dict[str, Any]:
    """Return the values as 16-bit multiples of a step, in base64. This keeps the page small."""
    step: float = 1
    if array.dtype.kind == "f":
        step = float(np.abs(array).max() / np.iinfo(np.int16).max) or 1.0
    multiples = np.rint(array / step).astype("<i2")
    return {"step": step, "base64": b64encode(multiples.tobytes()).decode()}
