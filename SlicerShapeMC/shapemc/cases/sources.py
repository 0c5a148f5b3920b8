"""From what the user points at to a list of named cases. No case is read here.

`find_cases` works in four steps:

1. Patterns are expanded, and folders are searched for cases. The slices of a DICOM series count as one case.
   ShapeMC's own results are passed over, unless the user points at them.
2. Each case gets a name that is distinct from the others, and safe as a file name on every system.
3. For an anonymous build, numbers replace the names.
4. The cases that the user excludes are removed.
"""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from glob import escape, glob
from itertools import islice
from os import PathLike
from pathlib import Path, PurePath
from typing import Any

from shapemc.cases.result_files import KEPT_FOLDER, ResultFiles
from shapemc.errors import InputError
from shapemc.imaging.lung_labels import lung_from_name
from shapemc.io.files import MIN_SLICES, expand_home, file_ending, is_dicom, visible_files, visible_folders
from shapemc.io.images import IMAGE_FORMATS, is_image
from shapemc.io.meshes import MESH_FORMATS, is_mesh
from shapemc.io.models import MODEL_NAME
from shapemc.io.points import POINT_FORMATS
from shapemc.io.shapeworks import read_project
from shapemc.io.tables import read_table
from shapemc.io.tps import read_specimens
from shapemc.io.transforms import TRANSFORM_FORMATS

# Every output folder holds a folder of this name, with a manifest of the files that each job wrote.
WORK_FOLDER = ".shapemc-work"
MANIFEST_PATTERN = "*-files.json"

# What a build writes. These recognize its results when the manifest was deleted with the work folder.
BUILD_FILES = (MODEL_NAME, "report.html", "cases.csv", "scores.csv", "atlas.vtp")
FILES_OF_CASE = ("shapes/{}.vtp", "vectors/{}.vtp", "segmentations/{}.seg.nrrd", "transforms/{}.h5", "fields/{}.*")
RESULT_FOLDERS = (KEPT_FOLDER, "evaluation")

# The endings that are removed from a file's name to give the case's name.
KNOWN_ENDINGS = (*IMAGE_FORMATS, *MESH_FORMATS, *POINT_FORMATS, *TRANSFORM_FORMATS, ".dcm", ".seg.dcm")

# Files that are passed over without a note: the voxels or materials that belong to another file, and documentation.
IGNORED_ENDINGS = (".raw", ".zraw", ".gz", ".md", ".mtl")

MAX_NAME_BYTES = 100  # this leaves room for the folders within the 260 characters of a path on Windows
MAX_FILES_IN_NOTE = 5
RESERVED_ON_WINDOWS = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?", re.IGNORECASE)
FORBIDDEN_IN_FILE_NAMES = re.compile(r'[<>:"/\\|?*\x00-\x1f\ud800-\udfff]')

Inputs = Any
"""A path, folder, pattern, image, mesh or array of points; several of them; or a mapping from names to them."""


@dataclass(frozen=True, eq=False)
class CaseSource:
    """A case that has not been read yet.

    Attributes:
        name: distinct from the other cases' names, and safe as a file name.
        data: the `Path` of the case, or the image, mesh or points themselves.
    """

    name: str
    data: Any

    def __str__(self) -> str:
        """Return what a message calls the case: its path if it has one, and otherwise its name."""
        return str(self.data) if isinstance(self.data, Path) else self.name


def find_cases(
    inputs: Inputs, exclude: Iterable[str] = (), anonymize: bool = False
) -> tuple[list[CaseSource], list[str]]:
    """List the cases that `shapemc.build` would find in these inputs, without reading them.

    Args:
        inputs: a path, folder, pattern, ShapeWorks project, image, mesh or array of points; a list of them; or a
            mapping from case names to them.
        exclude: the names or paths of cases to leave out.
        anonymize: number the cases in the order of their names, and use the numbers as names.

    Returns:
        The cases, each with a `name` and with its path or object as `data`, and notes on the files passed over.

    Example:
        >>> cases, notes = shapemc.find_cases("scans")
        >>> len(cases), cases[0].name
        (4, 'synthetic_chest_01')
    """
    only_input = inputs[0] if isinstance(inputs, list | tuple) and len(inputs) == 1 else inputs
    if isinstance(only_input, str | PathLike) and file_ending(only_input) == ".swproj":
        inputs = read_project(only_input)
    elif (
        isinstance(only_input, str | PathLike)
        and file_ending(only_input) == ".tps"
        and expand_home(only_input).is_file()
    ):
        specimens = read_specimens(only_input)
        inputs = specimens if len(specimens) > 1 else inputs

    notes: list[str] = []
    if isinstance(inputs, Mapping):
        cases = [expand_home(data) if isinstance(data, str | PathLike) else data for data in inputs.values()]
        names = distinct_names([str(name) for name in inputs])
    else:
        cases = []
        for entry in _without_results(_expand_patterns(_as_entries(inputs)), notes):
            cases += _cases_of_entry(entry, notes)
        cases = _without_contours_of_scans(_group_dicom_slices(cases))
        names = names_for(cases)

    sources = [CaseSource(name, data) for name, data in zip(names, cases, strict=True)]
    if anonymize:  # before the exclusion, so that excluding a case does not change the others' numbers
        sources = _with_numbers_as_names(sources)
    return _without_excluded(sources, exclude), notes


def input_paths(sources: Iterable[CaseSource]) -> set[Path]:
    """Return the resolved paths of the cases that are files or folders. No result may overwrite these."""
    return {source.data.resolve() for source in sources if isinstance(source.data, Path)}


# Step 1: finding the cases


def _as_entries(inputs: Inputs) -> Iterable[Any]:
    if isinstance(inputs, str | PathLike) or is_image(inputs) or is_mesh(inputs):
        return [inputs]
    if not isinstance(inputs, Iterable):
        raise InputError(f"A {type(inputs).__name__} is not a list of cases. Give paths, images or meshes.")
    return inputs


def _expand_patterns(entries: Iterable[Any]) -> list[Any]:
    """Return the entries with every path as a `Path`, and with each pattern replaced by the paths that it matches."""
    expanded = []
    for entry in entries:
        if not isinstance(entry, str | PathLike):
            expanded.append(entry)
            continue
        path = expand_home(entry)
        # The shells of Windows do not expand patterns, and there a bracket is an ordinary part of a name.
        matches = [] if path.exists() else glob(str(path)) or glob(str(path).replace("[", "[[]"))  # noqa: PTH207
        expanded += [Path(match) for match in sorted(matches)] or [path]
    return expanded


def _without_results(entries: list[Any], notes: list[str]) -> list[Any]:
    """Return the entries without the results that a pattern such as `masks/*` matched beside the patients' files.

    A build's `shapes` or `segmentations` are good inputs. They stay, unless the build's model was matched with them.
    """
    paths = {entry for entry in entries if isinstance(entry, Path)}
    results: set[Path] = set()
    for folder in {path.parent for path in paths}:
        results_here = results_in(folder)
        results |= {result for result in results_here if result.parent == folder}
        if folder / MODEL_NAME in paths:
            results |= {path for path in visible_folders(folder) if not cases_in(path, results_here)}
    results |= {path for path in paths if results_in(path) and not cases_in(path)}

    remaining = [entry for entry in entries if not (isinstance(entry, Path) and entry in results)]
    if not remaining:
        return entries
    if len(remaining) < len(entries):
        notes.append(f"Passed over {len(entries) - len(remaining)} files and folders that hold ShapeMC's own results.")
    return remaining


def results_in(folder: Path) -> frozenset[Path]:
    """Return the files that ShapeMC wrote when this was its output folder. Other files there are the user's."""
    results = set()
    for manifest in (folder / WORK_FOLDER).glob(MANIFEST_PATTERN):
        results |= {folder / name for name, _ in ResultFiles(folder, manifest).entries()}
    if (folder / MODEL_NAME).is_file():
        results |= {folder / name for name in BUILD_FILES}
        with suppress(InputError):  # the table was deleted too
            for row in read_table(folder / "cases.csv", "case"):
                for pattern in FILES_OF_CASE:
                    results |= set(folder.glob(pattern.format(escape(safe_name(row["case"])))))
    if results:
        results |= {path for name in RESULT_FOLDERS for path in (folder / name).rglob("*")}
    return frozenset(results)


def _cases_of_entry(path: Any, notes: list[str]) -> list[Any]:
    """Return the cases that one path or object stands for, and append any note on files passed over.

    A path that holds no case is returned as it is. The reader then says what is wrong with it.
    """
    if not isinstance(path, Path) or not path.is_dir():
        return [path]
    cases = cases_in(path)
    if not cases and results_in(path):
        raise InputError(f"{path}: This folder holds only ShapeMC's results. Give the folder of the cases.")
    if not cases:
        return [path]
    unused = _without_contours_of_scans(_files_passed_over(path, set(cases)), cases)
    if unused:
        listed = ", ".join(file.relative_to(path).as_posix() for file in unused[:MAX_FILES_IN_NOTE])
        end = ", …" if len(unused) > MAX_FILES_IN_NOTE else "."
        notes.append(f"Passed over {len(unused)} files in {path}: {listed}{end}")
    return cases


def cases_in(folder: Path, results: frozenset[Path] = frozenset()) -> list[Path]:
    """Return the cases in and below a folder, by the first of these rules that applies.

    1. A folder of lobe masks is one case. So is a DICOM series with no image or mesh files beside it.
    2. The folder's own images and meshes are the cases, together with the subfolders that are cases by rule 1.
       Without images and meshes, its DICOM contours are cases, except those whose CT is a case.
    3. Its own point files are the cases, if there are several and its subfolders hold nothing but point files.
    4. The cases are those of its subfolders or, if they have none, its one point file.

    ShapeMC's own results count as absent. `results` are those of the folders above this one.
    """
    results |= results_in(folder)
    files = [path for path in visible_files(folder) if path not in results]
    images_and_meshes = [path for path in files if file_ending(path) in (*IMAGE_FORMATS, *MESH_FORMATS)]
    if lobe_files(folder) or (not images_and_meshes and _holds_dicom_volume(folder, files)):
        return [folder]

    cases_below = [case for subfolder in visible_folders(folder) for case in cases_in(subfolder, results)]
    if images_and_meshes:
        return images_and_meshes + [case for case in cases_below if case.is_dir()]
    cases_below = _without_contours_of_scans(_contour_files(folder, files) + cases_below)

    point_files = [path for path in files if file_ending(path) in POINT_FORMATS]
    # ShapeWorks writes each subject twice: in its own ("local") coordinates, and aligned. The first is enough.
    point_files = [path for path in point_files if path.name.endswith("_local.particles")] or point_files
    if len(point_files) > 1 and all(file_ending(case) in POINT_FORMATS for case in cases_below):
        return point_files
    return cases_below or point_files


def lobe_files(folder: Path) -> list[Path]:
    """Return the masks in a folder that holds one case as a file for each lung or lobe, as TotalSegmentator writes it.

    A file with a number in its name, such as `right_lung_01`, is one of several cases and not a lobe.
    """
    lobes = []
    for path in visible_files(folder):
        stem = case_stem(path)
        has_number = any(character.isdigit() for character in stem)
        if file_ending(path) in IMAGE_FORMATS and not has_number and lung_from_name(stem):
            lobes.append(path)
    return lobes


def _holds_dicom_volume(folder: Path, files: list[Path]) -> bool:
    """Return whether the folder's DICOM files are more than a scout image, a structure set or a DICOMDIR."""
    dicom_files = list(islice(filter(is_dicom, files), MIN_SLICES))
    if not dicom_files:
        return False
    from shapemc.io.dicom import holds_volume  # pydicom is slow to import
    from shapemc.io.dicom_search import is_contour_file

    if len(dicom_files) == MIN_SLICES and not any(map(is_contour_file, dicom_files)):
        return True
    return holds_volume(folder)  # a few files may still be multi-frame volumes


def _contour_files(folder: Path, files: list[Path]) -> list[Path]:
    """Return the folder's DICOM structure sets and segmentations, except those that ShapeMC wrote."""
    if not any(map(is_dicom, files)):
        return []
    from shapemc.io.dicom_search import contour_files_in  # pydicom is slow to import

    return [folder / file.path.name for file in contour_files_in(folder) if not file.is_from_shapemc]


def _without_contours_of_scans(entries: list[Any], cases: list[Any] | None = None) -> list[Any]:
    """Return the entries without the DICOM contours whose CT's folder is one of the cases, and so stands for them."""
    scan_folders = {case.resolve() for case in cases or entries if isinstance(case, Path) and case.is_dir()}
    files = [entry for entry in entries if isinstance(entry, Path) and entry.is_file()] if scan_folders else []
    if not any(map(is_dicom, files)):
        return entries
    from shapemc.io.dicom_search import lies_with_scan  # pydicom is slow to import

    contours = {path for path in files if lies_with_scan(path, scan_folders)}
    return [entry for entry in entries if not (isinstance(entry, Path) and entry in contours)]


def _files_passed_over(folder: Path, accounted_for: set[Path]) -> list[Path]:
    """Return the files in and below the folder that belong to none of these cases, and are not ShapeMC's results."""
    accounted_for = accounted_for | results_in(folder)
    files = [] if folder in accounted_for else visible_files(folder)
    unused = [path for path in files if path not in accounted_for and file_ending(path) not in IGNORED_ENDINGS]
    for subfolder in visible_folders(folder):
        unused += _files_passed_over(subfolder, accounted_for)
    return unused


def _group_dicom_slices(cases: list[Any]) -> list[Any]:
    """Return the cases with the slices of a series, as from `scan/*.dcm`, replaced by one case where the first was."""
    dicom_files_by_folder: dict[Path, list[Path]] = defaultdict(list)
    for case in cases:
        with suppress(OSError):  # a folder, or a file whose error the reader will report
            if isinstance(case, Path) and is_dicom(case):
                dicom_files_by_folder[case.parent].append(case)

    # The keys are identities, because images and arrays among the cases cannot be hashed.
    replacements: dict[int, list[Path]] = {}
    for paths in dicom_files_by_folder.values():
        if len(paths) > 1:
            from shapemc.io.dicom import cases_among  # pydicom is slow to import

            replacements |= {id(path): [] for path in paths}
            replacements[id(paths[0])] = cases_among(paths)
    grouped: list[Any] = []
    for case in cases:
        grouped += replacements.get(id(case), [case])
    return grouped


# Step 2: naming the cases


def names_for(cases: Sequence[Any]) -> list[str]:
    """Return a distinct name for each case: the stem of a path, and `case_001` and so on for other objects.

    Where stems collide, the folders that tell the paths apart go in front, as in `p01_ct` and `p02_ct`.
    """
    names = [f"case_{number:03}" for number in range(1, len(cases) + 1)]
    paths_by_stem: dict[str, dict[int, Path]] = defaultdict(dict)
    for index, case in enumerate(cases):
        if isinstance(case, Path):
            path = case.resolve() if case.is_dir() else case.absolute()  # the folder "." has a name once resolved
            names[index] = case_stem(path)
            paths_by_stem[safe_name(names[index]).casefold()][index] = path
    for path_of_index in paths_by_stem.values():
        prefixes = _distinguishing_folders(list(path_of_index.values()))
        for index, folders in zip(path_of_index, prefixes, strict=True):
            names[index] = "_".join([*folders, names[index]])
    return distinct_names(names)


def _distinguishing_folders(paths: list[Path]) -> list[tuple[str, ...]]:
    """Return for each path its folders at the levels that tell more of the paths apart, going up from the files."""
    prefixes: list[tuple[str, ...]] = [()] * len(paths)
    for level in range(1, max(len(path.parts) for path in paths)):
        # The slice is empty for a path that has no folder at this level.
        extended = [path.parts[-level - 1 : -level] + prefix for path, prefix in zip(paths, prefixes, strict=True)]
        if len(set(extended)) > len(set(prefixes)):
            prefixes = extended
    return prefixes


def distinct_names(names: Sequence[str]) -> list[str]:
    """Return the names made safe. A name that equals an earlier one, in any letter case, gets a number."""
    results = []
    taken = set()
    for name in map(safe_name, names):
        candidate = name
        number = 1
        while candidate.casefold() in taken:
            number += 1
            candidate = f"{name}_{number}"
        taken.add(candidate.casefold())
        results.append(candidate)
    return results


def case_stem(path: PurePath) -> str:
    """Return the file's name without the ending of its format."""
    ending = file_ending(path)
    return path.name[: -len(ending)] if ending in KNOWN_ENDINGS else path.name


def safe_name(name: str) -> str:
    """Return the name in a form that Windows, macOS and Linux all accept for a file."""
    name = unicodedata.normalize("NFC", name)  # macOS may store a letter and its accent as two characters
    name = FORBIDDEN_IN_FILE_NAMES.sub("_", name).strip(". ")
    name = name.encode()[-MAX_NAME_BYTES:].decode(errors="ignore")  # the end of a long name usually has its number
    return f"_{name}" if not name or RESERVED_ON_WINDOWS.fullmatch(name) else name


# Steps 3 and 4: anonymizing and excluding


def _with_numbers_as_names(sources: list[CaseSource]) -> list[CaseSource]:
    """Return the sources in the same order, each named by the rank of its name in alphabetical order."""
    digits = max(3, len(str(len(sources))))
    sorted_names = sorted(source.name for source in sources)
    rank_of_name = {name: rank for rank, name in enumerate(sorted_names, start=1)}
    return [replace(source, name=f"case_{rank_of_name[source.name]:0{digits}}") for source in sources]


def _without_excluded(sources: list[CaseSource], exclude: Iterable[str]) -> list[CaseSource]:
    remaining = list(sources)
    for name_or_path in [exclude] if isinstance(exclude, str | PathLike) else exclude:
        matches = [source for source in remaining if _is_called(source, name_or_path)]
        if len(matches) != 1:
            raise InputError(
                f"Cannot exclude {name_or_path}: it names {len(matches)} cases. Use a name from cases.csv."
            )
        remaining.remove(matches[0])
    return remaining


def _is_called(source: CaseSource, name_or_path: str) -> bool:
    """Return whether this is the case's name, the name of its file, or its path."""
    if source.name == safe_name(str(name_or_path)):
        return True
    if not isinstance(source.data, Path):
        return False
    return source.data.name == name_or_path or source.data.resolve() == expand_home(name_or_path).resolve()
