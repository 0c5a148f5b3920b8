"""The result of `predict`: a Gaussian distribution of displacement fields, and what can be computed from it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import SimpleITK as sitk
from numpy.typing import ArrayLike

from shapemc.arrays import Floats, Seed
from shapemc.cases.contours import series_of_contours
from shapemc.cases.structures import Labels
from shapemc.errors import InputError, error_context
from shapemc.geometry.affine import Affine, Space
from shapemc.geometry.field import DisplacementField
from shapemc.geometry.grid import Grid
from shapemc.geometry.mesh import Mesh
from shapemc.imaging.images import image_from_array
from shapemc.imaging.masks import Mask
from shapemc.io.dicom_source import with_series
from shapemc.io.files import FilePath
from shapemc.io.points import read_points
from shapemc.io.segmentations import with_segments
from shapemc.io.tables import write_table
from shapemc.io.transforms import write_field
from shapemc.motion.envelope import (
    DEFAULT_CONFIDENCE,
    MARGIN_LABEL,
    SWEPT_LABEL,
    Envelope,
    check_confidence,
    motion_envelope,
    read_segment,
)
from shapemc.motion.fields import MotionModes
from shapemc.motion.phases import MM3_PER_LITRE, depths_in_grid
from shapemc.parallel import one_blas_thread

PhaseName = Literal["inhale", "exhale"]

MM3_PER_ML = 1000

# Every file that is written from a prediction carries this text.
DISCLAIMER = "ShapeMC population prediction (not a measurement of this patient)"


@dataclass(frozen=True, eq=False, repr=False)
class Prediction:
    """How patients like this one breathe, in the LPS mm of this patient's scan. It is not a measurement.

    `predict` returns it. None of its fields folds. Several methods take these two arguments:

    - `coefficients` are the weights of the first modes, in standard deviations of the variation that the measurements
      leave open. Zeros, which are the default, give the most probable motion.
    - `fraction` runs from 0 at the phase of the scan to 1 at the other end of the breath.

    Attributes:
        modes: the mean and the modes of the motion that starts at the phase of the scan.
        phase: the phase of the scan, "inhale" or "exhale".
        lungs: the surfaces of the patient's lungs. With a model they are those of its atlas, registered to the patient.
        corners: (n, 3) points whose bounding box holds the scan.
        training_share: from 0 to 1, how far the pattern of the motion comes from the model's training breaths. The
            rest comes from the physical prior for quiet breathing.
        shift: (3,) the shift of the whole patient that the tracked points show, in LPS mm. The fields include it. It
            is zero if breathing alone explains the points.

    Example:
        >>> prediction = shapemc.motion.predict("motion_out", "inhale.nii.gz", tidal_volume=0.5)
        >>> round(prediction.tidal_volume, 1)
        0.5
        >>> halfway = prediction.field([1.0], fraction=0.5)
        >>> prediction.trajectories(prediction.lungs.points[:4], steps=10).shape
        (11, 4, 3)
    """

    modes: MotionModes
    phase: PhaseName
    lungs: Mesh
    corners: Floats
    training_share: float
    shift: Floats

    def __repr__(self) -> str:
        breath = f"from {self.phase}, {self.tidal_volume:.2f} L, {self.training_share:.0%} from training breaths"
        return f"Prediction({breath}, {self.rank} modes; {DISCLAIMER})"

    @property
    def rank(self) -> int:
        """The number of modes."""
        return self.modes.rank

    @property
    def grid(self) -> Grid:
        """The grid of all fields and maps. It lies along the LPS axes, around the lungs."""
        return self.modes.grid

    @property
    def tidal_volume(self) -> float:
        """The difference of lung volume between inhale and exhale under the most probable motion, in litres."""
        moved_lungs = self.lungs.with_points(self.field()(self.lungs.points))
        growth = (moved_lungs.volume - self.lungs.volume) / MM3_PER_LITRE
        return -growth if self.phase == "inhale" else growth

    @property
    def variances(self) -> Floats:
        """(rank,) the variance of each mode, summed over the points of `lungs`, in mm²."""
        _, modes = self.modes.at(self.lungs.points)
        return np.einsum("kpd,kpd->k", modes, modes)

    @one_blas_thread()
    def field(self, coefficients: ArrayLike = (), fraction: float = 1.0) -> DisplacementField:
        """Return the field that moves the points of the scan to their positions at that fraction of the breath."""
        values = np.atleast_1d(np.asarray(coefficients, float))
        if values.ndim > 1 or len(values) > self.rank or not np.isfinite([*values, fraction]).all():
            raise InputError(f"Give at most {self.rank} finite coefficients and a finite fraction.")
        return self.modes.field(values, fraction)

    @one_blas_thread()
    def resampling_field(self, coefficients: ArrayLike = (), fraction: float = 1.0) -> DisplacementField:
        """Return the inverse of `field`. Resampling the scan with it shows the scan at that fraction of the breath.

        Slicer calls this direction "from parent".
        """
        return self.field(coefficients, fraction).inverse().without_folds()

    def sample(self, count: int = 1, *, seed: Seed = 0) -> list[DisplacementField]:
        """Return `count` random fields that agree with the measurements."""
        draws = np.random.default_rng(seed).standard_normal((count, self.rank))
        return [self.field(coefficients) for coefficients in draws]

    def trajectories(self, points: Any, steps: int = 10, *, space: Space | None = None) -> Floats:
        """Return the (steps + 1, n, 3) paths of points of the scan to the other end of the breath, in LPS mm.

        `points` is an (n, 3) array or a point file. `space` is "LPS" or "RAS", for points that do not state theirs.
        """
        start = _read_3d_points(points, space)
        outside_count = np.count_nonzero(depths_in_grid(self.grid, start) < 0)
        if outside_count > len(start) / 2:
            raise InputError(
                f"{outside_count} of {len(start)} points lie far from the lungs. Give them in mm, and check `space`."
            )
        fields = (self.field(fraction=fraction) for fraction in np.linspace(0, 1, steps + 1))
        return np.stack([field(start) for field in fields])

    def covariances(self, points: Any, *, space: Space | None = None) -> Floats:
        """Return the (n, 3, 3) covariances in mm² of the positions of points at the other end of the breath.

        The arguments are those of `trajectories`.
        """
        return self.modes.covariances(_read_3d_points(points, space))

    def uncertainty(self) -> sitk.Image:
        """Return an image of the root mean square error to expect of each vector, in mm."""
        variances = np.einsum("kni,kni->ni", self.modes.modes, self.modes.modes) + self.modes.noise
        errors = np.sqrt(variances.sum(axis=1))
        return _image_with_disclaimer(errors.reshape(self.grid.shape), self.grid)

    def jacobian(self, coefficients: ArrayLike = (), fraction: float = 1.0) -> sitk.Image:
        """Return an image of the factor by which the local volume changes. Its distance from 1 is the ventilation."""
        return _image_with_disclaimer(self.field(coefficients, fraction).jacobian(), self.grid)

    def envelope_parts(
        self,
        segment: Any,
        *,
        structure: str | None = None,
        labels: Labels = None,
        confidence: float = DEFAULT_CONFIDENCE,
    ) -> Envelope:
        """Return the space that a segment sweeps and a margin for the uncertainty, with their sizes.

        Args:
            segment: a label map, a segmentation or DICOM contours that were drawn on the scan, or their path.
            structure: the name of the segment, if there are several.
            labels: the label values of the segment, if there are several.
            confidence: the probability, according to the model, that a point of the segment stays in the two labels.
        """
        check_confidence(confidence)
        with error_context(segment):
            mask = read_segment(segment, structure, labels)
            centre = mask.grid.corners().mean(axis=0, keepdims=True)
            if depths_in_grid(self.grid, centre)[0] < 0:
                raise InputError("The segment lies far from the lungs. Give one that was drawn on this scan.")
        voxels, grid, margin_mm = motion_envelope(mask, self.modes, confidence)
        names = {
            SWEPT_LABEL: "swept space (population prediction)",
            MARGIN_LABEL: f"{100 * confidence:g}% margin (population prediction)",
        }
        image = with_series(with_segments(_image_with_disclaimer(voxels, grid), names), series_of_contours(segment))
        return Envelope(
            labels=image,
            segment_ml=mask.volume / MM3_PER_ML,
            swept_ml=Mask(voxels == SWEPT_LABEL, grid).volume / MM3_PER_ML,
            margin_ml=Mask(voxels == MARGIN_LABEL, grid).volume / MM3_PER_ML,
            margin_mm=margin_mm,
            confidence=confidence,
        )

    def envelope(
        self,
        segment: Any,
        *,
        structure: str | None = None,
        labels: Labels = None,
        confidence: float = DEFAULT_CONFIDENCE,
    ) -> sitk.Image:
        """Return a label map of the space that a segment sweeps (label 1) and a margin for the uncertainty (label 2).

        The arguments are those of `envelope_parts`.
        """
        return self.envelope_parts(segment, structure=structure, labels=labels, confidence=confidence).labels

    def truncate(self, rank: int) -> "Prediction":
        """Return the prediction with only its `rank` principal modes, in the order of decreasing variance.

        Conditioning on measurements leaves the modes in no order, so the principal modes are found again, from the
        motion of the lungs' surfaces. The most probable motion stays the same. The variance of the other modes is
        lost, so compute the uncertainty and the envelope from the whole prediction.
        """
        _, surface_modes = self.modes.at(self.lungs.points)
        rows = surface_modes.reshape(self.rank, -1)
        _, eigenvectors = np.linalg.eigh(rows @ rows.T)
        leading = eigenvectors[:, ::-1][:, :rank]
        return replace(self, modes=self.modes.with_coefficient_distribution(np.zeros(self.rank), leading))

    def coarsen(self, step: int) -> "Prediction":
        """Return the prediction with only every `step`-th node along each axis. Its fields are quicker to compute."""
        size = tuple(int(np.ceil((count - 1) / step)) + 1 for count in self.grid.size)
        grid = self.grid.subgrid(np.zeros(3), size, step)
        mean, modes = self.modes.at(grid.points().reshape(-1, 3))
        return replace(self, modes=MotionModes(mean, modes, self.modes.noise, grid))

    def save(self, path: FilePath, coefficients: ArrayLike = (), fraction: float = 1.0) -> None:
        """Write `field`, extended over the whole scan, as NRRD, NIfTI or MetaImage."""
        field = self.field(coefficients, fraction).covering(self.corners).without_folds()
        write_field(field, path, "modeling", DISCLAIMER)

    def save_trajectories(self, points: Any, path: FilePath, steps: int = 10, *, space: Space | None = None) -> None:
        """Write a CSV with a row for each point and step: the position, and the root mean square error to expect."""
        paths = self.trajectories(points, steps, space=space).round(3)
        final_errors = np.sqrt(np.trace(self.covariances(points, space=space), axis1=1, axis2=2))
        rows = []
        for point, final_error in enumerate(final_errors):
            for step in range(steps + 1):
                left, posterior, superior = paths[step, point]
                row = {
                    "point": point + 1,
                    "fraction": step / steps,
                    "l": left,
                    "p": posterior,
                    "s": superior,
                    "uncertainty_mm": round(final_error * step / steps, 2),
                    "source": DISCLAIMER,
                }
                rows.append(row)
        write_table(path, rows)

    def to_arrays(self) -> dict[str, Any]:
        """Return the whole prediction as named values, for `np.savez`. Saved Slicer scenes depend on these names."""
        return {
            "mean": self.modes.mean,
            "modes": self.modes.modes,
            "noise": self.modes.noise,
            "size": self.grid.size,
            "axes": self.grid.to_world.matrix,
            "origin": self.grid.to_world.offset,
            "phase": self.phase,
            "points": self.lungs.points,
            "faces": self.lungs.faces,
            "corners": self.corners,
            "training_share": self.training_share,
            "shift": self.shift,
        }

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Any]) -> "Prediction":
        """Return the prediction from the values of `to_arrays`, or from what `np.load` reads of them."""
        size = tuple(np.asarray(arrays["size"]).tolist())
        grid = Grid(size, Affine(arrays["axes"], arrays["origin"]))
        return cls(
            modes=MotionModes(arrays["mean"], arrays["modes"], float(arrays["noise"]), grid),
            phase=np.asarray(arrays["phase"]).item(),
            lungs=Mesh(arrays["points"], arrays["faces"]),
            corners=arrays["corners"],
            # The scenes of version 0.2.0 do not have these two.
            training_share=float(arrays.get("training_share", 1.0)),
            shift=arrays.get("shift", np.zeros(3)),
        )


def _read_3d_points(source: Any, space: Space | None) -> Floats:
    """Return (n, 3) points in LPS mm, none of which is missing."""
    points = read_points(source, space)
    if points.shape[1] != 3 or np.isnan(points).any():
        raise InputError("Give (n, 3) points, each with all of its coordinates.")
    return points


def _image_with_disclaimer(voxels: Any, grid: Grid) -> sitk.Image:
    """Return the voxels [k, j, i] as an image whose header says that it is a prediction."""
    image = image_from_array(grid, voxels)
    image.SetMetaData("ITK_FileNotes", DISCLAIMER)
    return image
