"""File names and text, and writing so that a failure never damages an earlier file."""

import secrets
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path

from shapemc.errors import InputError

FilePath = str | PathLike[str]
_DOUBLE_ENDINGS = (".nii.gz", ".seg.nrrd", ".seg.nhdr", ".mrk.json", ".h5.json")


def ending(path: FilePath) -> str:
    """The format's ending in lower case, such as ".vtp" or ".nii.gz"."""
    name = Path(path).name.lower()
    return next((double for double in _DOUBLE_ENDINGS if name.endswith(double)), Path(name).suffix)


def checked_ending(path: FilePath, allowed: Collection[str]) -> str:
    if ending(path) not in allowed:
        raise InputError(f"{path}: The name must end in one of {', '.join(allowed)}.")
    return ending(path)


def existing(path: FilePath) -> Path:
    """The path, if it is a folder or a file with something in it."""
    found = Path(path)
    if not found.exists():
        raise InputError(f"{path}: There is no such file or folder. Check the path.")
    if found.is_file() and not found.stat().st_size:
        raise InputError(f"{path}: The file is empty. Copy or export it again.")
    return found


def check_distinct(output: FilePath, *inputs: object) -> None:
    """Refuse to write over any of the inputs that are paths."""
    paths = [Path(given) for given in inputs if isinstance(given, str | PathLike)]
    if Path(output).exists() and any(path.exists() and path.samefile(output) for path in paths):
        raise InputError(f"{output}: This is an input, which is never overwritten. Choose another name.")


def visible_files(folder: Path) -> list[Path]:
    """The files directly in a folder, by name, without the hidden ones."""
    return sorted(path for path in folder.iterdir() if path.is_file() and not path.name.startswith("."))


def is_dicom(path: Path) -> bool:
    """DICOM files often have no ending, but a mark after 128 bytes."""
    with path.open("rb") as file:
        return file.read(132)[128:] == b"DICM" or ending(path) == ".dcm"


def read_text(path: FilePath) -> str:
    try:
        return existing(path).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: This is not UTF-8 text. Save it as UTF-8 (in a spreadsheet: CSV UTF-8).") from error


@contextmanager
def replacing(path: FilePath) -> Iterator[Path]:
    """Give a draft path with the same ending, and move it onto `path` once the block has succeeded."""
    final = Path(path)
    final.parent.mkdir(parents=True, exist_ok=True)
    draft = final.with_name(f".draft-{secrets.token_hex(6)}{ending(final)}")
    try:
        yield draft
        draft.replace(final)
    finally:
        draft.unlink(missing_ok=True)
