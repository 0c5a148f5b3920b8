"""What scans that cut off the lung's base are worth to a model, through the command line.

    python benchmarks/cut_off.py

Of ten training label maps, five lose their lowest quarter. Twelve other lungs are registered to each model's own atlas
and projected on its first 41 modes. Random lungs of the model from whole scans are tested for crossing themselves.
"""

import sys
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


def cropped(path: Path, folder: Path) -> Path:
    image = sitk.ReadImage(path)
    region = sitk.GetArrayViewFromImage(image) & 255
    slices = np.flatnonzero(((region >= 4) & (region <= 6)).any(axis=(1, 2)))
    sitk.WriteImage(image[:, :, int(slices[len(slices) // 4]) :], folder / path.name, useCompression=True)
    return folder / path.name


def generalization(training: list[Path], tests: list[Path], out: Path) -> dict[str, float]:
    errors = {}
    for method in ("pimc", "local"):
        measured_command([sys.executable, "-m", "shapemc", "build", *training, "--method", method, "-o", out])
        model = shapemc.load(out).truncate(41)
        if not errors:
            shapes = shapemc.correspond(tests, template=out / "atlas.vtp").shapes
        aligned = np.stack([fit_pose(shape, model.mean)(shape) for shape in shapes])
        errors[method] = float(lengths(model.project(aligned) - aligned).mean())
    return errors


def main() -> None:
    rows: dict[str, list[dict[str, float]]] = {"ten whole": [], "five of them cut": [], "those five dropped": []}
    crossing = []
    for seed in range(3):
        order = [MASKS[i] for i in np.random.default_rng(seed).permutation(len(MASKS))]
        with TemporaryDirectory() as scratch:
            folder = Path(scratch)
            trainings = order[:10], order[:5] + [cropped(path, folder) for path in order[5:10]], order[:5]
            for name, training in zip(rows, trainings, strict=True):
                rows[name].append(generalization(training, order[10:22], folder / name))
            model = shapemc.load(folder / "ten whole")
        crossing += [
            self_intersecting_faces(model.domain.meshes(shape)[0]).mean() for shape in model.sample(100, seed=seed)
        ]
    for name, draws in rows.items():
        print(f"{name:<20}", *(f"{method} {np.mean([d[method] for d in draws]):.2f} mm" for method in draws[0]))
    print(f"{np.mean(np.array(crossing) > 0.01):.1%} of random lungs cross themselves in more than 1% of their faces")


if __name__ == "__main__":
    main()
