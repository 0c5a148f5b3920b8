"""Which cases a folder holds."""

from itertools import islice
from pathlib import Path

from shapemc.imaging.lung_labels import lung_named
from shapemc.io.files import LEAST_SLICES, ending, is_dicom, visible_files, visible_folders
from shapemc.io.images import IMAGE_FORMATS
from shapemc.io.meshes import MESH_FORMATS
from shapemc.io.points import POINT_FORMATS
from shapemc.workflows.names import stem

WORK_FOLDER = ".shapemc-work"  # marks an output folder
_NEVER_CASES = (".raw", ".zraw", ".gz", ".md", ".mtl")  # the data of a header file, and clutter


def cases_in(folder: Path) -> list[Path]:
    """A folder's own images and meshes, else its point files, and its DICOM folders; if it has none, its folders'."""
    files = visible_files(folder)
    own = [path for path in files if ending(path) in (*IMAGE_FORMATS, *MESH_FORMATS)]
    if lobe_files(folder) or (not own and _holds_scan(folder, files)):
        return [folder]
    below = [case for inner in _folders_in(folder) for case in cases_in(inner)]
    if own:
        return own + [case for case in below if case.is_dir()]
    points = [path for path in files if ending(path) in POINT_FORMATS]
    # ShapeWorks writes each subject twice, and the aligned copy says nothing new.
    points = [path for path in points if path.name.endswith("_local.particles")] or points
    are_the_cases = len(points) > 1 and all(ending(case) in POINT_FORMATS for case in below)
    return points if are_the_cases or not below else below


def passed_over(folder: Path, cases: set[Path]) -> list[Path]:
    """The files in and below the folder that belong to none of the cases."""
    own = [path for path in visible_files(folder) if path not in cases and ending(path) not in _NEVER_CASES]
    below = [path for inner in _folders_in(folder) for path in passed_over(inner, cases)]
    return below if folder in cases else own + below


def lobe_files(folder: Path) -> list[Path]:
    """The masks in a folder that holds one case as a file for each lung or lobe, as TotalSegmentator writes it.

    A number in the name, as in `right_lung_01`, marks one of several cases.
    """
    images = [path for path in visible_files(folder) if ending(path) in IMAGE_FORMATS]
    return [path for path in images if lung_named(stem(path)) and not any(map(str.isdigit, stem(path)))]


def _holds_scan(folder: Path, files: list[Path]) -> bool:
    """Whether its DICOM files are more than a scout, a structure set or a DICOMDIR. Only a few need reading."""
    found = len(list(islice(filter(is_dicom, files), LEAST_SLICES)))
    if found in (0, LEAST_SLICES):
        return found > 0
    from shapemc.io.dicom import holds_volume  # pydicom is slow to import

    return holds_volume(folder)


def _folders_in(folder: Path) -> list[Path]:
    """Without earlier results."""
    return [path for path in visible_folders(folder) if not (path / WORK_FOLDER).exists()]
