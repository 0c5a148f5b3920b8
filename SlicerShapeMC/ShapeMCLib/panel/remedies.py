"""The remedies in the library's messages, in terms of the panel.

A message of the library names its keywords in backticks, as in "use `allow_unusual`". A user of the panel needs the
name of a control instead. Each table here maps words of the library to those that replace them, in its order.
`COMMON` holds everywhere. A section whose controls differ names another table as its `remedies`, which comes first.
"""

from collections.abc import Mapping
from typing import TypeAlias

Remedies: TypeAlias = Mapping[str, str]

# The texts of the check boxes that stand for keywords.
ALLOW_UNUSUAL = "Allow unusual"
ALLOW_REPEATS = "Allow repeats"

COMMON: Remedies = {
    # Reading cases
    "use `allow_unusual`": f"tick “{ALLOW_UNUSUAL}”",
    "use `allow_repeats`": f"tick “{ALLOW_REPEATS}”",
    "use `mirror`": "tick “Mirror”",
    "`structure`": "“Structure”",
    "`labels`": "“Labels”",
    "lists of labels. Give one for each.": "lists of labels. Put a slash between them, as in 4, 5, 6 / 7, 8.",
    "`shapemc fit` does that": "“Fit” in the Correct tab does that",
    "; `partition` takes any mesh as it is": "",
    # Comparing groups, and carrying landmarks
    "leave the case out with `exclude`": "untick the case in the Build tab",
    "Leave out the cases that lack the most with `exclude`": "In the Build tab, untick the cases that lack the most",
    "without `paired`": "and choose Not paired",
    "as `adjust`": "under “Adjust for”",
    "Name the case that the landmarks were placed on with `on`, and check LPS against RAS.": (
        "Move or delete it, or choose the shape to which the points belong."
    ),
    # Correcting and fitting
    "give the CT as `ct`": "choose the patient's scan as “CT”",
    "`ct`": "“CT”",
    "`reference`": "“CT”",
    # Motion. A point list of the scene always states its coordinate system, so there is no space to choose.
    "Give them in mm, and check `space`.": "Choose points that were placed on this patient's scans.",
    ", and for points check LPS against RAS (`space`)": "",
    "Build it with `motion.build`.": "Build it again under “Build a motion model”.",
    "give `drawn_on`": "choose the phase under “Drawn on”",
    "`drawn_on`": "“Drawn on”",
    "`tumour`": "“Tumour”",
    "`tidal_volume`": "“Tidal volume”",
    "`diaphragm`": "“Diaphragm”",
    "`error`": "“Error”",
}

BUILD: Remedies = {
    "use `allow_unusual`": f"tick “{ALLOW_UNUSUAL}” under Advanced",
    "use `allow_repeats`": f"tick “{ALLOW_REPEATS}” under Advanced",
    "use `mirror`": "tick “Mirror” under Advanced",
}

CORRECT: Remedies = {
    "Choose the labels of all its lobes.": "Choose the whole lung as “Segment”, or type its lobes' “Labels”.",
    "`structure`": "“Segment”",
}

EDIT: Remedies = {**CORRECT, "use `allow_unusual`": f"tick “{ALLOW_UNUSUAL}” and press Fit first"}

# The Segment Editor effect works on the editor's current segment and source volume.
EFFECT: Remedies = {
    "`shapemc fit` does that": "“Complete slices” does that",
    "Choose the labels of all its lobes.": "Put all its lobes into this segment.",
    "give the CT as `ct`": "choose the patient's CT as the source volume",
}

# The Motion tab takes lungs only, and finds them by the names of their segments.
_NAME_THE_LUNGS = "in a segmentation, name the lungs' segments “right lung” and “left lung”"
MOTION: Remedies = {
    "Look them up in a viewer or in the manual of the tool that made them, and give them as `labels`.": (
        f"Convert the label map and, {_NAME_THE_LUNGS}."
    ),
    "If it is another organ or a lobe, give it another name as the `structure`, with its `labels`. ": "",
    "use `allow_unusual`, or choose the lobes by `labels`": f"join the lobes and, {_NAME_THE_LUNGS}",
    "Leave it out, or use `mirror`.": "Leave it out.",
    " as the `structure`, or correct": " among the lungs in this section, or correct",
    " as the `structure`.": " the name “right lung” or “left lung”.",
}


def reword(message: str, remedies: Remedies | None = None) -> str:
    """Return a message of the library with the names of the panel's controls in place of its keywords."""
    for table in (remedies or {}, COMMON):
        for library_words, panel_words in table.items():
            message = message.replace(library_words, panel_words)
    return message
