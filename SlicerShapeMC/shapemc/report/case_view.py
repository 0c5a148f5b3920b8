"""What `report.html` shows of one case: its shape, its marked regions, and slices through the worst of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from io import BytesIO

import numpy as np
from PIL import Image
from scipy.sparse.csgraph import connected_components

from shapemc.arrays import Bools, Floats, Ints
from shapemc.fitting.screening import SuspectedFault
from shapemc.geometry.mesh import Mesh
from shapemc.imaging.ct_preview import CtPreview
from shapemc.models.cohort import Cohort
from shapemc.report.ct_slices import LINE_WIDTH, SLICE_VIEWS, Outline, draw_slice
from shapemc.report.drawing import Camera

# Colours of Okabe and Ito's palette, as RGB.
SUSPECT_COLOUR = (230, 110, 0)
UNSEEN_COLOUR = (86, 180, 233)
SEGMENTATION_COLOUR = (0, 190, 130)
LANDMARK_COLOUR = (240, 228, 66)

MARK_WIDTH = 2 * LINE_WIDTH
SLICE_GAP = 4  # pixels between two slices
SLICE_SIZE = 96  # drawing units, which gives 288 pixels
SLICE_WIDTH_OVER_EXTENT = 1.2  # A slice is this much wider than the shape's longest side.

# With the largest shape that the page holds, slices of this size keep a report of 100 cases under 10 MB.
MAX_SLICE_BYTES = 27_000
JPEG_QUALITIES = (70, 50, 30, 15, 5)  # The first that is small enough is used.


@dataclass(frozen=True, eq=False)
class Slices:
    """An axial, a coronal and a sagittal slice, side by side.

    Attributes:
        jpeg: the (bytes,) content of a JPEG file, which has no metadata.
        position: (3,) the point in the case's LPS mm at which the slices cross.
        width: of each slice, in mm.
        has_ct: false if only the outlines are drawn.
    """

    jpeg: Ints
    position: Floats
    width: float
    has_ct: bool


@dataclass(frozen=True, eq=False)
class CaseView:
    """One case of the model.

    Attributes:
        name: the case's name.
        shape: (points, dims) its row of the cohort, in any pose. Points that were never placed are NaN.
        unseen: (points,) true where the case's file does not show the point.
        suspect: (points,) true on a suspected fault of the segmentation. It is None if that is not known.
        faults: the dents and leaks on which the suspect points lie, in the frame of `shape`, the largest first.
        learns_from_suspect: whether the model learned from the suspect points too.
        is_mirrored: whether `shape` was reflected to match the other cases.
        slices: if any were drawn.
    """

    name: str
    shape: Floats
    unseen: Bools
    suspect: Bools | None = None
    faults: Sequence[SuspectedFault] = ()
    learns_from_suspect: bool = True
    is_mirrored: bool = False
    slices: Slices | None = None


def views_of_cohort(cohort: Cohort) -> list[CaseView]:
    """Return the views that a cohort gives by itself, without the cases' files."""
    # Only surfaces are searched for faults. A cohort does not say which of their unobserved points were suspect.
    suspect = None if cohort.domain.kind == "surface" else np.zeros(cohort.observed.shape[1], bool)
    cases = zip(cohort.names, cohort.shapes, cohort.observed, strict=True)
    return [CaseView(name, shape, ~observed, suspect) for name, shape, observed in cases]


def marked_regions(marked: Bools, faces: Ints | None) -> list[Ints]:
    """Return the point numbers of each connected region of (points,) marked points, the largest region first."""
    indices = np.flatnonzero(marked)
    if faces is None or len(indices) == 0:
        return [indices] if len(indices) else []
    touching_faces = faces[marked[faces].any(axis=1)]
    adjacency = Mesh(np.zeros((len(marked), 3)), touching_faces).adjacency
    count, region_of_point = connected_components(adjacency[indices][:, indices], directed=False)
    return sorted((indices[region_of_point == region] for region in range(count)), key=len, reverse=True)


def draw_case_slices(
    ct: CtPreview | None, segmentation: Sequence[Mesh], landmarks: Mesh, view: CaseView, position: Floats
) -> Slices:
    """Return slices through a (3,) position, with the outlines of the case's surfaces and of the mesh of its landmarks.

    Everything is in the case's own LPS mm. The suspect and the unseen part of the landmarks get their own colours.
    """
    outlines = [Outline(mesh, SEGMENTATION_COLOUR) for mesh in segmentation]
    outlines.append(Outline(landmarks, LANDMARK_COLOUR))
    for marked, colour in ((view.unseen, UNSEEN_COLOUR), (view.suspect, SUSPECT_COLOUR)):
        if marked is not None:
            is_marked_face = marked[landmarks.faces].sum(axis=1) >= 2
            outlines.append(Outline(Mesh(landmarks.points, landmarks.faces[is_marked_face]), colour, MARK_WIDTH))

    centre = (landmarks.points.min(axis=0) + landmarks.points.max(axis=0)) / 2
    width = SLICE_WIDTH_OVER_EXTENT * float(np.ptp(landmarks.points, axis=0).max())
    pictures = []
    for slice_view in SLICE_VIEWS:
        normal = slice_view.axes[2]
        centre_in_plane = centre + normal * (normal @ (position - centre))
        pictures.append(draw_slice(ct, Camera(slice_view, centre_in_plane, width, SLICE_SIZE), outlines))
    gap = np.full((pictures[0].height, SLICE_GAP, 3), 255, np.uint8)
    axial, coronal, sagittal = map(np.asarray, pictures)
    strip = Image.fromarray(np.hstack([axial, gap, coronal, gap, sagittal]))
    return Slices(_small_jpeg(strip), position, width, has_ct=ct is not None)


def _small_jpeg(picture: Image.Image) -> Ints:
    for quality in JPEG_QUALITIES:
        buffer = BytesIO()
        picture.save(
            buffer, "JPEG", quality=quality, subsampling="4:4:4", optimize=True
        )  # thin lines keep their colour
        if buffer.tell() <= MAX_SLICE_BYTES:
            break
    return np.frombuffer(buffer.getvalue(), np.uint8)
