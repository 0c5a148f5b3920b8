"""Make the tutorial's pictures and the icons, by driving the real panel on Slicer's core with synthetic chests.

Run: python benchmarks/slicer_pictures.py
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK as sitk
from PIL import Image, ImageQt

from shapemc.imaging.images import grid_of
from shapemc.imaging.phantom import chest_phantom

ROOT = Path(__file__).resolve().parents[1]
sys.path.append(str(ROOT / "Testing"))

from slicer_host import specimens  # noqa: E402
from slicer_host.application import application  # noqa: E402
from slicer_host.user import User  # noqa: E402
from slicer_host.views import Views  # noqa: E402


def save(picture: Image.Image, name: str) -> None:
    path = ROOT / "docs" / "images" / f"slicer_{name}.png"
    path.parent.mkdir(exist_ok=True)
    picture.convert("RGB").save(path, optimize=True)


def side_by_side(*pictures: Any) -> Image.Image:
    return Image.fromarray(np.hstack(pictures))


def save_icons(view: Any) -> None:
    """The model without its background, which is where the picture differs between a black and a white one."""
    view.renderer.GetActiveCamera().Zoom(1.4)
    view.renderer.SetBackground(0, 0, 0)
    dark = view.picture()
    view.renderer.SetBackground(1, 1, 1)
    icon = Image.fromarray(np.dstack([dark, 255 - (view.picture() - dark)[..., 0]]))
    for path in (ROOT / "Resources" / "ShapeMC.png", ROOT / "SlicerShapeMC" / "Resources" / "Icons" / "ShapeMC.png"):
        icon.crop((80, 0, 400, 320)).resize((128, 128), Image.Resampling.LANCZOS).save(path, optimize=True)


def patient_pictures(user: User, views: Views) -> None:
    """A new synthetic patient's right lung: dented by a tumour, cut off, and edited."""
    chest, coronal = chest_phantom(20), views.slices[1]
    labels, ct = sitk.GetArrayFromImage(chest.labels), sitk.Image(chest.ct)
    lung = grid_of(ct).points()[labels == 1] * [-1, -1, 1]
    level = lung[(abs(lung[:, 2] - 30) < 2) & (abs(lung[:, 1]) < 2)]
    lost = specimens.ball(ct, level[level[:, 0].argmax()], 30) & (labels == 1)
    ct += sitk.Cast(specimens.like(ct, lost), ct.GetPixelID()) * 850
    section = user.unfold("Correct")
    user.logic.settings.structure = "Right lung"
    user.press("Build model")

    def examine(scan: sitk.Image, action: str) -> None:
        user.choose(section.case.nodes, specimens.volume_from(scan, "Patient"))
        user.press(action)
        print(user.message or section.summary.text)
        views.three_d.reset()
        views.three_d.renderer.GetActiveCamera().Azimuth(-50)
        views.three_d.renderer.GetActiveCamera().Zoom(0.85)

    examine(ct, "Find faults")
    before = coronal.picture(), views.three_d.picture()
    section.preview.checked = True
    save(side_by_side(*before, coronal.picture()), "correct")
    examine(chest.ct[:, :, 52:], "Fit")
    coronal.logic.GetSliceNode().SetFieldOfView(400, 400, 1)
    save(side_by_side(coronal.picture(), views.three_d.picture()), "fit")

    section = user.unfold("Edit")
    user.press("The case")
    edit, points = section.session, specimens.points_of(section.session.node)
    for front in ([0.4, 1, 0], [1, 0.5, -0.5]):
        edit.pin(edit.place(points[(points @ front).argmax()]))
    apex = edit.place(top := points[points[:, 2].argmax()])
    views.three_d.reset()
    unedited = views.three_d.picture()
    edit.points.SetNthControlPointPositionWorld(apex, top + np.array([10, 0, 20]))
    save(side_by_side(unedited, views.three_d.picture()), "edit")


def motion_picture(user: User, views: Views) -> None:
    section, coronal = user.unfold("Motion model"), views.slices[1]
    for seed in range(4):
        for selector, inhale in ((section.inhale, 1.0), (section.exhale, 0.1 * seed)):
            name = f"Synthetic {seed} {'in' if inhale == 1 else 'out'}"
            user.choose(selector, specimens.volume_from(chest_phantom(seed, 4, inhale=inhale).labels, name))
        user.press("Add patient")
    user.press("Build motion model")
    ct, section = sitk.Image(chest_phantom(20).ct), user.unfold("Motion")
    tumour = specimens.like(ct, specimens.ball(ct, [75, -15, -15], 12))
    user.choose(section.scan, specimens.volume_from(ct + sitk.Cast(tumour, ct.GetPixelID()) * 850, "New patient"))
    user.choose(section.tumour.nodes, specimens.segmentation_from(tumour, "Targets", ["tumour"]))
    user.logic.settings.tumour.SetDisplayVisibility(False)
    user.press("Predict motion")
    pictures = [coronal.picture()]
    section.phase.value = 100
    pictures.append(coronal.picture())
    user.press("Jacobian map")
    save(side_by_side(*pictures, coronal.picture()), "motion")


def main() -> None:
    host = application()
    views = host.views = Views(host, 320)
    user = User(host)
    user.press("Make sample cases")
    user.logic.settings.structure = "Both lungs"
    user.press("Build model")
    if user.panel.model is None:
        raise SystemExit(user.message)
    user.explore.colouring.currentText = "Local variability"
    user.select(user.rows[0][0])
    save(side_by_side(*(view.picture() for view in views.slices), views.three_d.picture()), "case")

    user.slide(0, 2.0)
    user.slide(1, -1.0)
    pictures = []
    for colouring in ("Parts and sphere map", "Local variability", "Displacement from the mean"):
        user.explore.colouring.currentText = colouring
        user.wait()
        views.three_d.reset()
        pictures.insert(0, views.three_d.picture())
    save(side_by_side(*pictures), "explore")
    user.window.resize(520, 1000)
    user.wait()
    save(ImageQt.fromqpixmap(user.window.grab()), "panel")

    user.press("Reset")
    user.explore.colouring.currentText = "Local variability"
    user.panel.model.node.GetNthDisplayNode(1).SetVisibility(False)  # the legend
    save_icons(views.three_d)
    views.three_d.renderer.SetBackground(0.3, 0.32, 0.42)
    patient_pictures(user, views)
    motion_picture(user, views)
    user.unfold("Evaluate")
    user.press("Compare methods")
    for title in ("Cases", "Build", "Explore"):
        user.panel.sections[title].box.collapsed = True
    user.wait()
    whole = ImageQt.fromqpixmap(user.window.grab())
    split, last = user.panel.sections["Motion model"].box.y, user.panel.sections["Motion"].box
    whole = whole.crop((0, 0, whole.width, last.y + last.height + 6))
    sheet = Image.new("RGB", (2 * whole.width, max(split, whole.height - split)), whole.getpixel((0, 0)))
    sheet.paste(whole.crop((0, 0, whole.width, split)))
    sheet.paste(whole.crop((0, split, whole.width, whole.height)), (whole.width, 0))
    save(sheet, "sections")
    user.leave()


if __name__ == "__main__":
    main()
