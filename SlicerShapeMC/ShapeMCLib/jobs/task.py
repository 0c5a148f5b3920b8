"""The description of a piece of long work."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from ShapeMCLib.nodes.scene import Node

Result = TypeVar("Result")


@dataclass(frozen=True)
class Task(Generic[Result]):
    """A library call, and what to do with the value that it returns. Creating a task does not start it.

    Attributes:
        title: The text of the progress bar until the call reports its own progress.
        call: A `partial` of any function that can be imported without Slicer.
            Volume, segmentation, model and markups nodes among its arguments are replaced by the paths of files in
            world coordinates, also inside lists, tuples and dicts. So is an `ImageArgument`.
            If the function takes `progress` or `**keywords`, a worker passes it a progress callback.
        finish: Turns the value of the call into nodes. It runs in Slicer, and its value is the task's result.
        needs: Other nodes that `finish` uses. Deleting one of these, or an argument, cancels the job.

    Example:
        >>> task = Task("Segmenting", partial(shapemc.segment_lungs, ct), partial(add_segmentation, name="Lungs"))
        >>> lungs = logic.jobs.run(task)
    """

    title: str
    call: Callable[..., Any]
    finish: Callable[[Any], Result]
    needs: Sequence[Node] = ()
