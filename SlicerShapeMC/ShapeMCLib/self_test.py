"""What Slicer's Self Tests module runs: the whole path, child process included, on this installation."""

import numpy as np

from ShapeMCLib.cases import cases, remove_case
from ShapeMCLib.logic import ShapeMCLogic
from ShapeMCLib.nodes.surfaces import mesh_of


def build_from_samples() -> None:
    """Adds three synthetic chests and their model to the scene, and leaves the rest of it alone."""
    logic = ShapeMCLogic()
    try:
        scans = logic.sample_cases(3)
        node = logic.build(scans, structure="right-lung", points=300)
        for case in cases():
            if case.source in scans:
                remove_case(case)  # or they would join the user's next build
        mean = mesh_of(node)
        assert 0.5 < mean.volume / 1e6 < 6, "The mean lung has no plausible volume."
        assert mean.points[:, 0].mean() < 0, "The right lung is not on the right."
        logic.show(node, [2.0])
        expected = logic.shape_model(node).model.instance([2.0])
        assert np.allclose(mesh_of(node).points, expected, atol=1e-3), "The node does not follow the first mode."
    finally:
        logic.close()
