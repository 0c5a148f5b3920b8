"""The names of the files that the commands `shapemc motion register` and `predict` write.

One result is written under the name that the user gives, and the others beside it: `field.nrrd` has the neighbours
`field-jacobian.nrrd`, `field-trajectories.csv` and so on. All the names are checked before the long work starts, and
no input is overwritten.
"""

from pathlib import Path
from typing import Any

from shapemc.io.files import FilePath, check_distinct, checked_ending, file_ending

FIELD_FORMATS = (".nrrd", ".nii", ".nii.gz", ".mha")


def path_beside(out: FilePath, suffix: str, ending: str | None = None) -> Path:
    """Return `out` with "-suffix" before its ending, and with another `ending` if one is given."""
    own_ending = file_ending(out)
    stem = str(out)[: len(str(out)) - len(own_ending)]
    return Path(f"{stem}-{suffix}{ending or own_ending}")


def check_paths(out: FilePath, paths: list[Path], inputs: list[Any]) -> None:
    """Refuse a field in an unknown format, and any result that would overwrite one of the inputs that are paths."""
    checked_ending(out, FIELD_FORMATS)
    for path in paths:
        check_distinct(path, *inputs)
