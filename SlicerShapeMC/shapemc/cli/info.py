"""`shapemc info`."""

from shapemc.cli.arguments import Commands, add_command


def add_to(commands: Commands) -> None:
    add_command(commands, "info", run).add_argument("source", metavar="MODEL", help="a model file or a build's folder")


def run(source: str) -> None:
    """Describe a model."""
    from shapemc.analysis.evaluation import unit_of
    from shapemc.io.models import load
    from shapemc.report.display_geometry import structure_litres
    from shapemc.report.page import volume_unit

    model = load(source)
    domain, shares, litres = model.domain, 100 * model.shares, structure_litres(model)
    unit, factor = volume_unit(sum(litres))
    leading = (shares.cumsum() < 0.95 * shares.sum()).sum() + 1
    facts = {
        "structures": ", ".join(structure.name for structure in domain.structures),
        "cases": "" if model.scores is None else len(model.scores),
        "points": f"{len(model.mean)}, with {model.mean.shape[1]} values each",
        "triangles": "" if domain.faces is None else len(domain.faces),
        "mean volume": ", ".join(f"{volume * factor:.3g} {unit}" for volume in litres),
        "modes": f"{model.rank}; the first {leading} hold 95% of their variance",
        "first modes": ", ".join(f"{share:.1f}%" for share in shares[:5]),
        "noise": f"{model.noise**0.5:.3g} {unit_of(domain, model.mean.shape[1])}",
        "alignment": model.align,
        **{name: value for name, value in model.settings.items() if isinstance(value, str | int | float)},
    }
    for name, value in facts.items():
        if value != "":
            print(f"{name:<14}{value}")
