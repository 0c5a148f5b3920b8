import gc

import pytest

pytest.importorskip("slicer_core", reason="slicer-core is not installed; it needs Python 3.11 or 3.12")

from slicer_host.application import application
from slicer_host.user import User

application()  # before any test module imports qt or ctk


@pytest.fixture(autouse=True)
def host(capfd, monkeypatch):
    """The application, with an empty scene. Whatever Slicer's C++ or an observer logs as an error fails the test."""
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")
    host = application()
    yield host
    host.close_scene()
    host.run_until(lambda: True)
    gc.collect()
    logged = capfd.readouterr().err
    assert not any(word in logged for word in ("ERR|", "WARN|", "Traceback")), logged


@pytest.fixture
def user(host):
    user = User(host)
    yield user
    user.leave()


@pytest.fixture
def logic(host):
    from ShapeMC import ShapeMCLogic

    logic = ShapeMCLogic()
    yield logic
    logic.close()
