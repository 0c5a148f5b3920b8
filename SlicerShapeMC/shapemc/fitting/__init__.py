"""Fitting a shape model to a new case, finding and repairing the faults of a segmentation, and editing a shape.

All fits share `solver`, `initial_alignment`, `thin_plate` and `working_model`. The algorithms behind the verbs are:

- `fit`: `surface_fit` for a surface, and `points` for landmarks in correspondence or contours. `drawing_fit` is for
  painted slices, curves and clicks, and uses `drawing`, `drawing_solver` and `clicks`. `next_slice` advises on them.
- `correct`: `fault_detection` decides where the faults are, and `fault_repair` decides which voxels change.
  Detection uses `candidate_regions`, `ct_evidence` and `fault_calibration`. Repair uses `fluid_and_vessels`.
- `build`: `screening` searches the training cases for faults.
- `edit`: `editing`.
"""
