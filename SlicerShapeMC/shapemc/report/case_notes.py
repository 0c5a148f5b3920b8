"""Sentences about one row of `cases.csv`: why the case was flagged, where, and what the build did about it."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from shapemc.arrays import Floats
from shapemc.fitting.screening import SuspectedFault
from shapemc.geometry.affine import fit_pose
from shapemc.io.tables import parse_number
from shapemc.models.domain import Structure
from shapemc.models.model import Model
from shapemc.report.case_view import CaseView, marked_regions
from shapemc.report.wording import part_of_structure

Row = Mapping[str, Any]

MISSING_TISSUE = "may be missing tissue"
MAX_NAMED_PLACES = 4
USED_AS_IT_IS = "The model learned from this case as it is."


class Explanation(NamedTuple):
    """What a note means, and what the build did. Names in braces stand for the numbers in those columns of the row."""

    meaning: str
    action: str = ""


# By the first words of the note. Any other note is a sentence by itself, and is shown as it is.
EXPLANATIONS = {
    MISSING_TISSUE: Explanation(
        "The surface has dents of about {missing_tissue_ml:g} mL in all that the other cases do not explain. "
        "A tumour or a consolidation that the segmentation left out gives such a dent."
    ),
    "may include extra tissue": Explanation(
        "The segmentation of the CT has bulges that the other cases do not explain, such as a leak into the bowel."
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
        "The registration folds the surface. About {folded_points:.0f} landmarks lie on triangles that cross, and the "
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
    numbers = {column: _three_digits(number) for column in row if (number := number_in(row, column)) is not None}
    explained = []
    for note in _notes(row):
        meaning = _explanation(note).meaning
        has_numbers = all(column in numbers for column in re.findall(r"{(\w+)", meaning))
        explained.append((note, meaning.format_map(numbers) if has_numbers else ""))
    return explained


def short_notes(row: Row, view: CaseView | None, model: Model) -> str:
    """Return the notes for the table, with the amount and the place of the largest dent if tissue may be missing."""
    notes = _notes(row)
    dents = [] if view is None else [fault for fault in view.faults if not fault.is_leak]
    if view is not None and dents and MISSING_TISSUE in notes:
        others = ", and more" if len(dents) > 1 else ""
        notes[notes.index(MISSING_TISSUE)] += f" ({_amount_and_place(dents[0], view, model)}{others})"
    return "; ".join(notes)


def region_sentences(row: Row, view: CaseView, model: Model) -> list[str]:
    """Return where the suspected faults and the unseen points of a case lie."""
    sentences = []
    for fault in view.faults[:MAX_NAMED_PLACES]:
        kind = "leak, which may be extra tissue" if fault.is_leak else "dent, which may be missing tissue"
        sentences.append(f"A {kind}: {_amount_and_place(fault, view, model)}.")
    if len(view.faults) > MAX_NAMED_PLACES:
        sentences.append(f"Smaller faults that are marked too: {len(view.faults) - MAX_NAMED_PLACES}.")
    if view.suspect is None and MISSING_TISSUE in _notes(row):
        sentences.append("The report of the build itself marks the suspect region.")
    if view.unseen.any():
        count = f"{unseen_name(view)}: {np.count_nonzero(view.unseen):,} of {len(view.unseen):,} points"
        where = " and the ".join(_unseen_places(view, model)[:MAX_NAMED_PLACES])
        sentences.append(f"{count}, in the {where}." if where else f"{count}.")
    return sentences


def unseen_name(view: CaseView) -> str:
    """Return what the `unseen` points are called. A cohort alone does not say why a point is unobserved."""
    return "Not seen or not trusted" if view.suspect is None else "Not seen"


def _amount_and_place(fault: SuspectedFault, view: CaseView, model: Model) -> str:
    centre_on_mean = fit_pose(view.shape, model.mean, "similarity")(fault.centre)
    return f"{_three_digits(fault.volume / 1e3):g} mL in the {_place(centre_on_mean, fault.structure, view, model)}"


def _unseen_places(view: CaseView, model: Model) -> list[str]:
    """Return the places of the unseen regions of a surface in 3D, the largest first. Other models have none."""
    domain = model.domain
    if domain.kind != "surface" or model.mean.shape[1] != 3 or not np.ptp(model.mean, axis=0).all():
        return []
    places = []
    for region in marked_regions(view.unseen, domain.faces):
        structure = sum(each.stop <= region[0] for each in domain.structures[:-1])
        places.append(_place(model.mean[region].mean(axis=0), structure, view, model))
    return list(dict.fromkeys(places))


def _place(position: Floats, structure_number: int, view: CaseView, model: Model) -> str:
    """Return words such as "posterior part of the right lung" for a (3,) position in the frame of the mean."""
    structure = (model.domain.structures or (Structure("structure", 0, len(model.mean)),))[structure_number]
    name = structure.name.replace("-", " ")
    place = f"{part_of_structure(position, model.mean[structure.rows], name)} of the {name}"
    if not view.is_mirrored:
        return place
    other_side = {"right": "left", "left": "right"}
    return re.sub(r"(?i)\b(right|left)\b", lambda side: other_side[side[0].lower()], place)


def _three_digits(value: float) -> float:
    return float(f"{value:.3g}")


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
