"""File names, folder listings, text, and writing in such a way that a failure never damages an earlier file."""

import errno
import os
import re
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from os import PathLike
from pathlib import Path

from shapemc.errors import InputError

FilePath = str | PathLike[str]

# The endings that consist of two parts.
DOUBLE_ENDINGS = (".nii.gz", ".seg.nrrd", ".seg.nhdr", ".seg.dcm", ".mrk.json", ".h5.json")

# The names that file managers, archivers and office programs leave behind, and those at the top of a drive.
HIDDEN_NAME = re.compile(
    r"(\.|~\$|\$recycle|__macosx).*|thumbs\.db|desktop\.ini|icon\r|system volume information|lost\+found",
    re.IGNORECASE | re.DOTALL,
)

# A DICOM series with fewer slices is taken for a scout or a screen capture. This was set by trial during development.
MIN_SLICES = 8
DICOM_PREAMBLE_BYTES = 128  # The DICOM standard puts the mark "DICM" after a preamble of this length.

# The errors of a write that found no room: a full disk, a full quota, and a limit on the size of files.
NO_ROOM_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

# The waits between attempts to replace a file, in seconds. They add up to about one second.
RETRY_DELAYS = (0.01, 0.03, 0.1, 0.3, 0.6)


def file_ending(path: FilePath) -> str:
    """Return the ending that names the file's format, in lower case, such as ".vtp" or ".nii.gz"."""
    name = Path(path).name.lower()
    for ending in DOUBLE_ENDINGS:
        if name.endswith(ending):
            return ending
    return Path(name).suffix


def checked_ending(path: FilePath, allowed: Collection[str]) -> str:
    """Return the file's ending, and refuse one that is not allowed."""
    ending = file_ending(path)
    if ending not in allowed:
        raise InputError(f"{path}: The name must end in one of {', '.join(allowed)}.")
    return ending


def expand_home(path: FilePath) -> Path:
    """Return the path with the home folder in place of a leading ~, which Python and Windows' shells do not expand."""
    path = Path(path)
    return path.expanduser() if path.parts[:1] == ("~",) else path


def existing_path(path: FilePath) -> Path:
    """Return the path with its ~ expanded, and refuse it unless it is a folder or a file that is not empty."""
    expanded = expand_home(path)
    if not expanded.exists():
        raise InputError(f"{path}: There is no such file or folder. Check the path.")
    if expanded.is_file() and expanded.stat().st_size == 0:
        raise InputError(f"{path}: The file is empty. Copy or export it again.")
    return expanded


def wrong_type_error(source: object, wanted: str, remedy: str) -> InputError:
    """Return the error for an object of the wrong type. `wanted` names the right kind, as in "an image"."""
    type_name = type(source).__name__
    if type_name.startswith("vtkMRML"):
        remedy = "In Slicer, pass nodes to ShapeMCLogic."
    return InputError(f"A {type_name} is not {wanted}. {remedy}")


def paths_among(*sources: object) -> list[Path]:
    """Return those of the sources that are paths, with their ~ expanded. A mapping stands for its values."""
    paths = []
    for source in sources:
        if isinstance(source, Mapping):
            paths += paths_among(*source.values())
        elif isinstance(source, str | PathLike):
            paths.append(expand_home(source))
    return paths


def check_distinct(output: FilePath, *inputs: object) -> None:
    """Refuse an output that is the same file as one of the inputs. Inputs that are not paths are ignored."""
    target = expand_home(output)
    if not target.exists():
        return
    for path in paths_among(*inputs):
        # Some network drives give all files the same identity, so the sizes must agree too.
        if path.exists() and path.samefile(target) and path.stat().st_size == target.stat().st_size:
            raise InputError(f"{output}: This is an input, which is never overwritten. Choose another name.")


def check_utf8_name(path: FilePath) -> None:
    """Refuse a path that is not valid Unicode, as from an old archive. ITK and VTK cannot open it."""
    # Python keeps each byte that it could not decode as a lone surrogate.
    if re.search("[\ud800-\udfff]", str(path)):
        raise InputError(f"The name {Path(path).name!a}, or that of a folder above it, is not in UTF-8. Rename it.")


def visible_files(folder: Path) -> list[Path]:
    """Return the files directly in a folder, sorted by name, without hidden files and those of the system."""
    return [path for path in _visible_entries(folder) if path.is_file()]


def visible_folders(folder: Path) -> list[Path]:
    """Return the folders directly in a folder, sorted by name, without hidden folders and those of the system."""
    return [path for path in _visible_entries(folder) if path.is_dir()]


def _visible_entries(folder: Path) -> list[Path]:
    entries = [path for path in folder.iterdir() if not HIDDEN_NAME.fullmatch(path.name)]
    # Paths sort differently on Windows than elsewhere, but strings do not.
    return sorted(entries, key=str)


def is_dicom(path: Path) -> bool:
    """Return whether the file is DICOM, by its ending or by its mark. DICOM files often have no ending."""
    with path.open("rb") as file:
        mark = file.read(DICOM_PREAMBLE_BYTES + 4)[DICOM_PREAMBLE_BYTES:]
    return mark == b"DICM" or file_ending(path) == ".dcm"


def read_text(path: FilePath) -> str:
    """Return the text of a UTF-8 file, without its byte order mark."""
    try:
        return existing_path(path).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: This is not UTF-8 text. Save it as UTF-8 (in a spreadsheet: CSV UTF-8).") from error


@contextmanager
def atomic_write(path: FilePath) -> Iterator[Path]:
    """Yield the path of a draft with the same ending, and move the draft onto `path` once the block has succeeded."""
    target = expand_home(path)
    draft = target.parent / f".draft-{os.urandom(6).hex()}{file_ending(target)}"
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        draft.touch()
    except (PermissionError, FileExistsError, NotADirectoryError) as error:
        raise cannot_write_error(path, error) from error
    try:
        yield draft
        if target.is_dir():
            raise InputError(f"{path}: This is a folder. Give the name of a file.")
        move_file(draft, target)
    except OSError as error:
        if error.errno not in NO_ROOM_ERRORS:
            raise
        raise incomplete_write_error(path) from error
    finally:
        draft.unlink(missing_ok=True)


def cannot_write_error(path: FilePath, error: OSError) -> InputError:
    """Return the error for a file or folder that could not be created."""
    return InputError(f"{path}: Cannot write here ({error.strerror}). Choose another folder.")


def incomplete_write_error(path: FilePath) -> OSError:
    """Return the error for a file that could be written only in part."""
    return OSError(f"Cannot write {path}: the disk seems to be full. No earlier file was changed. Free some space.")


def move_file(source: Path, target: Path) -> None:
    """Put a file in the place of another. Moving a file onto itself checks that no other program has it open.

    Windows cannot move a file that is open. A virus scanner or an indexer closes the file soon, so the move is tried
    several times. A spreadsheet keeps it open, and then the user is asked to close it.
    """
    for delay in RETRY_DELAYS:
        with suppress(PermissionError):
            source.replace(target)
            return
        time.sleep(delay)
    open_file = target if target.exists() else source
    raise InputError(f"{open_file}: The file is open in another program, or read-only. Close it, and try again.")
