"""Make the pictures of docs/guide/slicer.md and the extension's icons.

The script operates the real panel on Slicer's core, with synthetic chests. Each step uses the scene that the steps
before it have left. Positions are in RAS millimetres. All sizes, positions and camera angles were set by trial.

Run: python benchmarks/slicer_pictures.py
"""

import sys
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from PIL import Image, ImageQt

from shapemc.imaging.phantom import chest_phantom

ROOT = Path(__file__).resolve().parents[1]
sys.path.append(str(ROOT / "Testing"))

from slicer_host import specimens  # noqa: E402
from slicer_host.application import application  # noqa: E402
from slicer_host.user import WINDOW_WIDTH_PIXELS, User  # noqa: E402
from slicer_host.views import BACKGROUND_RGB, LayoutManager  # noqa: E402

PICTURE_FOLDER = ROOT / "docs" / "images"
ICON_PATHS = (ROOT / "Resources" / "ShapeMC.png", ROOT / "SlicerShapeMC" / "Resources" / "Icons" / "ShapeMC.png")

VIEW_HEIGHT_PIXELS = 320
PANEL_HEIGHT_PIXELS = 1000
PANEL_MARGIN_PIXELS = 6
ICON_SIZE_PIXELS = 128  # as Slicer's extension index requires

NEW_PATIENT_SEED = 20  # No model in this script learns from this chest.
RIGHT_LUNG_LABEL = 1
TUMOUR_CONTRAST_HU = 850  # This raises lung to about the density of soft tissue.
DENT_HEIGHT_MM = 30
DENT_RADIUS_MM = 30
FIRST_SLICE_OF_SHORT_SCAN = 52
APEX_DRAG_MM = np.array([10, 0, 20])
MOVING_TUMOUR_CENTRE = (75, -15, -15)
MOVING_TUMOUR_RADIUS_MM = 12


def main() -> None:
    host = application()
    views = LayoutManager(host, VIEW_HEIGHT_PIXELS)
    host.views = views
    user = User(host)

    user.press("Sample cases")
    build_model(user, "Both lungs")
    save_case_picture(user, views)
    save_explore_picture(user, views)
    save_panel_picture(user)
    save_icons(user, views)

    build_model(user, "Right lung")
    save_correction_picture(user, views)
    save_fit_picture(user, views)
    save_edit_picture(user, views)

    build_motion_model(user)
    save_motion_picture(user, views)
    save_sections_picture(user)
    user.close()


def build_model(user: User, structure: str) -> None:
    user.logic.settings.structure = structure
    user.press("Build model")
    if user.panel.model is None:
        raise SystemExit(user.message)


def save_case_picture(user: User, views: LayoutManager) -> None:
    """Show the first case with its fitted outline, in two slices and in 3D."""
    user.explore.colouring_box.currentText = "Local variability"
    user.click_case(user.case_names[0])
    save_side_by_side("case", views.axial.render(), views.coronal.render(), views.three_d.render())


def save_explore_picture(user: User, views: LayoutManager) -> None:
    """Show one instance in each of the three colourings."""
    user.slide(0, 2.0)
    user.slide(1, -1.0)
    renderings = []
    for colouring in ("Parts and sphere map", "Local variability", "Displacement from the mean"):
        user.explore.colouring_box.currentText = colouring
        user.wait()
        views.three_d.reset_camera()
        renderings.append(views.three_d.render())
    save_side_by_side("explore", *reversed(renderings))


def save_panel_picture(user: User) -> None:
    user.window.resize(WINDOW_WIDTH_PIXELS, PANEL_HEIGHT_PIXELS)
    save_picture("panel", capture_panel(user))


def save_icons(user: User, views: LayoutManager) -> None:
    """Show the mean shape on a transparent background."""
    user.press("Reset")
    user.explore.colouring_box.currentText = "Local variability"
    legend = user.panel.model.node.GetNthDisplayNode(1)
    legend.SetVisibility(False)

    # A pixel is as transparent as it differs between a black and a white background.
    renderer = views.three_d.renderer
    renderer.GetActiveCamera().Zoom(1.4)
    renderer.SetBackground(0, 0, 0)
    on_black = views.three_d.render()
    renderer.SetBackground(1, 1, 1)
    on_white = views.three_d.render()
    renderer.SetBackground(*BACKGROUND_RGB)
    opacity = 255 - (on_white - on_black)[..., 0]
    picture = Image.fromarray(np.dstack([on_black, opacity]))

    left = (picture.width - picture.height) // 2
    square = picture.crop((left, 0, left + picture.height, picture.height))
    icon = square.resize((ICON_SIZE_PIXELS, ICON_SIZE_PIXELS), Image.Resampling.LANCZOS)
    for path in ICON_PATHS:
        icon.save(path, optimize=True)


def save_correction_picture(user: User, views: LayoutManager) -> None:
    """Show a lung that a tumour at the chest wall has dented, and then the preview of its correction."""
    chest = chest_phantom(NEW_PATIENT_SEED)
    is_lung = sitk.GetArrayFromImage(chest.labels) == RIGHT_LUNG_LABEL
    lung_points = specimens.voxel_centres(chest.ct)[is_lung]
    is_on_line = (abs(lung_points[:, 2] - DENT_HEIGHT_MM) < 2) & (abs(lung_points[:, 1]) < 2)
    line_points = lung_points[is_on_line]  # These run from left to right through the lung.
    wall_point = line_points[line_points[:, 0].argmax()]
    tumour_mask = specimens.ball_mask(chest.ct, wall_point, DENT_RADIUS_MM) & is_lung

    review_scan(user, views, add_tumour(chest.ct, tumour_mask), "Find faults")
    slice_with_fault = views.coronal.render()
    surface_with_fault = views.three_d.render()
    user.unfold("Correct").preview_box.checked = True
    save_side_by_side("correct", slice_with_fault, surface_with_fault, views.coronal.render())


def save_fit_picture(user: User, views: LayoutManager) -> None:
    """Show the predicted base of a lung that the scan cuts off."""
    short_scan = chest_phantom(NEW_PATIENT_SEED).ct[:, :, FIRST_SLICE_OF_SHORT_SCAN:]
    review_scan(user, views, short_scan, "Fit")
    views.coronal.logic.GetSliceNode().SetFieldOfView(400, 400, 1)  # in mm, to include the predicted part
    save_side_by_side("fit", views.coronal.render(), views.three_d.render())


def review_scan(user: User, views: LayoutManager, scan: sitk.Image, button_text: str) -> None:
    """Press a button of the Correct section for this scan, and turn the 3D view to the right chest wall."""
    section = user.unfold("Correct")
    user.choose(section.case_chooser.node_selector, specimens.volume_from(scan, "Patient"))
    user.press(button_text)
    print(user.message or section.summary_label.text)
    views.three_d.reset_camera()
    camera = views.three_d.renderer.GetActiveCamera()
    camera.Azimuth(-50)
    camera.Zoom(0.85)


def save_edit_picture(user: User, views: LayoutManager) -> None:
    """Show the fitted lung with two pins, before and after its apex is dragged."""
    section = user.unfold("Edit")
    user.press("The case")
    session = section.session
    points = specimens.model_points(session.node)
    for direction in ([0.4, 1, 0], [1, 0.5, -0.5]):
        outermost_point = points[(points @ direction).argmax()]
        session.pin(session.place(outermost_point))
    apex = points[points[:, 2].argmax()]
    apex_index = session.place(apex)

    views.three_d.reset_camera()
    before_drag = views.three_d.render()
    session.points.SetNthControlPointPositionWorld(apex_index, apex + APEX_DRAG_MM)
    save_side_by_side("edit", before_drag, views.three_d.render())


def build_motion_model(user: User) -> None:
    """Build a motion model from four patients who breathe to different depths."""
    section = user.unfold("Build a motion model")
    for seed in range(4):
        inhale = chest_phantom(seed, 4, inhale=1.0).labels
        exhale = chest_phantom(seed, 4, inhale=0.1 * seed).labels
        user.choose(section.inhale_selector, specimens.volume_from(inhale, f"Synthetic {seed} in"))
        user.choose(section.exhale_selector, specimens.volume_from(exhale, f"Synthetic {seed} out"))
        user.press("Add patient")
    user.press("Build motion model")


def save_motion_picture(user: User, views: LayoutManager) -> None:
    """Show a new patient at inhale, at the predicted exhale, and with the Jacobian map."""
    ct = chest_phantom(NEW_PATIENT_SEED).ct
    tumour_mask = specimens.ball_mask(ct, MOVING_TUMOUR_CENTRE, MOVING_TUMOUR_RADIUS_MM)
    section = user.unfold("Predict for a new patient")
    user.choose(section.scan_selector, specimens.volume_from(add_tumour(ct, tumour_mask), "New patient"))
    tumour = specimens.segmentation_from(specimens.label_image_like(ct, tumour_mask), "Targets", ["tumour"])
    user.choose(section.tumour_chooser.node_selector, tumour)
    tumour.SetDisplayVisibility(False)

    user.press("Predict motion")
    section = user.unfold("Predicted breath")
    at_inhale = views.coronal.render()
    section.breath_slider.value = 100
    at_exhale = views.coronal.render()
    user.press("Jacobian map")
    save_side_by_side("motion", at_inhale, at_exhale, views.coronal.render())


def save_sections_picture(user: User) -> None:
    """Show the sections that are folded at the start, in two columns. The second column holds those for motion."""
    user.unfold("Evaluate")
    user.press("Compare methods")
    sections = user.panel.sections
    for title in ("Cases", "Build", "Explore"):
        sections[title].box.collapsed = True
    panel = capture_panel(user)

    split_y = sections["Build a motion model"].box.y
    last_box = sections["Predict for a new patient"].box
    bottom_y = last_box.y + last_box.height + PANEL_MARGIN_PIXELS
    left_column = panel.crop((0, 0, panel.width, split_y))
    right_column = panel.crop((0, split_y, panel.width, bottom_y))

    size = (2 * panel.width, max(left_column.height, right_column.height))
    picture = Image.new("RGB", size, color=panel.getpixel((0, 0)))
    picture.paste(left_column, (0, 0))
    picture.paste(right_column, (panel.width, 0))
    save_picture("sections", picture)


def add_tumour(ct: sitk.Image, mask: np.ndarray) -> sitk.Image:
    """Return a copy of the CT that is denser inside the (k, j, i) mask."""
    tumour = sitk.Cast(specimens.label_image_like(ct, mask), ct.GetPixelID())
    return ct + tumour * TUMOUR_CONTRAST_HU


def capture_panel(user: User) -> Image.Image:
    user.wait()
    return ImageQt.fromqpixmap(user.window.grab())


def save_side_by_side(name: str, *renderings: np.ndarray) -> None:
    save_picture(name, Image.fromarray(np.hstack(renderings)))


def save_picture(name: str, picture: Image.Image) -> None:
    PICTURE_FOLDER.mkdir(exist_ok=True)
    picture.convert("RGB").save(PICTURE_FOLDER / f"slicer_{name}.png", optimize=True)


if __name__ == "__main__":
    main()
