"""From a motion model and a scan to the nodes of a predicted breath. Copies move, and the user's nodes stay."""

from functools import partial
from typing import Any

import SimpleITK as sitk
import slicer

from shapemc.errors import InputError
from shapemc.motion import Prediction
from ShapeMCLib.calls.motion import predicted
from ShapeMCLib.jobs.task import Task
from ShapeMCLib.motion import breathing, building
from ShapeMCLib.motion.breathing import LABEL, Breathing, packed
from ShapeMCLib.nodes.model_data import DATA, attach, attached_model
from ShapeMCLib.nodes.scene import Node, add_folder, add_node, require, require_role
from ShapeMCLib.nodes.segmentations import add_segmentation, labels_of, scan_of, segment_id
from ShapeMCLib.nodes.surfaces import add_surface
from ShapeMCLib.nodes.values import segment_of
from ShapeMCLib.nodes.volumes import add_volume, image_of
from ShapeMCLib.settings import Settings


def predicting(
    model: Node, scan: Node, tumour: Node | None = None, segment: str = "", **options: Any
) -> Task[Breathing]:
    require_role(model, building.ROLE, "a motion model")
    require(scan, "", "a CT or a lung segmentation")
    if isinstance(options.get("landmarks"), slicer.vtkMRMLNode):
        raise InputError("Give the landmarks as two point lists: (at inhale, at exhale).")
    if tumour is not None:
        require(tumour, "Segmentation", "a segmentation")
        segment = segment and segment_id(tumour, segment)

    def finish(result: tuple[Prediction, sitk.Image | None]) -> Breathing:
        (prediction, envelope), name = result, scan.GetName()
        volume = (
            scan_of(scan) if scan.IsA("vtkMRMLSegmentationNode") else scan if scan.IsA("vtkMRMLVolumeNode") else None
        )
        image, labels = volume and image_of(volume), tumour and labels_of(tumour, segment)
        folder = add_folder(f"{name} breathing {LABEL}")
        lungs = add_surface(prediction.lungs, f"{name} lungs {LABEL}", folder, role=breathing.ROLE)
        lungs.GetDisplayNode().SetOpacity(0.35)
        lungs.GetDisplayNode().SetVisibility2D(image is None)
        attach(lungs, DATA, packed(prediction), folder)
        made = Breathing(lungs, prediction)
        made.name, made.transform = name, add_node("Transform", f"{name} motion {LABEL}", folder)
        made.show()
        if image is not None:
            made.scan = add_volume(image, f"{name} breathing {LABEL}", folder)
        if labels is not None and envelope is not None:
            made.tumour = add_segmentation(labels, f"{name} moving tumour {LABEL}", folder, derived=True)
            made.tumour.GetSegmentation().GetNthSegment(0).SetColor(1.0, 0.6, 0.1)  # unlike its envelope
            made.tumour.CreateClosedSurfaceRepresentation()
            made.envelope = add_segmentation(envelope, f"{name} tumour envelope {LABEL}", folder, derived=True)
            made.envelope.GetDisplayNode().SetOpacity2DFill(0.1)
        for node in filter(None, (lungs, made.scan, made.tumour)):
            node.SetAndObserveTransformNodeID(made.transform.GetID())
        Settings().breathing = lungs
        return made

    swept: Node = tumour and segment_of(tumour, segment)
    call = partial(predicted, attached_model(model), scan, swept, **options)
    return Task("Predicting the motion", call, finish)
