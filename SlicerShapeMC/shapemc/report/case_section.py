"""The section of `report.html` about the cases: the quality table, and an article on each case.

Rows and articles are numbered alike, by the attribute `data-case`. The page's script shows the chosen case's article.
"""

import re
from base64 import b64encode
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from os.path import commonprefix
from typing import NamedTuple

from shapemc.models.model import Model
from shapemc.report import case_notes
from shapemc.report.case_notes import Row, number_in
from shapemc.report.case_view import LANDMARK_COLOUR, SEGMENTATION_COLOUR, SUSPECT_COLOUR, UNSEEN_COLOUR, CaseView
from shapemc.report.charts import with_unit
from shapemc.report.html_parts import number_cell, section_html, table_html, text_cell
from shapemc.report.wording import volume_unit

STATUS_LABELS = {"ok": "OK", "check": "Check", "skipped": "Skipped", "unchecked": "Not checked"}
MIN_SHORTENED_PREFIX = 12  # characters; leaving out fewer would gain too little room


class NumberColumn(NamedTuple):
    """How the report shows a column of numbers."""

    heading: str
    meaning: str
    number_format: str


VOLUME_MEANING = "inside the mesh of the landmarks, with any part beyond the scan"

# The columns of cases.csv that the report shows, besides the volumes.
QUALITY_COLUMNS = {
    "model_to_case_mean_mm": NumberColumn("Mean fit (mm)", "the distance from the landmarks to the case", ".2f"),
    "case_to_model_95_mm": NumberColumn("95% within (mm)", "the distance from the case to the landmarks' mesh", ".2f"),
    "tidal_litres": NumberColumn("Breath (L)", "the change of volume from exhale to inhale", ".2f"),
    "motion_mm": NumberColumn("Motion (mm)", "the mean displacement", ".1f"),
    "landmark_error_mm": NumberColumn("Landmark error (mm)", "the mean error of the registration", ".2f"),
    "unobserved_percent": NumberColumn("Not seen (%)", "the share of the landmarks that the case does not show", ".1f"),
    "missing_tissue_ml": NumberColumn("Missing (mL)", "the volume of suspected dents", ".1f"),
    "unusualness": NumberColumn("Unusualness", "the distance from the mean shape, where 1 is typical", ".2f"),
}


def case_section(model: Model, rows: Sequence[Row], views: Mapping[str, CaseView], stage: str) -> str:
    """Return the section for rows of `cases.csv`. `stage` is the HTML of the picture that shows the chosen case."""
    counts = Counter(map(_status, rows))
    introduction = f"Check {counts['check']} of {len(rows)}." if counts["check"] else "No case was flagged."
    if counts["unchecked"]:
        introduction = "These cases came without a build, so their quality was not checked."
    if counts["skipped"]:
        introduction += f" {counts['skipped']} could not be used."
    introduction += ' <span class="screen">Choose a row to see its case below, or a heading to sort the table.</span>'
    prefix = shared_prefix([row["case"] for row in rows])
    if prefix:
        introduction += f" In the table, … stands for <code>{escape(prefix)}</code>."

    articles = [_article(number, row, views.get(row["case"]), model) for number, row in enumerate(rows)]
    content = _quality_table(model, rows, views, prefix) + f'<div id="case">{stage}{"".join(articles)}</div>'
    return section_html("Cases", introduction, content)


def shared_prefix(names: Sequence[str]) -> str:
    """Return a long beginning of all the names, or else of most, that ends with a separator. It may be empty."""
    names = sorted(names)
    for count in (len(names), len(names) // 2 + 1):
        for first, last in zip(names, names[max(count, 2) - 1 :], strict=False):
            shared = commonprefix([first[:-1], last[:-1]])  # noqa: RUF071 (these are names, and not paths)
            prefix = re.sub(r"[^\W_]*$", "", shared)
            if len(prefix) < MIN_SHORTENED_PREFIX:  # There is no separator, so only the final number is kept whole.
                prefix = shared.rstrip("0123456789")
            if len(prefix) >= MIN_SHORTENED_PREFIX:
                return prefix
    return ""


def _status(row: Row) -> str:
    return row["status"] if row.get("status") in STATUS_LABELS else "check"


def _status_badge(row: Row) -> str:
    return f'<b class="badge {_status(row)}">{STATUS_LABELS[_status(row)]}</b>'


# The table


def _quality_table(model: Model, rows: Sequence[Row], views: Mapping[str, CaseView], prefix: str) -> str:
    """Return the table, and the meanings of its columns. A column in which nothing was measured is left out."""
    body = []
    for number, row in enumerate(rows):
        name = row["case"]
        short_name = "…" + name.removeprefix(prefix) if prefix and name.startswith(prefix) else name
        cells = f'<td class="name"><button data-case="{number}">{escape(short_name)}</button></td>'
        cells += f"<td>{_status_badge(row)}</td>"
        body.append(cells + text_cell(case_notes.short_notes(row, views.get(name), model)))

    headings = []
    meanings = {}
    for key, column in (_volume_columns(rows) | QUALITY_COLUMNS).items():
        values = [number_in(row, key) for row in rows]
        measured_values = [value for value in values if value is not None]
        if not measured_values:
            continue
        heading = column.heading
        if column.meaning == VOLUME_MEANING:
            unit, units_per_litre = volume_unit(max(measured_values))
            heading = with_unit(heading, unit)
            values = [None if litres is None else litres * units_per_litre for litres in values]
        headings.append(heading)
        meanings[re.split(r",| \(", heading)[0]] = column.meaning
        body = [cells + number_cell(value, column.number_format) for cells, value in zip(body, values, strict=True)]

    legend = " ".join(f"<b>{escape(heading)}:</b> {escape(meaning)}." for heading, meaning in meanings.items())
    table = table_html(["Case", "Status", "What to check"], headings, body, "quality")
    return f'{table}<p id="meanings" class="note">{legend}</p>'


def _volume_columns(rows: Sequence[Row]) -> dict[str, NumberColumn]:
    """Return the column of the whole volume, and that of each structure if there are several."""
    columns = {}
    for key in rows[0]:
        if "volume" in key and key.endswith("_l"):
            structure = re.sub(r"[_-]+", " ", key.removesuffix("_l").replace("volume", "", 1)).strip()
            columns[key] = NumberColumn(f"Volume, {structure}" if structure else "Volume", VOLUME_MEANING, ".2f")
    return columns


# The article on one case


def _article(number: int, row: Row, view: CaseView | None, model: Model) -> str:
    name = row["case"]
    status = _status(row)
    parts = [f"<h3>{escape(name)} {_status_badge(row)}</h3>"]
    reasons = [
        f"<b>{escape(note[:1].upper() + note[1:])}.</b> {escape(meaning)}" if meaning else escape(note)
        for note, meaning in case_notes.reasons(row)
    ]
    parts.append(_titled_list("Why it was skipped" if status == "skipped" else "Why it was flagged", reasons))
    if view is not None:
        parts.append(_titled_list("Where", map(escape, case_notes.region_sentences(row, view, model))))
    parts.append(_titled_list("What the build did", map(escape, case_notes.actions(row, view))))
    if status != "skipped":
        argument = name if re.fullmatch(r"[\w.-]+", name) else f'"{name}"'
        parts.append(
            f"<h4>To leave it out</h4><p>Run the same command again with <code>--exclude {escape(argument)}</code>. "
            f"In Python, add <code>exclude=[{escape(repr(name))}]</code>. "
            "In Slicer, untick the case and build again.</p>"
        )
    slices = "" if view is None else _slices(view)
    return f'<article data-case="{number}" data-status="{status}"><div>{"".join(parts)}</div>{slices}</article>'


def _titled_list(title: str, items: Iterable[str]) -> str:
    paragraphs = "".join(f"<p>{item}</p>" for item in items)
    return f"<h4>{title}</h4>{paragraphs}" if paragraphs else ""


def _slices(view: CaseView) -> str:
    if view.slices is None:
        return ""
    keys = {"the segmentation": SEGMENTATION_COLOUR, "the landmarks' mesh, drawn over it": LANDMARK_COLOUR}
    if view.suspect is not None and view.suspect.any():
        keys["suspect"] = SUSPECT_COLOUR
    if view.unseen.any():
        keys["not seen"] = UNSEEN_COLOUR
    legend = "".join(f'<span><i style="background:rgb{colour}"></i>{text}</span> ' for text, colour in keys.items())
    position = ", ".join(f"{value:.0f}" for value in view.slices.position)
    description = f"Axial, coronal and sagittal slices{' of the CT' if view.slices.has_ct else ''}"
    return (
        f'<div class="slices"><img alt="{description}" '
        f'src="data:image/jpeg;base64,{b64encode(view.slices.jpeg.tobytes()).decode()}">'
        f'<p class="note">{description} through LPS ({position}) mm, each {view.slices.width:.0f} mm wide.</p>'
        f'<p class="note legend">{legend}</p></div>'
    )
