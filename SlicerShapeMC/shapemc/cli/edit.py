"""`shapemc edit`."""

from typing import Any

from shapemc.cli.arguments import Commands, add_command, whole_numbers
from shapemc.cli.fit import add_model_and_case, check_outputs, write_outputs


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

    from shapemc.errors import InputError
    from shapemc.io.models import shape_model
    from shapemc.io.points import read_points
    from shapemc.models.editing import Editor
    from shapemc.workflows.fit import corresponding

    check_outputs(out, model, source, targets, starts or targets, images=False)
    loaded = shape_model(model)
    dims = loaded.mean.shape[1]
    goals, places = (read_points(path, options.get("space"))[:, :dims] for path in (targets, starts or targets))
    if places.shape != goals.shape or goals.shape[1] != dims or np.isnan(places + goals).any():
        raise InputError(f"{targets}: Give one placed {dims}D target for each control point.")
    shape = corresponding(loaded, source, **options)
    editor = Editor(loaded, shape, reach=reach)
    result = editor.move(indices or [editor.nearest(place) for place in places], goals)
    write_outputs(out, shape.at(result.points), {"moved": np.linalg.norm(result.points - shape.points, axis=1)}, None)
    print(result.note or f"Met all {len(goals)} control points.", f"Wrote {', '.join(out)}", sep="\n")
