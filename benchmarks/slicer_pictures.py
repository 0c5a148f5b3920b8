"""Make the tutorial's pictures and the icons, by driving the real panel on Slicer's core with synthetic chests.

Run: python benchmarks/slicer_pictures.py
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageQt

ROOT = Path(__file__).resolve().parents[1]
sys.path.append(str(ROOT / "Testing"))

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
    user.window.resize(520, 860)
    user.wait()
    save(ImageQt.fromqpixmap(user.window.grab()), "panel")

    user.press("Reset")
    user.explore.colouring.currentText = "Local variability"
    user.panel.model.node.GetNthDisplayNode(1).SetVisibility(False)  # the legend
    save_icons(views.three_d)
    user.leave()


if __name__ == "__main__":
    main()
