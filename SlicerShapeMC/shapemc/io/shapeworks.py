"""ShapeWorks projects: a `.swproj` that lists each subject's `.particles` files."""

import json
from collections.abc import Sequence

import numpy as np

from shapemc.arrays import Floats
from shapemc.errors import InputError
from shapemc.io.files import FilePath, atomic_write, expand_home, read_text
from shapemc.io.points import read_points, write_points


def read_project(path: FilePath) -> dict[str, Floats]:
    """Each subject's (n, 3) particles in its own frame, with several domains one after the other."""
    text, subjects = read_text(path), {}
    try:
        for number, subject in enumerate(json.loads(text)["data"], 1):
            files = [subject[key].replace("\\", "/") for key in sorted(subject) if key.startswith("local_particles")]
            name = str(subject.get("name") or f"subject_{number}")
            subjects[f"{name}_{number}" if name in subjects else name] = files
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"{path}: This is not a ShapeWorks project ({error!r}). Save it again.") from error
    if lacking := [name for name, files in subjects.items() if not any(files)]:
        raise InputError(f"{path}: {', '.join(lacking)} have no particles yet. Optimize the project in ShapeWorks.")
    folder = expand_home(path).parent
    return {name: np.concatenate([read_points(folder / file) for file in files]) for name, files in subjects.items()}


def write_project(path: FilePath, names: Sequence[str], own: Floats, aligned: Floats, surfaces: Sequence[str]) -> None:
    """Write (N, n, 3) particles as `own` (local) and `aligned` (world). `surfaces` are paths from the project."""
    project, subjects = expand_home(path), []
    for name, surface, *frames in zip(names, surfaces, own, aligned, strict=True):
        subject = {"name": name, "shape_1": surface}
        for frame, points in zip(("local", "world"), frames, strict=True):
            subject[f"{frame}_particles_1"] = file = f"{project.stem}_particles/{name}_{frame}.particles"
            write_points(points, project.parent / file)
        subjects.append(subject)
    with atomic_write(project) as draft:
        content = {"data": subjects, "groom": {}, "optimize": {}, "project": {"version": "2"}}
        draft.write_text(json.dumps(content, indent=1), encoding="utf-8")
