"""Synthetic patients with whom the user can try each section of the Motion tab."""

from functools import partial

import numpy as np
import SimpleITK as sitk

from shapemc.interop import lps_to_ras
from ShapeMCLib import views
from ShapeMCLib.jobs.motion_calls import SAMPLE_TUMOUR_CENTRE, SampleBreaths, sample_breaths
from ShapeMCLib.jobs.task import Task
from ShapeMCLib.motion_model import add_motion_case
from ShapeMCLib.nodes.images import add_segmentation, add_volume
from ShapeMCLib.nodes.scene import DERIVED, Node, add_folder
from ShapeMCLib.nodes.surfaces import add_point_list
from ShapeMCLib.phase_scans import add_4d_ct, shown_scan
from ShapeMCLib.settings import Settings


def sample_breaths_task() -> Task[None]:
    """Return the task that adds a 4D CT, patients for a model and a new patient, and chooses them in the settings."""
    return Task("Making synthetic CTs", partial(sample_breaths), _add_samples)


def _add_samples(samples: SampleBreaths) -> None:
    settings = Settings()
    folder = add_folder("Synthetic breaths", expanded=False)
    for number, (inhale, exhale) in enumerate(samples.training_pairs, start=1):
        add_motion_case(
            add_volume(inhale, f"Synthetic inhale {number}", folder, derived=False),
            add_volume(exhale, f"Synthetic exhale {number}", folder, derived=False),
        )

    settings.clear_prediction_inputs()
    settings.scan = add_volume(samples.new_scan, "Synthetic new patient", folder, derived=False)
    settings.scan_phase = "inhale"
    settings.tumour = _add_tumour(samples.new_tumour, settings.scan, folder)

    settings.clear_measurement_inputs()
    settings.measured_scans = add_4d_ct(samples.phases, "Synthetic 4D CT")
    scan = shown_scan(settings.measured_scans)
    settings.measured_tumour = _add_tumour(samples.tumour, scan, folder)
    settings.measured_points = add_point_list(samples.points, ["apex", "base"], "Synthetic 4D CT points", folder)
    settings.measured_points.RemoveAttribute(DERIVED)
    focus = lps_to_ras(np.array([SAMPLE_TUMOUR_CENTRE]))[0].tolist()
    views.show(settings.measured_tumour, settings.measured_points, scan=scan, focus=focus)


def _add_tumour(labels: sitk.Image, scan: Node, folder: int) -> Node:
    return add_segmentation(labels, f"{scan.GetName()} tumour", folder, scan)
