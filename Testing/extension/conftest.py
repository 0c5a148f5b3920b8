"""Fixtures for the tests of the Slicer extension, which run on Slicer's core with the stand-ins of `slicer_host`."""

import gc
from pathlib import Path

import pytest

pytest.importorskip("slicer_core", reason="slicer-core is not installed; it needs Python 3.11 or 3.12")

from PySide6.QtWidgets import QFileDialog

from slicer_host.application import application
from slicer_host.user import User

# How VTK's errors, VTK's warnings and exceptions in Python observers appear on the standard error stream.
LOGGED_ERROR_MARKERS = ("ERR|", "WARN|", "Traceback")

application()  # This installs `qt` and `ctk`, so it must run before a test module imports them.


@pytest.fixture(autouse=True)
def host(capfd, monkeypatch, tmp_path_factory):
    """The application, with an empty scene. The test fails if Slicer or an observer logs an error or a warning."""
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")
    home = tmp_path_factory.mktemp("home")
    monkeypatch.setattr(Path, "home", lambda: home)
    host = application()
    yield host
    host.close_scene()
    host.process_events()
    gc.collect()
    log = capfd.readouterr().err
    assert not any(marker in log for marker in LOGGED_ERROR_MARKERS), log


@pytest.fixture
def user(host):
    """A simulated user who has opened the module."""
    user = User(host)
    yield user
    user.close()


@pytest.fixture
def logic(host):
    """The module's logic without a panel, as the Python console uses it."""
    from ShapeMC import ShapeMCLogic

    logic = ShapeMCLogic()
    yield logic
    logic.close()


@pytest.fixture
def answer_file_dialogs(monkeypatch):
    """A function that makes all later file dialogs return a given path at once."""

    def answer_with(path):
        # PySide6 returns the chosen filter as a second value, except for a folder.
        monkeypatch.setattr(QFileDialog, "getExistingDirectory", lambda *_: str(path))
        monkeypatch.setattr(QFileDialog, "getOpenFileName", lambda *_: (str(path), ""))
        monkeypatch.setattr(QFileDialog, "getOpenFileNames", lambda *_: ([str(path)], ""))
        monkeypatch.setattr(QFileDialog, "getSaveFileName", lambda *_: (str(path), ""))

    return answer_with
