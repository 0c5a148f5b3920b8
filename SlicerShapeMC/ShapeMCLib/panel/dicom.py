"""The button that exports a segmentation as DICOM contours."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from ShapeMCLib.dicom import dicom_files_of, export_task, scan_for_export
from ShapeMCLib.nodes.scene import Node
from ShapeMCLib.panel import controls, desktop
from ShapeMCLib.panel.context import PanelContext
from ShapeMCLib.panel.desktop import Widget
from ShapeMCLib.panel.section import Section

# The file ending of each format, and its name.
DICOM_FORMATS = {".dcm": "RT Structure Set (RTSTRUCT)", ".seg.dcm": "DICOM Segmentation (SEG)"}


def make_export_button(section: Section, get_segmentation: Callable[[], Node], text: str = "Export DICOM") -> Widget:
    """Return a button whose menu exports a segmentation in either format. `get_segmentation` is called at the click."""

    def export_as(ending: str) -> None:
        export_segmentation(section.panel, get_segmentation(), ending)

    actions = {f"{name}…": partial(export_as, ending) for ending, name in DICOM_FORMATS.items()}
    tooltip = "Save the segments as a DICOM file that refers to the CT's series, and holds the patient's identity."
    return controls.make_menu_button(section, text, tooltip, actions)


def export_segmentation(panel: PanelContext, segmentation: Node, ending: str) -> None:
    """Ask for the scan's DICOM folder if that is not known, ask for a path, and write the file in the background."""
    scan = scan_for_export(segmentation)
    series = dicom_files_of(scan) or desktop.ask_for_folder(f"Choose the DICOM folder of {scan.GetName()}")
    if not series:
        return
    path = controls.ask_where_to_save(segmentation.GetName(), {ending: DICOM_FORMATS[ending]})
    if not path:
        return

    def report(notes: list[str]) -> None:
        saved = f"Saved {Path(path).name}. It refers to the DICOM series of {scan.GetName()}."
        panel.status.show_message(" ".join([saved, *(note.replace(str(Path(path)), "It") for note in notes)]))

    panel.start(export_task(segmentation, path, series), report)
