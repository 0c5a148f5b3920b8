"""Opening and saving Statismo files, which need a package that Slicer does not bundle."""

import sys
from types import SimpleNamespace

import pytest

from ShapeMCLib import model_files
from slicer_host.specimens import FLIP_LPS_RAS, egg_model, model_points


class PackageInstallerStandIn:
    """Stands in for `slicer.packaging`, which asks the user before it installs a package."""

    def __init__(self):
        self.requests = []
        self.user_agrees = True
        self.is_installed = False

    def pip_ensure(self, requirements, *, requester):
        self.requests.append(requirements)
        if not self.user_agrees:
            raise RuntimeError("User declined package installation")
        self.is_installed = True

    def find_spec(self, name):
        return SimpleNamespace(name=name) if self.is_installed else None


@pytest.fixture
def installer(monkeypatch):
    """The package installer of a Slicer that does not have h5py yet."""
    installer = PackageInstallerStandIn()
    monkeypatch.setitem(sys.modules, "slicer.packaging", installer)
    monkeypatch.setattr(model_files, "find_spec", installer.find_spec)
    return installer


def test_installing_h5py_is_offered_only_for_statismo_files(user, installer, tmp_path, answer_file_dialogs):
    pytest.importorskip("h5py")
    model = egg_model()
    model.save(tmp_path / "eggs.shapemc")
    answer_file_dialogs(tmp_path / "eggs.shapemc")
    user.open_tab("Explore")
    user.press("Open…")
    user.press("Save…")
    assert not installer.requests
    user.press("Open build report")
    assert "has no report" in user.message

    statismo_path = tmp_path / "statismo.h5"
    answer_file_dialogs(statismo_path)
    installer.user_agrees = False
    user.press("Save…")
    assert "not installed" in user.message
    assert not statismo_path.exists()

    installer.user_agrees = True
    user.press("Save…")
    user.press("Open…")
    assert installer.requests == ["h5py", "h5py"]  # one for each attempt to save, and none for opening
    user.slide(0, 2.0)
    opened_node = user.panel.model.node
    assert opened_node.GetName() == "statismo"
    assert model_points(opened_node) == pytest.approx(model.instance([2]) * FLIP_LPS_RAS, abs=1e-3)
