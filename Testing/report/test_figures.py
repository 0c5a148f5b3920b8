"""The figures that matplotlib draws."""

import numpy as np
import pytest
from matplotlib.image import imread

import shapemc
from beans import bean
from shapemc.io.meshes import read_mesh_with_data
from shapemc.report.charts import evaluation_charts
from shapemc.report.figures import chart_figure, modes_figure


@pytest.fixture(scope="module")
def scaled_shapes():
    """Shapes that differ in size alone."""
    points = bean(0, 2).points
    return np.stack([(points - points.mean(axis=0)) * size for size in (0.8, 0.9, 1.1, 1.2)])


def test_the_modes_are_drawn_to_scale(scaled_shapes):
    model = shapemc.learn(scaled_shapes, faces=bean(0, 2).faces, method="pca", align="none")
    mean_axes, *mode_axes, _ = modes_figure(model, modes=1, deviations=1.5, views=["anterior"]).axes
    heights = sorted(axes.dataLim.height for axes in mode_axes)
    assert mean_axes.dataLim.height == pytest.approx(np.ptp(model.mean[:, 2]))
    assert heights == pytest.approx(sorted(np.ptp(model.instance([sd])[:, 2]) for sd in (-1.5, 1.5)))


@pytest.mark.parametrize("dims", [1, 2, 3])
def test_fields_and_points_without_faces_are_drawn(scaled_shapes, dims, tmp_path):
    model = shapemc.learn(scaled_shapes[..., :dims], positions=None if dims == 2 else scaled_shapes[0], method="pca")
    shapemc.export(model, tmp_path / "modes.png")
    red, _, blue, _ = imread(tmp_path / "modes.png").T
    redness_above_colour_bar = (red - blue)[:, : red.shape[1] - 350]
    assert (redness_above_colour_bar > 0.4).any()


def test_an_evaluation_is_exported_as_its_curves(scaled_shapes, tmp_path):
    evaluation = shapemc.evaluate(scaled_shapes, tmp_path, methods="pca", sizes=[2, 3], draws=1)
    curve = chart_figure(evaluation_charts(evaluation)).axes[1].lines[0]
    assert list(curve.get_ydata()) == [evaluation.score("pca", size).generalization for size in (2, 3)]
    for source, name in ((tmp_path, "curves.svg"), (evaluation, "again.svg")):
        shapemc.export(source, tmp_path / name)
        assert "Training cases" in (tmp_path / name).read_text("utf-8")
    with pytest.raises(shapemc.InputError, match="as a figure"):
        shapemc.export(tmp_path, tmp_path / "mean.stl")


def test_a_surface_is_red_where_it_grows_whichever_way_its_faces_point(scaled_shapes):
    for faces in (bean(0, 2).faces, bean(0, 2).faces[:, ::-1]):
        model = shapemc.learn(scaled_shapes, faces=faces, method="pca", align="none")
        *shape_axes, _ = modes_figure(model, modes=1).axes
        smaller, larger = sorted(shape_axes[1:3], key=lambda axes: axes.dataLim.height)
        for axes, sign in ((smaller, -1), (larger, 1)):
            red, _, blue, _ = axes.collections[0].get_facecolor().T
            assert np.mean(np.sign(red - blue) == sign) > 0.9
    labels = [[text.get_text() for text in axes.texts] for axes in shape_axes[::3]]
    assert labels == [["Anterior", *"RLSI"], ["From the right", *"PASI"], ["Superior", *"LRAP"]]
    with pytest.raises(shapemc.InputError, match="anterior"):
        modes_figure(model, views=["front"])


def test_mode_meshes_hold_their_displacement(scaled_shapes, tmp_path):
    model = shapemc.learn(scaled_shapes, faces=bean(0, 2).faces, method="pca", align="none")
    shapemc.export(model, tmp_path, modes=1)
    mesh, arrays = read_mesh_with_data(tmp_path / "mode_1_plus_2sd.vtp")
    assert mesh.points - arrays["displacement"] == pytest.approx(model.mean, abs=1e-3)
    mean = mesh.with_points(model.mean)
    assert arrays["outward_displacement"] @ mean.point_areas == pytest.approx(mesh.volume - mean.volume, rel=0.35)
