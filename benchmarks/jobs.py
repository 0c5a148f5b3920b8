"""The jobs that everything.py times, and how each interface is asked for them."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from common import DATA

LOBES = sorted((DATA / "lidc_lobe_masks").glob("*.nrrd"))
HIPPOCAMPI = sorted((DATA / "hippocampus_masks").glob("*.nii.gz"))
CT = DATA / "chest_ct_fullres" / "lidc_0001.nii.gz"
SMALL_CT = DATA / "chest_ct" / "uiip_001.nrrd"
TUMOUR_CT = DATA / "nsclc_lung_masks" / "lung1_001.nrrd"
TUMOUR = DATA / "nsclc_lung_masks" / "lung1_001_gtv.nrrd"
DICOM_CT = DATA / "dicom_series" / "4dlung_113_phase40"
ALL_PHASES = sorted((DATA / "popi_4dct").glob("phase_*.nrrd"))
PHASES = [DATA / "popi_4dct" / f"phase_{phase}.nrrd" for phase in (10, 60)]
COPD_MASKS = DATA / "copd_lung_pairs" / "masks"
BREATHS = [(COPD_MASKS / f"case_0{case}_insp.nrrd", COPD_MASKS / f"case_0{case}_exp.nrrd") for case in range(1, 6)]
RIGHT_LUNG_LABELS = [4, 5, 6, 516, 517, 518]  # in the lobe maps
LEFT = {"structure": "left-lung"}
BOTH_LABELS = {"labels": [1, 2]}  # the two parts of a hippocampus


@dataclass(frozen=True)
class Job:
    """One row of the table.

    Attributes:
        verb: the command, such as "build" or "motion predict".
        description: of the inputs, for the row's title.
        inputs: paths of the data, the `out` of an earlier job, or the name of a file that job_inputs.py makes.
        out: the output file or folder, relative to the working folder.
        options: the keywords of the Python function.
    """

    verb: str
    description: str
    inputs: list[Any] = field(default_factory=list)
    out: str = ""
    options: dict[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"{self.verb}, {self.description}" if self.description else self.verb

    def command(self) -> list[object]:
        """Return the job's command line."""
        words = [sys.executable, "-m", "shapemc", *self.verb.split(), *self.inputs]
        if self.out:
            words += ["-o", self.out]
        for keyword, value in self.options.items():
            flag = "--" + keyword.replace("_", "-")
            text = ",".join(map(str, np.ravel(value)))
            words.append(flag if value is True else f"{flag}={text}")
        return words


JOBS = [
    Job("--help", ""),
    Job("demo", "", [], "demo"),
    Job("segment", "a coarse CT", [SMALL_CT], "lungs.seg.nrrd"),
    Job("segment", "512 × 512 × 133", [CT], "lungs.seg.nrrd"),
    Job("segment", "DICOM", [DICOM_CT], "lungs.seg.nrrd"),
    Job("build", "10 left lungs", LOBES[:10], "left", LEFT),
    Job("build", "3 left lungs, 200 points", LOBES[1:4], "coarse", LEFT | {"points": 200}),
    Job("build", "3 left lungs, 50,000 points", LOBES[1:4], "fine", LEFT | {"points": 50_000}),
    Job("build", "both lungs of 10 CTs", sorted(DATA.glob("chest_ct/*.nrrd")), "both", {"structure": "lungs"}),
    Job("build", "10 vertebra meshes", sorted(DATA.glob("verse_vertebrae/*.ply")), "vertebrae"),
    Job("build", "39 hippocampi", HIPPOCAMPI[:39], "hippocampi", BOTH_LABELS),
    Job("build", "360 rescaled hippocampi", ["rescaled"], "many", BOTH_LABELS | {"allow_repeats": True}),
    Job("build", "240 faces in 2D", [DATA / "imm_faces"], "faces", {"align": "similarity"}),
    Job("build", "10 left lungs by PIMC", LOBES[:10], "patches", LEFT | {"method": "pimc"}),
    Job("evaluate", "10 lungs", ["left"], "scores"),
    Job("evaluate", "240 faces", ["faces"], "scores"),
    Job("compare", "10 lungs", ["left", "left.csv"], "study", {"by": "group"}),
    Job("compare", "360 hippocampi", ["many", "many.csv"], "study", {"by": "group", "adjust": ["age"]}),
    Job("propagate", "20 points to 10 lungs", ["left", "left.mrk.json"], "landmarks"),
    Job("propagate", "20 points to 360 hippocampi", ["many", "many.mrk.json"], "landmarks"),
    Job("fit", "a hippocampus", ["hippocampi", HIPPOCAMPI[39]], "fitted.vtp"),
    Job("fit", "a lung's label map", ["left", LOBES[20]], "fitted.vtp"),
    Job("fit", "both lungs, 512 × 512 × 133 CT", ["both", CT], "fitted.vtp"),
    Job("fit", "3 slices of a hippocampus", ["hippocampi", "painted_hippocampus.nrrd"], "fitted.nrrd"),
    Job("fit", "5 slices of a lung", ["left", "painted_lung.nrrd"], "fitted.nrrd"),
    Job("fit", "20 clicks on a lung", ["left", "clicks.mrk.json"], "fitted.vtp"),
    Job("edit", "20 control points of a lung", ["left", LOBES[20]], "edited.vtp", {"to": "clicks.mrk.json"}),
    Job("correct", "a hippocampus", ["hippocampi", HIPPOCAMPI[39]], "corrected.nrrd"),
    Job("correct", "a lung's label map", ["left", LOBES[20]], "corrected.nrrd"),
    Job("correct", "50,000 points", ["fine", LOBES[20]], "corrected.nrrd"),
    Job("correct", "both lungs, 512 × 512 × 133 CT", ["both", CT], "corrected.nrrd"),
    Job("correct", "both lungs, DICOM to RTSTRUCT", ["both", DICOM_CT], "corrected.dcm"),
    Job("export", "modes and scores", ["left"], "exported"),
    Job("export", "modes and scores, 50,000 points", ["fine"], "exported_fine"),
    Job("export", "a figure", ["left"], "modes.png"),
    Job("sample", "100 meshes", ["left"], "meshes", {"count": 100}),
    Job("sample", "20 label maps", ["left"], "labels", {"count": 20, "format": "nii.gz"}),
    Job("info", "", ["left"]),
    Job("motion register", "a CT pair", PHASES, "field.nrrd"),
    Job("motion register", "a 4D CT of 10 phases", ALL_PHASES, "field.nrrd"),
    Job("motion build", "5 mask pairs", ["breaths.csv"], "breath"),
    Job("motion predict", "a coarse CT", ["breath", SMALL_CT], "field.nrrd", {"tidal_volume": 0.5}),
    Job("motion predict", "512 × 512 × 133", ["breath", CT], "field.nrrd", {"tidal_volume": 0.5}),
    Job("motion predict", "with a tumour", ["breath", TUMOUR_CT], "field.nrrd", {"tumour": TUMOUR, "maps": True}),
]


def job_that_writes(out: str) -> Job:
    return next(job for job in JOBS if job.out == out)


def python_call(job: Job) -> Callable[[], object] | None:
    """Return the library's call for the job, which reads and writes the same files as the command, or else None."""
    from shapemc import (
        build,
        compare,
        correct,
        edit_case,
        evaluate,
        export,
        fit,
        sample,
        segment_lungs,
        transfer_landmarks,
        write_image,
    )
    from shapemc.motion import build as build_motion
    from shapemc.motion import write_prediction, write_registration

    inputs = job.inputs
    options = job.options
    out = f"python-{job.out}"
    calls = {
        "segment": lambda: write_image(segment_lungs(*inputs), out),
        "build": lambda: build(inputs, out, **options),
        "evaluate": lambda: evaluate(inputs, out),
        "compare": lambda: compare(*inputs, **options).save(out),
        "propagate": lambda: transfer_landmarks(*inputs).save(out),
        "fit": lambda: fit(*inputs).save(out),
        "edit": lambda: edit_case(*inputs, options["to"]).save(out),
        "correct": lambda: correct(*inputs).save(out),
        "export": lambda: export(*inputs, out),
        "sample": lambda: sample(*inputs, out, **options),
        "motion register": lambda: write_registration(inputs, out),
        "motion build": lambda: build_motion(*inputs, out),
        "motion predict": lambda: write_prediction(*inputs, out, **options),
    }
    return calls.get(job.verb)


def slicer_call(job: Job) -> Callable[[], object] | None:
    """Return the call of `ShapeMCLogic` for the job, from nodes to nodes. It is None if there is none.

    A cohort stays in its files, as when the panel is given a folder.
    """
    import SimpleITK as sitk

    from shapemc.io.images import read_image
    from shapemc.io.models import MODEL_NAME

    sys.path.append(str(Path(__file__).resolve().parents[1] / "Testing"))
    from slicer_host.application import application

    application()
    from ShapeMCLib.logic import ShapeMCLogic
    from slicer_host.specimens import volume_from

    logic: Any = ShapeMCLogic()

    def load_node(source: Path | str) -> Any:
        if Path(source, MODEL_NAME).exists():  # the folder of an earlier build
            return logic.open_model(Path(source, MODEL_NAME))
        return volume_from(sitk.DICOMOrient(read_image(source), "LPS"), Path(source).name)

    if "clicks.mrk.json" in job.inputs or "tumour" in job.options:  # These would need nodes of other kinds.
        return None

    methods_on_nodes = {
        "segment": logic.segment,
        "fit": logic.fit,
        "correct": logic.correct,
        "motion predict": logic.predict_motion,
    }
    if job.verb in methods_on_nodes:
        return partial(methods_on_nodes[job.verb], *map(load_node, job.inputs), **job.options)
    if job.verb == "compare":
        return partial(logic.compare, *job.inputs, **job.options)
    if job.verb == "motion register":
        return partial(logic.measure_motion, [load_node(path) for path in job.inputs])
    if job.verb == "motion build":
        return partial(logic.build_motion, [(load_node(inhale), load_node(exhale)) for inhale, exhale in BREATHS])
    if job.verb == "evaluate":  # Slicer starts from the cases, so its time includes their registration
        build_job = job_that_writes(job.inputs[0])
        return partial(logic.evaluate, build_job.inputs, **build_job.options)
    if job.verb == "build":
        return partial(logic.build, job.inputs, **job.options)
    return None
