"""What Slicer's Self Tests module runs: the whole path, worker included, on this installation."""

import time

import numpy as np

from ShapeMCLib.building import build_task
from ShapeMCLib.cases import add_cases, cases_by_name
from ShapeMCLib.logic import ShapeMCLogic
from ShapeMCLib.nodes.scene import remove_nodes
from ShapeMCLib.nodes.surfaces import node_to_mesh


def build_from_samples() -> None:
    """Adds the model of three synthetic chests to the scene, and leaves the rest of it alone."""
    logic = ShapeMCLogic()
    scans = []
    try:
        scans = logic.sample_cases(3)
        job = logic.jobs.start(build_task(cases_by_name(add_cases(scans)[0]), logic.jobs.folder, points=300))
        while not job.poll():
            time.sleep(0.02)
        node = job.result()[0].node
        mean = node_to_mesh(node)
        assert 0.5 < mean.volume / 1e6 < 6, "The mean lung has no plausible volume."
        assert mean.points[:, 0].mean() < 0, "The right lung is not on the right."
        logic.show(node, [2.0])
        expected = logic.shape_model(node).model.instance([2.0])
        assert np.allclose(node_to_mesh(node).points, expected, atol=1e-3), "The node does not follow the first mode."
    finally:
        remove_nodes(*scans)  # or they would join the user's next build
        logic.close()
