"""Each feature through the command line, Python and Slicer's logic, on small and large inputs. Needs Linux.

    python benchmarks/everything.py [WORD...]     only the rows that hold one of the words

Each row runs in a process of its own. A command's time includes starting Python; the others' leaves out the imports.
"""

import shlex
import sys
import time
from collections.abc import Callable
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from common import DATA, measured_command

LOBES = sorted((DATA / "lidc_lobe_masks").glob("*.nrrd"))
CT = DATA / "chest_ct_fullres" / "lidc_0001.nii.gz"
POPI = DATA / "popi_4dct"
COPD = DATA / "copd_lung_pairs" / "masks"
LEFT = "--structure left-lung"


def listed(*paths: Path) -> str:
    return shlex.join(map(str, paths))


# Later rows use the left lung's model in `left`, and the motion model in `breath`.
COMMANDS = {
    "help": "--help",
    "demo": "demo -o demo",
    "segment, 512 × 512 × 133": f"segment {listed(CT)} -o lungs.seg.nrrd",
    "segment, DICOM": f"segment {listed(DATA / 'dicom_series' / '4dlung_113_phase40')} -o lungs.seg.nrrd",
    "build, 10 left lungs": f"build {listed(*LOBES[:10])} {LEFT} -o left",
    "build, the same again": f"build {listed(*LOBES[:10])} {LEFT} -o left",
    "build, 3 left lungs, 200 points": f"build {listed(*LOBES[1:4])} {LEFT} --points 200 -o coarse",
    "build, 3 left lungs, 50,000 points": f"build {listed(*LOBES[1:4])} {LEFT} --points 50000 -o fine",
    "build, both lungs of 10 CTs": f"build {listed(DATA / 'chest_ct')} --structure lungs -o ct",
    "build, 40 hippocampi": f"build {listed(DATA / 'hippocampus_masks')} --labels 1,2 -o hippocampi",
    "build, 10 vertebra meshes": f"build {listed(DATA / 'verse_vertebrae')} -o vertebrae",
    "build, 240 faces in 2D": f"build {listed(DATA / 'imm_faces')} --align similarity -o faces",
    "evaluate, 10 lungs": "evaluate left -o evaluation",
    "fit, one label map": f"fit left/model.shapemc {listed(LOBES[20])} -o fitted.vtp",
    "correct, one label map": f"correct left/model.shapemc {listed(LOBES[20])} -o corrected.nrrd",
    "correct, 50,000 points": f"correct fine/model.shapemc {listed(LOBES[20])} -o corrected.nrrd",
    "export, modes and scores": "export left -o exported",
    "sample, 100 meshes": "sample left -o meshes -n 100",
    "sample, 20 label maps": "sample left -o labels -n 20 --format nii.gz",
    "info": "info left",
    "motion register, 5 mm CTs": f"motion register {listed(POPI / 'phase_10.nrrd', POPI / 'phase_60.nrrd')} -o f.nrrd",
    "motion build, 5 mask pairs": "motion build breaths.csv -o breath",
    "motion predict, 512 × 512 × 133": f"motion predict breath {listed(CT)} -o f.nrrd --tidal-volume 0.5",
}
NEEDS = {
    "left": "build, 10 left lungs",
    "fine": "build, 3 left lungs, 50,000 points",
    "breath": "motion build, 5 mask pairs",
}
CALLS = ("segment", "build", "learn", "fit", "correct", "motion predict")


def python_calls() -> dict[str, Callable[[], object]]:
    from shapemc import build, correct, fit, learn, load, motion, segment_lungs
    from shapemc.io.images import read_image

    ct, mask, model = read_image(CT), read_image(LOBES[20]), load("left")
    shapes = model.sample(10)
    return {
        "segment": lambda: segment_lungs(ct),
        "build": lambda: build(LOBES[:10], "scripted", structure="left-lung"),
        "learn": lambda: learn(shapes, faces=model.domain.faces),
        "fit": lambda: fit(model, mask),
        "correct": lambda: correct(model, mask),
        "motion predict": lambda: motion.predict("breath/model.shapemc", ct, tidal_volume=0.5).field(),
    }


def slicer_calls() -> dict[str, Callable[[], object]]:
    import SimpleITK as sitk

    sys.path.append(str(Path(__file__).resolve().parents[1] / "Testing"))
    from slicer_host.application import application

    application()
    from ShapeMCLib.logic import ShapeMCLogic
    from slicer_host.specimens import segmentation_from, volume_from

    logic: Any = ShapeMCLogic()
    ct = volume_from(sitk.DICOMOrient(sitk.ReadImage(CT), "LPS"), "CT")
    mask = segmentation_from(sitk.BinaryThreshold(sitk.ReadImage(LOBES[20]), 7, 8), "Lung", ["left lung"])
    model, breath = logic.open_model("left/model.shapemc"), logic.open_model("breath/model.shapemc")
    shapes = [logic.instance(model, [mode / 5 - 1] * (mode + 1)) for mode in range(10)]
    return {
        "segment": lambda: logic.segment(ct),
        "build": lambda: logic.build(LOBES[:10], structure="left-lung"),
        "learn": lambda: logic.learn(shapes),
        "fit": lambda: logic.fit(model, mask),
        "correct": lambda: logic.correct(model, mask),
        "motion predict": lambda: logic.predict_motion(breath, ct, tidal_volume=0.5),
    }


def time_one_call(interface: str, name: str) -> None:
    call = (python_calls() if interface == "Python" else slicer_calls())[name]
    start = time.perf_counter()
    call()
    Path("seconds").write_text(str(time.perf_counter() - start))


def main(words: list[str]) -> None:
    def is_wanted(row: str) -> bool:
        return not words or any(word in row for word in words)

    def command(name: str) -> tuple[float, float]:
        return measured_command([sys.executable, "-m", "shapemc", *shlex.split(COMMANDS[name])])

    def prepare(*folders: str) -> None:
        for folder in folders:
            if not Path(folder).exists():
                command(NEEDS[folder])

    rows = (f"{n},{COPD}/case_0{n}_insp.nrrd,{COPD}/case_0{n}_exp.nrrd\n" for n in range(1, 6))
    Path("breaths.csv").write_text("case,inhale,exhale\n" + "".join(rows))
    print("| interface | what | s | peak GB |\n|---|---|---|---|")
    for name in filter(lambda name: is_wanted(f"command {name}"), COMMANDS):
        prepare(*(folder for folder in NEEDS if f" {folder}" in COMMANDS[name].partition(" -o")[0].replace(LEFT, "")))
        print("| command | {} | {:.2f} | {:.2f} |".format(name, *command(name)), flush=True)
    for interface in ("Python", "Slicer"):
        for name in filter(lambda name: is_wanted(f"{interface} {name}"), CALLS):
            prepare("left", "breath")
            gigabytes = measured_command([sys.executable, __file__, "--one", interface, name])[1]
            print(f"| {interface} | {name} | {float(Path('seconds').read_text()):.2f} | {gigabytes:.2f} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--one"]:
        time_one_call(*sys.argv[2:])
    else:
        with TemporaryDirectory() as scratch, chdir(scratch):
            main(sys.argv[1:])
