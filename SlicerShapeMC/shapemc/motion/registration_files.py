"""Registering from files to files, as the command `shapemc motion register` does."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from shapemc.errors import InputError
from shapemc.io.files import FilePath
from shapemc.motion.measuring import Breath, register, register_phases
from shapemc.motion.result_files import check_paths, path_beside


def write_registration(scans: Sequence[Any], out: FilePath, **options: Any) -> tuple[int, dict[Path, Breath]]:
    """Register two phases, or all the phases of a 4D CT, and write the fields.

    Args:
        scans: the inhale scan and the exhale scan, or more than two scans that are the phases of a 4D CT.
        out: the file of the field, such as "field.nrrd". A 4D CT gives "field-1.nrrd", "field-2.nrrd" and so on.
        **options: the keywords of `register` for two scans, and those of `register_phases` for more.

    Returns:
        The index of the scan at which the fields start, and the `Breath` that each file holds, in the order of the
        scans at which they end.

    Example:
        >>> scans = ["breaths/p1_inhale.nrrd", "breaths/p1_exhale.nrrd"]
        >>> inhale, breaths = shapemc.motion.write_registration(scans, "field.nrrd")
        >>> [path.name for path in breaths]
        ['field.nrrd']
    """
    is_pair = len(scans) == 2
    if len(scans) > 2 and options.keys() & {"mask", "exhale_mask", "landmarks"}:
        raise InputError("Masks and landmarks belong to one pair of phases. Give two scans, or leave them out.")
    paths = [Path(out)] if is_pair else [path_beside(out, str(index + 1)) for index in range(len(scans))]
    check_paths(out, paths, inputs=[*scans, *options.values()])

    if is_pair:
        inhale = 0
        breaths = [register(scans[0], scans[1], **options)]
    else:
        inhale, breaths = register_phases(scans, **options)
    breath_by_path = dict(zip(paths, breaths, strict=True))
    for path, breath in breath_by_path.items():
        breath.save(path)
    return inhale, breath_by_path
