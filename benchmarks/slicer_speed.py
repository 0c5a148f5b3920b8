"""How long a slider move takes through the real panel on Slicer's core, and what the module adds to Slicer's start.

Run: python benchmarks/slicer_speed.py
"""

import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from vtkmodules.vtkFiltersSources import vtkSphereSource

from shapemc import Model
from shapemc.geometry.polydata import from_polydata
from shapemc.models.domain import Domain

TESTING = Path(__file__).resolve().parents[1] / "Testing"
sys.path.append(str(TESTING))

from slicer_host.application import application  # noqa: E402
from slicer_host.user import User  # noqa: E402

MODES = 200
START = """
import sys, time, types, slicer, slicer_host.scripted
sys.modules["slicer.ScriptedLoadableModule"] = slicer_host.scripted
start = time.perf_counter()
import ShapeMC
ShapeMC.ShapeMC(types.SimpleNamespace())
print(time.perf_counter() - start)
"""


def model_of(points: int) -> Model:
    """Only its size matters here: a ball with random modes."""
    side = round(points**0.5) + 1
    mesh = from_polydata(vtkSphereSource(radius=80, theta_resolution=side, phi_resolution=side)())
    basis = np.random.default_rng(0).standard_normal((mesh.points.size, MODES), np.float32) / mesh.points.size**0.5
    return Model(mesh.points, basis, 1e3 / np.arange(1, MODES + 1), domain=Domain(faces=mesh.faces))


def slider_milliseconds(user: User, points: int) -> np.ndarray:
    """Each of 200 moves, with all modes away from zero and the displacement coloured. Rendering is not included."""
    from ShapeMCLib.shape_model import ShapeModel

    user.panel.choose(ShapeModel.add(model_of(points), "Ball").node)
    user.press("Random")
    user.explore.colouring.currentText = "Displacement from the mean"
    times = []  # of this thread on the processor, which other work on the machine does not lengthen
    for move in range(200):
        start = time.thread_time()
        user.slide(move // 40, move % 40 / 10 - 2)
        user.application.qt.processEvents()
        times.append(time.thread_time() - start)
    return 1e3 * np.array(times)


def main() -> None:
    user = User(application())
    for points, target in ((2000, 5), (50_000, 16)):
        median, slow = np.percentile(slider_milliseconds(user, points), [50, 95])
        print(f"slider, {points:,} points: median {median:.1f} ms, 95% within {slow:.1f} ms (target {target})")
    user.leave()
    starts = [float(subprocess.check_output([sys.executable, "-c", START], cwd=TESTING)) for _ in range(5)]
    print(f"loading the module: {1e3 * np.median(starts):.1f} ms (target 50)")


if __name__ == "__main__":
    main()
