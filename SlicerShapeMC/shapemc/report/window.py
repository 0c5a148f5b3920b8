"""A model in a pyvista window, with a slider for each leading mode."""

import subprocess
import sys
from functools import cache, partial
from typing import Any

import numpy as np
import pyvista
from numpy.typing import ArrayLike

from shapemc.analysis.evaluation import unit_of
from shapemc.arrays import lengths
from shapemc.errors import InputError
from shapemc.geometry.mesh import Mesh
from shapemc.io.files import FilePath, atomic_write, checked_ending
from shapemc.models.model import Model
from shapemc.report.charts import BLUE
from shapemc.report.display_geometry import display_geometry, structure_litres
from shapemc.report.page import volume_unit

SLIDERS = 5
_OR_REPORT = "or open the build's report.html in a browser"
_PROBE = """
import vtkmodules.vtkRenderingOpenGL2
from vtkmodules.vtkRenderingCore import vtkRenderer, vtkRenderWindow
window = vtkRenderWindow(off_screen_rendering=True)
window.AddRenderer(vtkRenderer())
window.Render()
print(window.GetClassName() if window.SupportsOpenGL() else "")
"""


def plot(model: Model, coefficients: ArrayLike = (), screenshot: FilePath | None = None) -> None:
    """Show the window until it is closed, or write its picture to `screenshot`. See `Model.plot`."""
    if screenshot is not None:
        checked_ending(screenshot, (".png", ".jpg", ".jpeg"))
    if not _window_class():
        raise OSError(f"There is no OpenGL to draw with. Install a driver (on Linux: libosmesa6), {_OR_REPORT}.")
    with pyvista.vtk_verbosity("error"):  # VTK warns of a missing display even where it needs none
        plotter = pyvista.Plotter(off_screen=screenshot is not None or None, window_size=[1100, 750], title="ShapeMC")
    try:
        if not plotter.off_screen and _window_class() in ("vtkEGLRenderWindow", "vtkOSOpenGLRenderWindow"):
            raise OSError(f"There is no display for a window. Save a picture with `screenshot`, {_OR_REPORT}.")
        Explorer(model, plotter, coefficients)
        if screenshot is None:
            plotter.show()
        else:
            with atomic_write(screenshot) as draft:
                plotter.screenshot(draft)
    finally:
        plotter.close()


class Explorer:
    """Fills a plotter with the model, coloured by how much each point varies, and keeps it at the sliders' values."""

    def __init__(self, model: Model, plotter: Any, coefficients: ArrayLike = ()) -> None:
        start = np.ravel(coefficients).astype(float)
        if len(start) > model.rank or not np.isfinite(start).all():
            raise InputError(f"Give at most {model.rank} finite coefficients, not {start.tolist()}.")
        self.model, self.scene = model, display_geometry(model, max(SLIDERS, len(start)))
        self.coefficients = np.pad(start, (0, len(self.scene.modes) - len(start)))
        self.litres = sum(structure_litres(model))
        self.label = plotter.add_text("", position=(0.03, 0.93), viewport=True, font_size=12, color="black")
        self.mesh = self._add_mesh(plotter)
        self._update()
        for mode, share in enumerate(100 * model.shares[:SLIDERS]):
            height, limit = 0.82 - 0.16 * mode, max(3, abs(self.coefficients[mode]))
            slider = plotter.add_slider_widget(
                partial(self.set_mode, mode),
                (-limit, limit),
                value=self.coefficients[mode],
                title=f"Mode {mode + 1} ({share:.0f}%)",
                pointa=(0.03, height),
                pointb=(0.24, height),
                color="black",
                fmt=_number_format("+.1f") + " SD",
                title_height=0.022,
                slider_width=0.025,
                tube_width=0.004,
                interaction_event="always",
            )
            slider.GetRepresentation().GetSliderProperty().SetColor(pyvista.Color(BLUE).float_rgb)
        plotter.set_background("white")
        plotter.view_vector(*(((0, 0, -1), (0, -1, 0)) if self.scene.is_flat else ((0, -1, 0), (0, 0, 1))))
        plotter.camera.SetWindowCenter(-0.2, 0)

    def set_mode(self, mode: int, deviations: float) -> None:
        self.coefficients[mode] = deviations
        self._update()

    def _add_mesh(self, plotter: Any) -> Any:
        scene, unit = self.scene, unit_of(self.model.domain, self.model.mean.shape[1])
        cells = (
            {"faces": scene.faces} if len(scene.faces) else {"lines": scene.lines, "verts": np.c_[: len(scene.points)]}
        )
        given = {name: pyvista.CellArray.from_regular_cells(rows) for name, rows in cells.items() if len(rows)}
        mesh = pyvista.PolyData(scene.points.copy(), **given)
        mesh["shade"] = scene.variation.copy()
        title = ("Variation" if scene.moves else "Change") + (f" ({unit})" if unit else "")
        actor = plotter.add_mesh(
            mesh,
            scalars="shade",
            cmap="viridis",
            clim=(0, scene.variation.max()),
            ambient=0.2,
            line_width=3,
            point_size=7,
            scalar_bar_args={
                "title": title,
                "color": "black",
                "fmt": _number_format(".3g"),
                "n_labels": 2,
                "width": 0.4,
                "position_x": 0.4,
            },
        )
        actor.prop.interpolation = "gouraud"
        return mesh

    def _update(self) -> None:
        change = np.tensordot(self.coefficients, self.scene.modes, 1)
        if not self.scene.moves:
            self.mesh["shade"][:] = lengths(change)
            return
        points = self.mesh.points = self.scene.points + change
        if len(self.scene.faces):
            self.mesh.point_data.active_normals = Mesh(points, self.scene.faces).point_normals
        if self.litres:
            unit, factor = volume_unit(self.litres)
            litres = sum(abs(mesh.volume) for mesh in self.model.domain.meshes(points)) / 1e6
            self.label.SetInput(f"Volume {litres * factor:.2f} {unit}")


def _number_format(layout: str) -> str:
    return f"{{:{layout}}}" if pyvista.vtk_version_info >= (9, 6) else f"%{layout}"


@cache
def _window_class() -> str:
    """The kind of window that VTK would make, or "" for none. Without OpenGL VTK crashes, so a child asks."""
    probe = subprocess.run([sys.executable, "-c", _PROBE], capture_output=True, text=True, check=False)
    return probe.stdout.strip() if probe.returncode == 0 else ""
