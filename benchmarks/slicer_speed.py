"""How long sliders, drags and jobs take through the real panel on Slicer's core, and what the module adds to its start.

Run: python benchmarks/slicer_speed.py
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from vtkmodules.vtkFiltersSources import vtkSphereSource

import shapemc
from shapemc import Model
from shapemc.geometry.polydata import from_polydata
from shapemc.imaging.phantom import chest_phantom
from shapemc.models.domain import Domain

TESTING = Path(__file__).resolve().parents[1] / "Testing"
sys.path.append(str(TESTING))

from slicer_host import specimens  # noqa: E402
from slicer_host.application import application  # noqa: E402
from slicer_host.user import User  # noqa: E402
from slicer_host.views import Views  # noqa: E402

MODES = 200
CLOCKS = {"main thread": time.thread_time, "all threads": time.process_time, "elapsed": time.perf_counter}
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
    return milliseconds(user, lambda move: user.slide(move // 40, move % 40 / 10 - 2))


def milliseconds(user: User, act: Callable[[int], object], clock: Callable[[], float] = time.thread_time) -> np.ndarray:
    """Each of 200 moves; by default on the processor, which other work on the machine does not lengthen."""
    user.wait()
    times = []
    for move in range(200):
        start = clock()
        act(move)
        user.application.qt.processEvents()
        times.append(clock() - start)
    return 1e3 * np.array(times)


def time_drags(user: User) -> None:
    """A default model of ten synthetic lungs, and ten control points that are each dragged about 10 mm."""
    from ShapeMCLib.shape_model import ShapeModel

    model = shapemc.learn(shapemc.correspond([chest_phantom(seed, 4).labels for seed in range(10)]))
    user.panel.choose(ShapeModel.add(model, "Lung").node)
    section, draws, misses = user.unfold("Edit"), np.random.default_rng(0), []
    user.press("The model")
    edit, start = section.session, specimens.points_of(section.session.node)
    held, steps = draws.choice(len(start), 10, replace=False), draws.normal(0, 0.3, (10, 3))
    targets, points = start[held], edit.points
    for target in targets:
        edit.place(target)

    def drag(move: int) -> None:
        targets[index := move // 20] += steps[move // 20]
        points.SetNthControlPointPositionWorld(index, *targets[index])
        misses.append(np.linalg.norm(specimens.points_of(edit.node)[held] - targets, axis=1).max())

    points.InvokeEvent(points.PointStartInteractionEvent)
    report(f"drag, {len(start):,} points, {model.rank} modes", milliseconds(user, drag), 16)
    print(f"control points missed by at most {max(misses):.4f} mm (target 0.1)")


def time_breathing(user: User) -> None:
    """A default motion model, a 1 mm CT, and Slicer's own resampling of one 512 × 512 coronal slice."""
    from ShapeMCLib.motion_model import add_motion_model

    phases = [[chest_phantom(seed, 4, inhale=inhale).labels for inhale in (1.0, 0.3)] for seed in range(3)]
    with tempfile.TemporaryDirectory() as folder:
        cases = [shapemc.motion.MotionCase(str(number), *pair) for number, pair in enumerate(phases)]
        add_motion_model(shapemc.motion.build(cases, folder).model, "Breaths")
    views = user.application.views = Views(user.application, 512)
    section = user.unfold("Motion")
    user.choose(section.scan, specimens.volume_from(chest_phantom(9, 1.0).ct, "CT"))
    user.press("Predict motion")
    pixels = views.slices[1].logic.GetImageDataConnection().GetProducer()
    for name, slider, values in (
        ("phase", section.phase, np.linspace(5, 100, 20)),
        ("mode", section.modes.sliders[0], np.linspace(-3, 3, 20)),
    ):

        def move(number: int, slider: Any = slider, values: np.ndarray = values) -> None:
            before, slider.value = pixels.GetOutput().GetMTime(), float(values[number % 20])
            pixels.Update()
            assert pixels.GetOutput().GetMTime() > before, "The slice was not resampled."

        for kind, clock in CLOCKS.items():
            report(f"{name} slider and one slice, {kind}", milliseconds(user, move, clock), 30)


def time_jobs(user: User) -> None:
    """What a job in the panel adds to its call: here, to one that does nothing."""
    from ShapeMCLib.jobs.task import Task

    def seconds() -> float:
        start = time.perf_counter()
        user.panel.start(Task("Nothing", os.getpid, int))
        user.wait()
        return time.perf_counter() - start

    user.logic.jobs.stop_idle_workers()
    print(f"a job with no worker waiting: {seconds():.2f} s")
    print(f"a job with one waiting: {1e3 * np.median([seconds() for _ in range(20)]):.0f} ms")


def report(what: str, times: np.ndarray, target: int) -> None:
    median, slow = np.percentile(times, [50, 95])
    print(f"{what}: median {median:.1f} ms, 95% within {slow:.1f} ms (target {target})")


def main() -> None:
    user = User(application())
    time_jobs(user)
    for points, target in ((2000, 5), (50_000, 16)):
        report(f"slider, {points:,} points", slider_milliseconds(user, points), target)
    time_drags(user)
    time_breathing(user)
    user.leave()
    starts = [float(subprocess.check_output([sys.executable, "-c", START], cwd=TESTING)) for _ in range(5)]
    print(f"loading the module: {1e3 * np.median(starts):.1f} ms (target 50)")


if __name__ == "__main__":
    main()
