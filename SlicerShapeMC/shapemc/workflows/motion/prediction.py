"""A predicted breath, and all that can be read from it."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import SimpleITK as sitk
from numpy.typing import ArrayLike

from shapemc.arrays import Floats, Seed
from shapemc.blas import one_blas_thread
from shapemc.errors import InputError, blaming
from shapemc.geometry.field import DisplacementField
from shapemc.geometry.grid import Grid
from shapemc.geometry.mesh import Mesh
from shapemc.geometry.spaces import Space
from shapemc.imaging.images import image_on
from shapemc.imaging.label_maps import as_labels, labels_in
from shapemc.imaging.masks import Mask
from shapemc.imaging.motion.envelope import MARGIN, SWEPT, envelope
from shapemc.imaging.motion.modes import Modes
from shapemc.io.files import FilePath
from shapemc.io.images import read_image
from shapemc.io.points import read_points
from shapemc.io.segmentations import segments_of, with_segments
from shapemc.io.tables import write_table
from shapemc.io.transforms import write_field
from shapemc.workflows.selection import Labels, Selection
from shapemc.workflows.structures import find_structures

PhaseName = Literal["inhale", "exhale"]
LABEL = "ShapeMC population prediction (not a measurement of this patient)"


@dataclass(frozen=True, eq=False, repr=False)
class Prediction:
    """How patients like this one breathe, in this one's LPS mm. It is not a measurement, and none of its fields folds.

    `coefficients` are in standard deviations of what the measurements leave open, so zeros give the most probable
    motion. `fraction` runs from 0 at the scan's own phase to 1 at the other end of the breath.

    Attributes:
        modes: the motion away from the scan's phase.
        phase: the scan's.
        lungs: the atlas's surfaces, laid on the patient.
        corners: (n, 3) points whose box holds the scan.

    Example:
        >>> halfway = prediction.resampling_field([1.0], fraction=0.5)
    """

    modes: Modes
    phase: PhaseName
    lungs: Mesh
    corners: Floats

    def __repr__(self) -> str:
        return f"Prediction(from {self.phase}, {self.tidal_volume:.2f} L, {self.rank} modes; {LABEL})"

    @property
    def rank(self) -> int:
        return len(self.modes.modes)

    @property
    def grid(self) -> Grid:
        """Of all fields and maps: along the LPS axes, around the lungs."""
        return self.modes.grid

    @property
    def tidal_volume(self) -> float:
        """The litres that the most probable motion moves."""
        growth = self.lungs.at(self.field()(self.lungs.points)).volume - self.lungs.volume
        return growth / (-1e6 if self.phase == "inhale" else 1e6)

    @one_blas_thread()
    def field(self, coefficients: ArrayLike = (), fraction: float = 1.0) -> DisplacementField:
        """Moves the scan's points to where they are at that fraction of the breath."""
        given = np.atleast_1d(np.asarray(coefficients, float))
        if given.ndim > 1 or len(given) > self.rank or not np.isfinite([*given, fraction]).all():
            raise InputError(f"Give at most {self.rank} finite coefficients and a finite fraction.")
        return self.modes.field(given, fraction)

    @one_blas_thread()
    def resampling_field(self, coefficients: ArrayLike = (), fraction: float = 1.0) -> DisplacementField:
        """The inverse of `field`: where in the scan each place finds its voxel. It is Slicer's "from parent"."""
        return self.field(coefficients, fraction).inverse().unfolded()

    def sample(self, count: int = 1, *, seed: Seed = 0) -> list[DisplacementField]:
        """Random fields that agree with the measurements."""
        return list(map(self.field, np.random.default_rng(seed).standard_normal((count, self.rank))))

    def trajectories(self, points: Any, steps: int = 10, *, space: Space | None = None) -> Floats:
        """(steps + 1, n, 3) the path of each of the scan's points, from there to the other end of the breath."""
        start = _in_space(points, space)
        if (far := np.count_nonzero(self.grid.depths(start).min(axis=(1, 2)) < 0)) > len(start) / 2:
            raise InputError(
                f"{far} of {len(start)} points lie far from the lungs. Give them in mm, and check `space`."
            )
        return np.stack([self.field((), fraction)(start) for fraction in np.linspace(0, 1, steps + 1)])

    def covariances(self, points: Any, *, space: Space | None = None) -> Floats:
        """(n, 3, 3) in mm², of the place where each of the scan's points ends up."""
        return self.modes.covariances(_in_space(points, space))

    def uncertainty(self) -> sitk.Image:
        """The root mean square error to expect of each vector, in mm."""
        squares = np.einsum("kni,kni->ni", self.modes.modes, self.modes.modes) + self.modes.noise
        return self._labelled(np.sqrt(squares.sum(axis=1)).reshape(self.grid.shape), self.grid)

    def jacobian(self, coefficients: ArrayLike = (), fraction: float = 1.0) -> sitk.Image:
        """The factor by which each place's volume changes. Its distance from 1 is the ventilation."""
        return self._labelled(self.field(coefficients, fraction).jacobian(), self.grid)

    def envelope(
        self, segment: Any, *, structure: str | None = None, labels: Labels = None, confidence: float = 0.95
    ) -> sitk.Image:
        """The space that a segment of the scan sweeps (label 1), and the margin that the uncertainty adds (label 2).

        By the model, each point of the segment stays within the two with the probability `confidence`. `structure`
        or `labels` choose the segment, where the label map or segmentation holds several.
        """
        if not 0 < confidence < 1:
            raise InputError(f"confidence must lie between 0 and 1, not {confidence!r}.")
        with blaming(segment):
            mask = _segment(read_image(segment), Selection.of(structure, labels))
            if self.grid.depths(mask.grid.corners().mean(axis=0)[None]).min() < 0:
                raise InputError("The segment lies far from the lungs. Give one that was drawn on this scan.")
        image = self._labelled(*envelope(mask, self.modes, confidence))
        names = {SWEPT: "swept space", MARGIN: f"{100 * confidence:g}% margin"}
        return with_segments(image, {label: f"{name} (population prediction)" for label, name in names.items()})

    def save(self, path: FilePath, coefficients: ArrayLike = (), fraction: float = 1.0) -> None:
        """Write `field`, over the whole scan, as NRRD, NIfTI or MetaImage."""
        write_field(self.field(coefficients, fraction).covering(self.corners).unfolded(), path, "modeling", LABEL)

    def save_trajectories(self, points: Any, path: FilePath, steps: int = 10, *, space: Space | None = None) -> None:
        """Write a CSV with a row for each point and step: its place, and the root mean square error to expect."""
        paths = self.trajectories(points, steps, space=space).swapaxes(0, 1).round(3)
        errors = np.sqrt(np.trace(self.covariances(points, space=space), axis1=1, axis2=2))
        rows = [
            {"point": number + 1, "fraction": step / steps, **dict(zip("lps", paths[number, step], strict=True))}
            | {"uncertainty_mm": round(errors[number] * step / steps, 2), "source": LABEL}
            for number, step in np.ndindex(paths.shape[:2])
        ]
        write_table(path, rows)

    @staticmethod
    def _labelled(voxels: Any, grid: Grid) -> sitk.Image:
        image = image_on(grid, voxels)
        image.SetMetaData("ITK_FileNotes", LABEL)
        return image


def _in_space(points: Any, space: Space | None) -> Floats:
    found = read_points(points, space)
    if found.shape[1] != 3 or np.isnan(found).any():
        raise InputError("Give (n, 3) points, each with all of its coordinates.")
    return found


def _segment(image: sitk.Image, selection: Selection) -> Mask:
    """The chosen segment, or else the only one."""
    if not selection.names:
        segments, labels = segments_of(image), as_labels(sitk.GetArrayViewFromImage(image))
        choices = [segment.name for segment in segments] or ([] if labels is None else labels_in(labels))
        if not choices:
            raise InputError("It holds no segment. Give a label map or a segmentation of the tumour.")
        if len(choices) > 1:
            raise InputError(f"It holds the segments {', '.join(map(str, choices))}. Choose one, by its name or label.")
    return next(iter(find_structures(image, selection).masks.values()))
