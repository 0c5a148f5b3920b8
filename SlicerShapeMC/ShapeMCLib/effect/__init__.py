"""The Segment Editor effect, which completes a structure from a few painted slices and repairs a whole one.

    ShapeMCEffect   the class that Slicer loads at its start. It imports the rest when the effect is first chosen.
    options         the effect's widgets
    sessions        a completion or a repair, from its preview until it is applied
    segments        the edited segments: choosing them, reading their voxels, and changing them through the editor
    calls           the library calls, which run in a worker process
    scan_checks     whether the scan agrees that a segment is the model's organ
    voxels          a copy of the segments' voxels

Only the first two use Qt. The worker process imports the last three, so those must not import Slicer.

The fit runs in a worker although it is quick. While Slicer's own process computes, Qt merges the mouse movements that
arrive, and a stroke that is painted meanwhile would become a straight line.
"""
