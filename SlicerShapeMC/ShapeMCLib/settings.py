"""The panel's settings, which are stored in the module's parameter node."""

import slicer

from ShapeMCLib.nodes.scene import JsonParameter, Node, NodeReference

MODULE_NAME = "ShapeMC"


class Settings:
    """What the panel remembers. It is saved with the scene, and closing the scene restores the defaults.

    All instances read and write the same node. The name of each attribute is its key in saved scenes.
    """

    # Build. These are the keywords of `shapemc.build`, in the form in which the widgets show them.
    structure = JsonParameter("Right lung")
    method = JsonParameter("local")
    rank = JsonParameter(0)  # 0 lets the method choose
    points = JsonParameter(2000)
    part_count = JsonParameter(10)
    sparsity = JsonParameter(0.3)
    seed = JsonParameter(0)
    labels = JsonParameter("")
    mirror = JsonParameter(False)
    allow_unusual = JsonParameter(False)
    allow_repeats = JsonParameter(False)
    transforms = JsonParameter(False)

    # Explore
    model = NodeReference()
    modes_shown = JsonParameter(5)

    # Evaluate
    compare_local = JsonParameter(True)
    compare_pca = JsonParameter(True)
    compare_prior = JsonParameter(True)
    compare_pimc = JsonParameter(False)
    compare_fem = JsonParameter(False)
    evaluation = NodeReference()

    # Compare. The variables are given by the names of their columns.
    covariates = NodeReference()
    study_by = JsonParameter("")
    study_adjust = JsonParameter([])
    study_paired = JsonParameter("")
    study_keeps_size = JsonParameter(False)
    study = NodeReference()

    # Landmarks
    landmark_shape = NodeReference()  # the node of the model or of the case on which points are placed
    landmarks = NodeReference()
    landmark_table = NodeReference()

    # Correct
    patient = NodeReference()
    patient_segment = JsonParameter("")  # a segment's ID
    patient_labels = JsonParameter("")
    patient_is_unusual = JsonParameter(False)  # the `allow_unusual` of the library
    review = NodeReference()

    # Edit
    edit = NodeReference()

    # Measuring motion
    measured_scans = NodeReference()  # a sequence, or the scan at inhale
    measured_lungs = JsonParameter("lungs")  # the `structure` of the library
    measured_exhale = NodeReference()
    measured_tumour = NodeReference()
    measured_tumour_segment = JsonParameter("")  # a segment's ID
    measured_points = NodeReference()
    drawn_on = JsonParameter("")  # the name of a phase; "" lets the library choose
    measurement = NodeReference()

    # Motion model
    motion_method = JsonParameter("local")
    motion_lungs = JsonParameter("lungs")
    motion_allow_unusual = JsonParameter(False)
    motion_allow_repeats = JsonParameter(False)
    inhale = NodeReference()
    exhale = NodeReference()
    moves = JsonParameter("exhale")  # the phase that a transform moves onto the other
    motion_model = NodeReference()

    # Predicting motion
    scan = NodeReference()
    scan_phase = JsonParameter("inhale")
    scan_lungs = JsonParameter("lungs")  # used only without a model
    tidal_volume = JsonParameter(0.0)  # litres; 0 means that it was not measured
    diaphragm = JsonParameter(0.0)  # mm; 0 means that it was not measured
    inhale_points = NodeReference()
    exhale_points = NodeReference()
    measurement_error = JsonParameter(1.0)  # mm
    quiet_breath = JsonParameter(False)  # whether to predict without the model if nothing was measured
    confidence_percent = JsonParameter(95)
    tumour = NodeReference()
    tumour_segment = JsonParameter("")  # a segment's ID
    followed_points = NodeReference()
    breathing = NodeReference()

    def clear_patient_inputs(self) -> None:
        """Forget all that was chosen or entered together with `patient`, because it belongs to that case."""
        self.patient_segment = ""
        self.patient_labels = ""
        self.patient_is_unusual = False

    def clear_measurement_inputs(self) -> None:
        """Forget all that was chosen together with `measured_scans`, because it belongs to that patient."""
        self.measured_lungs = "lungs"
        self.measured_exhale = None
        self.measured_tumour = None
        self.measured_points = None
        self.drawn_on = ""

    def clear_prediction_inputs(self) -> None:
        """Forget all that was chosen or entered together with `scan`, because it belongs to that patient."""
        self.scan_lungs = "lungs"
        self.tumour = None
        self.followed_points = None
        self.tidal_volume = 0.0
        self.diaphragm = 0.0
        self.inhale_points = None
        self.exhale_points = None

    @property
    def node(self) -> Node:
        """The module's parameter node. It is added to the scene if the scene has none."""
        node = slicer.mrmlScene.GetSingletonNode(MODULE_NAME, "vtkMRMLScriptedModuleNode")
        if node is None:
            node = slicer.vtkMRMLScriptedModuleNode()
            node.SetSingletonTag(MODULE_NAME)
            node.SetName(MODULE_NAME)
            node.SetModuleName(MODULE_NAME)
            node = slicer.mrmlScene.AddNode(node)
        return node
