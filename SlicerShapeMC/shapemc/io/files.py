"""File names and text, and writing so that a failure never damages an earlier file."""

import os
import re
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from os import PathLike
from pathlib import Path

from shapemc.errors import InputError

FilePath = str | PathLike[str]
MIN_SLICES = 8  # fewer DICOM slices are a scout or a screen capture
_DOUBLE_ENDINGS = (".nii.gz", ".seg.nrrd", ".seg.nhdr", ".mrk.json", ".h5.json")
# What file managers, archivers and office programs leave, and what lies at the top of a drive.
_HIDDEN = re.compile(
    r"(?is)(\.|~\$|\$recycle|__macosx).*|thumbs\.db|desktop\.ini|icon\r|system volume information|lost\+found"
)
_PAUSES = (0.01, 0.03, 0.1, 0.3, 0.6)  # seconds


def file_ending(path: FilePath) -> str:
    """The format's ending in lower case, such as ".vtp" or ".nii.gz"."""
    name = Path(path).name.lower()
    return next((double for double in _DOUBLE_ENDINGS if name.endswith(double)), Path(name).suffix)


def checked_ending(path: FilePath, allowed: Collection[str]) -> str:
    if file_ending(path) not in allowed:
        raise InputError(f"{path}: The name must end in one of {', '.join(allowed)}.")
    return file_ending(path)


def expand_home(path: FilePath) -> Path:
    """With the home folder for a leading ~, which Python and Windows' shells leave as it is."""
    return Path(path).expanduser() if Path(path).parts[:1] == ("~",) else Path(path)


def existing_path(path: FilePath) -> Path:
    """The path, if it is a folder or a file with something in it."""
    found = expand_home(path)
    if not found.exists():
        raise InputError(f"{path}: There is no such file or folder. Check the path.")
    if found.is_file() and not found.stat().st_size:
        raise InputError(f"{path}: The file is empty. Copy or export it again.")
    return found


def wrong_kind(source: object, wanted: str, remedy: str) -> InputError:
    """The error for an object that was given in the place of a file."""
    kind = type(source).__name__
    remedy = "In Slicer, pass nodes to ShapeMCLogic." if kind.startswith("vtkMRML") else remedy
    return InputError(f"A {kind} is not {wanted}. {remedy}")


def check_distinct(output: FilePath, *inputs: object) -> None:
    """Refuse to write over any of the inputs that are paths."""
    target, *paths = (expand_home(given) for given in (output, *inputs) if isinstance(given, str | PathLike))
    # Some network drives give all files one identity, so the sizes must agree too.
    same = (path for path in paths if path.exists() and path.samefile(target))
    if target.exists() and any(path.stat().st_size == target.stat().st_size for path in same):
        raise InputError(f"{output}: This is an input, which is never overwritten. Choose another name.")


def check_spelling(path: FilePath) -> None:
    """Refuse a name that is not Unicode, as from an old archive. ITK and VTK cannot take it."""
    if re.search("[\ud800-\udfff]", str(path)):
        raise InputError(f"The name {Path(path).name!a}, or a folder's above it, is not in UTF-8. Rename it.")


def visible_files(folder: Path) -> list[Path]:
    """The files directly in a folder, by name, without hidden ones and the system's own."""
    return [path for path in _visible(folder) if path.is_file()]


def visible_folders(folder: Path) -> list[Path]:
    return [path for path in _visible(folder) if path.is_dir()]


def is_dicom(path: Path) -> bool:
    """DICOM files often have no ending, but a mark after 128 bytes."""
    with path.open("rb") as file:
        return file.read(132)[128:] == b"DICM" or file_ending(path) == ".dcm"


def read_text(path: FilePath) -> str:
    try:
        return existing_path(path).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: This is not UTF-8 text. Save it as UTF-8 (in a spreadsheet: CSV UTF-8).") from error


@contextmanager
def atomic_write(path: FilePath) -> Iterator[Path]:
    """Give a draft path with the same ending, and move it onto `path` once the block has succeeded."""
    final = expand_home(path)
    draft = final.parent / f".draft-{os.urandom(6).hex()}{file_ending(final)}"
    try:
        final.parent.mkdir(parents=True, exist_ok=True)
        draft.touch()
    except (PermissionError, FileExistsError, NotADirectoryError) as error:
        raise InputError(f"{path}: Cannot write here ({error.strerror}). Choose another folder.") from error
    try:
        yield draft
        if final.is_dir():
            raise InputError(f"{path}: This is a folder. Give the name of a file.")
        move_file(draft, final)
    finally:
        draft.unlink(missing_ok=True)


def move_file(source: Path, target: Path) -> None:
    """Put a file in the place of another. Moving one onto itself checks that no other program holds it.

    Windows moves no file that is open. A virus scanner or an indexer soon lets go, and a spreadsheet does not.
    """
    for pause in _PAUSES:
        with suppress(PermissionError):
            source.replace(target)
            return
        time.sleep(pause)
    held = target if target.exists() else source
    raise InputError(f"{held}: The file is open in another program, or read-only. Close it, and try again.")


def _visible(folder: Path) -> list[Path]:
    """In the same order on every system, which that of paths is not."""
    return sorted((path for path in folder.iterdir() if not _HIDDEN.fullmatch(path.name)), key=str)
