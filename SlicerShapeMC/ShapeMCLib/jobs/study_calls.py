"""The functions that the tasks of studies call. They run in a worker process, so they must not import Slicer."""

from io import BytesIO
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from zipfile import ZipFile

from shapemc import Study, compare
from shapemc.interop import Progress, no_progress
from ShapeMCLib.jobs.calls import REPORT_NAME


def compare_cases(
    cases: Any,
    table: Any,
    workspace: Path,
    progress: Progress = no_progress,
    **options: Any,
) -> tuple[Study, bytes, bytes]:
    """Return the result of `shapemc.compare`, its HTML report, and a zip file of all that `Study.save` writes."""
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
