"""Predicting from files to files, as the command `shapemc motion predict` does."""

from pathlib import Path
from typing import Any

from shapemc.cases.contours import series_of_contours
from shapemc.errors import InputError
from shapemc.io.files import FilePath, checked_ending
from shapemc.io.images import CONTOUR_FORMATS, WRITTEN_LABELS, series_for_contours, write_image
from shapemc.io.output_checks import check_outputs
from shapemc.models.model import Model
from shapemc.motion.envelope import DEFAULT_CONFIDENCE, Envelope, check_confidence
from shapemc.motion.predicting import predict
from shapemc.motion.prediction import Prediction
from shapemc.motion.result_files import check_paths, path_beside


def write_prediction(
    model: Model | FilePath | None,
    scan: Any,
    out: FilePath,
    *,
    maps: bool = False,
    points: Any = None,
    tumour: Any = None,
    segment: str = "",
    envelope: FilePath | None = None,
    confidence: float | None = None,
    **options: Any,
) -> tuple[Prediction, Envelope | None, list[Path]]:
    """Predict a patient's motion, and write the field and any further results.

    Args:
        model: a motion model, its file, or the folder of its build. With None, the physical prior is used alone.
        scan: a CT, a mask or a mesh of the patient's lungs, or its path.
        out: the file of the field, such as "field.nrrd".
        maps: whether to write the uncertainty in mm and the Jacobian, as images.
        points: points of the scan, or their file. Their trajectories are written as a table.
        tumour: a label map, a segmentation or DICOM contours on the scan. The envelope of its segment is written.
        segment: the name or the label value of that segment, if `tumour` holds several.
        envelope: the file of that envelope: a label map, or a DICOM RTSTRUCT (.dcm) or SEG (.seg.dcm). By default it
            is a .seg.nrrd file beside the field.
        confidence: the confidence level of the envelope's margin, between 0 and 1. The default is 0.95.
        **options: the keywords of `predict`.

    Returns:
        The prediction, the envelope if there is a tumour, and the files that were written.

    Example:
        >>> *_, paths = shapemc.motion.write_prediction("motion_out", "inhale.nii.gz", "field.nrrd", maps=True)
        >>> [path.name for path in paths]
        ['field.nrrd', 'field-uncertainty.nrrd', 'field-jacobian.nrrd']
    """
    if segment and tumour is None:
        raise InputError("A segment is chosen, but not its file. Give `tumour` too.")
    if (envelope is not None or confidence is not None) and tumour is None:
        raise InputError("An envelope needs a tumour. Give `tumour` too.")
    confidence = DEFAULT_CONFIDENCE if confidence is None else confidence
    check_confidence(confidence)
    paths = {"field": Path(out)}
    if maps:
        paths["uncertainty"] = path_beside(out, "uncertainty")
        paths["jacobian"] = path_beside(out, "jacobian")
    if points is not None:
        paths["trajectories"] = path_beside(out, "trajectories", ".csv")
    if tumour is not None:
        paths["envelope"] = path_beside(out, "envelope", ".seg.nrrd") if envelope is None else Path(envelope)
    check_paths(out, list(paths.values()), inputs=[model, scan, points, tumour, *options.values()])
    check_outputs(list(paths.values()))
    dicom_source = None
    if envelope is not None and checked_ending(envelope, WRITTEN_LABELS) in CONTOUR_FORMATS:
        dicom_source = tumour if series_of_contours(tumour) else scan
        series_for_contours(envelope, dicom_source)  # This refuses a source without a series, before the long work.

    prediction = predict(model, scan, **options)
    # The tumour and the points can still be refused, so their results come first.
    parts = None
    if tumour is not None:
        if segment.isdecimal():
            parts = prediction.envelope_parts(tumour, labels=int(segment), confidence=confidence)
        else:
            parts = prediction.envelope_parts(tumour, structure=segment or None, confidence=confidence)
        parts.save(paths["envelope"], ct=dicom_source)
    if points is not None:
        prediction.save_trajectories(points, paths["trajectories"], space=options.get("space"))
    if maps:
        write_image(prediction.uncertainty(), paths["uncertainty"])
        write_image(prediction.jacobian(), paths["jacobian"])
    prediction.save(paths["field"])
    return prediction, parts, list(paths.values())
