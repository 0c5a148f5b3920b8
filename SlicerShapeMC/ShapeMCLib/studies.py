"""Comparing groups of a build's cases, and keeping the result in the scene.

The node of the difference map stands for the study. It refers to the study's other nodes, and has the report and the
study's files attached. So a study in a reopened scene can be shown and saved without its cases.
"""

from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import slicer
from vtkmodules.util.numpy_support import numpy_to_vtk
from vtkmodules.vtkFiltersCore import vtkAppendPolyData, vtkContourFilter, vtkStripper, vtkTubeFilter

from shapemc import Cohort, InputError, Mesh, Study
from shapemc.interop import FilePath, Ints, atomic_write, lps_to_ras, points_as_learned, shape_to_mesh, to_ras_polydata
from ShapeMCLib import views
from ShapeMCLib.building import CohortNodes, cohort_of_nodes
from ShapeMCLib.covariates import table_columns
from ShapeMCLib.jobs.study_calls import compare_cases
from ShapeMCLib.jobs.task import Task
from ShapeMCLib.model_files import DATA_REFERENCE, REPORT_REFERENCE, attach, attached_bytes
from ShapeMCLib.nodes.display import colour_by_signed_values
from ShapeMCLib.nodes.parts import add_parts
from ShapeMCLib.nodes.scene import JsonAttribute, Node, NodeReference, add_folder, add_node, find_nodes, require_role
from ShapeMCLib.nodes.surfaces import add_point_list, add_surface, node_to_mesh, set_point_values
from ShapeMCLib.nodes.tables import SERIES_COLOURS, add_table_of_rows
from ShapeMCLib.settings import Settings
from ShapeMCLib.study_inputs import ResultInputs, cases_of_model, cohort_of_model, unticked_cases

STUDY_ROLE = "ShapeMC.Study"

# The end of the colour scale is this quantile of the effect's size, as in the report's figure.
# A few points on a sharp edge would otherwise make all other colours pale.
COLOUR_QUANTILE = 0.995

# The appearance of a study, chosen by eye.
GROUP_COLOURS = dict(zip(("Blue", "Orange", "Green", "Red", "Purple"), SERIES_COLOURS, strict=True))
OVERLAID_MEAN_OPACITY = 0.5
UNTESTED_COLOUR = (0.35, 0.35, 0.35)  # RGB, a dark grey
MARK_COLOUR = (0.0, 0.0, 0.0)  # RGB, for the outlines and the numbers of the regions
OUTLINE_RADIUS = 0.002  # as a fraction of the diagonal of the shape's bounding box
OUTLINE_SIDES = 6
PEAK_SIZE_PERCENT = 1.0  # of the view's size
NUMBER_SIZE_PERCENT = 4.5
LANDMARK_SIZE = 14  # pixels, for the map of a shape without faces

MM2_PER_CM2 = 100

ALL_MEANS_VIEW = "Mean shapes together"
TABLE_NAMES = {"regions": "regions", "anova": "tests", "sizes": "sizes"}  # by the library's names


@dataclass(frozen=True)
class StudyNodes:
    """A study in the scene.

    Attributes:
        study: The library's result, in LPS mm.
        map: The mean, coloured by the effect. It has the scalar point arrays of `map.vtp`.
        group_means: By group, its mean shape, which is hidden at first. A study of motion has none.
        tables: The table nodes "anova", "sizes" and, if any place is significant, "regions". Positions are in LPS.
    """

    study: Study
    map: Node
    group_means: dict[str, Node]
    tables: dict[str, Node]


@dataclass
class SceneStudy:
    """A study, as the `node` of its map records it.

    Attributes:
        summary: The result, as sentences for the user.
        view: The one of `view_names` that was shown last.
        is_marked_outdated: Whether the legend says that the study is out of date.
        outline: The lines around the significant regions.
        region_numbers: A point list with the most significant point of each region.
        untested: The part of the mean that some case's scan does not show.
    """

    node: Node

    summary = JsonAttribute([])
    view = JsonAttribute("")
    is_marked_outdated = JsonAttribute(False)
    outline = NodeReference()
    region_numbers = NodeReference()
    untested = NodeReference()
    _contrasts = JsonAttribute({}, key="contrasts")  # for each, the name of its point array and the end of its scale
    _groups = JsonAttribute([], key="groups")
    _has_faces = JsonAttribute(True, key="has_faces")
    _region_normal = JsonAttribute(None, key="region_normal")  # RAS, the mean outward normal of the first region

    @property
    def group_means(self) -> dict[str, Node]:
        """The mean shapes by the names of their groups, without any that were deleted."""
        means = {name: self.node.GetNodeReference(f"ShapeMC.mean_{index}") for index, name in enumerate(self._groups)}
        return {name: node for name, node in means.items() if node is not None}

    @property
    def tables(self) -> dict[str, Node]:
        """The table nodes by the keys of `TABLE_NAMES`, without any that are empty or were deleted."""
        tables = {name: self.node.GetNodeReference(f"ShapeMC.{name}_table") for name in TABLE_NAMES}
        return {name: node for name, node in tables.items() if node is not None}

    @property
    def parts(self) -> list[Node | None]:
        """All nodes of the study except its map."""
        return [self.outline, self.region_numbers, self.untested, *self.group_means.values(), *self.tables.values()]

    @property
    def view_names(self) -> list[str]:
        """What `show` can show: a map for each contrast, the groups' means together, and each mean by itself."""
        together = [ALL_MEANS_VIEW] if len(self.group_means) > 1 else []
        return [*self._contrasts_by_view(), *together, *self._groups_by_view()]

    @property
    def caption(self) -> str:
        """What the colours of the current view mean."""
        if self.view == ALL_MEANS_VIEW:
            colours = dict(zip(self._groups, cycle(GROUP_COLOURS), strict=False))
            return " ".join(f"{colours[group]}: {group}." for group in self.group_means)
        if self.view not in self._contrasts_by_view():
            return ""
        sentences = ["Red is outward, and blue is inward." if self._has_faces else "Red points differ the most."]
        if self.region_numbers is not None:
            sentences.append(f"Significant regions are {'outlined and ' if self.outline else ''}numbered.")
        elif "regions" not in self.tables:
            sentences.append("No place is significant, so these colours may be due to chance.")
        if self.untested is not None:
            sentences.append("Dark grey was not tested.")
        return " ".join(sentences)

    def show(self, view: str = "") -> None:
        """Show only this one of `view_names`. By default it is the first map. A map is seen from its first region."""
        self.view = view or self.view_names[0]
        self.is_marked_outdated = bool(ResultInputs(self.node).change)
        self.update_colours()
        if self.view in self._contrasts_by_view():
            views.show(self.node, self.outline, self.region_numbers, self.untested)
            if self._region_normal is not None:
                views.look_from(self._region_normal)
            return

        is_together = self.view == ALL_MEANS_VIEW
        groups = list(self.group_means) if is_together else [self._groups_by_view()[self.view]]
        means = [self.group_means[group] for group in groups]
        for mean in means:
            mean.GetDisplayNode().SetOpacity(OVERLAID_MEAN_OPACITY if is_together else 1.0)
        views.show(*means)

    def update_colours(self) -> None:
        """Colour the map by the contrast of the current view, or else by the first, and write its legend."""
        contrast = self._contrasts_by_view().get(self.view) or next(iter(self._contrasts))
        array_name, limit = self._contrasts[contrast]
        title = f"{contrast} (mm outward)" if self._has_faces else f"{contrast} (mm)"
        if self.is_marked_outdated:
            title = f"OUT OF DATE: {title}"
        colour_by_signed_values(self.node, array_name, limit, title)

    def _contrasts_by_view(self) -> dict[str, str]:
        return {f"Map: {contrast}": contrast for contrast in self._contrasts}

    def _groups_by_view(self) -> dict[str, str]:
        return {f"Mean shape: {group}": group for group in self.group_means}


def study_task(cases: Node | CohortNodes | FilePath, table: Any, workspace: Path, **options: Any) -> Task[StudyNodes]:
    """Return the task that compares groups, and shows the map. `options` are the keywords of `shapemc.compare`.

    A model node and a table node become the panel's choices, against which the result is checked from then on.
    """
    data: Cohort | FilePath
    model = None
    if isinstance(cases, str | PathLike):
        data = cases
    elif isinstance(cases, CohortNodes):
        data = cohort_of_nodes(cases.shapes, cases.domain)
    else:
        data = _cohort_as_learned(cases)
        model = cases
        Settings().model = model

    # The inputs are read now, because the user may change them while the task runs.
    case_names = [] if model is None else list(cases_of_model(model))
    unticked_names = [] if model is None else unticked_cases(model)
    is_table_node = isinstance(table, slicer.vtkMRMLTableNode)
    variables = table_columns(table) if is_table_node else table
    if is_table_node:
        Settings().covariates = table

    def finish(value: tuple[Study, bytes, bytes]) -> StudyNodes:
        nodes = _add_study(*value)
        inputs = ResultInputs(nodes.map)
        if model is not None:
            inputs.record_model(model, case_names)
            inputs.record_unticked_cases(unticked_names)
        if is_table_node:
            design = nodes.study.design
            used = [variable.name for variable in (*design.by, *design.adjust, design.paired) if variable is not None]
            inputs.record_table(variables, used)
        SceneStudy(nodes.map).show()
        return nodes

    call = partial(compare_cases, data, variables, workspace, **options)
    return Task("Comparing", call, finish, needs=[] if model is None else [model])


def save_study_files(node: Node, path: FilePath) -> None:
    """Write a zip file with the report, the tables, the map, the means and the figures of the study of this map."""
    require_role(node, STUDY_ROLE, "the map of a study")
    content = attached_bytes(node, DATA_REFERENCE)
    if not content:
        raise InputError(f"The files of {node.GetName()} were deleted or not saved. Compare the groups again.")
    with atomic_write(path) as draft:
        draft.write_bytes(content)


def hide_outdated_studies() -> None:
    """Take a study out of the views when it becomes out of date. The user can show it again, and its legend says so."""
    for node in find_nodes("Model", STUDY_ROLE):
        study = SceneStudy(node)
        is_outdated = bool(ResultInputs(node).change)
        if is_outdated == study.is_marked_outdated:
            continue
        study.is_marked_outdated = is_outdated
        study.update_colours()
        if is_outdated:
            views.hide(node, *study.parts)


def _cohort_as_learned(model: Node) -> Cohort:
    """Return the shapes of the model's cases, with those reflected that the build mirrored."""
    cohort = cohort_of_model(model)
    fits = [node_to_mesh(case.fit) for case in cases_of_model(model).values()]
    return replace(cohort, shapes=np.stack([points_as_learned(fit, cohort.domain) for fit in fits]))


# Adding a study to the scene


def _add_study(study: Study, report: bytes, files: bytes) -> StudyNodes:
    """Add a study to a new folder, and make it the panel's current study."""
    name = f"Study of {study.design.tested}"
    folder = add_folder(name)
    mean = shape_to_mesh(np.nan_to_num(study.domain.sites(study.mean)), study.domain)

    result = SceneStudy(_add_map(study, mean, name, folder))
    result.summary = _summarize(study, mean)
    result._has_faces = bool(len(mean.faces))
    result._contrasts = _colour_scales(study)
    _add_marks(result, study, mean, folder)
    if study.domain.holds_coordinates(study.mean.shape[1]):
        _add_group_means(result, study, folder)
    for key, rows in study.tables().items():
        if rows:
            table = add_table_of_rows(rows, f"{result.node.GetName()} {TABLE_NAMES[key]}", folder)
            result.node.SetNodeReferenceID(f"ShapeMC.{key}_table", table.GetID())
    add_parts(result.node, *result.parts)
    attach(result.node, REPORT_REFERENCE, report, folder)
    attach(result.node, DATA_REFERENCE, files, folder)

    Settings().study = result.node
    return StudyNodes(study=study, map=result.node, group_means=result.group_means, tables=result.tables)


def _add_map(study: Study, mean: Mesh, name: str, folder: int) -> Node:
    node = add_surface(mean, name, folder, visible=False, role=STUDY_ROLE)
    for array_name, values in study.point_data().items():
        if values.ndim == 1:
            set_point_values(node, array_name, values.astype(float))
    display = node.GetDisplayNode()
    display.SetVisibility2D(True)
    display.SetPointSize(LANDMARK_SIZE)
    if not study.tested.all():
        # The effect is NaN at a point that was not tested. VTK would draw that in red, but a threshold leaves it out.
        display.SetThresholdRange(-np.finfo(np.float32).max, np.finfo(np.float32).max)
        display.SetThresholdEnabled(True)
    return node


def _colour_scales(study: Study) -> dict[str, tuple[str, float]]:
    """Return for each contrast the name of its point array, and the effect in mm at the end of its colour scale."""
    scales = {}
    for number, (contrast, effect) in enumerate(study.effects.items(), 1):
        array_name = "effect" if len(study.effects) == 1 else f"effect_{number}"
        limit = np.nanquantile(np.abs(effect.values), COLOUR_QUANTILE)
        scales[contrast] = (array_name, float(f"{limit:.2g}") or 1.0)
    return scales


def _add_marks(result: SceneStudy, study: Study, mean: Mesh, folder: int) -> None:
    """Outline and number the significant regions, and add the part of the surface that was not tested."""
    name = result.node.GetName()
    if study.regions:
        peaks = mean.points[[region.peak for region in study.regions]]
        numbers = [str(number) for number in range(1, len(peaks) + 1)]
        result.region_numbers = add_point_list(peaks, numbers, f"{name} region numbers", folder)
        result.region_numbers.SetLocked(True)
        display = result.region_numbers.GetDisplayNode()
        display.SetSelectedColor(MARK_COLOUR)
        display.SetGlyphScale(PEAK_SIZE_PERCENT)
        display.SetTextScale(NUMBER_SIZE_PERCENT)
    if study.regions and len(mean.faces):
        result.outline = _add_outline(mean, study.point_data()["region"], f"{name} outlines", folder)
        normals = mean.point_normals[list(study.regions[0].points)]
        result._region_normal = lps_to_ras(normals).mean(axis=0).tolist()

    untested_faces = mean.faces[~study.tested[mean.faces].all(axis=1)]
    if len(untested_faces):
        result.untested = add_surface(Mesh(mean.points, untested_faces), f"{name} not tested", folder)
        result.untested.GetDisplayNode().SetColor(UNTESTED_COLOUR)


def _add_outline(surface: Mesh, region_of_point: Ints, name: str, folder: int) -> Node:
    """Add the border of each region, from 1 on. It is a tube, because the surface would partly hide a line."""
    polydata = to_ras_polydata(surface)
    borders = vtkAppendPolyData()
    for region in range(1, region_of_point.max() + 1):
        is_inside = region_of_point == region
        polydata.GetPointData().SetScalars(numpy_to_vtk(is_inside.astype(np.float32), deep=True))
        border = vtkContourFilter()
        border.SetInputData(polydata)
        border.SetValue(0, 0.5)
        border.ComputeScalarsOff()
        border.Update()
        borders.AddInputData(border.GetOutput())
    lines = vtkStripper()
    lines.SetInputConnection(borders.GetOutputPort())
    tubes = vtkTubeFilter()
    tubes.SetInputConnection(lines.GetOutputPort())
    tubes.SetRadius(OUTLINE_RADIUS * polydata.GetLength())
    tubes.SetNumberOfSides(OUTLINE_SIDES)
    tubes.Update()

    node = add_node("Model", name, folder)
    node.SetAndObservePolyData(tubes.GetOutput())
    node.CreateDefaultDisplayNodes()
    node.GetDisplayNode().SetColor(MARK_COLOUR)
    return node


def _add_group_means(result: SceneStudy, study: Study, folder: int) -> None:
    result._groups = list(study.group_means)
    colours = cycle(GROUP_COLOURS.values())
    for index, (group, points) in enumerate(study.group_means.items()):
        mesh = shape_to_mesh(np.nan_to_num(points), study.domain)
        node = add_surface(mesh, f"Mean of {group}", folder, visible=False)
        display = node.GetDisplayNode()
        display.SetColor(next(colours))
        display.SetVisibility2D(True)
        display.SetPointSize(LANDMARK_SIZE)
        result.node.SetNodeReferenceID(f"ShapeMC.mean_{index}", node.GetID())


def _summarize(study: Study, mean: Mesh) -> list[str]:
    """Return the results for shape, size and regions, how each variable was read, and any notes."""
    # The library has a sentence for each of the largest regions. The panel has room for one, and a table of all.
    shape_sentence, _, size_sentence, first_region_sentence, *_ = study.summary
    region_sentences = [first_region_sentence]
    if study.regions:
        region_sentences.insert(0, _extent_sentence(study, mean))

    descriptions = []
    for variable in (*study.design.by, *study.design.adjust):
        groups = [
            f"{level} {np.count_nonzero(variable.values == index)}" for index, level in enumerate(variable.levels)
        ]
        descriptions.append(f"{variable.name}: {', '.join(groups) or 'continuous'}")
    if study.design.paired is not None:
        descriptions.append(f"paired by {study.design.paired.name}")
    cases_sentence = f"{len(study.names)} cases were used ({'; '.join(descriptions)})."
    return [shape_sentence, size_sentence, *region_sentences, cases_sentence, *study.notes]


def _extent_sentence(study: Study, mean: Mesh) -> str:
    """Return the number of significant regions, and the area that they cover on the mean."""
    sentence = f"Significant regions: {len(study.regions)}"
    if len(mean.faces):
        area = mean.point_areas[study.point_data()["region"] > 0].sum()
        sentence += f", on {area / MM2_PER_CM2:.1f} cm² ({area / mean.area:.1%} of the surface)"
    relative = [str(number) for number, region in enumerate(study.regions, 1) if region.is_relative]
    if relative:
        sentence += f". These may differ only from their surroundings: {', '.join(relative)}"
    return f"{sentence}."
