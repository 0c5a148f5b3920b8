"""A predicted breath, and all that can be read from it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import SimpleITK as sitk
from numpy.typing import ArrayLike
from scipy import fft, ndimage
from scipy.special import chdtri

from shapemc.arrays import Bools, Floats, Ints, Seed, dot_products, lengths
from shapemc.cases.structures import Labels, Selection, find_structures
from shapemc.errors import InputError, error_context
from shapemc.geometry.affine import Affine, Space
from shapemc.geometry.field import DisplacementField
from shapemc.geometry.grid import Grid
from shapemc.geometry.mesh import Mesh
from shapemc.imaging.images import as_labels, image_from_array, labels_in_use
from shapemc.imaging.masks import Mask
from shapemc.io.files import FilePath
from shapemc.io.images import read_image
from shapemc.io.points import read_points
from shapemc.io.segmentations import segments_of, with_segments
from shapemc.io.tables import write_table
from shapemc.io.transforms import write_field
from shapemc.motion.fields import MotionModes
from shapemc.parallel import one_blas_thread

# The space that a segment sweeps in a breath.


SWEPT, MARGIN = 1, 2


def envelope(segment: Mask, modes: MotionModes, confidence: float) -> tuple[Ints, Grid]:
    """Labels on an extension of the segment's grid: SWEPT where the mean motion takes it, and MARGIN around that."""
    voxels = np.argwhere(segment.inside)[:, ::-1].astype(float)
    points = segment.grid.to_world(voxels[:: len(voxels) // 500 + 1])
    travel = lengths(modes.field(np.zeros(0))(points) - points).max()
    fractions = np.linspace(0, 1, int(np.ceil(travel / max(segment.grid.spacing.min(), 1.5))) + 2)
    # One ellipsoid for the whole segment: its points' mean one, enlarged until it holds each of them.
    mean = (covariances := modes.covariances(points)).mean(axis=0) + 1e-9 * np.eye(3)
    spread = mean * np.linalg.eigvals(np.linalg.solve(mean, covariances)).real.max() * chdtri(3, 1 - confidence)
    return _swept(
        segment, [modes.field(np.zeros(0), share) for share in fractions], np.multiply.outer(fractions**2, spread)
    )


def _swept(segment: Mask, fields: Sequence[DisplacementField], spreads: Floats) -> tuple[Ints, Grid]:
    """Each field's margin is the ellipsoid xᵀ S⁻¹ x ≤ 1 of its S in `spreads` (fields, 3, 3), in mm²."""
    own, to_voxels = segment.grid, np.linalg.inv(segment.grid.to_world.matrix)
    rim = own.to_world(np.argwhere(segment.inside & ~ndimage.binary_erosion(segment.inside))[:, ::-1].astype(float))
    boxes = [_box(own.indices(field(rim))) for field in fields]
    kernels = [_ellipsoid(to_voxels @ spread @ to_voxels.T) for spread in spreads]
    reach = np.max([kernel.shape[::-1] for kernel in kernels], axis=0) // 2 + 1
    low, high = np.min(boxes, axis=(0, 1)) - reach, np.max(boxes, axis=(0, 1)) + reach
    grid = own.subgrid(low.astype(float), tuple((high - low).tolist()))
    swept, widened = np.zeros((2, *grid.shape), bool)
    for field, (start, stop), kernel in zip(fields, boxes, kernels, strict=True):
        box = own.subgrid(start.astype(float), tuple((stop - start).tolist()))
        sources = own.indices(field.inverse_points(box.points().reshape(-1, 3))).T[::-1]
        # A generous level leaves no gap between one field's place and the next's.
        moved = (
            ndimage.map_coordinates(segment.inside, sources, np.float32, 1, "grid-constant").reshape(box.shape) > 0.4
        )
        _paint(swept, moved, start - low)
        _paint(widened, _dilated(moved, kernel), start - low - np.array(kernel.shape[::-1]) // 2)
    return np.where(swept, SWEPT, MARGIN * widened).astype(np.uint8), grid


def _box(indices: Floats) -> Ints:
    """(2, 3) the start and stop of the voxels around (n, 3) indices."""
    return np.floor([indices.min(axis=0) - 1, indices.max(axis=0) + 3]).astype(int)


def _ellipsoid(spread: Floats) -> Bools:
    """[k, j, i] about its central voxel, for a (3, 3) spread in voxels²."""
    reach = np.sqrt(np.diag(spread)).astype(int)
    offsets = np.moveaxis(np.indices(tuple(2 * reach[::-1] + 1))[::-1], 0, -1) - reach.astype(float)
    return dot_products(offsets, offsets @ np.linalg.inv(spread + 1e-9 * np.eye(3))) <= 1


def _dilated(inside: Bools, kernel: Bools) -> Bools:
    """On a box that is larger by the kernel. scipy.signal would do this too, but takes longer to import than to run."""
    shape = np.add(inside.shape, kernel.shape) - 1
    padded = [fft.next_fast_len(size, real=True) for size in shape]
    first, second = (fft.rfftn(part.astype(np.float32), padded) for part in (inside, kernel))
    return fft.irfftn(first * second, padded)[tuple(map(slice, shape))] > 0.5


def _paint(canvas: Bools, patch: Bools, corner: Ints) -> None:
    canvas[tuple(map(slice, corner[::-1], corner[::-1] + patch.shape))] |= patch


# A predicted breath, and all that can be read from it.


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

    modes: MotionModes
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
        growth = self.lungs.with_points(self.field()(self.lungs.points)).volume - self.lungs.volume
        return growth / (-1e6 if self.phase == "inhale" else 1e6)

    @property
    def variances(self) -> Floats:
        """(rank,) how much each mode moves the lungs' surface, as a sum of squares in mm²."""
        modes = self.modes.at(self.lungs.points)[1]
        return np.einsum("kpd,kpd->k", modes, modes)

    def truncate(self, rank: int) -> "Prediction":
        """Return the prediction with only its `rank` principal modes, strongest first."""
        on_lungs = self.modes.at(self.lungs.points)[1].reshape(self.rank, -1)
        leading = np.linalg.eigh(on_lungs @ on_lungs.T)[1][:, ::-1][:, :rank]
        return replace(self, modes=self.modes.given(np.zeros(self.rank), leading))

    def to_arrays(self) -> dict[str, Any]:
        """Return the whole prediction as named values for `np.savez`."""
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
        }

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Any]) -> "Prediction":
        """Return the prediction that `to_arrays` described."""
        grid = Grid(tuple(np.asarray(arrays["size"]).tolist()), Affine(arrays["axes"], arrays["origin"]))
        modes = MotionModes(arrays["mean"], arrays["modes"], float(arrays["noise"]), grid)
        return cls(
            modes, np.asarray(arrays["phase"]).item(), Mesh(arrays["points"], arrays["faces"]), arrays["corners"]
        )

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
        return self.field(coefficients, fraction).inverse().without_folds()

    def sample(self, count: int = 1, *, seed: Seed = 0) -> list[DisplacementField]:
        """Random fields that agree with the measurements."""
        return list(map(self.field, np.random.default_rng(seed).standard_normal((count, self.rank))))

    def trajectories(self, points: Any, steps: int = 10, *, space: Space | None = None) -> Floats:
        """(steps + 1, n, 3) the path of each of the scan's points, from there to the other end of the breath."""
        start = _in_space(points, space)
        if (far := np.count_nonzero(self.grid.border_distances(start).min(axis=(1, 2)) < 0)) > len(start) / 2:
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
        with error_context(segment):
            mask = _segment(read_image(segment), Selection.parse(structure, labels))
            if self.grid.border_distances(mask.grid.corners().mean(axis=0)[None]).min() < 0:
                raise InputError("The segment lies far from the lungs. Give one that was drawn on this scan.")
        image = self._labelled(*envelope(mask, self.modes, confidence))
        names = {SWEPT: "swept space", MARGIN: f"{100 * confidence:g}% margin"}
        return with_segments(image, {label: f"{name} (population prediction)" for label, name in names.items()})

    def save(self, path: FilePath, coefficients: ArrayLike = (), fraction: float = 1.0) -> None:
        """Write `field`, over the whole scan, as NRRD, NIfTI or MetaImage."""
        write_field(self.field(coefficients, fraction).covering(self.corners).without_folds(), path, "modeling", LABEL)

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
        image = image_from_array(grid, voxels)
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
        choices = [segment.name for segment in segments] or ([] if labels is None else labels_in_use(labels))
        if not choices:
            raise InputError("It holds no segment. Give a label map or a segmentation of the tumour.")
        if len(choices) > 1:
            raise InputError(f"It holds the segments {', '.join(map(str, choices))}. Choose one, by its name or label.")
    return next(iter(find_structures(image, selection).masks.values()))
