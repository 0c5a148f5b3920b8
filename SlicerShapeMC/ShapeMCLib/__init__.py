"""ShapeMC in 3D Slicer. The `shapemc` library does the computation, and this package keeps its results in the scene.

`logic` is the interface for the Python console, `panel` holds the widgets, and `effect` is the Segment Editor effect.
They use one module for each feature:

    cases          the cases for a shape model
    building       building a shape model
    shape_model    a shape model's node, which follows the sliders
    exploring      playing a mode, and the sphere map
    evaluating     comparing methods
    covariates     the table of a study's variables
    study_inputs   the cases of a model, and whether a result is out of date
    studies        comparing groups
    landmarks      carrying landmarks to all cases
    reviewing      correcting and fitting a case
    regions        the regions of a correction
    marking        the points and curves that are drawn on a scan for a fit
    dicom          exporting a segmentation as DICOM contours
    editing        editing a surface with control points
    phase_scans    the phases of a 4D CT, as a sequence
    measured_motion  one patient's measured motion
    motion_model   the cases for a motion model, and its build
    breathing      a predicted breath
    tumours        the moving tumour, the ITV and the envelope
    motion_samples synthetic patients who breathe
    same_patient   refusing a tumour or points of another patient
    steps          single steps, for the console
    model_files    models and reports, in the scene and in files
    views          what the views show: one patient at a time
    settings       the panel's settings

A function whose name ends in `_task` returns long work as a `Task`, which `jobs` runs.
`nodes` converts between Slicer's nodes, which are in RAS, and the library's values, which are in LPS.
All state is stored in nodes, so a saved scene works again when it is opened.
"""
