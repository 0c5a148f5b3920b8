"""An evaluation's files. They never take the place of a build's, nor a build's of theirs."""

import json
from dataclasses import asdict, replace
from pathlib import Path

from shapemc.errors import InputError
from shapemc.io.files import FilePath
from shapemc.io.models import MODEL_NAME
from shapemc.io.tables import write_table
from shapemc.models.evaluation import Evaluation, Score, TradeOff
from shapemc.models.model import Model
from shapemc.report.page import write_report
from shapemc.workflows.output import Output
from shapemc.workflows.subjects import Subjects

_RECORD = "evaluation.json"


def evaluation_folder(out: FilePath) -> Path:
    """Where an evaluation into `out` is written: there, or in `evaluation/` if `out` holds a build."""
    folder = Path(out).expanduser().absolute()
    return folder / "evaluation" if (folder / MODEL_NAME).exists() else folder


def publish_evaluation(evaluation: Evaluation, model: Model, subjects: Subjects, output: Output) -> Evaluation:
    """Write the files, and add to the notes any earlier file that had to be moved aside."""
    record = asdict(replace(evaluation, notes=()))  # the notes name paths
    write_table(output.drafts / "evaluation.csv", record["scores"])
    write_table(output.drafts / "tradeoff.csv", record["tradeoff"])
    (output.drafts / _RECORD).write_text(json.dumps(record), encoding="utf-8")
    write_report(output.drafts / "report.html", model, subjects.cohort.names, subjects.quality, evaluation)
    return replace(evaluation, notes=(*evaluation.notes, *output.publish(subjects.paths, "evaluation")))


def load_evaluation(out: FilePath) -> Evaluation:
    """The evaluation that was written to the folder `out`, without its notes.

    Example:
        >>> shapemc.load_evaluation("out").scores
    """
    places = (evaluation_folder(out) / _RECORD, Path(out).expanduser() / _RECORD)
    path = next((place for place in places if place.is_file()), None)
    if path is None:
        raise InputError(f"{out}: There is no evaluation here. Run shapemc evaluate with this output folder.")
    try:
        record = json.loads(path.read_bytes())
        scores, tradeoff = (Score(**row) for row in record["scores"]), (TradeOff(**row) for row in record["tradeoff"])
        return Evaluation(tuple(scores), tuple(tradeoff), record["cases"], record["draws"], record["unit"])
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path}: This is damaged ({error}). Evaluate again.") from error
