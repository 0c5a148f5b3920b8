import sys
from types import SimpleNamespace

import pytest
from PySide6.QtWidgets import QFileDialog

from ShapeMCLib import model_files
from slicer_host.specimens import egg_model, points_of


@pytest.fixture
def pip(monkeypatch):
    """A Slicer without h5py, whose user `agrees` to install it or does not."""
    pip = SimpleNamespace(asked=[], agrees=True, installed=None)

    def pip_ensure(requirements, *, requester):
        pip.asked.append(requirements)
        if not pip.agrees:
            raise RuntimeError("User declined package installation")
        pip.installed = True

    monkeypatch.setitem(sys.modules, "slicer.packaging", SimpleNamespace(pip_ensure=pip_ensure))
    monkeypatch.setattr(model_files, "find_spec", lambda _: pip.installed)
    return pip


def test_h5py_is_offered_for_statismo_files_alone(user, pip, tmp_path, monkeypatch):
    pytest.importorskip("h5py")
    (model := egg_model()).save(path := tmp_path / "eggs.shapemc")
    for dialog, answer in (("getOpenFileNames", lambda: [str(path)]), ("getSaveFileName", lambda: str(path))):
        monkeypatch.setattr(QFileDialog, dialog, lambda *_, answer=answer: (answer(), ""))
    user.press("Open…")
    user.press("Save…")
    assert not pip.asked
    user.press("Open build report")
    assert "has no report" in user.message

    path, pip.agrees = tmp_path / "statismo.h5", False
    user.press("Save…")
    assert "not installed" in user.message and not path.exists()
    pip.agrees = True
    user.press("Save…")
    user.press("Open…")
    user.slide(0, 2.0)
    assert pip.asked == ["h5py"] * 2 and user.panel.model.node.GetName() == "statismo"
    assert points_of(user.panel.model.node) == pytest.approx(model.instance([2]) * [-1, -1, 1], abs=1e-3)
