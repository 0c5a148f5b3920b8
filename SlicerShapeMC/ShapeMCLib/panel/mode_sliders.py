"""A slider for each of a model's leading modes."""

from collections.abc import Callable

import qt

from shapemc.arrays import Floats
from ShapeMCLib.panel import desktop
from ShapeMCLib.panel.desktop import Widget
from ShapeMCLib.panel.section import Section

_RANGE = 3.0  # standard deviations


class ModeSliders:
    """Calls `moved(mode, standard deviations)` when the user moves one. Add `widget` to a section."""

    def __init__(self, section: Section, moved: Callable[[int, float], object]) -> None:
        self.widget = qt.QWidget()
        self.sliders: list[Widget] = []
        self._labels: list[Widget] = []
        self._grid = qt.QGridLayout(self.widget)
        self._grid.setContentsMargins(0, 0, 0, 0)
        self._section, self._moved = section, moved

    def show(self, count: int, variances: Floats, coefficients: Floats) -> None:
        """Show the first `count` modes, or as many as there are."""
        count = min(count, len(variances))
        while len(self.sliders) < count:
            self._add(len(self.sliders))
        for mode, (label, slider) in enumerate(zip(self._labels, self.sliders, strict=True)):
            label.visible = slider.visible = mode < count
            if mode < count:
                label.text = f"Mode {mode + 1} ({100 * variances[mode] / variances.sum():.1f}%)"
                slider.value = float(coefficients[mode])

    def _add(self, mode: int) -> None:
        label, slider = qt.QLabel(), desktop.slider(-_RANGE, _RANGE, 0.05, " SD")
        label.toolTip = "This mode's share of the variation."
        slider.toolTip = "Standard deviations from the mean shape. Most people lie between −2 and 2."
        self._section.on(slider, "valueChanged(double)", lambda: self._moved(mode, slider.value))
        self._grid.addWidget(label, mode, 0)
        self._grid.addWidget(slider, mode, 1)
        self._labels.append(label)
        self.sliders.append(slider)
