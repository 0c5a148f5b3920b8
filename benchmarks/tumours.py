"""Draw docs/images/tumours.png: three real tumours that the lung segmentation misses, and what `correct` changes."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import SimpleITK as sitk
from matplotlib.axes import Axes
from numpy.typing import NDArray

import shapemc
from common import DATA

SCANS = ("lung1_001", "lung1_002", "interobs_05")
TRAINING_CASES = 10
CREDIT = "CTs: NSCLC-Radiomics (Aerts et al. 2014) and NSCLC-Radiomics-Interobserver1 (Wee et al.), TCIA, CC BY-NC 3.0"

WINDOW_LOW = -1100  # HU
WINDOW_HIGH = 300  # HU
COLUMN_MARGIN = 12  # voxels shown to the left and right of the lungs
ROW_MARGIN = 6  # voxels shown above and below them


def main() -> None:
    training_files = sorted(DATA.glob("lidc_lobe_masks/*.nrrd"))[:TRAINING_CASES]
    model = shapemc.learn(shapemc.correspond(training_files, structure="lungs"))
    figure, panels = plt.subplots(2, len(SCANS), figsize=(9, 5.6), layout="constrained")
    for name, (axial_panel, coronal_panel) in zip(SCANS, panels.T, strict=True):
        draw_scan(model, name, axial_panel, coronal_panel)
    figure.supxlabel(f"Cyan: automatic segmentation. Red: what correction changed.\n{CREDIT}", size=7)
    figure.savefig(Path(__file__).parents[1] / "docs/images/tumours.png", dpi=90)


def draw_scan(model: shapemc.Model, name: str, axial_panel: Axes, coronal_panel: Axes) -> None:
    """Correct the lungs of one CT, print its faults, and draw two slices through the fault with the highest score."""
    ct = sitk.DICOMOrient(sitk.ReadImage(DATA / f"chest_ct/{name}.nrrd"), "LPS")
    lungs = shapemc.segment_lungs(ct)
    result = shapemc.correct(model, lungs)
    print(name, *result.faults, *result.notes, f"highest suspicion {result.original_suspicion.max():.2f}", sep="\n  ")

    clearest_fault = max(result.faults, key=lambda fault: fault.score)
    _, j, k = ct.TransformPhysicalPointToIndex(clearest_fault.centre)
    hu, before, after = map(sitk.GetArrayFromImage, (ct, lungs, result.labels))
    x_spacing, y_spacing, z_spacing = ct.GetSpacing()
    draw_slice(axial_panel, hu[k], before[k], after[k], aspect=y_spacing / x_spacing)
    draw_slice(coronal_panel, hu[::-1, j], before[::-1, j], after[::-1, j], aspect=z_spacing / x_spacing)
    axial_panel.set_title(f"{name}: +{result.added_ml:.0f} mL, −{result.removed_ml:.0f} mL", size=10)


def draw_slice(
    panel: Axes, hu: NDArray[np.number], before: NDArray[np.integer], after: NDArray[np.integer], aspect: float
) -> None:
    """Draw one slice of the CT with the outline of the labels `before`, and the changed voxels in red."""
    panel.imshow(hu, cmap="gray", vmin=WINDOW_LOW, vmax=WINDOW_HIGH, aspect=aspect)
    changed = np.ma.masked_equal(before != after, False)
    panel.imshow(changed, cmap="autumn", vmin=1, vmax=2, alpha=0.35, aspect=aspect)
    panel.contour(before > 0, [0.5], colors="cyan", linewidths=0.8)
    rows, columns = np.nonzero(after)
    panel.set_xlim(columns.min() - COLUMN_MARGIN, columns.max() + COLUMN_MARGIN)
    panel.set_ylim(rows.max() + ROW_MARGIN, rows.min() - ROW_MARGIN)
    panel.axis("off")


if __name__ == "__main__":
    main()
