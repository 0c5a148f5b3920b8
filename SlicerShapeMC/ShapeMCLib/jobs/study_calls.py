"""The functions that the tasks of studies call. They run in a worker process, so they must not import Slicer.

The remedies in the library's messages name its keywords, whereas a user of the panel needs the name of a control.
So each function takes `remedies`, which maps words of the library's messages to those that replace them.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from zipfile import ZipFile

from shapemc import Cohort, InputError, Mesh, Study, TransferredLandmarks, compare, transfer_landmarks
from shapemc.interop import Floats, Progress, no_progress
from ShapeMCLib.jobs.calls import REPORT_NAME


def compare_cases(
    cases: Any,
    table: Any,
    workspace: Path,
    remedies: Mapping[str, str] | None = None,
    progress: Progress = no_progress,
    **options: Any,
) -> tuple[Study, bytes, bytes]:
    """Return the result of `shapemc.compare`, its HTML report, and a zip file of all that `Study.save` writes."""
    with _replaced_in_errors(remedies):
        study = compare(cases, table, progress=progress, **options)
    progress("Drawing the report", 0, 0)
    archive = BytesIO()
    with TemporaryDirectory(dir=workspace, ignore_cleanup_errors=True) as folder, ZipFile(archive, "w") as zip_file:
        study.save(folder)
        report = Path(folder, REPORT_NAME).read_bytes()
        for path in sorted(Path(folder).rglob("*")):
            name = path.relative_to(folder).as_posix()
            if path.is_file() and not name.startswith("."):  # The hidden folder only records what was written.
                zip_file.write(path, name)
    return study, report, archive.getvalue()


def carry_landmarks(
    cohort: Cohort, points: Floats, on: str | Mesh, names: Sequence[str], remedies: Mapping[str, str] | None = None
) -> TransferredLandmarks:
    """Return the result of `shapemc.transfer_landmarks`."""
    with _replaced_in_errors(remedies):
        return transfer_landmarks(cohort, points, on=on, names=names)


@contextmanager
def _replaced_in_errors(remedies: Mapping[str, str] | None) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        message = str(error)
        for library_words, panel_words in (remedies or {}).items():
            message = message.replace(library_words, panel_words)
        raise InputError(message) from None
