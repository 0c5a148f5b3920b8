"""Measure the speed of the real panel on Slicer's core: jobs, sliders, drags, and loading the module.

Rendering is not included. The results are in docs/benchmarks.md.

Run: python benchmarks/slicer_speed.py
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from vtkmodules.vtkFiltersSources import vtkSphereSource

import shapemc
from shapemc import Domain, Model
from shapemc.geometry.polydata import from_polydata
from shapemc.imaging.phantom import chest_phantom
from ShapeMCLib.jobs.task import Task
from ShapeMCLib.motion_model import add_motion_model
from ShapeMCLib.shape_model import ShapeModel

TESTING_FOLDER = Path(__file__).resolve().parents[1] / "Testing"
sys.path.append(str(TESTING_FOLDER))

from slicer_host import specimens  # noqa: E402
from slicer_host.application import application  # noqa: E402
from slicer_host.user import User  # noqa: E402
from slicer_host.views import LayoutManager  # noqa: E402

# The project's targets, in milliseconds. One frame at 60 Hz takes about 16 ms.
SLIDER_TARGET_MS_BY_POINT_COUNT = {2000: 5, 50_000: 16}
DRAG_TARGET_MS = 16
BREATHING_TARGET_MS = 30
BREATH_SLIDER_TARGET_MS = 5
LOADING_TARGET_MS = 50
CONTROL_POINT_TARGET_MM = 0.1

MOVE_COUNT = 200  # for each measurement of a slider or a drag
MODE_COUNT = 200
SLIDER_COUNT = 5
CONTROL_POINT_COUNT = 10
DRAG_STEP_SD_MM = 0.3  # along each axis, so that each control point moves about 10 mm in all
JOB_COUNT = 20
LOADING_COUNT = 5

CLOCKS = {"main thread": time.thread_time, "all threads": time.process_time, "elapsed": time.perf_counter}

# Prints the seconds that Slicer needs to import the entry file and to make the module's description.
LOADING_SCRIPT = """
import sys
import time
import types

import slicer
from slicer_host import scripted

sys.modules["slicer.ScriptedLoadableModule"] = scripted
start = time.perf_counter()
import ShapeMC
ShapeMC.ShapeMC(types.SimpleNamespace())
print(time.perf_counter() - start)
"""


def main() -> None:
    user = User(application())
    measure_jobs(user)
    for point_count, target_ms in SLIDER_TARGET_MS_BY_POINT_COUNT.items():
        measure_mode_sliders(user, point_count, target_ms)
    measure_drags(user)
    measure_breathing(user)
    user.close()
    measure_loading()


def measure_jobs(user: User) -> None:
    """Measure what running a call as a job adds to it, with a call that does nothing."""

    def job_seconds() -> float:
        start = time.perf_counter()
        user.panel.start(Task("Nothing", os.getpid, int))
        user.wait()
        return time.perf_counter() - start

    user.logic.jobs.stop_idle_workers()
    print(f"a job with no worker waiting: {job_seconds():.2f} s")
    median_seconds = np.median([job_seconds() for _ in range(JOB_COUNT)])
    print(f"a job with one waiting: {1e3 * median_seconds:.0f} ms")


def measure_mode_sliders(user: User, point_count: int, target_ms: int) -> None:
    """Measure the slowest case of a slider move: no coefficient is zero, and the displacement is coloured."""
    user.panel.choose_model(ShapeModel.add(random_sphere_model(point_count), "Ball").node)
    user.press("Random")
    user.explore.colouring_box.currentText = "Displacement from the mean"

    def move_slider(move: int) -> None:
        """Move each slider in turn, from −2 standard deviations upwards in steps of 0.1."""
        mode, step = divmod(move, MOVE_COUNT // SLIDER_COUNT)
        user.slide(mode, step / 10 - 2)

    report(f"slider, {point_count:,} points", time_moves(user, move_slider), target_ms)


def random_sphere_model(point_count: int) -> Model:
    """Return a model of a sphere with about this many points. Its modes are random, because only its size matters."""
    resolution = round(point_count**0.5) + 1
    sphere_source = vtkSphereSource(radius=80, theta_resolution=resolution, phi_resolution=resolution)
    sphere = from_polydata(sphere_source())
    coordinate_count = sphere.points.size
    basis = np.random.default_rng(0).standard_normal((coordinate_count, MODE_COUNT), np.float32)
    basis /= coordinate_count**0.5  # Each column then has about unit length.
    variances = 1e3 / np.arange(1, MODE_COUNT + 1)
    return Model(sphere.points, basis, variances, domain=Domain(faces=sphere.faces))


def measure_drags(user: User) -> None:
    """Measure drags of control points on a default model of ten synthetic lungs, and how closely they are met."""
    model = shapemc.learn(shapemc.correspond([chest_phantom(seed, 4).labels for seed in range(10)]))
    user.panel.choose_model(ShapeModel.add(model, "Lung").node)
    section = user.unfold("Edit")
    user.press("The model")
    session = section.session
    point_list = session.points
    surface_points = specimens.model_points(session.node)

    rng = np.random.default_rng(0)
    vertices = rng.choice(len(surface_points), CONTROL_POINT_COUNT, replace=False)
    steps = rng.normal(0, DRAG_STEP_SD_MM, (CONTROL_POINT_COUNT, 3))
    targets = surface_points[vertices]
    for target in targets:
        session.place(target)
    errors_mm = []

    def drag(move: int) -> None:
        """Drag each control point in turn along a straight line."""
        index = move // (MOVE_COUNT // CONTROL_POINT_COUNT)
        targets[index] += steps[index]
        point_list.SetNthControlPointPositionWorld(index, *targets[index])
        reached_points = specimens.model_points(session.node)[vertices]
        errors_mm.append(np.linalg.norm(reached_points - targets, axis=1).max())

    point_list.InvokeEvent(point_list.PointStartInteractionEvent)
    report(f"drag, {len(surface_points):,} points, {model.rank} modes", time_moves(user, drag), DRAG_TARGET_MS)
    print(f"control points missed by at most {max(errors_mm):.4f} mm (target {CONTROL_POINT_TARGET_MM})")


def measure_breathing(user: User) -> None:
    """Measure the motion sliders, with Slicer's own resampling of one 512 × 512 coronal slice of a 1 mm CT."""
    cases = []
    for seed in range(3):
        inhale = chest_phantom(seed, 4, inhale=1.0).labels
        exhale = chest_phantom(seed, 4, inhale=0.3).labels
        cases.append(shapemc.motion.MotionCase(str(seed), inhale, exhale))
    with tempfile.TemporaryDirectory() as folder:
        add_motion_model(shapemc.motion.build(cases, folder).model, "Breaths")

    views = LayoutManager(user.application, 512)
    user.application.views = views
    section = user.unfold("Predict for a new patient")
    user.choose(section.scan_selector, specimens.volume_from(chest_phantom(9, 1.0).ct, "CT"))
    user.press("Predict motion")
    section = user.unfold("Predicted breath")
    slice_filter = views.coronal.logic.GetImageDataConnection().GetProducer()

    def move_and_resample(slider: Any, values: np.ndarray, move: int) -> None:
        modified_time_before = slice_filter.GetOutput().GetMTime()
        slider.value = float(values[move % len(values)])
        slice_filter.Update()
        assert slice_filter.GetOutput().GetMTime() > modified_time_before, "The slice was not resampled."

    moves_by_slider = {
        "phase": partial(move_and_resample, section.breath_slider, np.linspace(5, 100, 20)),
        "mode": partial(move_and_resample, section.mode_sliders.sliders[0], np.linspace(-3, 3, 20)),
    }
    for slider_name, make_move in moves_by_slider.items():
        for clock_name, clock in CLOCKS.items():
            times_ms = time_moves(user, make_move, clock)
            report(f"{slider_name} slider and one slice, {clock_name}", times_ms, BREATHING_TARGET_MS)

    def move_breath(move: int) -> None:
        section.breath_slider.value = 5.0 + 5 * (move % 20)

    report("phase slider alone", time_moves(user, move_breath), BREATH_SLIDER_TARGET_MS)


def measure_loading() -> None:
    """Measure what the module adds to Slicer's start, in new processes."""
    command = [sys.executable, "-c", LOADING_SCRIPT]
    seconds = [float(subprocess.check_output(command, cwd=TESTING_FOLDER)) for _ in range(LOADING_COUNT)]
    print(f"loading the module: {1e3 * np.median(seconds):.1f} ms (target {LOADING_TARGET_MS})")


def time_moves(
    user: User, make_move: Callable[[int], object], clock: Callable[[], float] = time.thread_time
) -> np.ndarray:
    """Return the milliseconds that each call of `make_move(number)` takes, with the events that it causes.

    The default clock is the processor time of the main thread, which other work on the machine does not lengthen.
    """
    user.wait()
    seconds = []
    for move in range(MOVE_COUNT):
        start = clock()
        make_move(move)
        user.application.qt.processEvents()
        seconds.append(clock() - start)
    return 1e3 * np.array(seconds)


def report(description: str, times_ms: np.ndarray, target_ms: int) -> None:
    median, percentile_95 = np.percentile(times_ms, [50, 95])
    print(f"{description}: median {median:.1f} ms, 95% within {percentile_95:.1f} ms (target {target_ms})")


if __name__ == "__main__":
    main()
