"""Conversions between Slicer's MRML nodes and the library's values.

A node is in RAS mm, and may lie under a parent transform. A value of the library is in LPS mm.
Reading a node applies its parent transforms, so the value lies where the node is shown: in world coordinates.
"""
