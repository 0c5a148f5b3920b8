"""Before and after pictures of real tumour defects: docs/images/tumours.png."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import SimpleITK as sitk

import shapemc
from common import DATA

SCANS = ("lung1_001", "lung1_002", "interobs_05")
CREDIT = "CTs: NSCLC-Radiomics (Aerts et al. 2014) and NSCLC-Radiomics-Interobserver1 (Wee et al.), TCIA, CC BY-NC 3.0"


def draw(model: shapemc.Model, path: Path) -> None:
    figure, panels = plt.subplots(2, len(SCANS), figsize=(9, 5.6), layout="constrained")
    for name, column in zip(SCANS, panels.T, strict=True):
        ct = sitk.DICOMOrient(sitk.ReadImage(DATA / f"chest_ct/{name}.nrrd"), "LPS")
        lungs = shapemc.segment_lungs(ct)
        result = shapemc.correct(model, lungs)
        print(
            name, *result.faults, *result.notes, f"highest suspicion {result.original_suspicion.max():.2f}", sep="\n  "
        )
        worst = max(result.faults, key=lambda fault: fault.score).centre
        _, row, layer = ct.TransformPhysicalPointToIndex(worst)
        hu, before, after = map(sitk.GetArrayFromImage, (ct, lungs, result.labels))
        across, down, along = ct.GetSpacing()
        for panel, cut, aspect in zip(
            column, (np.s_[layer], np.s_[::-1, row]), (down / across, along / across), strict=True
        ):
            panel.imshow(hu[cut], cmap="gray", vmin=-1100, vmax=300, aspect=aspect)
            changed = np.ma.masked_equal(before[cut] != after[cut], False)
            panel.imshow(changed, cmap="autumn", vmin=1, vmax=2, alpha=0.35, aspect=aspect)
            panel.contour(before[cut] > 0, [0.5], colors="cyan", linewidths=0.8)
            rows, columns = np.nonzero(after[cut])
            panel.set(xlim=(columns.min() - 12, columns.max() + 12), ylim=(rows.max() + 6, rows.min() - 6))
            panel.axis("off")
        column[0].set_title(f"{name}: +{result.added_ml:.0f} mL, −{result.removed_ml:.0f} mL", size=10)
    figure.supxlabel(f"Cyan: automatic segmentation. Red: what correction changed.\n{CREDIT}", size=7)
    figure.savefig(path, dpi=90)


if __name__ == "__main__":
    lung_model = shapemc.learn(shapemc.correspond(sorted(DATA.glob("lidc_lobe_masks/*.nrrd"))[:10], structure="lungs"))
    draw(lung_model, Path(__file__).parents[1] / "docs/images/tumours.png")
