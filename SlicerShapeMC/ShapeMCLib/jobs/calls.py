"""The functions that tasks call where one library function is not enough.

They run in a worker process, so this module must not import Slicer, and their values must be picklable.
"""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK as sitk

from shapemc import Build, Evaluation, Mesh, build, correspond, evaluate, parameterize, partition
from shapemc.imaging.phantom import chest_phantom
from shapemc.interop import (
    AtlasToCase,
    Floats,
    Ints,
    Progress,
    case_transforms,
    dicom_files_under,
    no_progress,
    read_as_segmentation,
    scan_under,
)

REPORT_NAME = "report.html"  # in the output folder of a build or an evaluation


def sample_scans(seeds: Mapping[str, int], progress: Progress = no_progress) -> dict[str, sitk.Image]:
    """Return one synthetic chest CT for each name and seed."""
    scans = {}
    for done_count, (name, seed) in enumerate(seeds.items()):
        progress("Making synthetic CTs", done_count, len(seeds))
        scans[name] = chest_phantom(seed).ct
    return scans


def read_patient(path: Path, structure: str = "") -> tuple[sitk.Image, sitk.Image | None, list[Path]]:
    """Return a case as a segmentation, its CT if that was found, and the DICOM files of that CT."""
    labels = read_as_segmentation(path, structure)
    ct = scan_under(labels)
    return labels, ct, dicom_files_under(labels)


def build_shape_model(
    inputs: Mapping[str, Any], out: Path, *, transforms: bool = False, **options: Any
) -> tuple[Build, dict[str, AtlasToCase]]:
    """Return the result of `shapemc.build`, and, if `transforms` is set, the transform from the atlas to each case."""
    result = build(inputs, out, **options)
    transforms_by_case = case_transforms(result.cohort) if transforms else {}
    # The cohort's own deformations refer to the build's cache, and need not be sent to Slicer.
    cohort = replace(result.cohort, deformations=())
    return replace(result, cohort=cohort), transforms_by_case


def evaluate_cases(inputs: Mapping[str, Any], workspace: Path, **options: Any) -> tuple[Evaluation, bytes]:
    """Return the result of `shapemc.evaluate`, and its report as HTML.

    The cases first go through a build in the folder that the panel's builds use.
    So cases that an earlier build has segmented and registered are not processed again.
    """
    # The keywords that `evaluate` shares with `correspond` are about the cases, so the build takes them.
    scoring_keywords = inspect.signature(evaluate).parameters.keys() - inspect.signature(correspond).parameters.keys()
    case_options = {name: value for name, value in options.items() if name not in scoring_keywords}
    built = build(inputs, workspace / "build", method="pca", **case_options)

    evaluation_keywords = scoring_keywords | {"jobs", "progress"}
    evaluation_options = {name: value for name, value in options.items() if name in evaluation_keywords}
    out = workspace / "evaluation"
    evaluation = evaluate(built, out, **evaluation_options)

    notes = tuple(f"{row.case} was left out. {row.notes}" for row in built.quality if row.status == "skipped")
    return replace(evaluation, notes=notes), (out / REPORT_NAME).read_bytes()


def partition_and_parameterize(meshes: Sequence[Mesh], part_count: int, seed: int) -> tuple[Ints, list[Floats]]:
    """Cut each mesh into `part_count` parts, and map it onto the unit sphere.

    Returns:
        The (points,) part of each point of all meshes in turn, numbered from 0 without repeats between the meshes.
        For each mesh, its (n, 3) points on the sphere.
    """
    parts = []
    for index, mesh in enumerate(meshes):
        parts.append(partition(mesh, part_count, seed=seed) + index * part_count)
    return np.concatenate(parts), [parameterize(mesh) for mesh in meshes]
