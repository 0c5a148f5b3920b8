"""The Explore section: moving, colouring, plotting and exporting the chosen shape model."""

import numpy as np
import qt
from numpy.typing import ArrayLike

from shapemc.errors import InputError
from ShapeMCLib.exploring import play_mode, sphere_map_task, stop_playback
from ShapeMCLib.nodes.display import PARTS, is_playing, is_visible, set_visible
from ShapeMCLib.nodes.scene import Node
from ShapeMCLib.panel import desktop, files
from ShapeMCLib.panel.mode_sliders import ModeSliders
from ShapeMCLib.panel.section import Section, plain_label, spin_box
from ShapeMCLib.panel.views import clear_views, look_at
from ShapeMCLib.shape_model import DISPLACEMENT, SHAPE_MODEL_ROLE, VARIABILITY, ShapeModel, format_volume

_COLOURINGS = {
    "Plain": "",
    "Displacement from the mean": DISPLACEMENT,
    "Local variability": VARIABILITY,
    "Parts and sphere map": PARTS,
}


class Explore(Section):
    title = "Explore"

    def setup(self) -> None:
        self.selector = desktop.node_selector(["vtkMRMLModelNode"], SHAPE_MODEL_ROLE)
        self.on(self.selector, "nodeActivated(vtkMRMLNode*)", self._choose)  # unlike a change, only by the user
        tip = "Write the model to a file, which holds no case names. End its name in .h5 for Statismo and Scalismo."
        load = self.button("Open…", "Open a ShapeMC, Statismo or Scalismo model.", lambda: files.open_models(self))
        save = self.button("Save…", tip, lambda: files.save_model(self, self.shown.node))
        self.row(self.selector, load, save, label="Model:")
        self.modes, self.volume = ModeSliders(self, self._slide), plain_label()
        self.row(self.modes.widget)
        count = self.bind("modes_shown", spin_box(1, 2000), "How many modes get a slider.")
        self.row(count, self.volume, label="Sliders:")
        reset = self.button("Reset", "Back to the mean shape.", lambda: self._move(()))
        random = self.button("Random", "A made-up patient, drawn from all the modes.", self._randomize)
        self.play = self.button("Play mode", "Swing this mode back and forth, as a sequence.", self._play)
        self.played = spin_box(1, 1)
        self.row(reset, random, self.play, self.played)
        self.colouring = qt.QComboBox()
        self.colouring.addItems(list(_COLOURINGS))
        self.on(self.colouring, "currentIndexChanged(int)", self._colour)
        self.row(self.colouring, label="Colour:")
        plots = (
            self.button("Variance", "Each mode's share of the variation.", lambda: _plot(self.shown.variance_chart)),
            self.button("Scores", "The cases on the first two modes.", lambda: _plot(self.shown.score_chart)),
        )
        self.row(*plots, label="Plot:")
        exports = (
            self.button("As model", "Copy this shape to a model of its own.", lambda: self._export(False)),
            self.button("As segmentation", "Copy this shape to a segmentation.", lambda: self._export(True)),
        )
        self.row(*exports, label="Export:")
        reports = files.report_buttons(self, "build", lambda: self.shown.node)
        self.row(*reports)
        self._controls = (
            *reports,
            save,
            count,
            reset,
            random,
            self.play,
            self.played,
            self.colouring,
            *plots,
            *exports,
        )

    @property
    def shown(self) -> ShapeModel:
        return self.panel.shown

    def refresh(self) -> None:
        shown = self.panel.model
        for control in self._controls:
            control.enabled = shown is not None
        self.modes.widget.visible = self.volume.visible = shown is not None
        self.follow(shown and shown.node)
        if shown is None:
            return
        self.selector.setCurrentNode(shown.node)
        self.modes.show(self.settings.modes_shown, shown.model.variances, shown.coefficients)
        self.played.maximum = shown.model.rank
        self.play.text = "Stop" if is_playing(shown.browser) else "Play mode"
        self.colouring.currentText = next((t for t, by in _COLOURINGS.items() if by == shown.colouring), "Plain")
        self._show_volume(shown)

    def _show_volume(self, shown: ShapeModel) -> None:
        self.volume.text = "" if np.isnan(shown.litres) else f"Volume: {format_volume(shown.litres)}"

    def _choose(self) -> None:
        if (node := self.selector.currentNode()) is not None:
            self.panel.choose(node)

    def _in_view(self) -> ShapeModel:
        """The model, brought back if a case or a sequence had taken its place."""
        shown = self.shown
        if not is_visible(shown.node):
            clear_views()
            stop_playback(shown)
            look_at(shown.node)
            self.panel.refresh_soon()
        return shown

    def _slide(self, mode: int, value: float) -> None:
        shown = self._in_view()
        coefficients = shown.coefficients
        coefficients[mode] = value
        with self.quietly():
            shown.show(coefficients)
        self._show_volume(shown)

    def _move(self, coefficients: ArrayLike) -> None:
        self._in_view().show(coefficients)
        self.panel.refresh()

    def _randomize(self) -> None:
        """Each press draws afresh from the seed and the shape before, within the sliders' range and steps."""
        before = self.shown.coefficients
        draws = np.random.default_rng([self.settings.seed, *before.view(np.uint32).tolist()])
        self._move(draws.standard_normal(len(before)).clip(-3, 3).round(2))

    def _play(self) -> None:
        if is_playing(self.shown.browser):
            stop_playback(self.shown)
        else:
            play_mode(self._in_view(), self.played.value - 1)
        self.panel.refresh()

    def _colour(self) -> None:
        shown, by = self._in_view(), _COLOURINGS[self.colouring.currentText]
        set_visible(shown.sphere, False)
        if by == PARTS:
            task = sphere_map_task(shown, self.settings.part_count, self.settings.seed)
            self.panel.start(task, lambda sphere: look_at(shown.node, sphere))
        else:
            shown.colour(by)

    def _export(self, segmentation: bool) -> None:
        node = self.logic.instance(self.shown.node, segmentation=segmentation)
        self.panel.status.say(f"Added {node.GetName()} to the scene.")


def _plot(chart: Node | None) -> None:
    if chart is None:
        raise InputError("This model has no such plot: it was deleted, or the model's file holds no scores.")
    desktop.show_chart(chart)
