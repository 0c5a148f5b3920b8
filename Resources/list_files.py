"""Write the names of the files that the extension ships into SlicerShapeMC/CMakeLists.txt.

Slicer's build takes explicit lists of scripts and resources. So after adding or removing a file, run:

    python Resources/list_files.py
"""

import re
from pathlib import Path

MODULE_FOLDER = Path(__file__).resolve().parents[1] / "SlicerShapeMC"
ENTRY_FILE = "ShapeMC.py"
SHIPPED_FOLDERS = ("Resources", "ShapeMCLib", "shapemc")


def main() -> None:
    names = shipped_files()
    scripts = [name for name in names if name.endswith(".py")]
    resources = [name for name in names if not name.endswith(".py")]

    cmake_file = MODULE_FOLDER / "CMakeLists.txt"
    text = cmake_file.read_text(encoding="utf-8")
    text = replace_cmake_list(text, "MODULE_SCRIPTS", scripts)
    text = replace_cmake_list(text, "MODULE_RESOURCES", resources)
    cmake_file.write_text(text, encoding="utf-8")


def shipped_files() -> list[str]:
    """Return the sorted paths of the shipped files, relative to the module's folder."""
    names = [ENTRY_FILE]
    for folder in SHIPPED_FOLDERS:
        for path in (MODULE_FOLDER / folder).rglob("*"):
            relative_path = path.relative_to(MODULE_FOLDER)
            is_hidden_or_cached = any(part.startswith(".") or part == "__pycache__" for part in relative_path.parts)
            if path.is_file() and not is_hidden_or_cached:
                names.append(relative_path.as_posix())
    return sorted(names)


def replace_cmake_list(text: str, variable: str, names: list[str]) -> str:
    """Return the text of a CMake file, with these names in its `set(variable ...)` command."""
    lines = "".join(f"  {name}\n" for name in names)
    return re.sub(rf"set\({variable}\n[^)]*\)", f"set({variable}\n{lines}  )", text)


if __name__ == "__main__":
    main()
