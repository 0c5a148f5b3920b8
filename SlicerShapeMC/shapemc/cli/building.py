"""The commands that go from cases to a model: `demo`, `segment`, `build` and `evaluate`."""

from typing import Any

import shapemc
from shapemc.cli.arguments import (
    ALIGNMENTS,
    Commands,
    add_cohort_options,
    add_command,
    add_learning_options,
    whole_numbers,
    with_flags,
)
from shapemc.cli.bars import progress_bars

MAX_CASES_LISTED = 10  # More cases to check would push the summary off the screen.


def add_to(commands: Commands) -> None:
    """Add the parsers of this module's commands."""
    _add_demo(commands)
    _add_segment(commands)
    _add_build(commands)
    _add_evaluate(commands)


def _add_demo(commands: Commands) -> None:
    parser = add_command(commands, "demo", run_demo)
    add = parser.add_argument
    add("-o", "--out", default="demo", metavar="DIR", help="the folder for the results (default: demo)")
    add("--cases", dest="count", type=int, metavar="N", help="how many chests to make (default: 8)")
    add("--structure", choices=("right-lung", "left-lung", "lungs"), help="what to model (default: right-lung)")
    add_learning_options(parser)


def run_demo(**options: Any) -> None:
    """Make synthetic chest CTs, and build a lung model from them."""
    from shapemc.workflows.demo import demo

    with progress_bars() as progress:
        result = demo(progress=progress, **options)
    _print_build(result)
    print("These chests are synthetic: the model shows how ShapeMC works, and describes no real population.")


def _add_segment(commands: Commands) -> None:
    add = add_command(commands, "segment", run_segment).add_argument
    add("ct", metavar="CT", help="a NIfTI, NRRD or MetaImage file, or a DICOM folder")
    add("-o", "--out", required=True, metavar="FILE", help="the label map to write: lungs.seg.nrrd, or lungs.dcm")


def run_segment(ct: str, out: str) -> None:
    """Label the lungs of a chest CT: 1 is the right lung, and 2 is the left lung."""
    import numpy as np
    import SimpleITK as sitk

    shapemc.check_outputs([out], [ct])
    lungs = shapemc.segment_lungs(ct)
    shapemc.write_image(lungs, out)
    labels = sitk.GetArrayViewFromImage(lungs)
    voxel_litres = np.prod(lungs.GetSpacing()) / 1e6
    right_litres = np.count_nonzero(labels == 1) * voxel_litres
    left_litres = np.count_nonzero(labels == 2) * voxel_litres
    print(f"Right lung {right_litres:.2f} L, left lung {left_litres:.2f} L, in {out}")


def _add_build(commands: Commands) -> None:
    parser = add_command(commands, "build", run_build)
    parser.add_argument("-o", "--out", required=True, metavar="DIR", help="the folder for the results")
    parser.add_argument("--save-transforms", action="store_true", help="also write the deformation of each case")
    add_cohort_options(parser)
    add_learning_options(parser)


def run_build(**options: Any) -> None:
    """Build a shape model from CTs, segmentations, meshes or point sets."""
    with progress_bars() as progress:
        result = shapemc.build(progress=progress, **options)
    _print_build(result)


def _print_build(result: "shapemc.Build") -> None:
    for note in result.notes:
        print(note)
    for row in result.quality:
        if row.status == "skipped":
            print(f"Skipped {row.case}: {with_flags(row.notes)}")
    rows_to_check = [row for row in result.quality if row.status == "check"]
    for row in rows_to_check[:MAX_CASES_LISTED]:
        print(f"Check {row.case}: {row.notes}")
    if len(rows_to_check) > MAX_CASES_LISTED:
        print(f"Check {len(rows_to_check) - MAX_CASES_LISTED} more cases, which cases.csv lists.")
    model = result.model
    structures = " and ".join(structure.name for structure in model.domain.structures) or "the points"
    print(f"Modelled {structures} from {len(result.cohort)} cases: {len(model.mean)} points, {model.rank} modes.")
    print(f"The results are in {result.folder}. Start with report.html.")


def _add_evaluate(commands: Commands) -> None:
    parser = add_command(commands, "evaluate", run_evaluate)
    parser.add_argument(
        "-o", "--out", metavar="DIR", help="the folder for the tables and the report (default: the build's folder)"
    )
    add_cohort_options(parser)
    add = parser.add_argument_group("evaluation").add_argument
    add(
        "--methods",
        action="extend",
        type=lambda text: text.lower().replace(",", " ").split(),
        metavar="A,B",
        help="any of local, pimc, pca, fem and prior (default: local,pca,prior)",
    )
    add("--sizes", type=whole_numbers, metavar="5,10", help="numbers of training cases (default: up to 4/5 of all)")
    add("--draws", type=int, metavar="D", help="the number of random splits at each size (default: 5)")
    add("--rank", type=int, metavar="K", help="the maximum number of modes (default: each method chooses)")
    add("--align", choices=ALIGNMENTS, help="the pose to remove (default: as in the build, or rigid)")
    add("--seed", type=int, metavar="S", help="the seed of the splits and the methods (default: 0)")


def run_evaluate(inputs: list[str], out: str | None = None, **options: Any) -> None:
    """Measure how well each method models unseen cases. It takes the inputs of build, or the folder of a build."""
    if out is None:
        if len(inputs) > 1 or not shapemc.is_build_folder(inputs[0]):
            raise shapemc.InputError("These inputs are not a build's folder, so name a folder for the results with -o.")
        out = inputs[0]
    with progress_bars() as progress:
        evaluation = shapemc.evaluate(inputs, out, progress=progress, **options)
    for note in evaluation.notes:
        print(note)
    _print_scores(evaluation)
    print(f"The results are in {shapemc.evaluation_folder(out)}. Start with report.html.")


def _print_scores(evaluation: "shapemc.Evaluation") -> None:
    print("cases  method  completion  generalization  specificity  compactness")
    for score in sorted(evaluation.scores, key=lambda score: score.cases):
        completion = "" if score.completion is None else f"{score.completion:#.3g}"
        print(
            f"{score.cases:5}  {score.method:6}  {completion:>10}  {score.generalization:#14.3g}"
            f"  {score.specificity:#11.3g}  {score.compactness:11.0f}"
        )
    unit = evaluation.unit or "the unit of the inputs"
    print(f"Errors are in {unit}, and compactness is a number of modes. Smaller values are better.")
