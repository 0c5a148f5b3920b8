"""`shapemc export`, `sample` and `info`."""

from argparse import ArgumentParser, ArgumentTypeError
from typing import Any

from shapemc.cli.arguments import Commands, add_command
from shapemc.cli.bars import progress_bars

_SOURCE = "a model file (ours, Statismo's or Scalismo's) or a build's folder"


def add_to(commands: Commands) -> None:
    parser = add_command(commands, "export", run_export)
    parser.add_argument("source", metavar="MODEL", help=_SOURCE)
    parser.add_argument(
        "-o",
        "--out",
        required=True,
        help="a mesh, label map or point file for one shape; .h5 for Statismo; .swproj for ShapeWorks; "
        "or a folder for the mean, the modes, the variances and the scores",
    )
    add = parser.add_argument
    add(
        "--coefficients",
        type=_numbers,
        metavar="2,0,-1",
        help="in standard deviations; write =-1,2 if the first is negative",
    )
    add("--modes", type=int, metavar="K", help="modes to write to a folder (default: 3)")
    add("--deviations", type=float, metavar="SD", help="how far along each mode (default: 2)")
    add("--join", metavar="CSV", help="your own table with a case column, to add to the scores")
    _add_format(parser)

    parser = add_command(commands, "sample", run_sample)
    parser.add_argument("source", metavar="MODEL", help=_SOURCE)
    parser.add_argument("-o", "--out", required=True, metavar="DIR", help="the folder for the shapes")
    parser.add_argument("-n", "--count", type=int, metavar="N", help="how many (default: 10)")
    parser.add_argument("--seed", type=int, metavar="S", help="the same seed gives the same shapes (default: 0)")
    _add_format(parser)

    add_command(commands, "info", run_info).add_argument("source", metavar="MODEL", help=_SOURCE)


def run_export(**options: Any) -> None:
    """Write a model's shapes, modes and scores, or convert it."""
    from shapemc.workflows.export import export

    for path in export(**options):
        print(path)


def run_sample(**options: Any) -> None:
    """Write random shapes of a model, for data augmentation."""
    from shapemc.workflows.export import sample

    with progress_bars() as progress:
        paths = sample(progress=progress, **options)
    print(f"Wrote {len(paths)} synthetic shapes to {options['out']}")


def run_info(source: str) -> None:
    """Describe a model."""
    from shapemc.io.models import load

    model = load(source)
    domain, shares = model.domain, model.variances / model.variances.sum()
    volumes = (f"{abs(mesh.volume) / 1e6:.3g} L" for mesh in domain.meshes(model.mean) if mesh.points.shape[1] == 3)
    facts = {
        "structures": ", ".join(structure.name for structure in domain.structures),
        "cases": "" if model.scores is None else len(model.scores),
        "points": f"{len(model.mean)}, with {model.mean.shape[1]} values each",
        "triangles": "" if domain.faces is None else len(domain.faces),
        "mean volume": ", ".join(volumes) if domain.positions is None else "",
        "modes": f"{model.rank}; the first {(shares.cumsum() < 0.95).sum() + 1} hold 95% of their variance",
        "first modes": ", ".join(f"{share:.1%}" for share in shares[:5]),
        "noise": f"{model.noise**0.5:.3g} mm",
        "alignment": model.align,
        **{name: value for name, value in model.settings.items() if isinstance(value, str | int | float)},
    }
    for name, value in facts.items():
        if value != "":
            print(f"{name:<14}{value}")


def _add_format(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--format", help="of a folder's shapes: vtp (default), stl, nii.gz, seg.nrrd, mrk.json, csv, ..."
    )
    parser.add_argument(
        "--spacing", type=float, metavar="MM", help="of label maps (default: 1, or less for small shapes)"
    )


def _numbers(text: str) -> list[float]:
    try:
        return [float(part) for part in text.split(",")]
    except ValueError:
        raise ArgumentTypeError(f"{text!r} is not a list of numbers, such as 2,0,-1") from None
