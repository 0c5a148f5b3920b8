"""What a study found, for people: sentences, tables, a figure with anatomical views, and `report.html`."""

from collections.abc import Mapping, Sequence
from functools import partial
from html import escape
from typing import Any

import numpy as np

from shapemc.analysis.design import SIGNIFICANCE_LEVEL, Variable
from shapemc.analysis.evaluation import length_unit
from shapemc.analysis.group_tests import Region, StudyResults
from shapemc.analysis.permutation import AnovaRow
from shapemc.arrays import Floats
from shapemc.geometry.mesh import Mesh
from shapemc.io.points import pad_to_3d
from shapemc.parallel import threaded_map
from shapemc.report.drawing import (
    ANATOMICAL_VIEWS,
    PLANE_VIEW,
    Camera,
    Drawing,
    colour_bar,
    render_points,
    render_surface,
    signed_colours,
)
from shapemc.report.wording import part_of_structure

Rows = list[dict[str, Any]]

MAX_REGIONS_IN_SUMMARY = 5
MAX_NUMBERED_LANDMARKS = 30  # More numbers would overlap.
COLOUR_QUANTILE = 0.995

# The layout of the figure, in CSS pixels. Three views side by side fill the 180 mm of a journal's page.
VIEW_SIZE = 190
CELL_WIDTH = 226
CELL_HEIGHT = 244
TITLE_HEIGHT = 30
LEGEND_HEIGHT = 74
BAR_WIDTH = 260
BAR_HEIGHT = 10

PAGE_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; max-width: 64em; margin: 2em auto; padding: 0 1em; color: #222 }
table { border-collapse: collapse; font-size: 14px; margin: 1em 0 }
th, td { padding: .25em .7em; border-bottom: 1px solid #ccc; text-align: left }
svg { width: 100%; max-width: 48em; break-inside: avoid }
.scroll { overflow-x: auto }
"""


# Sentences


def summary_sentences(study: StudyResults) -> list[str]:
    """Return the result of a study: the shape as a whole, its size, and its largest regions."""
    design = study.design
    subject = "shape" if _is_shape(study) else "pattern of motion" if study.domain.kind == "motion" else "field"
    if study.size == "keep":
        subject += ", with size included,"
    names = [variable.name for variable in design.by]
    relation = f"depends on {names[0]}"
    if len(names) == 2:
        relation = f"depends on the interaction of {names[0]} and {names[1]}"
    if design.adjust:
        relation += f", after adjusting for {_joined([variable.name for variable in design.adjust])}"

    row = study.anova[design.tested]
    size_p = study.size_anova[design.tested].p
    size_changes = [f"{contrast}: {factor - 1:+.1%}" for contrast, factor in study.size_effects.items()]
    sentences = [
        f"{_verdict(study.p, f'the {subject} {relation}')} ({_format_p(study.p)}).",
        f"In Procrustes ANOVA, {design.tested} explains {row.r2:.1%} of the variation: "
        f"F = {row.f:.3g}, {_format_p(row.p)}.",
        f"{_verdict(size_p, f'the size {relation}')} ({'; '.join(size_changes)}; {_format_p(size_p)}).",
    ]
    if not study.regions:
        return [*sentences, "No single place differs significantly, after correcting for all the places tested."]
    for number, region in enumerate(study.regions[:MAX_REGIONS_IN_SUMMARY], 1):
        sentences.append(_region_sentence(study, number, region))
    if len(study.regions) > MAX_REGIONS_IN_SUMMARY:
        sentences.append(f"The table of regions lists {len(study.regions) - MAX_REGIONS_IN_SUMMARY} more.")
    return sentences


def method_sentences(study: StudyResults) -> list[str]:
    """Return the method of a study, in sentences that suit the methods section of a paper."""
    design = study.design
    sentences = [
        f"The study has {len(study.names)} cases, each with {np.count_nonzero(study.tested)} corresponding points.",
        *map(_variable_sentence, (*design.by, *design.adjust)),
    ]
    if design.paired is not None:
        sentences.append(
            f"The cases are paired by {design.paired.name} ({len(design.paired.levels)} values), "
            "and were permuted only within each."
        )
    if _is_shape(study):
        sentences.append("The shapes were aligned by generalized Procrustes analysis.")
        sentences.append("Size is the root mean square distance of the points from their centre.")
    else:
        sentences.append("Size is the root mean square length of the vectors.")
    scaling = "Each case was then scaled to the mean size." if study.size == "remove" else "The cases were not scaled."
    sentences += [
        f"The logarithm of size was tested by itself. {scaling}",
        f"All p-values come from {study.permutations:,} permutations, by the method of Freedman and Lane.",
        f"Sums of squares are sequential, in the order {_joined(list(design.bases))}.",
    ]
    if len(study.scales):
        widths = f"{study.scales.min():.3g} to {study.scales.max():.3g}"
        component = "the part along the normal" if _is_surface(study) else "the vector"
        sentences += [
            f"The differences from the mean were band-pass filtered at three widths, from {widths} {_unit(study)}, "
            f"and {component} was tested at each point and width.",
            *(["The unfiltered differences were tested too."] if study.size == "keep" or not _is_shape(study) else []),
            "The p-value of the whole combines that map with Procrustes ANOVA, by the Bonferroni method "
            "with weights of 9 to 1.",
        ]
    else:
        sentences.append("Each landmark was tested by Goodall's F. The p-value of the whole is Procrustes ANOVA's.")
    return [
        *sentences,
        "The map is corrected for multiple tests by the maximum statistic, at a family-wise error rate of "
        f"{SIGNIFICANCE_LEVEL:.0%}.",
        "Effects and their 95% intervals come from the unfiltered cases. "
        "They are not corrected for the choice of the most significant point, so they tend to be too large.",
    ]


def _verdict(p: float, statement: str) -> str:
    if p <= SIGNIFICANCE_LEVEL:
        return statement[0].upper() + statement[1:]
    return f"There is no evidence that {statement}"


def _variable_sentence(variable: Variable) -> str:
    if not variable.levels:
        low, high = variable.values.min(), variable.values.max()
        return f"The variable {variable.name} is continuous, from {low:.4g} to {high:.4g}."
    counts = np.bincount(variable.values.astype(int))
    groups = [f"{level} ({count} cases)" for level, count in zip(variable.levels, counts, strict=True)]
    return f"The variable {variable.name} has the groups {_joined(groups)}. The first is the reference."


def _region_sentence(study: StudyResults, number: int, region: Region) -> str:
    low, high = region.interval
    finding = f"lies further {region.direction}" if region.direction else "differs"
    if region.is_relative:
        finding += ", but perhaps only relative to its surroundings"
    effect = f"{region.effect:+.3g}" if region.direction else f"{region.effect:.3g}"
    return (
        f"Region {number} ({_location(study, region)}) {finding} ({_format_p(region.p)}). "
        f"The effect, {region.contrast}, is {effect} {_unit(study)} (95% interval {low:.3g} to {high:.3g})."
    )


def _location(study: StudyResults, region: Region) -> str:
    """Return words such as "right-lung, posterior superior". A landmark is named by its number, from 1."""
    if not len(study.scales):
        return f"landmark {region.peak + 1}"
    sites = study.domain.sites(study.mean)
    if sites.shape[1] != 3:
        return f"around point {region.peak + 1}"
    rows = next(
        (structure.rows for structure in study.domain.structures if structure.name == region.structure), slice(None)
    )
    where = part_of_structure(sites[region.peak], sites[rows], region.structure)
    return f"{where} of {region.structure}" if len(study.domain.structures) > 1 else where


def _format_p(p: float) -> str:
    return f"p = {np.format_float_positional(p, 2, fractional=False, trim='-')}"


def _joined(words: Sequence[str]) -> str:
    return " and ".join([", ".join(words[:-1]), words[-1]] if len(words) > 1 else words)


def _is_shape(study: StudyResults) -> bool:
    return study.domain.holds_coordinates(study.mean.shape[1])


def _is_surface(study: StudyResults) -> bool:
    return _is_shape(study) and study.mean.shape[1] == 3 and study.domain.faces is not None


def _unit(study: StudyResults) -> str:
    return length_unit(study.domain, study.mean.shape[1]) or "units"


# Tables


def anova_rows(study: StudyResults) -> Rows:
    """Return a row for each term of the tests of shape and of size."""
    tests: dict[str, Mapping[str, AnovaRow]] = {"shape": study.anova, "log size": study.size_anova}
    return [
        {"test": test, "term": term, "df": row.df, "sum_of_squares": row.ss, "r2": row.r2, "f": row.f, "p": row.p}
        for test, rows in tests.items()
        for term, row in rows.items()
    ]


def region_rows(study: StudyResults) -> Rows:
    """Return a row for each significant region."""
    unit = _unit(study)
    rows = []
    for number, region in enumerate(study.regions, 1):
        row: dict[str, Any] = {"region": number, "location": _location(study, region), "p": region.p}
        row["contrast"] = region.contrast
        if _is_surface(study):
            row["direction"] = region.direction
        row[f"effect_{unit}"] = region.effect
        row[f"low_95_{unit}"], row[f"high_95_{unit}"] = region.interval
        row["only_relative"] = region.is_relative
        row[f"scale_{unit}"] = region.scale
        row["points"] = len(region.points)
        axes = "lps" if len(region.position) == 3 else "xy"
        row |= {f"position_{axis}": value for axis, value in zip(axes, region.position, strict=False)}
        rows.append(row)
    return rows


# The figure


def effect_figure(study: StudyResults, contrast: str) -> Drawing:
    """Return one coefficient of the tested term on the mean, in each anatomical view, with its significant regions."""
    effect = study.effects[contrast]
    sites = study.domain.sites(study.mean)
    views = ANATOMICAL_VIEWS if sites.shape[1] == 3 else (PLANE_VIEW,)
    sites = pad_to_3d(np.where(np.isnan(sites), np.nanmean(sites, axis=0), sites))
    largest = float(np.nanmax(np.abs(effect.values)))
    limit = float(f"{1.05 * largest:.2g}") or 1.0
    if len(study.scales):  # a few points on a sharp edge would otherwise make all other colours pale
        limit = float(f"{np.nanquantile(np.abs(effect.values), COLOUR_QUANTILE):.2g}") or limit
    colours = signed_colours(effect.values, limit)
    is_significant = study.point_p <= SIGNIFICANCE_LEVEL
    centre = (sites.min(axis=0) + sites.max(axis=0)) / 2
    width = float(np.ptp(sites, axis=0).max()) * (1.03 if _is_surface(study) else 1.25)

    # The lines at landmarks are enlarged to a tenth of the picture, as real effects would often be invisible.
    has_lines = not len(study.scales)
    magnification = float(f"{0.1 * width / limit:.1g}")
    lines = magnification * pad_to_3d(effect.vectors) if has_lines else np.zeros_like(sites)

    enlargement = 1 if len(views) > 1 else 2
    columns = min(len(views), 3)
    drawing = Drawing(3 * CELL_WIDTH, TITLE_HEIGHT + 2 * CELL_HEIGHT + LEGEND_HEIGHT)
    drawing.add_text(drawing.width / 2, 18, f"{study.design.tested}: {contrast}", size=15)
    if _is_surface(study):
        render = partial(render_surface, Mesh(sites, np.asarray(study.domain.faces)), colours, is_significant)
    else:
        render = partial(render_points, sites, lines, colours, is_significant)
    cameras = [Camera(view, centre, width, enlargement * VIEW_SIZE) for view in views]
    for index, picture in enumerate(threaded_map(render, cameras)):
        camera = cameras[index]
        middle = round(drawing.width * (index % columns + 0.5) / columns)
        top = TITLE_HEIGHT + index // columns * CELL_HEIGHT + 34
        drawing.add_picture(middle - camera.size // 2, top, picture)
        _label_view(drawing, camera, middle, top)
        if has_lines and len(sites) <= MAX_NUMBERED_LANDMARKS:
            _number_landmarks(drawing, camera, sites, middle, top)

    caption = f"Outlined: p < {SIGNIFICANCE_LEVEL}, corrected for all points"
    caption += f". Lines show the effect times {magnification:g}." if has_lines else " and scales."
    if not is_significant.any():
        caption = "No place is significant after correction."
    if largest > limit:
        caption += f" The largest effect is {largest:.3g} {_unit(study)}."
    if not study.tested.all():
        caption += " Dark grey: not tested."
    _add_legend(drawing, -limit if _is_surface(study) else 0.0, limit, _unit(study), caption)
    return drawing


def _label_view(drawing: Drawing, camera: Camera, middle: float, top: float) -> None:
    left, right, upper, lower = camera.view.letters
    half = camera.size / 2
    drawing.add_text(middle, top - 20, camera.view.name, size=13)
    drawing.add_text(middle - half - 6, top + half + 4, left, size=10)
    drawing.add_text(middle + half + 6, top + half + 4, right, size=10)
    drawing.add_text(middle, top - 3, upper, size=10)
    drawing.add_text(middle, top + camera.size + 11, lower, size=10)


def _number_landmarks(drawing: Drawing, camera: Camera, sites: Floats, middle: float, top: float) -> None:
    positions = camera.project(sites)[0] * camera.size / camera.pixels
    for number, (x, y) in enumerate(positions.tolist(), 1):
        drawing.add_text(middle - camera.size / 2 + x - 6, top + y - 4, str(number), size=9, anchor="end")


def _add_legend(drawing: Drawing, low: float, high: float, unit: str, caption: str) -> None:
    left = (drawing.width - BAR_WIDTH) // 2
    top = drawing.height - LEGEND_HEIGHT + 12
    drawing.add_picture(left, top, colour_bar(low, high, BAR_WIDTH, BAR_HEIGHT))
    ticks: Floats = np.linspace(0, 1, 3)
    for share in ticks:
        drawing.add_text(left + share * BAR_WIDTH, top + BAR_HEIGHT + 13, f"{low + share * (high - low):g}", size=11)
    is_signed = low < 0
    drawing.add_text(left - 8, top + BAR_HEIGHT - 1, f"inward ({unit})" if is_signed else "", anchor="end")
    drawing.add_text(
        left + BAR_WIDTH + 8, top + BAR_HEIGHT - 1, f"outward ({unit})" if is_signed else unit, anchor="start"
    )
    drawing.add_text(drawing.width / 2, drawing.height - 10, caption, size=11)


# The page


def study_page(study: StudyResults, svg_figures: Sequence[str]) -> str:
    """Return `report.html`, which holds its own figures and runs no script."""
    title = f"ShapeMC study of {study.design.tested}"
    parts = [
        f"<h1>{escape(title)}</h1>",
        "<h2>Result</h2>",
        *(f"<p>{escape(sentence)}</p>" for sentence in (*summary_sentences(study), *study.notes)),
        *svg_figures,
    ]
    if study.regions:
        parts += [
            "<h2>Regions</h2>",
            "<p>Each row describes the most significant point of a region. A region that is only relative may "
            "differ just from its surroundings. A strong effect often has such a ring of the opposite sign.</p>",
            _html_table([_without_position(row) for row in region_rows(study)]),
        ]
    parts += [
        "<h2>Analysis of variance</h2>",
        _html_table(anova_rows(study)),
        "<h2>Method</h2>",
        f"<p>{escape(' '.join(method_sentences(study)))}</p>",
        "<p>ShapeMC is research software, and not a medical device.</p>",
    ]
    return (
        '<!doctype html><html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        '<meta http-equiv="Content-Security-Policy" content="default-src \'none\'; img-src data:; '
        "style-src 'unsafe-inline'\">"
        f"<title>{escape(title)}</title><style>{PAGE_STYLE}</style></head><body>{''.join(parts)}</body></html>"
    )


def _without_position(row: Mapping[str, Any]) -> dict[str, Any]:
    """Return a region's row without its coordinates, which would make the table too wide for the page."""
    return {name: value for name, value in row.items() if not name.startswith("position")}


def _html_table(rows: Rows) -> str:
    header = "".join(f"<th>{escape(_column_title(name))}</th>" for name in rows[0])
    body = ["".join(f"<td>{escape(_cell_text(value))}</td>" for value in row.values()) for row in rows]
    return f'<div class="scroll"><table><tr>{header}</tr><tr>{"</tr><tr>".join(body)}</tr></table></div>'


def _column_title(name: str) -> str:
    special = {"r2": "R²", "f": "F", "p": "p", "df": "df"}
    words = name.replace("_95", " 95%").replace("_mm", " (mm)").replace("_units", "").replace("_", " ")
    return special.get(name, words.capitalize())


def _cell_text(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return "" if np.isnan(value) else f"{value:.4g}"
    return str(value)
