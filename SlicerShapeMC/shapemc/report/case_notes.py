"""Sentences about one row of `cases.csv`: why the case was flagged, where, and what the build did about it."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from shapemc.arrays import Bools
from shapemc.io.tables import parse_number
from shapemc.models.model import Model
from shapemc.report.case_view import CaseView, marked_regions
from shapemc.report.wording import part_of_structure

Row = Mapping[str, Any]

MISSING_TISSUE = "may be missing tissue"
MAX_NAMED_PLACES = 3
USED_AS_IT_IS = "The model learned from this case as it is."


class Explanation(NamedTuple):
    """What a note means, and what the build did. Names in braces stand for the numbers in those columns of the row."""

    meaning: str
    action: str = ""


# By the first words of the note. Any other note is a sentence by itself, and is shown as it is.
EXPLANATIONS = {
    MISSING_TISSUE: Explanation(
        "The surface has dents of about {missing_tissue_ml:.3g} mL that the other cases do not explain. "
        "A tumour or a consolidation that the segmentation left out gives such a dent."
    ),
    "cut off by the scan": Explanation("{unobserved_percent:.2g}% of the landmarks lie beyond the border of the scan."),
    "cut off where": Explanation(
        "The segmentation ends in a wide, flat face, and {unobserved_percent:.2g}% of the landmarks lie beyond it."
    ),
    "points not observed": Explanation("{unobserved_percent:.2g}% of the points are missing, or marked as guesses."),
    "unusual shape": Explanation(
        "Apart from pose and size, it lies {unusualness:.2g} times as far from the mean as the typical case does. "
        "This can be real anatomy, a wrong segmentation or another organ."
    ),
    "poor fit": Explanation(
        "The landmarks do not follow the case's surface. 5% of that surface lies more than {case_to_model_95_mm:.2g} "
        "mm from their mesh, and 5% of them lie more than {model_to_case_95_mm:.2g} mm from it."
    ),
    "folds": Explanation(
        "The registration folds the surface. {folded_points:.0f} landmarks lie on triangles that cross, and the "
        "least Jacobian is {least_jacobian:.2g}."
    ),
    "detached pieces": Explanation(
        "The segmentation has pieces that are not joined to the main one.", "It left the detached pieces out."
    ),
    "mirrored": Explanation(
        "The case is of the other side of the body.",
        "It reflected the case for the model. The pictures here and its files are not reflected.",
    ),
    "turned": Explanation(
        "The case's orientation differs from that of the others, so its file may state the wrong one.",
        "It rotated the case to match the others. The shape here is rotated, and any slices are as the file has them.",
    ),
}


def number_in(row: Row, column: str) -> float | None:
    """Return the number in a column, which may hold it as text, or None if nothing was measured."""
    return parse_number(str(row.get(column)))


def reasons(row: Row) -> list[tuple[str, str]]:
    """Return each note of a row with its meaning, which is empty if the note needs none."""
    numbers = {column: number for column in row if (number := number_in(row, column)) is not None}
    explained = []
    for note in _notes(row):
        meaning = _explanation(note).meaning
        has_numbers = all(column in numbers for column in re.findall(r"{(\w+)", meaning))
        explained.append((note, meaning.format_map(numbers) if has_numbers else ""))
    return explained


def short_notes(row: Row, view: CaseView | None, model: Model) -> str:
    """Return the notes for the table, with the amount and the side of any missing tissue."""
    millilitres = number_in(row, "missing_tissue_ml")
    if view is None or view.suspect is None or millilitres is None:
        return "; ".join(_notes(row))
    details = ", ".join([f"{millilitres:.3g} mL", *places(view.suspect, view, model)[:1]])
    return "; ".join(f"{note} ({details})" if note == MISSING_TISSUE else note for note in _notes(row))


def region_sentences(row: Row, view: CaseView, model: Model) -> list[str]:
    """Return where the suspect and the unseen points of a case lie."""
    sentences = []
    for kind, marked in (("Suspect", view.suspect), (unseen_name(view), view.unseen)):
        if marked is not None and marked.any():
            count = f"{np.count_nonzero(marked):,} of {len(marked):,} points"
            where = " and the ".join(places(marked, view, model)[:MAX_NAMED_PLACES])
            sentences.append(f"{kind}: {count}, in the {where}." if where else f"{kind}: {count}.")
    if view.suspect is None and MISSING_TISSUE in _notes(row):
        sentences.append("The report of the build itself marks the suspect region.")
    return sentences


def unseen_name(view: CaseView) -> str:
    """Return what the `unseen` points are called. A cohort alone does not say why a point is unobserved."""
    return "Not seen or not trusted" if view.suspect is None else "Not seen"


def places(marked: Bools, view: CaseView, model: Model) -> list[str]:
    """Return words such as "posterior part of the right lung" for the regions of marked points, the largest first."""
    domain = model.domain
    sites = domain.sites(model.mean)
    if domain.faces is None or sites.shape[1] != 3 or not np.ptp(sites, axis=0).all():
        return []
    words = []
    for region in marked_regions(marked, domain.faces):
        structure = next((each for each in domain.structures if each.start <= region[0] < each.stop), None)
        name = structure.name.replace("-", " ") if structure else "structure"
        part = part_of_structure(sites[region].mean(axis=0), sites[structure.rows] if structure else sites, name)
        words.append(f"{part} of the {name}")
    if view.is_mirrored:
        other_side = {"right": "left", "left": "right"}
        words = [re.sub(r"(?i)\b(right|left)\b", lambda side: other_side[side[0].lower()], place) for place in words]
    return list(dict.fromkeys(words))


def actions(row: Row, view: CaseView | None) -> list[str]:
    """Return what the build did with a case."""
    if row.get("status") == "skipped":
        return ["It left this case out of the model."]
    sentences = [action for note in _notes(row) if (action := _explanation(note).action)]
    if view is None:
        return sentences or [USED_AS_IT_IS]
    if view.unseen.any():
        sentences.append(
            "The model did not learn from the points that are marked in blue. Their positions are guesses."
        )
    if view.suspect is not None and view.suspect.any():
        if view.learns_from_suspect:
            sentences.append("The segmentation is your own, so the model learned from the suspect points too.")
        else:
            sentences.append(
                "The model did not learn from the suspect points. The case's segmentation, shape and volume were not "
                "repaired."
            )
        sentences.append("The command “shapemc correct” can repair the segmentation.")
    return sentences or [USED_AS_IT_IS]


def cause_without_folders(cause: str) -> str:
    """Return the cause of skipping a case without the folders of any path in it. They must not be shared with the page.

    A folder's name may hold spaces. So in each part between colons, all from the first path to the last slash goes.
    """
    return ": ".join(re.sub(r"(?s)[^\s(]*[/\\](.*[/\\])?", "", part) for part in cause.split(": "))


def _notes(row: Row) -> list[str]:
    notes = row.get("notes") or ""
    if row.get("status") == "skipped":
        return [cause_without_folders(notes)]
    return notes.split("; ") if notes else []


def _explanation(note: str) -> Explanation:
    return next((text for start, text in EXPLANATIONS.items() if note.startswith(start)), Explanation(""))
