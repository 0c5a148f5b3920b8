"""What Slicer's Self Tests module runs: the whole path, worker included, on this installation."""

import time

import numpy as np

from ShapeMCLib.building import building
from ShapeMCLib.cases import add_cases, named
from ShapeMCLib.logic import ShapeMCLogic
from ShapeMCLib.nodes.scene import remove
from ShapeMCLib.nodes.surfaces import mesh_of


def build_from_samples() -> None:
    """Adds the model of three synthetic chests to the scene, and leaves the rest of it alone."""
    logic = ShapeMCLogic()
    scans = []
    try:
        scans = logic.sample_cases(3)
        job = logic.jobs.start(building(named(add_cases(scans)[0]), logic.jobs.folder, points=300))
        while not job.poll():
            time.sleep(0.02)
        node = job.result()[0].node
        mean = mesh_of(node)
        assert 0.5 < mean.volume / 1e6 < 6, "The mean lung has no plausible volume."
        assert mean.points[:, 0].mean() < 0, "The right lung is not on the right."
        logic.show(node, [2.0])
        expected = logic.shape_model(node).model.instance([2.0])
        assert np.allclose(mesh_of(node).points, expected, atol=1e-3), "The node does not follow the first mode."
    finally:
        remove(*scans)  # or they would join the user's next build
        logic.close()
