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
CT, SMALL_CT = DATA / "chest_ct_fullres" / "lidc_0001.nii.gz", DATA / "chest_ct" / "uiip_001.nrrd"
PHASES = [DATA / "popi_4dct" / f"phase_{phase}.nrrd" for phase in (10, 60)]
BREATHS = [[DATA / f"copd_lung_pairs/masks/case_0{n}_{phase}.nrrd" for phase in ("insp", "exp")] for n in range(1, 6)]
LEFT, BOTH_LABELS = {"structure": "left-lung"}, {"labels": [1, 2]}


@dataclass(frozen=True)
class Job:
    """`options` are Python's keywords. An input may be the `out` of an earlier job."""

    verb: str
    what: str
    inputs: list[Any] = field(default_factory=list)
    out: str = ""
    options: dict[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"{self.verb}, {self.what}" if self.what else self.verb

    def command(self) -> list[object]:
        values = {key.replace("_", "-"): ",".join(map(str, np.ravel(value))) for key, value in self.options.items()}
        words = [*self.verb.split(), *self.inputs, *["-o", self.out] * bool(self.out)]
        return [sys.executable, "-m", "shapemc", *words, *(f"--{key}={value}" for key, value in values.items())]


JOBS = [
    Job("--help", ""),
    Job("demo", "", [], "demo"),
    Job("segment", "a coarse CT", [SMALL_CT], "lungs.seg.nrrd"),
    Job("segment", "512 × 512 × 133", [CT], "lungs.seg.nrrd"),
    Job("segment", "DICOM", [DATA / "dicom_series" / "4dlung_113_phase40"], "lungs.seg.nrrd"),
    Job("build", "10 left lungs", LOBES[:10], "left", LEFT),
    Job("build", "3 left lungs, 200 points", LOBES[1:4], "coarse", LEFT | {"points": 200}),
    Job("build", "3 left lungs, 50,000 points", LOBES[1:4], "fine", LEFT | {"points": 50_000}),
    Job("build", "both lungs of 10 CTs", sorted(DATA.glob("chest_ct/*.nrrd")), "both", {"structure": "lungs"}),
    Job("build", "10 vertebra meshes", sorted(DATA.glob("verse_vertebrae/*.ply")), "vertebrae"),
    Job("build", "39 hippocampi", HIPPOCAMPI[:39], "hippocampi", BOTH_LABELS),
    Job("build", "360 rescaled hippocampi", ["rescaled"], "many", BOTH_LABELS),
    Job("build", "240 faces in 2D", [DATA / "imm_faces"], "faces", {"align": "similarity"}),
    Job("build", "10 left lungs by PIMC", LOBES[:10], "patches", LEFT | {"method": "pimc"}),
    Job("evaluate", "10 lungs", ["left"], "scores"),
    Job("evaluate", "240 faces", ["faces"], "scores"),
    Job("fit", "a hippocampus", ["hippocampi", HIPPOCAMPI[39]], "fitted.vtp"),
    Job("fit", "a lung's label map", ["left", LOBES[20]], "fitted.vtp"),
    Job("fit", "both lungs, 512 × 512 × 133 CT", ["both", CT], "fitted.vtp"),
    Job("correct", "a lung's label map", ["left", LOBES[20]], "corrected.nrrd"),
    Job("correct", "50,000 points", ["fine", LOBES[20]], "corrected.nrrd"),
    Job("export", "modes and scores", ["left"], "exported"),
    Job("export", "a figure", ["left"], "modes.png"),
    Job("sample", "100 meshes", ["left"], "meshes", {"count": 100}),
    Job("sample", "20 label maps", ["left"], "labels", {"count": 20, "format": "nii.gz"}),
    Job("info", "", ["left"]),
    Job("motion register", "a CT pair", PHASES, "field.nrrd"),
    Job("motion build", "5 mask pairs", ["breaths.csv"], "breath"),
    Job("motion predict", "a coarse CT", ["breath", SMALL_CT], "field.nrrd", {"tidal_volume": 0.5}),
    Job("motion predict", "512 × 512 × 133", ["breath", CT], "field.nrrd", {"tidal_volume": 0.5}),
]


def in_python(job: Job) -> Callable[[], object] | None:
    """The library's call, from the same files."""
    from shapemc import build, correct, evaluate, export, fit, motion, sample, segment_lungs

    inputs, out, options = job.inputs, f"python-{job.out}", job.options
    return {
        "segment": partial(segment_lungs, *inputs),
        "build": partial(build, inputs, out, **options),
        "evaluate": partial(evaluate, inputs, out),
        "fit": partial(fit, *inputs),
        "correct": lambda: correct(*inputs).labels,
        "export": partial(export, *inputs, out),
        "sample": partial(sample, *inputs, out, **options),
        "motion register": partial(motion.register, *inputs),
        "motion build": partial(motion.build, *inputs, out),
        "motion predict": lambda: motion.predict(*inputs, **options).field(),
    }.get(job.verb)


def in_slicer(job: Job) -> Callable[[], object] | None:
    """`ShapeMCLogic`'s call, from nodes to nodes. Cohorts stay files, as when the panel is given a folder."""
    import SimpleITK as sitk

    from shapemc.io.images import read_image
    from shapemc.io.models import MODEL_NAME

    sys.path.append(str(Path(__file__).resolve().parents[1] / "Testing"))
    from slicer_host.application import application

    application()
    from ShapeMCLib.logic import ShapeMCLogic
    from slicer_host.specimens import volume_from

    logic: Any = ShapeMCLogic()

    def node(given: Path | str) -> Any:
        if isinstance(given, str):
            return logic.open_model(Path(given, MODEL_NAME))
        return volume_from(sitk.DICOMOrient(read_image(given), "LPS"), given.name)

    on_nodes = {"segment": logic.segment, "fit": logic.fit, "correct": logic.correct}
    if method := (on_nodes | {"motion predict": logic.predict_motion}).get(job.verb):
        return partial(method, *map(node, job.inputs), **job.options)
    if job.verb == "motion build":
        return partial(logic.build_motion, [tuple(map(node, pair)) for pair in BREATHS])
    if job.verb == "evaluate":  # from the cases, so with their registration
        made = next(earlier for earlier in JOBS if earlier.out == job.inputs[0])
        return partial(logic.evaluate, made.inputs, **made.options)
    return partial(logic.build, job.inputs, **job.options) if job.verb == "build" else None
