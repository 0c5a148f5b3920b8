"""ShapeWorks projects: a `.swproj` file of JSON that lists the `.particles` files of each subject.

ShapeWorks calls corresponding points "particles". Local particles lie in the subject's own frame, and world particles
lie in the common frame after alignment. A subject has one file of each kind for each of its domains (structures).
"""

import json
from collections.abc import Sequence

import numpy as np

from shapemc.arrays import Floats
from shapemc.errors import InputError
from shapemc.io.files import FilePath, atomic_write, expand_home, read_text
from shapemc.io.points import read_points, write_points


def read_project(path: FilePath) -> dict[str, Floats]:
    """Return each subject's (n, 3) local particles, by the subject's name. Several domains follow one another.

    The subjects that the project marks as excluded are left out.
    """
    files_by_subject = _list_particle_files(path)
    without_particles = [name for name, files in files_by_subject.items() if not (files and all(files))]
    if without_particles:
        names = ", ".join(without_particles)
        raise InputError(f"{path}: {names} have no particles yet. Optimize the project in ShapeWorks.")

    folder = expand_home(path).parent
    particles = {}
    for name, files in files_by_subject.items():
        particles[name] = np.concatenate([read_points(folder / file) for file in files])
    return particles


def write_project(
    path: FilePath,
    names: Sequence[str],
    local_particles: Floats,
    world_particles: Floats,
    surfaces: Sequence[str],
) -> None:
    """Write a project, and its particles in a folder beside it.

    Args:
        path: The `.swproj` file.
        names: The names of the N subjects.
        local_particles: (N, n, 3) points in each subject's own frame, in LPS mm.
        world_particles: (N, n, 3) aligned points, in mm.
        surfaces: The path of each subject's mesh, relative to the project's folder.
    """
    project = expand_home(path)
    subjects = []
    for name, surface, local, world in zip(names, surfaces, local_particles, world_particles, strict=True):
        subject = {"name": name, "shape_1": surface, "groomed_1": surface}  # Studio warps only groomed meshes.
        for frame, points in (("local", local), ("world", world)):
            relative_path = f"{project.stem}_particles/{name}_{frame}.particles"
            write_points(points, project.parent / relative_path)
            subject[f"{frame}_particles_1"] = relative_path
        subjects.append(subject)

    content = {"data": subjects, "groom": {}, "optimize": {}, "project": {"version": "2"}}
    with atomic_write(project) as draft:
        draft.write_text(json.dumps(content, indent=1), encoding="utf-8")


def _list_particle_files(path: FilePath) -> dict[str, list[str]]:
    """Return the relative paths of each subject's local particles. A repeated name gets the subject's number."""
    text = read_text(path)
    files_by_subject: dict[str, list[str]] = {}
    try:
        for number, subject in enumerate(json.loads(text)["data"], 1):
            if str(subject.get("excluded")).lower() in ("true", "1"):
                continue
            name = str(subject.get("name") or f"subject_{number}")
            if name in files_by_subject:
                name = f"{name}_{number}"
            keys = [key for key in sorted(subject) if key.startswith("local_particles")]
            files_by_subject[name] = [subject[key].replace("\\", "/") for key in keys]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"{path}: This is not a ShapeWorks project ({error!r}). Save it again.") from error
    return files_by_subject
