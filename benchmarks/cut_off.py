"""How much scans that cut off the base of the lung are worth to a model that is built from the command line.

    python benchmarks/cut_off.py

Of ten training label maps, five lose their lowest quarter. Twelve other lungs are registered to each model's own atlas
and projected on its first 41 modes. Random lungs of the model from whole scans are tested for self-intersection.
"""

import sys
from collections import defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import SimpleITK as sitk

import shapemc
from common import DATA, measured_command
from shapemc.arrays import lengths
from shapemc.geometry.affine import fit_pose
from shapemc.geometry.mesh_repair import self_intersecting_faces

MASKS = sorted((DATA / "lidc_lobe_masks").glob("*.nrrd"))
METHODS = ("pimc", "local")
DRAWS = 3
MODES = 41
RANDOM_LUNGS = 100  # for each draw
MAX_INTERSECTING_SHARE = 0.01  # of a random lung's faces


def main() -> None:
    errors: dict[str, list[dict[str, float]]] = defaultdict(list)  # for each training set, those of each draw
    intersecting_shares = []
    for seed in range(DRAWS):
        paths = [MASKS[index] for index in np.random.default_rng(seed).permutation(len(MASKS))]
        test_paths = paths[10:22]
        with TemporaryDirectory() as folder_name:
            folder = Path(folder_name)
            training_sets = {
                "ten whole": paths[:10],
                "five of them cut": paths[:5] + [write_cropped(path, folder) for path in paths[5:10]],
                "those five dropped": paths[:5],
            }
            for name, training_paths in training_sets.items():
                errors[name].append(generalization_errors(training_paths, test_paths, folder / name))
            model = shapemc.load(folder / "ten whole")
        for shape in model.sample(RANDOM_LUNGS, seed=seed):
            (lung,) = model.domain.meshes(shape)
            intersecting_shares.append(self_intersecting_faces(lung).mean())

    for name, draws in errors.items():
        cells = [f"{method} {np.mean([draw[method] for draw in draws]):.2f} mm" for method in METHODS]
        print(f"{name:<20}", *cells)
    faulty_share = np.mean(np.array(intersecting_shares) > MAX_INTERSECTING_SHARE)
    print(f"{faulty_share:.1%} of random lungs cut themselves in more than {MAX_INTERSECTING_SHARE:.0%} of their faces")


def write_cropped(path: Path, folder: Path) -> Path:
    """Write a copy of the label map that starts a quarter of the way up the right lung, and return its path."""
    image = sitk.ReadImage(path)
    lobes = sitk.GetArrayViewFromImage(image) & 0xFF  # the low byte is the lobe, and the right lobes are 4 to 6
    lung_slices = np.flatnonzero(((lobes >= 4) & (lobes <= 6)).any(axis=(1, 2)))
    first_slice = int(lung_slices[len(lung_slices) // 4])
    sitk.WriteImage(image[:, :, first_slice:], folder / path.name, useCompression=True)
    return folder / path.name


def generalization_errors(training_paths: list[Path], test_paths: list[Path], out: Path) -> dict[str, float]:
    """Return for each method the mean distance in mm between the test lungs and their projections on its model."""
    models = {}
    for method in METHODS:
        measured_command([sys.executable, "-m", "shapemc", "build", *training_paths, "--method", method, "-o", out])
        models[method] = shapemc.load(out).truncate(MODES)
    test_shapes = shapemc.correspond(test_paths, template=out / "atlas.vtp").shapes  # all methods share the atlas

    errors = {}
    for method, model in models.items():
        aligned = np.stack([fit_pose(shape, model.mean)(shape) for shape in test_shapes])
        errors[method] = float(lengths(model.project(aligned) - aligned).mean())
    return errors


if __name__ == "__main__":
    main()
