"""Building a shape model from a user's files, with everything that is needed to review it.

The docstring of `shapemc.cases` follows one CT through these steps to its row of the cohort.
"""

from collections.abc import Iterable
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from warnings import warn

from shapemc.cases.build_folder import locked_output, write_build, write_segmentations, write_transforms
from shapemc.cases.cache import temporary_cache
from shapemc.cases.case_views import make_case_views
from shapemc.cases.contours import contour_notes
from shapemc.cases.correspondence import DEFAULT_POINTS, CohortOptions, establish_correspondence, loaded_deformations
from shapemc.cases.quality import Quality, review_cohort, skipped_case_notes
from shapemc.cases.sources import Inputs, find_cases, input_paths, names_for
from shapemc.cases.structures import Labels, StructureNames
from shapemc.geometry.affine import Align, Space
from shapemc.io.files import FilePath, paths_among
from shapemc.models.cohort import Cohort
from shapemc.models.learn import checked_settings, learn
from shapemc.models.model import Model
from shapemc.progress import Progress, no_progress


@dataclass(frozen=True, eq=False)
class Build:
    """What `shapemc.build` made.

    Attributes:
        model: the shape model.
        cohort: the cases in correspondence, from which the model was learned.
        quality: the rows of `cases.csv`, worst first.
        notes: sentences for the user, such as which files were passed over.
        folder: where the results were written.

    Example:
        >>> result = shapemc.build("scans", "out", points=300)
        >>> result
        Build(4 cases, ... modes, ... to check, 0 skipped, in ...out)
        >>> result.cohort.shapes.shape
        (4, 300, 3)
    """

    model: Model
    cohort: Cohort
    quality: list[Quality]
    notes: list[str]
    folder: Path

    def __repr__(self) -> str:
        statuses = [row.status for row in self.quality]
        return (
            f"Build({len(self.cohort)} cases, {self.model.rank} modes, {statuses.count('check')} to check, "
            f"{statuses.count('skipped')} skipped, in {self.folder})"
        )


def build(
    inputs: Inputs,
    out: FilePath,
    *,
    structure: StructureNames = None,
    labels: Labels = None,
    points: int = DEFAULT_POINTS,
    space: Space | None = None,
    in_correspondence: bool = False,
    template: Any = None,
    fields: Any = None,
    exclude: Iterable[str] = (),
    skip_bad: bool = False,
    mirror: bool = False,
    allow_unusual: bool = False,
    allow_repeats: bool = False,
    anonymize: bool = False,
    jobs: int | None = None,
    executor: Executor | str | None = None,
    progress: Progress = no_progress,
    method: str = "local",
    rank: int | None = None,
    align: Align | None = None,
    seed: int = 0,
    part_count: int = 10,
    sparsity: float = 0.3,
    save_transforms: bool = False,
) -> Build:
    """Build a shape model from CTs, segmentations, meshes or point sets, and write it to a folder.

    If it is run again on the same folder, it repeats only the work whose inputs have changed.

    Args:
        inputs: a path, folder, pattern, image, mesh or array of points; a list of them; or a mapping from case names
            to them.
        out: the folder for the model, the report, the tables and each case's landmarks.
        structure: "right-lung", "left-lung", "lungs", "lobes", the name of a lobe or a segment, or a list of these.
            The default is a file's only structure, or else the right lung.
        labels: the label values that make up the structure, or a list of such lists for several structures.
        points: the number of landmarks on each structure.
        space: "LPS" or "RAS", for meshes and points that do not state theirs.
        in_correspondence: take the points of meshes as they are, without registering them.
        template: a mesh to use as the atlas as it is, or a label map from which to mesh the atlas.
        fields: deformations from the template to the cases, to use in place of the registration. Give a folder of
            files that are named after the cases, or a mapping from case names.
        exclude: the names or paths of cases to leave out.
        skip_bad: go on without the cases that cannot be used, and list them.
        mirror: reflect cases of the other side, such as left lungs among right ones.
        allow_unusual: admit cases whose size or shape the others do not explain, and masks that are not whole
            lungs. Lungs that ShapeMC segments itself are not checked for a missing lobe.
        allow_repeats: admit cases whose surfaces nearly coincide, such as repeated scans of one patient.
        anonymize: number the cases in the order of their names, use the numbers as names, and keep no part of a CT.
        jobs: the number of cases to work on at a time. The default is one for each core, up to four.
        executor: runs the work on each case in place of this process's threads. A string is the address of a Dask
            scheduler.
        progress: a function of (stage, done, total). It may raise `Cancelled` to stop the work.
        method: "local", "pimc", "pca", "fem" or "prior". `shapemc.learn` explains them.
        rank: the largest number of modes. By default the method chooses.
        align: the pose to remove: "rigid", "similarity" or "none". The default is rigid, which keeps the size.
        seed: for the method's random choices.
        part_count: for "pimc", the number of parts into which the shape is divided.
        sparsity: for "pimc", the share of each virtual sample that is observed.
        save_transforms: also write the deformation from the atlas to each case.

    Returns:
        The model, its cohort, the quality of each case, and notes for the user.

    Example:
        >>> result = shapemc.build("scans", "out", points=300)
        >>> result.model.instance([2.0]).shape
        (300, 3)
    """
    options = CohortOptions(
        structure=structure,
        labels=labels,
        points=points,
        space=space,
        in_correspondence=in_correspondence,
        template=template,
        fields=fields,
        exclude=exclude,
        skip_bad=skip_bad,
        mirror=mirror,
        allow_unusual=allow_unusual,
        allow_repeats=allow_repeats,
        anonymize=anonymize,
        jobs=jobs,
        executor=executor,
        progress=progress,
    )
    learning: dict[str, Any] = {
        "method": method,
        "rank": rank,
        "align": align,
        "seed": seed,
        "part_count": part_count,
        "sparsity": sparsity,
    }
    checked_settings(**learning)  # a bad setting is refused before the long work

    # List and name the cases.
    sources, notes = find_cases(inputs, exclude, anonymize)
    with locked_output(out) as output:
        if anonymize:
            output.check_anonymous(names_for([source.data for source in sources]), input_paths(sources))

        # Read each case, segmenting it if it is a CT. Check the cases, make the atlas, and register it to each case.
        correspondence = establish_correspondence(sources, options, output.cache)

        # Measure each case's quality, and mark the landmarks on faults of an automatic segmentation as unobserved.
        cohort, quality = review_cohort(correspondence, options)
        notes += contour_notes(correspondence.cases)

        model = learn(cohort, progress=progress, **learning)

        # The results are written as drafts, and replace those of an earlier build only when all are complete.
        views = make_case_views(correspondence, quality, options)
        write_build(output.drafts, model, cohort, quality, views=views, progress=progress)
        write_segmentations(output.drafts, correspondence.cases)
        if save_transforms:
            write_transforms(output.drafts, cohort, progress)
        notes += output.publish(input_paths(sources), reproduced_inputs=paths_among(template, fields))
    return Build(model, cohort, quality, notes, output.folder)


def correspond(
    inputs: Inputs,
    *,
    structure: StructureNames = None,
    labels: Labels = None,
    points: int = DEFAULT_POINTS,
    space: Space | None = None,
    in_correspondence: bool = False,
    template: Any = None,
    fields: Any = None,
    exclude: Iterable[str] = (),
    skip_bad: bool = False,
    mirror: bool = False,
    allow_unusual: bool = False,
    allow_repeats: bool = False,
    anonymize: bool = False,
    jobs: int | None = None,
    executor: Executor | str | None = None,
    progress: Progress = no_progress,
) -> Cohort:
    """Bring cases into correspondence as `shapemc.build` does, without learning a model or writing any result.

    Files that are passed over and cases that are skipped are reported as warnings.

    Args:
        inputs: a path, folder, pattern, image, mesh or array of points; a list of them; or a mapping from case names
            to them.
        structure: "right-lung", "left-lung", "lungs", "lobes", the name of a lobe or a segment, or a list of these.
            The default is a file's only structure, or else the right lung.
        labels: the label values that make up the structure, or a list of such lists for several structures.
        points: the number of landmarks on each structure.
        space: "LPS" or "RAS", for meshes and points that do not state theirs.
        in_correspondence: take the points of meshes as they are, without registering them.
        template: a mesh to use as the atlas as it is, or a label map from which to mesh the atlas.
        fields: deformations from the template to the cases, to use in place of the registration. Give a folder of
            files that are named after the cases, or a mapping from case names.
        exclude: the names or paths of cases to leave out.
        skip_bad: go on without the cases that cannot be used, and list them.
        mirror: reflect cases of the other side, such as left lungs among right ones.
        allow_unusual: admit cases whose size or shape the others do not explain, and masks that are not whole
            lungs. Lungs that ShapeMC segments itself are not checked for a missing lobe.
        allow_repeats: admit cases whose surfaces nearly coincide, such as repeated scans of one patient.
        anonymize: number the cases in the order of their names, use the numbers as names, and keep no part of a CT.
        jobs: the number of cases to work on at a time. The default is one for each core, up to four.
        executor: runs the work on each case in place of this process's threads. A string is the address of a Dask
            scheduler.
        progress: a function of (stage, done, total). It may raise `Cancelled` to stop the work.

    Returns:
        The cohort. Its shapes are (cases, points, 3) landmarks, each in its case's own LPS mm.

    Example:
        >>> cohort = shapemc.correspond("out/segmentations", structure="left-lung", points=200)
        >>> cohort.shapes.shape
        (4, 200, 3)
    """
    options = CohortOptions(
        structure=structure,
        labels=labels,
        points=points,
        space=space,
        in_correspondence=in_correspondence,
        template=template,
        fields=fields,
        exclude=exclude,
        skip_bad=skip_bad,
        mirror=mirror,
        allow_unusual=allow_unusual,
        allow_repeats=allow_repeats,
        anonymize=anonymize,
        jobs=jobs,
        executor=executor,
        progress=progress,
    )
    sources, notes = find_cases(inputs, exclude, anonymize)
    with temporary_cache() as cache:
        correspondence = establish_correspondence(sources, options, cache)
        cohort, quality = review_cohort(correspondence, options)
        cohort = replace(cohort, deformations=loaded_deformations(cohort))
    for note in notes + contour_notes(correspondence.cases) + skipped_case_notes(quality):
        warn(note, stacklevel=2)
    return cohort
