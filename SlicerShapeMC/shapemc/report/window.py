"""A model in a pyvista window, with a slider for each leading mode."""

import subprocess
import sys
from functools import cache, partial
from typing import Any

import numpy as np
import pyvista
from numpy.typing import ArrayLike

from shapemc.analysis.evaluation import length_unit
from shapemc.arrays import lengths
from shapemc.errors import InputError
from shapemc.geometry.mesh import Mesh
from shapemc.io.files import FilePath, atomic_write, checked_ending
from shapemc.models.domain import CUBIC_MM_PER_LITRE
from shapemc.models.model import Model
from shapemc.report.charts import BLUE, with_unit
from shapemc.report.display_geometry import display_geometry, structure_litres
from shapemc.report.wording import volume_unit

SLIDER_COUNT = 5
SLIDER_LIMIT = 3  # standard deviations
WINDOW_SIZE = (1100, 750)  # pixels

# The layout, in shares of the window's width and height, from its lower left corner.
VOLUME_LABEL_POSITION = (0.03, 0.93)
NOTE_POSITION = (0.01, 0.01)
SLIDER_LEFT = 0.03
SLIDER_RIGHT = 0.24
FIRST_SLIDER_HEIGHT = 0.82
SLIDER_SPACING = 0.16

# VTK makes windows of these classes when there is OpenGL but no display.
OFF_SCREEN_WINDOW_CLASSES = ("vtkEGLRenderWindow", "vtkOSOpenGLRenderWindow")
# This script prints the class of the window that VTK makes, or nothing if that window has no OpenGL.
OPENGL_TEST_SCRIPT = """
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
    alternative = "or open the build's report.html in a browser"
    if not _render_window_class():
        raise OSError(f"There is no OpenGL to draw with. Install a driver (on Linux: libosmesa6), {alternative}.")

    off_screen = None if screenshot is None else True  # With None, pyvista follows its own setting.
    with pyvista.vtk_verbosity("error"):  # VTK warns of a missing display even when it needs none.
        plotter = pyvista.Plotter(off_screen=off_screen, window_size=list(WINDOW_SIZE), title="ShapeMC")
    try:
        if not plotter.off_screen and _render_window_class() in OFF_SCREEN_WINDOW_CLASSES:
            raise OSError(f"There is no display for a window. Save a picture with `screenshot`, {alternative}.")
        ModelViewer(model, plotter, coefficients)
        if screenshot is None:
            plotter.show()
        else:
            with atomic_write(screenshot) as draft:
                plotter.screenshot(draft)
    finally:
        plotter.close()


class ModelViewer:
    """Shows a model in a plotter, coloured by how much each point varies, and moves it as the sliders change."""

    def __init__(self, model: Model, plotter: Any, coefficients: ArrayLike = ()) -> None:
        """Fill the plotter. `coefficients` are those of the first modes at the start, in standard deviations."""
        initial = np.ravel(coefficients).astype(float)
        if len(initial) > model.rank or not np.isfinite(initial).all():
            raise InputError(f"Give at most {model.rank} finite coefficients, not {initial.tolist()}.")
        self.model = model
        self.geometry = display_geometry(model, max(SLIDER_COUNT, len(initial)))
        self.coefficients = np.pad(initial, (0, len(self.geometry.modes) - len(initial)))
        self.mean_litres = sum(structure_litres(model))  # This is 0 if the model has no volume.

        self.volume_label = plotter.add_text(
            "", position=VOLUME_LABEL_POSITION, viewport=True, font_size=12, color="black"
        )
        self.mesh = self._add_mesh(plotter)
        self._update()
        for mode in range(min(SLIDER_COUNT, model.rank)):
            self._add_slider(plotter, mode)

        note = f"Percentages are shares of the {model.shares_of}'s variance."
        plotter.add_text(note, position=NOTE_POSITION, viewport=True, font_size=9, color="black")

        plotter.set_background("white")
        if self.geometry.is_flat:
            plotter.view_vector((0, 0, -1), viewup=(0, -1, 0))
        else:
            plotter.view_vector((0, -1, 0), viewup=(0, 0, 1))  # This is the view from the patient's front.
        plotter.camera.SetWindowCenter(-0.2, 0)  # This moves the model to the right of the sliders.

    def set_mode(self, mode: int, deviations: float) -> None:
        """Set the coefficient of one mode, counted from 0, in standard deviations."""
        self.coefficients[mode] = deviations
        self._update()

    def _add_mesh(self, plotter: Any) -> Any:
        """Add the mean and its colour bar to the plotter, and return its polydata."""
        geometry = self.geometry
        cells = {}
        if len(geometry.faces):
            cells["faces"] = pyvista.CellArray.from_regular_cells(geometry.faces)
        else:
            cells["verts"] = pyvista.CellArray.from_regular_cells(np.arange(len(geometry.points))[:, None])
        if len(geometry.lines):
            cells["lines"] = pyvista.CellArray.from_regular_cells(geometry.lines)
        mesh = pyvista.PolyData(geometry.points.copy(), **cells)
        mesh["shade"] = geometry.variation.copy()

        unit = length_unit(self.model.domain, self.model.mean.shape[1])
        colour_bar = {
            "title": with_unit("Variation" if geometry.moves else "Change", unit),
            "color": "black",
            "fmt": _vtk_number_format(".3g"),
            "n_labels": 2,
            "width": 0.4,
            "position_x": 0.4,
        }
        actor = plotter.add_mesh(
            mesh,
            scalars="shade",
            cmap="viridis",
            clim=(0, geometry.variation.max()),
            ambient=0.2,
            line_width=3,
            point_size=7,
            scalar_bar_args=colour_bar,
        )
        actor.prop.interpolation = "gouraud"
        return mesh

    def _add_slider(self, plotter: Any, mode: int) -> None:
        height = FIRST_SLIDER_HEIGHT - SLIDER_SPACING * mode
        limit = max(SLIDER_LIMIT, abs(self.coefficients[mode]))
        slider = plotter.add_slider_widget(
            partial(self.set_mode, mode),
            (-limit, limit),
            value=self.coefficients[mode],
            title=f"Mode {mode + 1} ({100 * self.model.shares[mode]:.0f}%)",
            pointa=(SLIDER_LEFT, height),
            pointb=(SLIDER_RIGHT, height),
            color="black",
            fmt=_vtk_number_format("+.1f") + " SD",
            title_height=0.022,
            slider_width=0.025,
            tube_width=0.004,
            interaction_event="always",
        )
        slider.GetRepresentation().GetSliderProperty().SetColor(pyvista.Color(BLUE).float_rgb)

    def _update(self) -> None:
        """Show the instance that has the current coefficients, and its volume."""
        change = np.tensordot(self.coefficients, self.geometry.modes, axes=1)
        if not self.geometry.moves:
            self.mesh["shade"][:] = lengths(change)
            return

        points = self.geometry.points + change
        self.mesh.points = points
        if len(self.geometry.faces):
            self.mesh.point_data.active_normals = Mesh(points, self.geometry.faces).point_normals
        if self.mean_litres:
            unit, units_per_litre = volume_unit(self.mean_litres)
            litres = sum(abs(mesh.volume) for mesh in self.model.domain.meshes(points)) / CUBIC_MM_PER_LITRE
            self.volume_label.SetInput(f"Volume {litres * units_per_litre:.2f} {unit}")


def _vtk_number_format(specification: str) -> str:
    """Return a format for VTK's labels. VTK takes braces from its version 9.6, and printf's style before that."""
    return f"{{:{specification}}}" if pyvista.vtk_version_info >= (9, 6) else f"%{specification}"


@cache
def _render_window_class() -> str:
    """Return the class of the window that VTK would make, or "" if there is no OpenGL.

    VTK crashes if it renders without OpenGL, so a child process tries it.
    """
    result = subprocess.run([sys.executable, "-c", OPENGL_TEST_SCRIPT], capture_output=True, text=True, check=False)
    return result.stdout.strip() if result.returncode == 0 else ""
