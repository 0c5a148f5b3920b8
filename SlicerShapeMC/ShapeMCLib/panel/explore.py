"""The Explore section, in which the user moves, colours, plots and exports the chosen shape model."""

import numpy as np
import qt
from numpy.typing import ArrayLike

from shapemc import InputError
from ShapeMCLib import views
from ShapeMCLib.exploring import PlayedFrame, bring_into_view, play_mode, sphere_map_task, stop_playback
from ShapeMCLib.nodes.display import PARTS, is_playing, is_visible, proxy_of, set_visible
from ShapeMCLib.nodes.scene import Node, NodeObserver
from ShapeMCLib.panel import controls, desktop
from ShapeMCLib.panel.controls import COEFFICIENT_DECIMALS, MAX_COEFFICIENT_SD
from ShapeMCLib.panel.desktop import Widget
from ShapeMCLib.panel.section import Section
from ShapeMCLib.shape_model import DISPLACEMENT, VARIABILITY, ShapeModel, format_volume

MAX_SLIDER_COUNT = 2000  # the largest rank that the Build section offers

# The texts of the combo box Colour, and the name of the point array by which each one colours the surface.
COLOURINGS = {
    "Plain": "",
    "Displacement from the mean": DISPLACEMENT,
    "Local variability": VARIABILITY,
    "Parts and sphere map": PARTS,
}


class ExploreSection(Section):
    """The choice of the shape model, its mode sliders, and the buttons that act on the shape that they give."""

    title = "Explore"

    def setup(self) -> None:
        self._widgets_needing_model: list[Widget] = []
        self._browser_observer = NodeObserver(self._show_played_frame)
        self._setup_model_choice()
        self._setup_sliders()
        self._setup_display()
        self._setup_export()

    def _setup_model_choice(self) -> None:
        save_button = self.make_button(
            "Save…",
            "Save the model to a file, which contains no case names. For Statismo and Scalismo, end its name in .h5.",
            lambda: controls.save_model(self.panel, self.panel.require_model().node),
        )
        self.model_chooser = controls.ModelChooser(self, save_button)
        self._widgets_needing_model.append(save_button)

    def _setup_sliders(self) -> None:
        self.mode_sliders = controls.ModeSliders(self, self._move_mode)
        self.add_row(self.mode_sliders.widget)

        count_box = desktop.make_spin_box(1, MAX_SLIDER_COUNT)
        self.bind("modes_shown", count_box, "The number of modes that have a slider.")
        self.volume_label = desktop.make_label()
        self.volume_label.setAlignment(qt.Qt.AlignCenter)
        self.add_row(count_box, self.volume_label, label="Sliders:")

        reset_button = self.make_button("Reset", "Show the mean shape.", lambda: self._show_instance(()))
        random_button = self.make_button("Random", "Show a random shape, drawn from all modes.", self._show_random)
        self._play_button = self.make_button(
            "Play mode", "Animate the mode whose number is beside this button, as a sequence.", self._play_or_stop
        )
        self.played_mode_box = desktop.make_spin_box(1, 1)  # `refresh` sets its maximum.
        row = [reset_button, random_button, self._play_button, self.played_mode_box]
        self.add_row(*row)
        self._widgets_needing_model += [count_box, *row]

    def _setup_display(self) -> None:
        self.colouring_box = qt.QComboBox()
        self.colouring_box.addItems(list(COLOURINGS))
        self.connect(self.colouring_box, "currentIndexChanged(int)", self._apply_colouring)
        self.add_row(self.colouring_box, label="Colour:")

        variance_button = self.make_button(
            "Variance",
            "Plot each mode's share of the variance.",
            lambda: _show_chart(self.panel.require_model().variance_chart),
        )
        scores_button = self.make_button(
            "Scores",
            "Plot the scores of the cases on the first two modes.",
            lambda: _show_chart(self.panel.require_model().score_chart),
        )
        self.add_row(variance_button, scores_button, label="Plot:")
        self._widgets_needing_model += [self.colouring_box, variance_button, scores_button]

    def _setup_export(self) -> None:
        model_button = self.make_button(
            "As model", "Copy this shape to a new model.", lambda: self._export(as_segmentation=False)
        )
        segmentation_button = self.make_button(
            "As segmentation", "Copy this shape to a new segmentation.", lambda: self._export(as_segmentation=True)
        )
        self.add_row(model_button, segmentation_button, label="Export:")
        self._widgets_needing_model += [model_button, segmentation_button]

    def refresh(self) -> None:
        shape_model = self.panel.model
        has_model = shape_model is not None
        for widget in self._widgets_needing_model:
            widget.enabled = has_model
        self.mode_sliders.widget.visible = has_model
        self.volume_label.visible = has_model
        if shape_model is None:
            self.refresh_when_modified(None)
            return

        self.refresh_when_modified(shape_model.node)
        self.model_chooser.refresh()
        model = shape_model.model
        total_name = f"the {model.shares_of}'s variance"
        self.mode_sliders.show(self.settings.modes_shown, model.shares, total_name, shape_model.coefficients)
        self.played_mode_box.maximum = model.rank
        self._play_button.text = "Stop" if is_playing(shape_model.browser) else "Play mode"
        texts_by_array = {array_name: text for text, array_name in COLOURINGS.items()}
        self.colouring_box.currentText = texts_by_array.get(shape_model.colouring, "Plain")
        self._show_volume(shape_model.litres)
        self._browser_observer.follow(shape_model.browser)

    def _show_played_frame(self) -> None:
        """Make the slider and the volume follow the playback, which Slicer's toolbar can also start and stop."""
        browser = None if self.panel.model is None else self.panel.model.browser
        proxy = proxy_of(browser)
        if browser is None or proxy is None or not is_visible(proxy):
            return
        self._play_button.text = "Stop" if is_playing(browser) else "Play mode"
        frame = PlayedFrame(browser.GetMasterSequenceNode().GetNthDataNode(max(browser.GetSelectedItemNumber(), 0)))
        if frame.mode is None:
            return
        self._show_volume(frame.litres)
        if frame.mode < len(self.mode_sliders.sliders):
            with self.panel.setting_widgets():
                self.mode_sliders.sliders[frame.mode].value = frame.coefficient

    def _show_volume(self, litres: float) -> None:
        """Show the volume of the shape. A shape that is not a closed surface has none."""
        self.volume_label.text = "" if np.isnan(litres) else f"Volume: {format_volume(litres)}"

    def _bring_model_into_view(self) -> ShapeModel:
        """Return the chosen model. If a case, a result or an animation is shown in its place, show the model again."""
        shape_model = self.panel.require_model()
        if not is_visible(shape_model.node):
            bring_into_view(shape_model)
            self.panel.refresh_soon()
        return shape_model

    def _move_mode(self, mode: int, coefficient: float) -> None:
        """Follow one slider. Only the surface and the volume are updated, so that the slider stays fast."""
        shape_model = self._bring_model_into_view()
        coefficients = shape_model.coefficients
        coefficients[mode] = coefficient
        with self.without_refresh():
            shape_model.show(coefficients)
        self._show_volume(shape_model.litres)

    def _show_instance(self, coefficients: ArrayLike) -> None:
        """Show the shape with these coefficients, in standard deviations, and move the sliders to them."""
        self._bring_model_into_view().show(coefficients)
        self.panel.refresh()

    def _show_random(self) -> None:
        """Show a random shape, with coefficients that the sliders can show exactly."""
        # The bits of the current coefficients are part of the seed. So each press gives a new shape,
        # and the same presses give the same shapes again.
        current = self.panel.require_model().coefficients
        rng = np.random.default_rng([self.settings.seed, *current.view(np.uint32).tolist()])
        coefficients = rng.standard_normal(len(current)).clip(-MAX_COEFFICIENT_SD, MAX_COEFFICIENT_SD)
        self._show_instance(coefficients.round(COEFFICIENT_DECIMALS))

    def _play_or_stop(self) -> None:
        shape_model = self.panel.require_model()
        if is_playing(shape_model.browser):
            stop_playback(shape_model)
        else:
            mode = self.played_mode_box.value - 1  # The user counts modes from 1.
            play_mode(self._bring_model_into_view(), mode)
        self.panel.refresh()

    def _apply_colouring(self) -> None:
        """Colour the model. The parts and the sphere map must be computed first, in the background."""
        shape_model = self._bring_model_into_view()
        array_name = COLOURINGS[self.colouring_box.currentText]
        set_visible(shape_model.sphere, False)
        if array_name == PARTS:
            task = sphere_map_task(shape_model, self.settings.part_count, self.settings.seed)
            self.panel.start(task, lambda sphere: views.look_at(shape_model.node, sphere))
        else:
            shape_model.colour(array_name)

    def _export(self, *, as_segmentation: bool) -> None:
        node = self.logic.instance(self.panel.require_model().node, segmentation=as_segmentation)
        self.panel.status.show_message(f"Added {node.GetName()} to the scene.")


def _show_chart(chart: Node | None) -> None:
    if chart is None:
        raise InputError("This model has no such plot. The plot was deleted, or the model's file contains no scores.")
    desktop.show_chart(chart)
