"""Write the files that the extension ships into SlicerShapeMC/CMakeLists.txt. Run: python Resources/list_files.py"""

import re
from pathlib import Path

MODULE = Path(__file__).resolve().parents[1] / "SlicerShapeMC"


def shipped() -> list[str]:
    inner = (path for folder in ("Resources", "ShapeMCLib", "shapemc") for path in (MODULE / folder).rglob("*"))
    names = [path.relative_to(MODULE).as_posix() for path in inner if path.is_file()]
    return sorted(["ShapeMC.py", *(name for name in names if "/__pycache__/" not in name and "/." not in name)])


def main() -> None:
    path = MODULE / "CMakeLists.txt"
    text = path.read_text(encoding="utf-8")
    for variable, is_script in (("MODULE_SCRIPTS", True), ("MODULE_RESOURCES", False)):
        lines = "".join(f"  {name}\n" for name in shipped() if name.endswith(".py") == is_script)
        text = re.sub(rf"set\({variable}\n[^)]*\)", f"set({variable}\n{lines}  )", text)
    path.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
