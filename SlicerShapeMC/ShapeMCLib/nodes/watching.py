"""Observing VTK objects without keeping the observer alive."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any


def watch(subject: Any, events: Iterable[int | str], method: Callable[[], object]) -> Callable[[], object]:
    """Call a bound method at each event, until its object is gone or the returned function is called."""
    weak = weakref.WeakMethod(method)

    def relay(*_: object) -> None:
        if alive := weak():
            alive()

    tags = [subject.AddObserver(event, relay) for event in events]
    stop = weakref.finalize(method.__self__, lambda: [subject.RemoveObserver(tag) for tag in tags])  # type: ignore[attr-defined]
    stop.atexit = False  # by then Slicer has taken the scene down
    return stop
