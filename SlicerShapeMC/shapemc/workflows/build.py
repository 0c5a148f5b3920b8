"""The whole job: from files to a model, with everything needed to review it."""

import shutil
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from warnings import warn

from shapemc.cases.build_folder import locked_output
from shapemc.cases.cache import ResultCache
from shapemc.cases.correspondence import CaseRegistration, CohortOptions, Correspondence, establish_correspondence
from shapemc.cases.quality import Quality, assess, screen_cohort
from shapemc.cases.score_tables import score_rows
from shapemc.cases.sources import Inputs, find_cases
from shapemc.geometry.affine import MIRROR, Align
from shapemc.io.files import FilePath
from shapemc.io.meshes import write_mesh
from shapemc.io.models import MODEL_NAME
from shapemc.io.shapes import shape_to_mesh, structure_numbers
from shapemc.io.tables import write_table
from shapemc.io.transforms import write_transform
from shapemc.models.cohort import Cohort
from shapemc.models.learn import checked_settings, learn
from shapemc.models.model import Model
from shapemc.registration.affine import is_mirrored
from shapemc.report.page import write_report


@dataclass(frozen=True, eq=False)
class Build:
    """What `build` made: the model, its cohort, each case's quality (worst first), and notes for the user."""

    model: Model
    cohort: Cohort
    quality: list[Quality]
    notes: list[str]
    folder: Path


def build(
    inputs: Inputs,
    out: FilePath,
    *,
    method: str = "local",
    rank: int | None = None,
    align: Align | None = None,
    seed: int = 0,
    part_count: int = 10,
    sparsity: float = 0.3,
    save_transforms: bool = False,
    **options: Any,
) -> Build:
    """Build a shape model from CTs, segmentations, meshes or point sets, and write it to the folder `out`.

    The keywords are those of `shapemc.learn` and of `Options`. With `save_transforms`, the deformation from the
    atlas to each case is written too. Run it again on the same folder, and it redoes only what has changed.

    Example:
        >>> result = shapemc.build("scans/", "out", structure="right-lung")
        >>> result.model.instance([2.0])
    """
    given = CohortOptions(**options)
    learning: dict[str, Any] = {"method": method, "rank": rank, "align": align, "seed": seed}
    learning |= {"part_count": part_count, "sparsity": sparsity}
    checked_settings(**learning)
    sources, notes = find_cases(inputs, given.exclude, given.anonymize)
    with locked_output(out) as output:
        found = establish_correspondence(sources, given, output.store)
        screening = screen_cohort(found, given)
        quality, found = assess(found, screening), replace(found, cohort=screening.cohort)
        model = learn(found.cohort, progress=given.progress, **learning)
        model.save(output.drafts / MODEL_NAME)
        assert model.scores is not None
        write_table(output.drafts / "scores.csv", score_rows(found.cohort.names, model.scores))
        write_table(output.drafts / "cases.csv", [asdict(row) for row in quality])
        write_report(output.drafts / "report.html", model, found.cohort.names, [asdict(row) for row in quality])
        _write_cases(found, output.drafts, save_transforms, given)
        notes += output.publish({source.data.resolve() for source in sources if isinstance(source.data, Path)})
    return Build(model, found.cohort, quality, notes, output.folder)


def correspond(inputs: Inputs, **options: Any) -> Cohort:
    """Bring cases into correspondence, writing nothing. The keywords are those of `Options`.

    Example:
        >>> cohort = shapemc.correspond(paths, structure="right-lung", points=2000)
        >>> cohort.shapes.shape  # (cases, 2000, 3)
    """
    given = CohortOptions(**options)
    sources, notes = find_cases(inputs, given.exclude, given.anonymize)
    with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        found = establish_correspondence(sources, given, ResultCache(Path(folder)))
        moves = [
            move.deformation() if isinstance(move, CaseRegistration) else move for move in found.cohort.deformations
        ]
        cohort = screen_cohort(found, given).cohort
    for note in [*notes, *(f"Skipped {name}: {cause}" for name, cause in found.intake.skipped.items())]:
        warn(note, stacklevel=2)
    return replace(cohort, deformations=moves)


def _write_cases(found: Correspondence, folder: Path, save_transforms: bool, options: CohortOptions) -> None:
    cohort, intake = found.cohort, found.intake
    numbers = structure_numbers(cohort.domain)
    if cohort.domain.atlas is not None:
        write_mesh(shape_to_mesh(cohort.domain.atlas, cohort.domain), folder / "atlas.vtp", numbers)
    for index, (name, case) in enumerate(zip(cohort.names, intake.cases, strict=True)):
        options.progress("Writing", index, len(cohort))
        shape = shape_to_mesh(cohort.shapes[index], cohort.domain)
        if case in intake.turns and is_mirrored(intake.turns[case]):
            shape = shape.with_points(MIRROR(shape.points)).reversed()
        write_mesh(shape, folder / "shapes" / f"{name}.vtp", {"observed": cohort.observed[index], **numbers})
        if case in intake.sketches and intake.sketches[case].segmented:
            (folder / "segmentations").mkdir(exist_ok=True)
            shutil.copyfile(case.segmentation, folder / "segmentations" / f"{name}.seg.nrrd")
        if save_transforms and found.placements and isinstance(move := cohort.deformations[index], CaseRegistration):
            write_transform(move.deformation(), folder / "transforms" / f"{name}.h5")
    options.progress("Writing", len(cohort), len(cohort))
