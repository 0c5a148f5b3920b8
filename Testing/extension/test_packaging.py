"""The extension as Slicer builds and loads it: CMake's lists, the index entry, its imports and its self test."""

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
from slicer_host.launcher import BUNDLED_PACKAGES

ROOT = Path(__file__).parents[2]
MODULE_FOLDER = ROOT / "SlicerShapeMC"

# A stand-in for the file by which CMake finds Slicer's build tree. Its macro only prints its arguments.
SLICER_CONFIG_CMAKE = """
set(Slicer_USE_FILE "${CMAKE_CURRENT_LIST_DIR}/empty.cmake")
set(Slicer_EXTENSION_GENERATE_CONFIG "${CMAKE_CURRENT_LIST_DIR}/empty.cmake")
set(Slicer_EXTENSION_CPACK "${CMAKE_CURRENT_LIST_DIR}/empty.cmake")
macro(slicerMacroBuildScriptedModule)
  message(STATUS "${ARGN}")
endmacro()
"""

# Imports the module that its first argument names, and prints the modules that this adds to those of Slicer.
LIST_IMPORTS_SCRIPT = """
import importlib
import sys
import types

import slicer
from slicer_host import pythonqt, scripted

sys.modules["slicer.ScriptedLoadableModule"] = scripted
sys.modules["qt"] = pythonqt.qt
sys.modules["ctk"] = types.ModuleType("ctk")

loaded_before = set(sys.modules)
importlib.import_module(sys.argv[1])
for name in set(sys.modules) - loaded_before:
    if getattr(sys.modules[name], "__file__", None):
        print(name)
"""


def packages_loaded_by(module):
    """Return the top-level packages, outside the standard library, that importing the module loads."""
    command = [sys.executable, "-c", LIST_IMPORTS_SCRIPT, module]
    module_names = subprocess.check_output(command, cwd=ROOT / "Testing", text=True).split()
    packages = {name.split(".")[0] for name in module_names if not name.startswith("_")}
    return packages - sys.stdlib_module_names


def test_cmake_lists_every_file_of_the_module():
    cmake_text = (MODULE_FOLDER / "CMakeLists.txt").read_text()
    listed_files = set(re.findall(r"^  (\S+\.\w+)$", cmake_text, re.MULTILINE))
    all_files = [path.relative_to(MODULE_FOLDER).as_posix() for path in MODULE_FOLDER.rglob("*") if path.is_file()]
    not_shipped = re.compile(r"__pycache__|egg-info|CMakeLists|(^|/)\.")
    shipped_files = {name for name in all_files if not not_shipped.search(name)}
    assert listed_files == shipped_files, "Refresh the lists: python Resources/list_files.py"


@pytest.mark.skipif(not shutil.which("cmake"), reason="cmake is not installed")
def test_cmake_configures_against_a_stand_in_for_slicers_build_tree(tmp_path):
    (tmp_path / "empty.cmake").touch()
    (tmp_path / "SlicerConfig.cmake").write_text(SLICER_CONFIG_CMAKE)
    command = ["cmake", "-S", ROOT, "-B", tmp_path / "build", f"-DSlicer_DIR={tmp_path}"]
    assert "NAME;ShapeMC;SCRIPTS;ShapeMC.py;ShapeMCLib/" in subprocess.check_output(command, text=True)


def test_index_entry_cmake_and_module_have_the_same_category():
    index_entry = json.loads((ROOT / "Resources" / "ShapeMC.json").read_text())
    assert index_entry.keys() >= {"$schema", "category", "scm_url"}
    category = index_entry["category"]

    module_description = SimpleNamespace()
    ShapeMC.ShapeMC(module_description)
    assert module_description.categories == [category]
    assert f'EXTENSION_CATEGORY "{category}"' in (ROOT / "CMakeLists.txt").read_text()


def test_icons_have_the_size_that_the_index_requires():
    for path in (ROOT / "Resources" / "ShapeMC.png", MODULE_FOLDER / "Resources" / "Icons" / "ShapeMC.png"):
        with Image.open(path) as icon:
            assert icon.size == (128, 128)


def test_starting_slicer_loads_only_the_entry_file():
    assert packages_loaded_by("ShapeMC") == {"ShapeMC"}


def test_registering_the_effect_loads_nothing_but_its_own_file():
    assert packages_loaded_by("ShapeMCLib.effect.ShapeMCEffect.ShapeMCEffect") == {"ShapeMCLib"}


def test_panel_imports_only_what_slicer_bundles():
    optional_packages = {"charset_normalizer"}  # NumPy imports this one if it is installed.
    allowed_packages = {"shapemc", "ShapeMCLib", *BUNDLED_PACKAGES, *optional_packages}
    assert packages_loaded_by("ShapeMCLib.panel.panel") <= allowed_packages


def test_self_test_builds_a_model_and_leaves_no_cases(host):
    ShapeMC.ShapeMCTest().runTest()
    assert host.scene.GetFirstNodeByName("Right lung model")
    assert not scene_cases()


def test_addresses_that_the_extension_index_reads_as_text_are_literal_and_name_existing_files():
    cmake_text = (ROOT / "CMakeLists.txt").read_text()
    addresses = dict(re.findall(r'set\(EXTENSION_(HOMEPAGE|ICONURL|SCREENSHOTURLS) "(.*)"\)', cmake_text))
    for name in ("ICONURL", "SCREENSHOTURLS"):
        assert addresses[name].startswith("https://")
        assert (ROOT / addresses[name].removeprefix(addresses["HOMEPAGE"] + "/")).is_file()
