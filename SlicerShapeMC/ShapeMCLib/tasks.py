"""The smaller pieces of background work."""

from functools import partial
from pathlib import Path

import numpy as np
import SimpleITK as sitk
import slicer

from shapemc.arrays import Floats, Ints
from shapemc.errors import InputError
from shapemc.geometry.mesh import joined
from shapemc.imaging.images import grid_of, image_on
from shapemc.io.images import is_image, read_image
from ShapeMCLib.cases import Case, add_cases, cases
from ShapeMCLib.jobs import calls
from ShapeMCLib.jobs.task import Task
from ShapeMCLib.nodes.colours import colour_by_parts
from ShapeMCLib.nodes.scene import Node, add_folder, folder_of, remove
from ShapeMCLib.nodes.segmentations import add_segmentation
from ShapeMCLib.nodes.surfaces import add_surface
from ShapeMCLib.nodes.volumes import add_volume
from ShapeMCLib.shape_model import ShapeModel


def sampling(count: int) -> Task[list[Case]]:
    """Make synthetic chest CTs and add them as cases. They go on from any that the scene has, so none repeats."""

    def finish(scans: dict[str, sitk.Image]) -> list[Case]:
        folder = add_folder("Synthetic chests", expanded=False)
        return add_cases(add_volume(scan, name, folder, derived=False) for name, scan in scans.items())[0]

    taken = {case.name for case in cases()}
    names = {f"Synthetic chest {seed}": seed for seed in range(1, len(taken) + count + 1)}
    seeds = dict([(name, seed) for name, seed in names.items() if name not in taken][:count])
    return Task("Making synthetic CTs", partial(calls.sample_scans, seeds), finish)


def can_preview(case: Case) -> bool:
    """Whether the case is an image file that has yet to be loaded."""
    return case.scan is None and case.path is not None and Path(case.path).exists() and is_image(case.path)


def previewing(case: Case) -> Task[Node]:
    """Load the case's file. Only one such volume is kept, apart from those that are being mended."""

    def finish(image: sitk.Image) -> Node:
        remove(*(other.preview for other in cases() if not other.mended))
        if image.GetNumberOfComponentsPerPixel() > 1:  # layers of segments
            image = image_on(grid_of(image), sitk.GetArrayViewFromImage(image).max(axis=-1))
        case.preview = add_volume(image, case.name)
        return case.preview

    return Task(f"Loading {case.name}", partial(read_image, Path(case.path)), finish, [case.node])


def mending(case: Case) -> Task[Node]:
    """Make the segmentation that a build would find, as a node that later builds use instead."""
    data: Node = case.data
    if not (is_image(data) if isinstance(data, Path) else isinstance(data, slicer.vtkMRMLVolumeNode)):
        raise InputError(f"{case.name} is a surface or a set of points, so it has no segmentation to mend.")

    def finish(labels: sitk.Image) -> Node:
        folder = folder_of(case.scan) if case.scan else 0
        case.mended = add_segmentation(labels, f"{case.name} segmentation", folder, case.scan)
        return case.mended

    return Task(f"Segmenting {case.name}", partial(calls.segments_to_mend, data), finish, [case.node])


def mapping(shown: ShapeModel, count: int, seed: int) -> Task[Node]:
    """Colour the model by its parts, and set its sphere map, in the same colours, beside it."""
    meshes = shown.model.domain.meshes(shown.model.mean)
    if not meshes or shown.model.mean.shape[1] != 3:
        raise InputError("Only a surface has a sphere map, and this model is a set of points.")

    def finish(result: tuple[Ints, list[Floats]]) -> Node:
        parts = result[0] if shown.model.domain.parts is None else shown.model.domain.parts
        mean = shown.model.mean
        radius = np.ptp(mean[:, 2]) / (2.2 * max(len(meshes), 1.5))
        beside = [mean[:, 0].max() + 1.4 * radius, *mean[:, 1:].mean(axis=0)]
        heights = 2.2 * radius * (np.arange(len(meshes)) - (len(meshes) - 1) / 2)
        balls = [m.at(radius * p + beside + [0, 0, z]) for m, p, z in zip(meshes, result[1], heights, strict=True)]
        remove(shown.sphere)
        shown.sphere = add_surface(joined(balls), f"{shown.node.GetName()} sphere map", shown.folder)
        shown.sphere.SetAndObserveTransformNodeID(shown.node.GetTransformNodeID())
        for node in (shown.node, shown.sphere):
            colour_by_parts(node, parts)
        return shown.sphere

    return Task("Mapping onto the sphere", partial(calls.parts_and_spheres, meshes, count, seed), finish, [shown.node])
