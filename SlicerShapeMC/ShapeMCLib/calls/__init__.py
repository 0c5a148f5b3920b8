"""The calls that tasks make where the library has none in one piece. A worker imports them, without Slicer."""
