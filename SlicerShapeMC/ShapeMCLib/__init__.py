"""ShapeMC in 3D Slicer. Nodes are in RAS and the library is in LPS: `nodes` is where one becomes the other."""
