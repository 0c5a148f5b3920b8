"""Runs the extension on Slicer's real core (`slicer-core`), with stand-ins only for what that wheel lacks."""
