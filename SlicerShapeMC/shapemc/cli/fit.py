"""`shapemc fit`."""

from argparse import ArgumentParser
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shapemc.cli.arguments import Commands, add_command, add_selection, whole_numbers
from shapemc.cli.bars import progress_bars

if TYPE_CHECKING:
    import SimpleITK as sitk

    from shapemc.geometry.mesh import Mesh

_POINT_ENDINGS = (".mrk.json", ".csv", ".particles")


def add_to(commands: Commands) -> None:
    parser = add_command(commands, "fit", run)
    add_model_and_case(parser, "a CT, label map, mesh, part of a surface, or landmarks")
    parser.add_argument("--indices", type=whole_numbers, metavar="3,17,80", help="which model points the landmarks are")


def add_model_and_case(parser: ArgumentParser, kinds: str) -> None:
    parser.add_argument("model", metavar="MODEL", help="a .shapemc file")
    parser.add_argument("source", metavar="INPUT", help=kinds)
    parser.add_argument(
        "-o",
        "--out",
        required=True,
        action="append",
        metavar="FILE",
        help="a mesh, label map or point file; repeatable",
    )
    add_selection(parser)


def run(model: str, source: str, out: list[str], **options: Any) -> None:
    """Fit a model to a new case, and predict what was not seen."""
    from shapemc.workflows.fit import fit

    check_outputs(out, model, source)
    with progress_bars() as progress:
        result = fit(model, source, progress=progress, **options)
    write_outputs(out, result.mesh, {"uncertainty": result.uncertainty, "observed": result.observed}, result.labels)
    if len(result.mesh.faces):
        print("Volume {} (90% interval {} to {}).".format(*map(volume, (result.volume, *result.volume_interval))))
    if not result.observed.all():
        unseen = result.uncertainty[~result.observed]
        print(f"Predicted {len(unseen)} of {len(result.observed)} points, to ±{unseen.mean():.2g} mm on average.")
    print(f"Wrote {', '.join(out)}")


def volume(litres: float) -> str:
    return f"{litres:.4g} L" if litres >= 0.5 else f"{1000 * litres:.4g} mL"


def check_outputs(paths: list[str], model: str, source: str, *others: str) -> None:
    """Refuse, before any work, a name that cannot be written or that is an input's."""
    from shapemc.errors import InputError
    from shapemc.io.files import check_distinct, checked_ending, existing_path, file_ending, visible_files
    from shapemc.io.images import WRITTEN_IMAGES, is_image
    from shapemc.io.meshes import MESH_FORMATS
    from shapemc.io.models import MODEL_NAME

    if file_ending(source) == ".shapemc" or (Path(source) / MODEL_NAME).is_file():
        raise InputError(f"{source} is a model. Give the model first, and then the case.")
    existing_path(source)
    if len({Path(path).resolve() for path in paths}) < len(paths):
        raise InputError("Two results have the same name. Give each its own.")
    for path in paths:
        kind = checked_ending(path, (*MESH_FORMATS, *WRITTEN_IMAGES, *_POINT_ENDINGS))
        check_distinct(path, model, source, *(visible_files(Path(source)) if Path(source).is_dir() else ()), *others)
        if kind in WRITTEN_IMAGES and not is_image(source):
            raise InputError(f"{path}: A label map needs the grid of an image, and the input is none. Write a mesh.")


def write_outputs(paths: list[str], mesh: "Mesh", point_data: dict[str, Any], labels: "sitk.Image | None") -> None:
    from shapemc.io.files import file_ending
    from shapemc.io.images import WRITTEN_IMAGES, write_image
    from shapemc.io.meshes import write_mesh
    from shapemc.io.points import pad_to_3d, write_points

    for path in paths:
        if labels is not None and file_ending(path) in WRITTEN_IMAGES:
            write_image(labels, path)
        elif file_ending(path) in _POINT_ENDINGS:
            write_points(mesh.points, path)
        else:
            write_mesh(mesh.with_points(pad_to_3d(mesh.points)), path, point_data)
