"""The pyvista window, and the `view` command on a computer without a display."""

import os
import subprocess
import sys

import numpy as np
import pytest
import pyvista
from matplotlib.image import imread

import shapemc
from populations import blobs
from shapemc.report.window import ModelViewer

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="other systems always have a display")


@pytest.fixture(scope="module")
def model():
    shapes, faces = blobs(5)
    return shapemc.learn(shapes, faces=faces, method="pca")


@pytest.fixture
def view(model, tmp_path):
    """A function that runs the `view` command without a display."""
    model.save(tmp_path / "model.shapemc")

    def run(*arguments, **variables):
        headless = {name: value for name, value in os.environ.items() if "DISPLAY" not in name}
        command = [sys.executable, "-m", "shapemc", "view", tmp_path, *arguments]
        return subprocess.run(command, env=headless | variables, capture_output=True, text=True, timeout=60)

    return run


def test_a_slider_adds_its_mode_to_the_initial_coefficients(model):
    plotter = pyvista.Plotter(off_screen=True)
    viewer = ModelViewer(model, plotter, [0, 0, -1])
    slider = plotter.widgets.slider_widgets[0] if hasattr(plotter, "widgets") else plotter.slider_widgets[0]
    slider.GetRepresentation().SetValue(2)
    slider.InvokeEvent("InteractionEvent")
    assert np.asarray(viewer.mesh.points) == pytest.approx(model.instance([2, 0, -1]))
    plotter.close()


def test_a_screenshot_needs_no_display(view, tmp_path):
    result = view("--screenshot", tmp_path / "shot.png", "--at", "2", "-1")
    assert (result.returncode, result.stderr) == (0, "")
    middle = imread(tmp_path / "shot.png")[100:600, 400:900, :3]
    assert 0.1 < (np.ptp(middle, axis=2) > 0.1).mean() < 0.9


@linux_only
def test_without_a_display_the_message_says_what_to_do(view):
    result = view()
    assert result.returncode == 1
    assert result.stderr.startswith("shapemc: There is no display")


@linux_only
def test_without_opengl_there_is_a_message_and_no_crash(view, tmp_path):
    result = view("--screenshot", tmp_path / "shot.png", GALLIUM_DRIVER="none", __EGL_VENDOR_LIBRARY_DIRS=str(tmp_path))
    assert result.returncode == 1
    assert result.stderr.startswith("shapemc: There is no OpenGL")


@pytest.mark.parametrize(("coefficients", "name"), [([], "shot.shapemc"), ([1] * 9, "a.png"), ([np.nan], "a.png")])
def test_a_wrong_file_ending_or_wrong_coefficients_are_refused(model, tmp_path, coefficients, name):
    with pytest.raises(shapemc.InputError):
        model.plot(coefficients, screenshot=tmp_path / name)
    assert not any(tmp_path.iterdir())


def test_a_report_needs_neither_pyvista_nor_matplotlib():
    script = "import sys, shapemc.workflows.evaluate; sys.exit(bool({'pyvista', 'matplotlib'} & sys.modules.keys()))"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
