"""The geometry that the report draws, and the coordinates in its SVG charts."""

import re

import numpy as np
import pytest

import shapemc
from shapemc.models.domain import Domain
from shapemc.report.charts import Chart, Series
from shapemc.report.display_geometry import display_geometry, structure_litres
from shapemc.report.svg import chart_html


def model_of(mean, **domain):
    """Return a model with this mean and one mode."""
    return shapemc.Model(mean, np.eye(mean.size, 1), np.ones(1), domain=Domain(**domain))


def test_contours_are_joined_within_their_parts_and_closed_if_their_ends_meet():
    angles = np.arange(8) * np.pi / 4
    circle = np.c_[np.cos(angles), np.sin(angles)]
    straight_line = np.c_[np.arange(5.0), np.full(5, -1.5)]
    points = np.r_[circle, straight_line]
    lines = display_geometry(model_of(points, parts=np.repeat([0, 1], [8, 5])), 1).lines
    assert lines.tolist() == [[i, (i + 1) % 8] for i in range(8)] + [[i, i + 1] for i in range(8, 12)]


def test_a_jump_between_two_outlines_is_not_joined():
    points = np.c_[[0.0, 1, 2, 5, 6, 7], np.zeros(6)]
    assert display_geometry(model_of(points), 1).lines.tolist() == [[0, 1], [1, 2], [3, 4], [4, 5]]


def test_scattered_points_are_not_joined():
    assert len(display_geometry(model_of(np.random.default_rng(0).random((100, 2))), 1).lines) == 0


def test_only_a_closed_surface_has_a_volume():
    corners = 100 * np.eye(4, 3)
    faces = np.array([[0, 1, 2], [3, 1, 0], [3, 2, 1], [3, 0, 2]])
    assert structure_litres(model_of(corners, faces=faces)) == pytest.approx([1 / 6])
    assert structure_litres(model_of(corners, faces=faces[:3])) == []


def test_a_marker_is_drawn_at_the_ticks_of_its_values():
    series = Series("s", "red", x=[5, 10, 20], y=[3.0, 2.0, -0.7])
    svg = chart_html(Chart(title="", caption="", x_label="x", y_label="y", series=[series]))
    x, y = re.findall(r'<circle cx="(.*?)" cy="(.*?)"', svg)[1]
    assert f'<text x="{x}" y="270">10<' in svg
    assert f'y="{float(y) + 4:.1f}">2<' in svg
