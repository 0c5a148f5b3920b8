"""A template and fields that the user supplies, in place of the atlas and the registration."""

from collections.abc import Mapping, Sequence
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

from shapemc.errors import InputError, blaming
from shapemc.geometry.alignment import Affine
from shapemc.geometry.deformation import PointMap
from shapemc.imaging.atlas import evenly
from shapemc.imaging.registration.placement import Placement, place
from shapemc.imaging.registration.pose import find_turn, is_mirrored
from shapemc.imaging.registration.target import Target
from shapemc.imaging.registration.template import Template
from shapemc.imaging.topology import without_false_handles
from shapemc.io.files import ending, existing, visible_files
from shapemc.io.images import IMAGE_FORMATS
from shapemc.io.meshes import is_mesh, read_mesh
from shapemc.io.transforms import TRANSFORM_FORMATS, read_transform
from shapemc.workflows.cases import Case
from shapemc.workflows.intake import Intake
from shapemc.workflows.names import safe, stem
from shapemc.workflows.reading import Reading, read_surfaces
from shapemc.workflows.runner import Runner

_ASTRAY = 0.05  # of the case's size: a field that leaves the template this far off, on average, is not for this case


def read_template(source: Any, reading: Reading, points: int) -> Template:
    """A mesh's own points, in their order; or the structures of an image, meshed with `points` each."""
    source = Path(source) if isinstance(source, str | PathLike) else source
    with blaming(source if isinstance(source, Path) else "template"):
        if not is_mesh(source):
            return evenly([without_false_handles(o.mesh) for o in read_surfaces(source, reading).outlines], points)
        mesh, count = read_mesh(source, reading.space), max(1, len(reading.selection.names))
        if not len(mesh.faces):
            raise InputError("The template has no faces. Give a surface.")
        mesh = mesh.reversed() if mesh.volume < 0 else mesh
        if count == 1:
            return Template((mesh,))
        if mesh.pieces.max() + 1 != count:
            raise InputError(f"The template must have one piece for each of the {count} structures, in their order.")
        return Template(tuple(mesh.only(mesh.pieces[mesh.faces[:, 0]] == piece) for piece in range(count)))


def turns_from(template: Template, intake: Intake) -> dict[Case, Affine]:
    """What lays the template the same way up as each case."""
    assert intake.typical is not None
    first = find_turn(template.samples, intake.sketches[intake.typical].samples)
    if is_mirrored(first):
        raise InputError("The template is a mirror image of the cases. Give a template of the same side.")
    return {case: first.then(turn) for case, turn in intake.turns.items()}


def place_by_fields(
    template: Template, cases: Sequence[Case], fields: Any, runner: Runner
) -> tuple[list[PointMap], list[Placement]]:
    """Each case's field, and the template carried through it."""
    if not isinstance(fields, Mapping):
        if not isinstance(fields, str | PathLike) or not existing(fields).is_dir():
            raise InputError("fields must be a folder of files named after the cases, or a mapping from case names.")
        endings = (*TRANSFORM_FORMATS, *IMAGE_FORMATS)
        fields = {safe(stem(path)): path for path in visible_files(existing(fields)) if ending(path) in endings}
    if missing := [case.source.name for case in cases if case.source.name not in fields]:
        raise InputError(f"There is no field for {', '.join(missing)}. Name each field after its case.")
    sources = [fields[case.source.name] for case in cases]
    results = runner.map("Propagating", partial(_placed, template), list(zip(cases, sources, strict=True)))
    if faults := [result for result in results if isinstance(result, str)]:
        raise InputError("\n".join(faults))
    return [partial(_through, source) for source in sources], [r for r in results if isinstance(r, Placement)]


def _through(field: Any, points: Any) -> Any:
    return read_transform(field)(points)


def _placed(template: Template, job: tuple[Case, Any]) -> Placement | str:
    case, field = job
    target = Target.of(case.outlines())
    try:
        placement = place(template, read_transform(field), target)
    except InputError as error:
        return str(error)
    if placement.to_case[0] > _ASTRAY * target.size:
        return (
            f"{case.source}: Its field leaves the template {placement.to_case[0]:.1f} mm from the surface. "
            "A field must move the template's points to the case, in LPS mm."
        )
    return placement
