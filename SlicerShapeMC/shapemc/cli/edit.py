"""`shapemc edit`."""

from pathlib import Path
from typing import Any

from shapemc.cli.arguments import Commands, add_command, whole_numbers
from shapemc.cli.fit import add_model_and_case, check_outputs, volume, write_outputs

_ON, _NEAR = 0.25, 0.7  # radii from the shape: of a point that is picked, and of a target that picks its own


def add_to(commands: Commands) -> None:
    parser = add_command(commands, "edit", run)
    add_model_and_case(parser, "a shape in the model's order of points, or anything that `fit` takes")
    parser.add_argument("--to", dest="targets", required=True, metavar="POINTS", help="where the control points go")
    group = parser.add_mutually_exclusive_group()
    group.add_argument("--from", dest="starts", metavar="POINTS", help="where they are (default: nearest to --to)")
    group.add_argument("--indices", type=whole_numbers, metavar="3,17,80", help="or which model points they are")
    parser.add_argument(
        "--reach",
        type=float,
        metavar="MM",
        help="how far a move is felt; inf for the whole shape (default: five moves)",
    )


def run(
    model: str,
    source: str,
    out: list[str],
    targets: str,
    starts: str | None = None,
    indices: list[int] | None = None,
    reach: float | None = None,
    **options: Any,
) -> None:
    """Move control points of a shape, and let the rest follow plausibly."""
    import numpy as np

    from shapemc.arrays import lengths
    from shapemc.cases.reader import read_case_image
    from shapemc.errors import InputError
    from shapemc.fitting.editing import Editor
    from shapemc.imaging.images import grid_of
    from shapemc.io.files import file_ending
    from shapemc.io.images import WRITTEN_IMAGES
    from shapemc.io.models import load_shape_model
    from shapemc.io.points import read_points
    from shapemc.io.shapes import shape_to_labels
    from shapemc.workflows.fit import shape_in_correspondence

    check_outputs(out, model, source, targets, starts or targets)
    loaded = load_shape_model(model)
    dims, domain = loaded.mean.shape[1], loaded.domain
    goals, places = (read_points(path, options.get("space"))[:, :dims] for path in (targets, starts or targets))
    if goals.shape != (len(indices or places), dims) or places.shape != goals.shape or np.isnan(places + goals).any():
        raise InputError(
            f"{targets}: Give one placed {dims}D target for each of {len(indices or places)} control points."
        )
    shape = shape_in_correspondence(loaded, source, **options)
    editor = Editor(loaded, shape, reach=reach)
    if indices is None:
        indices = [editor.nearest(place) for place in places]
        if (gap := lengths(places - shape.points[indices]).max()) > (_ON if starts else _NEAR) * editor.radius:
            raise InputError(
                f"{starts or targets}: A point lies {gap:.3g} mm from the shape. Check its case and `space`."
            )
    result = editor.move(indices, goals)
    wants_labels = any(file_ending(path) in WRITTEN_IMAGES for path in out)
    labels = shape_to_labels(result.points, domain, grid_of(read_case_image(Path(source)))) if wants_labels else None
    moved = lengths(result.points - shape.points)
    write_outputs(out, shape.with_points(result.points), {"moved": moved}, labels)
    print(result.note or f"Met every control point, and moved the shape by up to {moved.max():.3g} mm.")
    if len(shape.faces):
        print(f"The volume went from {volume(domain.litres(shape.points))} to {volume(domain.litres(result.points))}.")
    print(f"Wrote {', '.join(out)}")
