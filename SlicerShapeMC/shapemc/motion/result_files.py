"""Registering or predicting from files to files, as the commands `shapemc motion register` and `predict` do.

One result is written under the name that the user gives, and the others beside it: `field.nrrd` has the neighbours
`field-jacobian.nrrd`, `field-trajectories.csv` and so on. All the names are checked before the long work starts, and
no input is overwritten.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from shapemc.errors import InputError
from shapemc.io.files import FilePath, check_distinct, checked_ending, file_ending
from shapemc.io.images import write_image
from shapemc.models.model import Model
from shapemc.motion.measuring import Breath, register, register_phases
from shapemc.motion.predicting import predict
from shapemc.motion.prediction import Prediction

FIELD_FORMATS = (".nrrd", ".nii", ".nii.gz", ".mha")


def write_registration(scans: Sequence[Any], out: FilePath, **options: Any) -> tuple[int, dict[Path, Breath]]:
    """Register two phases, or all the phases of a 4D CT, and write the fields.

    Args:
        scans: the inhale scan and the exhale scan, or more than two scans that are the phases of a 4D CT.
        out: the file of the field, such as "field.nrrd". A 4D CT gives "field-1.nrrd", "field-2.nrrd" and so on.
        **options: the keywords of `register` for two scans, and those of `register_phases` for more.

    Returns:
        The index of the scan at which the fields start, and the `Breath` that each file holds, in the order of the
        scans at which they end.

    Example:
        >>> scans = ["breaths/p1_inhale.nrrd", "breaths/p1_exhale.nrrd"]
        >>> inhale, breaths = shapemc.motion.write_registration(scans, "field.nrrd")
        >>> [path.name for path in breaths]
        ['field.nrrd']
    """
    is_pair = len(scans) == 2
    if len(scans) > 2 and options.keys() & {"mask", "exhale_mask", "landmarks"}:
        raise InputError("Masks and landmarks belong to one pair of phases. Give two scans, or leave them out.")
    paths = [Path(out)] if is_pair else [_path_beside(out, str(index + 1)) for index in range(len(scans))]
    _check_paths(out, paths, inputs=[*scans, *options.values()])

    if is_pair:
        inhale = 0
        breaths = [register(scans[0], scans[1], **options)]
    else:
        inhale, breaths = register_phases(scans, **options)
    breath_by_path = dict(zip(paths, breaths, strict=True))
    for path, breath in breath_by_path.items():
        breath.save(path)
    return inhale, breath_by_path


def write_prediction(
    model: Model | FilePath,
    scan: Any,
    out: FilePath,
    *,
    maps: bool = False,
    points: Any = None,
    tumour: Any = None,
    segment: str = "",
    **options: Any,
) -> tuple[Prediction, list[Path]]:
    """Predict a patient's motion, and write the field and any further results.

    Args:
        model: a motion model, its file, or the folder of its build.
        scan: a CT, a mask or a mesh of the patient's lungs, or its path.
        out: the file of the field, such as "field.nrrd".
        maps: whether to write the uncertainty in mm and the Jacobian, as images.
        points: points of the scan, or their file. Their trajectories are written as a table.
        tumour: a label map or a segmentation on the scan. The envelope of its segment is written.
        segment: the name or the label value of that segment, if `tumour` holds several.
        **options: the keywords of `predict`.

    Returns:
        The prediction, and the files that were written.

    Example:
        >>> prediction, paths = shapemc.motion.write_prediction("motion_out", "inhale.nii.gz", "field.nrrd", maps=True)
        >>> [path.name for path in paths]
        ['field.nrrd', 'field-uncertainty.nrrd', 'field-jacobian.nrrd']
    """
    if segment and tumour is None:
        raise InputError("A segment is chosen, but not its file. Give `tumour` too.")
    paths = {"field": Path(out)}
    if maps:
        paths["uncertainty"] = _path_beside(out, "uncertainty")
        paths["jacobian"] = _path_beside(out, "jacobian")
    if points is not None:
        paths["trajectories"] = _path_beside(out, "trajectories", ".csv")
    if tumour is not None:
        paths["envelope"] = _path_beside(out, "envelope", ".seg.nrrd")
    _check_paths(out, list(paths.values()), inputs=[model, scan, points, tumour, *options.values()])

    prediction = predict(model, scan, **options)
    # The tumour and the points can still be refused, so their results come first.
    if tumour is not None:
        if segment.isdecimal():
            envelope = prediction.envelope(tumour, labels=int(segment))
        else:
            envelope = prediction.envelope(tumour, structure=segment or None)
        write_image(envelope, paths["envelope"])
    if points is not None:
        prediction.save_trajectories(points, paths["trajectories"], space=options.get("space"))
    if maps:
        write_image(prediction.uncertainty(), paths["uncertainty"])
        write_image(prediction.jacobian(), paths["jacobian"])
    prediction.save(paths["field"])
    return prediction, list(paths.values())


def _path_beside(out: FilePath, suffix: str, ending: str | None = None) -> Path:
    """Return `out` with "-suffix" before its ending, and with another `ending` if one is given."""
    own_ending = file_ending(out)
    stem = str(out)[: len(str(out)) - len(own_ending)]
    return Path(f"{stem}-{suffix}{ending or own_ending}")


def _check_paths(out: FilePath, paths: list[Path], inputs: list[Any]) -> None:
    """Refuse a field in an unknown format, and any result that would overwrite one of the inputs that are paths."""
    checked_ending(out, FIELD_FORMATS)
    for path in paths:
        check_distinct(path, *inputs)
