"""An evaluation's files. They never take the place of a build's, nor a build's of theirs."""

import json
from dataclasses import asdict, replace
from os import PathLike
from pathlib import Path

from shapemc.errors import InputError
from shapemc.io.files import FilePath, expanded
from shapemc.io.models import MODEL_NAME
from shapemc.io.tables import write_table
from shapemc.models.evaluation import Evaluation, Score, TradeOff

_RECORD = "evaluation.json"


def evaluation_folder(out: FilePath) -> Path:
    """Where an evaluation into `out` is written: there, or in `evaluation/` if `out` holds a build."""
    folder = expanded(out).absolute()
    return folder / "evaluation" if (folder / MODEL_NAME).exists() else folder


def write_evaluation(evaluation: Evaluation, folder: Path) -> None:
    """Write the tables, and the record that `load_evaluation` reads."""
    record = asdict(replace(evaluation, notes=()))  # the notes name paths
    write_table(folder / "evaluation.csv", record["scores"])
    write_table(folder / "tradeoff.csv", record["tradeoff"])
    (folder / _RECORD).write_text(json.dumps(record), encoding="utf-8")


def is_evaluation(source: object) -> bool:
    """Whether this is an evaluation, or a folder that holds one and no build."""
    if not isinstance(source, str | PathLike):
        return isinstance(source, Evaluation)
    return (expanded(source) / _RECORD).is_file() and not (expanded(source) / MODEL_NAME).exists()


def load_evaluation(out: Evaluation | FilePath) -> Evaluation:
    """The evaluation that was written to the folder `out`, without its notes.

    Example:
        >>> shapemc.load_evaluation("out").scores
    """
    if isinstance(out, Evaluation):
        return out
    places = (evaluation_folder(out) / _RECORD, expanded(out) / _RECORD)
    path = next((place for place in places if place.is_file()), None)
    if path is None:
        raise InputError(f"{out}: There is no evaluation here. Run shapemc evaluate with this output folder.")
    try:
        record = json.loads(path.read_bytes())
        scores, tradeoff = (Score(**row) for row in record["scores"]), (TradeOff(**row) for row in record["tradeoff"])
        return Evaluation(tuple(scores), tuple(tradeoff), record["cases"], record["draws"], record["unit"])
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path}: This is damaged ({error}). Evaluate again.") from error
