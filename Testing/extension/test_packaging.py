import json
import re
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from PIL import Image

import ShapeMC
from ShapeMCLib.cases import scene_cases
from slicer_host.launcher import BUNDLED

ROOT = Path(__file__).parents[2]
MODULE = ROOT / "SlicerShapeMC"


def test_cmake_lists_every_file_of_the_module():
    listed = set(re.findall(r"^  (\S+\.\w+)$", (MODULE / "CMakeLists.txt").read_text(), re.MULTILINE))
    names = (path.relative_to(MODULE).as_posix() for path in MODULE.rglob("*") if path.is_file())
    present = {name for name in names if not re.search(r"__pycache__|egg-info|CMakeLists|(^|/)\.", name)}
    assert listed == present, "Refresh the lists: python Resources/list_files.py"


@pytest.mark.skipif(not shutil.which("cmake"), reason="cmake is not installed")
def test_cmake_configures_against_a_stand_in_for_slicers_build_tree(tmp_path):
    (tmp_path / "empty.cmake").touch()
    included = ("Slicer_USE_FILE", "Slicer_EXTENSION_GENERATE_CONFIG", "Slicer_EXTENSION_CPACK")
    (tmp_path / "SlicerConfig.cmake").write_text(
        "".join(f'set({name} "{tmp_path}/empty.cmake")\n' for name in included)
        + 'macro(slicerMacroBuildScriptedModule)\nmessage(STATUS "${ARGN}")\nendmacro()\n'
    )
    command = ["cmake", "-S", ROOT, "-B", tmp_path / "build", f"-DSlicer_DIR={tmp_path}"]
    assert "NAME;ShapeMC;SCRIPTS;ShapeMC.py;ShapeMCLib/" in subprocess.check_output(command, text=True)


def test_the_index_entry_the_build_and_the_module_agree():
    entry, parent = json.loads((ROOT / "Resources" / "ShapeMC.json").read_text()), SimpleNamespace()
    ShapeMC.ShapeMC(parent)
    assert entry.keys() >= {"$schema", "category", "scm_url"} and parent.categories == [entry["category"]]
    assert f'EXTENSION_CATEGORY "{entry["category"]}"' in (ROOT / "CMakeLists.txt").read_text()
    for icon in (ROOT / "Resources" / "ShapeMC.png", MODULE / "Resources" / "Icons" / "ShapeMC.png"):
        assert Image.open(icon).size == (128, 128)


def modules_added_by(statement):
    script = f"""
import sys, slicer, slicer_host.scripted, slicer_host.pythonqt
sys.modules.update({{"slicer.ScriptedLoadableModule": slicer_host.scripted, "qt": slicer_host.pythonqt.qt, "ctk": sys}})
before = set(sys.modules)
{statement}
print(*(name for name in set(sys.modules) - before if getattr(sys.modules[name], "__file__", None)))
"""
    names = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT / "Testing", text=True).split()
    return {name.split(".")[0] for name in names if not name.startswith("_")} - sys.stdlib_module_names


def test_slicers_start_loads_the_entry_file_alone():
    assert modules_added_by("import ShapeMC") == {"ShapeMC"}


def test_the_panel_imports_only_what_slicer_bundles():
    optional = {"charset_normalizer"}  # NumPy takes it if it is there
    assert modules_added_by("import ShapeMCLib.panel.panel") <= {"shapemc", "ShapeMCLib", *BUNDLED, *optional}


def test_the_self_test_builds_a_model_and_leaves_no_cases(host):
    ShapeMC.ShapeMCTest().runTest()
    assert host.scene.GetFirstNodeByName("Right lung model") and not scene_cases()
