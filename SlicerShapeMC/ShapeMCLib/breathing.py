"""A predicted breath in the scene: a transform node that follows its modes and its phase."""

from functools import partial
from io import BytesIO
from typing import Any
from zipfile import BadZipFile

import numpy as np
import SimpleITK as sitk
import slicer
from numpy.typing import ArrayLike

from shapemc.errors import InputError
from shapemc.geometry.affine import Affine
from shapemc.geometry.grid import Grid
from shapemc.geometry.mesh import Mesh
from shapemc.imaging.images import image_from_array
from shapemc.imaging.masks import Mask
from shapemc.motion import Prediction
from shapemc.motion.fields import MotionModes
from shapemc.parallel import one_blas_thread
from ShapeMCLib.jobs.calls import predict_motion
from ShapeMCLib.jobs.task import Task
from ShapeMCLib.model_files import DATA, attach, attached, attached_model
from ShapeMCLib.motion_model import MOTION_MODEL_ROLE
from ShapeMCLib.nodes.display import add_player, colour_voxels, is_playing, remove_player, set_visible
from ShapeMCLib.nodes.files import segment_of
from ShapeMCLib.nodes.images import (
    add_segmentation,
    add_volume,
    reference_volume,
    segment_id,
    segmentation_to_image,
    volume_to_image,
)
from ShapeMCLib.nodes.scene import Node, add_folder, add_node, folder_of, require, require_role
from ShapeMCLib.nodes.surfaces import add_surface
from ShapeMCLib.nodes.transforms import set_resampling
from ShapeMCLib.settings import JsonAttribute, NodeReference, Settings

BREATHING_ROLE = "ShapeMC.Breathing"
LABEL = "(population prediction)"
_CYCLE = ((1 - np.cos(np.linspace(0, 2 * np.pi, 16, endpoint=False))) / 2).round(2).tolist()


class BreathingNodes:
    """The nodes that belong to a prediction's lung surface, reached without loading its fields.

    Attributes:
        transform: carries whatever is placed under it from the scan's phase to the one that is shown.
        scan, tumour: copies, under the transform.
        envelope: the space that the tumour sweeps in the most probable breath, and its 95% margin.
        fraction: from 0 at the scan's phase to 1 at the other end of the breath.
    """

    transform, scan, tumour, envelope, browser = (
        NodeReference(),
        NodeReference(),
        NodeReference(),
        NodeReference(),
        NodeReference(),
    )
    name, coefficients, fraction = JsonAttribute(""), JsonAttribute([]), JsonAttribute(0.0)

    def __init__(self, node: Node) -> None:
        self.node = node

    @property
    def is_playing(self) -> bool:
        return is_playing(self.browser)

    def stop(self) -> None:
        """Pause at the frame that is shown."""
        if self.is_playing:
            self.browser.SetPlaybackActive(False)
            self.fraction = _CYCLE[self.browser.GetSelectedItemNumber() % len(_CYCLE)]

    def set_visible(self, visible: bool) -> None:
        for node in (self.node, self.tumour, self.envelope):
            set_visible(node, visible)


class Breathing(BreathingNodes):
    """`prediction` is the library's, in LPS, with the leading modes alone. All of it is saved with the node."""

    def __init__(self, node: Node, prediction: Prediction | None = None) -> None:
        super().__init__(node)
        try:
            self.prediction = prediction or _unpacked(attached(node, DATA))
        except (EOFError, ValueError, KeyError, BadZipFile):
            raise InputError(f"{node.GetName()} has no data: it was deleted or not saved. Predict again.") from None
        modes = self.prediction.modes.at(self.prediction.lungs.points)[1]
        self.litres = self.prediction.tidal_volume
        self.variances = np.einsum("kpd,kpd->k", modes, modes)

    @one_blas_thread()  # its idle threads would spin while Slicer resamples
    def show(self, coefficients: ArrayLike | None = None, fraction: float | None = None) -> None:
        """Move to these coefficients, in standard deviations, and this fraction of the breath. None leaves either."""
        self.stop()
        given = np.atleast_1d(np.asarray(self.coefficients if coefficients is None else coefficients, float))
        fraction = self.fraction if fraction is None else float(fraction)
        if not 0 <= fraction <= 1:
            raise InputError(f"The fraction of the breath must be from 0 to 1, not {fraction:g}.")
        field = self.prediction.resampling_field(given, fraction)
        remove_player(self.browser)  # which would put its own frame back
        set_resampling(self._transform(), field)
        self.coefficients, self.fraction = given.tolist(), fraction

    def play(self) -> Node:
        """Play one whole breath in four seconds, over and over, as a sequence of transforms. Returns its browser."""
        transform, frames = self._transform(), {part: slicer.vtkMRMLTransformNode() for part in set(_CYCLE)}
        remove_player(self.browser)
        for part, frame in frames.items():
            set_resampling(frame, self.prediction.resampling_field(self.coefficients, part))
        self.browser = add_player([frames[part] for part in _CYCLE], transform, f"{self.name} breath {LABEL}", 4)
        return self.browser

    def jacobian(self) -> Node:
        """A volume of the factor by which each place's volume changes in the whole breath, at the modes as shown.

        It is 0 outside the lungs, where the field was not learned.
        """
        transform, coarse = self._transform(), self.prediction.grid
        grid = coarse.subgrid(
            np.zeros(3), tuple(3 * size - 2 for size in coarse.size), 1 / 3
        )  # to follow their outline
        inside = Mask.from_mesh(self.prediction.lungs, grid).inside
        fine = sitk.Resample(
            self.prediction.jacobian(self.coefficients), image_from_array(grid, inside.astype(np.uint8))
        )
        ratios = sitk.GetArrayFromImage(fine) * inside
        node = add_volume(image_from_array(grid, ratios), f"{self.name} Jacobian {LABEL}", folder_of(self.node))
        node.SetAndObserveTransformNodeID(transform.GetID())
        colour_voxels(node, "Predicted\nvolume ratio", *np.percentile(ratios[inside], [1, 99]))
        return node

    def _transform(self) -> Node:
        if self.transform is None:
            raise InputError(f"The transform of {self.node.GetName()} was deleted. Predict again.")
        return self.transform


def packed(prediction: Prediction) -> bytes:
    file, modes, lungs, grid = BytesIO(), prediction.modes, prediction.lungs, prediction.grid
    np.savez(
        file,
        mean=modes.mean,
        modes=modes.modes,
        noise=modes.noise,
        size=grid.size,
        axes=grid.to_world.matrix,
        origin=grid.to_world.offset,
        phase=prediction.phase,
        points=lungs.points,
        faces=lungs.faces,
        corners=prediction.corners,
    )
    return file.getvalue()


def _unpacked(content: bytes) -> Prediction:
    saved = np.load(BytesIO(content))
    grid = Grid(tuple(saved["size"].tolist()), Affine(saved["axes"], saved["origin"]))
    modes = MotionModes(saved["mean"], saved["modes"], float(saved["noise"]), grid)
    return Prediction(modes, saved["phase"].item(), Mesh(saved["points"], saved["faces"]), saved["corners"])


def prediction_task(
    model: Node, scan: Node, tumour: Node | None = None, segment: str = "", **options: Any
) -> Task[Breathing]:
    require_role(model, MOTION_MODEL_ROLE, "a motion model")
    require(scan, "", "a CT or a lung segmentation")
    if isinstance(options.get("landmarks"), slicer.vtkMRMLNode):
        raise InputError("Give the landmarks as two point lists: (at inhale, at exhale).")
    if tumour is not None:
        require(tumour, "Segmentation", "a segmentation")
        segment = segment and segment_id(tumour, segment)

    def finish(result: tuple[Prediction, sitk.Image | None]) -> Breathing:
        (prediction, envelope), name = result, scan.GetName()
        volume = (
            reference_volume(scan)
            if scan.IsA("vtkMRMLSegmentationNode")
            else scan
            if scan.IsA("vtkMRMLVolumeNode")
            else None
        )
        image, labels = volume and volume_to_image(volume), tumour and segmentation_to_image(tumour, segment)
        folder = add_folder(f"{name} breathing {LABEL}")
        lungs = add_surface(prediction.lungs, f"{name} lungs {LABEL}", folder, role=BREATHING_ROLE)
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
    call = partial(predict_motion, attached_model(model), scan, swept, **options)
    return Task("Predicting the motion", call, finish)
