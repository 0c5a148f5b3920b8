"""Testing whether shapes or breaths differ between groups, or change with a variable, and where."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from shapemc.analysis.design import SIGNIFICANCE_LEVEL, Design, make_design
from shapemc.analysis.group_tests import SizeOption, StudyResults, run_study
from shapemc.arrays import Floats
from shapemc.cases.build_folder import REPORT_NAME, is_build_folder, locked_output
from shapemc.cases.covariates import Covariates, CovariateTable, read_covariates
from shapemc.cases.evaluation_files import cases_in_correspondence
from shapemc.cases.sources import distinct_names, names_for
from shapemc.errors import InputError, error_context
from shapemc.geometry.mesh import Mesh
from shapemc.io.files import FilePath, expand_home
from shapemc.io.meshes import write_mesh
from shapemc.io.shapes import shape_to_mesh, structure_numbers
from shapemc.io.tables import write_table
from shapemc.models.cohort import Cohort
from shapemc.models.learn import training_set
from shapemc.parallel import one_blas_thread
from shapemc.progress import Progress, no_progress
from shapemc.report.study import anova_rows, effect_figure, method_sentences, region_rows, study_page, summary_sentences

# With fewer permutations, a p-value near 0.05 is too uncertain. More than a million would take hours and add nothing.
PERMUTATION_LIMITS = (100, 1_000_000)


@dataclass(frozen=True, eq=False, repr=False)
class Study(StudyResults):
    """The result of `compare`. Lengths are in mm, and positions are those of the aligned mean, in LPS.

    Attributes:
        p: the p-value of the shape as a whole.
        anova: Procrustes ANOVA by term, each with `df`, `ss`, `r2`, `f` and `p`. "a:b" is an interaction.
            Sums of squares are those of shapes of centroid size 1, or in mm² if size was kept.
        point_p: (points,) corrected for all points and scales. It is 1 where a point was not tested.
        tested: (points,) whether every case observed the point.
        effects: for each coefficient of the tested term, its `vectors`, `values` and 95% `interval`.
        regions: the significant regions, largest first. Those that are only relative come last.
        mean: (points, dims) the mean of all cases.
        group_means: the (points, dims) mean of each group, with the other variables at their means.
        names: the cases that were used.
        sizes: (N,) their root mean square radii or, for motion, displacements.
        size_anova: the test of the logarithm of size, by term.
        size_effects: for each coefficient, the factor by which size changes.
        notes: sentences for the user.
        source_files: the table that the variables came from, which `save` never overwrites or moves.

    Example:
        >>> shapes = shapemc.load("out").sample(12)
        >>> study = shapemc.compare(shapes, {"age": range(50, 62)}, by="age")
        >>> study.anova["age"].df
        1
    """

    source_files: frozenset[Path] = frozenset()

    def __repr__(self) -> str:
        return f"Study({self.design.tested}, {len(self.names)} cases: p = {self.p:.2g}, {len(self.regions)} regions)"

    @property
    def effect(self) -> Floats:
        """(points,) the effect in mm along the outward normal or, without a surface, its length.

        With several coefficients, as for three groups, it is the largest one at each point.
        """
        values = np.stack([effect.values for effect in self.effects.values()])
        largest = np.abs(np.nan_to_num(values)).argmax(axis=0)
        return values[largest, np.arange(len(largest))]

    @property
    def summary(self) -> list[str]:
        """The result in sentences."""
        return summary_sentences(self)

    @property
    def method(self) -> list[str]:
        """The method in sentences."""
        return method_sentences(self)

    def tables(self) -> dict[str, list[dict[str, Any]]]:
        """Return the rows of `anova.csv`, `regions.csv` and `sizes.csv`, by those names without the ending."""
        sizes = [{"case": name, "size": size} for name, size in zip(self.names, self.sizes.tolist(), strict=True)]
        return {"anova": anova_rows(self), "regions": region_rows(self), "sizes": sizes}

    def point_data(self) -> dict[str, Any]:
        """Return the arrays of `map.vtp`, each with a value for every point. Several coefficients are numbered."""
        region_numbers = np.zeros(len(self.mean), np.int32)
        for number, region in enumerate(self.regions, 1):
            region_numbers[list(region.points)] = number
        arrays = {
            "effect": self.effect,
            "significant_effect": np.where(self.point_p <= SIGNIFICANCE_LEVEL, self.effect, 0),
            "p": self.point_p,
            "region": region_numbers,
            "tested": self.tested,
        }
        for suffix, effect in zip(self._suffixes(), self.effects.values(), strict=True):
            arrays[f"effect{suffix}"] = effect.values
            arrays[f"effect{suffix}_low"], arrays[f"effect{suffix}_high"] = effect.interval.T
            arrays[f"effect{suffix}_vector"] = effect.vectors
        return arrays | structure_numbers(self.domain)

    def save(self, folder: FilePath) -> Path:
        """Write the report, the tables, the map, the groups' means and the figures, and return their folder.

        If `folder` is a build's, they go into its subfolder `study`. A file that is in the way and that no earlier
        study wrote is moved to the subfolder `kept`.
        """
        folder = expand_home(folder)
        with locked_output(folder / "study" if is_build_folder(folder) else folder) as output:
            self._write_files(output.drafts)
            output.publish(set(self.source_files), "study")
        return output.folder

    def _write_files(self, folder: Path) -> None:
        for name, rows in self.tables().items():
            if rows:
                write_table(folder / f"{name}.csv", rows)

        sites = shape_to_mesh(np.nan_to_num(self.domain.sites(self.mean)), self.domain)
        write_mesh(sites, folder / "map.vtp", self.point_data())
        for name, group_mean in zip(distinct_names(list(self.group_means)), self.group_means.values(), strict=True):
            path = folder / "means" / f"{name}.vtp"
            if self.domain.holds_coordinates(self.mean.shape[1]):
                write_mesh(shape_to_mesh(np.nan_to_num(group_mean), self.domain), path, {"tested": self.tested})
            else:
                write_mesh(sites, path, {"displacement": group_mean, "tested": self.tested})

        svg_figures = []
        for suffix, contrast in zip(self._suffixes(), self.effects, strict=True):
            figure = effect_figure(self, contrast)
            svg_figures.append(figure.to_svg())
            (folder / f"effect{suffix}.png").write_bytes(figure.to_png())
            (folder / f"effect{suffix}.svg").write_text(svg_figures[-1], encoding="utf-8")
        (folder / REPORT_NAME).write_text(study_page(self, svg_figures), encoding="utf-8")

    def _suffixes(self) -> list[str]:
        return [""] if len(self.effects) == 1 else [f"_{number + 1}" for number in range(len(self.effects))]


@one_blas_thread()
def compare(
    cases: Any,
    table: CovariateTable,
    *,
    by: str,
    adjust: str | Sequence[str] = (),
    paired: str | None = None,
    groups: Sequence[str] = (),
    continuous: str | Sequence[str] = (),
    size: SizeOption = "remove",
    exclude: str | Iterable[str] = (),
    faces: ArrayLike | None = None,
    permutations: int = 2000,
    seed: int = 0,
    progress: Progress = no_progress,
) -> Study:
    """Test whether the cases' shapes or breaths depend on a variable, and find where they do.

    Args:
        cases: a build of shape or motion, or its folder; a `Cohort`; or corresponding points in any pose, as an
            array (cases, points, dims) in which NaN is not observed, or as a list of meshes.
        table: a CSV file with a column named case, or a mapping from column names to the cases' values.
        by: the column to test. "a*b" tests the interaction of two columns, after fitting both.
        adjust: the columns to adjust for.
        paired: the column that names each case's patient, if a patient has several cases.
        groups: the groups of `by` to use, with the reference first. By default all are used, and the reference is
            the one with a name such as control, or else the first in alphabetical order.
        continuous: columns of a few whole numbers that are amounts. By default such numbers are codes of groups.
        size: "remove" scales all cases to one size before their shapes are tested, and "keep" does not.
        exclude: the names of cases to leave out.
        faces: (t, 3) triangles, if `cases` is an array of points on a surface.
        permutations: how many permutations give the p-values. The smallest p-value is 1 / permutations.
        seed: the seed of the permutations.
        progress: called with (stage, done, total).

    Returns:
        The study. Its `save` method writes the report, the tables, the map and the figures.

    Example:
        >>> model = shapemc.load("out")
        >>> shapes = model.sample(16)
        >>> shapes[8:, :, 2] *= 1.5  # the second group is taller
        >>> variables = {"group": ["control"] * 8 + ["tall"] * 8}
        >>> study = shapemc.compare(shapes, variables, by="group", faces=model.domain.faces)
        >>> study.p < 0.05
        True
        >>> folder = study.save("study")
    """
    _check_options(size, permutations, seed)
    cohort = _cohort(cases, faces)
    excluded = _as_list(exclude)
    for name in excluded:
        if name not in cohort.names:
            raise InputError(f"Cannot exclude {name}: there is no such case. Use a name from cases.csv.")

    with error_context(table if isinstance(table, str | PathLike) else None):
        covariates, notes = read_covariates(table, cohort.names, excluded)
        is_one_column = any(by.casefold() in row for row in covariates.rows.values())  # such as "FEV1:FVC"
        by_columns = [by] if is_one_column else [column.strip() for column in re.split(r"[*:]", by)]
        group_order = [str(group) for group in groups]
        if group_order:
            covariates = covariates.only_groups(by_columns[0], group_order)
        # The order of the names fixes the permutations, so the order in which the cases were given does not matter.
        covariates = Covariates(dict(sorted(covariates.rows.items())))
        design = _design(covariates, by_columns, _as_list(adjust), paired, group_order, _as_list(continuous))

    names = tuple(covariates.rows)
    rows = [cohort.names.index(name) for name in names]
    cohort = Cohort(names, cohort.shapes[rows].astype(float), cohort.observed[rows], cohort.domain)
    results = run_study(cohort, design, size, permutations, seed, progress)
    source_files = frozenset([expand_home(table)] if isinstance(table, str | PathLike) else [])
    return replace(Study(**vars(results)), notes=(*notes, *results.notes), source_files=source_files)


def _check_options(size: str, permutations: int, seed: int) -> None:
    if size not in ("remove", "keep"):
        raise InputError(f'`size` must be "remove" or "keep", not {size!r}.')
    minimum, maximum = PERMUTATION_LIMITS
    if not (isinstance(permutations, Integral) and minimum <= permutations <= maximum):
        raise InputError(f"Give `permutations` from {minimum} to {maximum:,}, not {permutations!r}.")
    if not (isinstance(seed, Integral) and seed >= 0):
        raise InputError(f"Give `seed` as a whole number of at least 0, not {seed!r}.")


def _cohort(cases: Any, faces: ArrayLike | None) -> Cohort:
    """Return the cases in correspondence, with the given faces if there are any."""
    if isinstance(cases, list | tuple) and cases and all(isinstance(case, Mesh) for case in cases):
        samples, domain = training_set(cases, faces, None, None)
        return Cohort(tuple(names_for(cases)), samples, ~np.isnan(samples[..., 0]), domain)
    loaded = cases_in_correspondence(cases)
    if loaded is None:
        raise InputError("These cases are not in correspondence yet. Build them first, and give the build's folder.")
    if faces is None:
        return loaded.cohort
    return replace(loaded.cohort, domain=training_set(loaded.cohort, faces, None, None)[1])


def _design(
    covariates: Covariates,
    by: list[str],
    adjust: list[str],
    paired: str | None,
    group_order: list[str],
    continuous: list[str],
) -> Design:
    if len(by) > 2:
        raise InputError("Test one column, or the interaction of two. Give the others as `adjust`.")
    used_columns = [column.casefold() for column in (*by, *adjust, *([paired] if paired else []))]
    for column in used_columns:
        if used_columns.count(column) > 1:
            raise InputError(f"The column {column} is used twice. Give each column one role.")
    continuous = [column.casefold() for column in continuous]
    for column in continuous:
        if column not in used_columns:
            raise InputError(f"The column {column} is given as `continuous`, but is not tested or adjusted for.")

    variables = [
        covariates.variable(
            column, is_continuous=column.casefold() in continuous, group_order=group_order if column == by[0] else ()
        )
        for column in (*by, *adjust)
    ]
    patients = covariates.patients(paired) if paired else None
    return make_design(variables[: len(by)], variables[len(by) :], patients)


def _as_list(names: str | Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)
