"""A piece of long work, described but not yet begun."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from ShapeMCLib.nodes.scene import Node

Result = TypeVar("Result")


@dataclass(frozen=True)
class Task(Generic[Result]):
    """A library call, and what to make of its value.

    Attributes:
        title: what the progress bar says first.
        call: a `partial` of any function that imports without Slicer. Volume, segmentation, model and markups nodes
            among its arguments, also in lists, tuples and dicts, arrive as paths of files in world coordinates. So
            does an `Extract`. If it takes `progress` or any keyword, a worker gives it `progress`.
        finish: turns the call's value into nodes, back in Slicer.
        needs: other nodes that `finish` uses. Deleting one of them, or an argument, cancels the work.

    Example:
        >>> task = Task("Segmenting", partial(shapemc.segment_lungs, ct), partial(add_segmentation, name="Lungs"))
        >>> lungs = logic.jobs.run(task)  # or, in a section: self.panel.start(task)
    """

    title: str
    call: Callable[..., Any]
    finish: Callable[[Any], Result]
    needs: Sequence[Node] = ()
