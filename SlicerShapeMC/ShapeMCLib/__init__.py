"""ShapeMC in 3D Slicer. Nodes are in RAS and the library is in LPS: `nodes` is where one becomes the other.

Each file here, and in `motion`, is one feature as it stands in the scene. `logic` offers them to the console and
`panel` to the mouse. Their long work is a task, which `jobs` runs.
"""
