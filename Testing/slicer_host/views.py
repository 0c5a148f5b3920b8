"""Slicer's own 3D and slice views, which need no display, and a stand-in for the layout manager."""

import atexit

import slicer
import vtkmodules.vtkRenderingFreeType
import vtkmodules.vtkRenderingOpenGL2  # noqa: F401
from vtkmodules.vtkRenderingCore import vtkRenderer, vtkRenderWindow, vtkRenderWindowInteractor

# In Slicer, a displayable manager draws one kind of node in a view.
THREE_D_MANAGERS = (
    "vtkMRMLCameraDisplayableManager",
    "vtkMRMLModelDisplayableManager",
    "vtkMRMLColorLegendDisplayableManager",
    "vtkMRMLMarkupsDisplayableManager",
)
SLICE_MANAGERS = ("vtkMRMLModelSliceDisplayableManager", "vtkMRMLSegmentationsDisplayableManager2D")


class LayoutManager:
    """One 3D view and two slice views, each `size` pixels high. Set it as the application's `views`."""

    def __init__(self, application, size=400):
        slicer.vtkMRMLSliceNode.AddDefaultSliceOrientationPresets(application.scene)
        self.three_d = ThreeDView(application, size)
        self.axial = SliceView(application, "Red", "Axial", size)
        self.coronal = SliceView(application, "Green", "Coronal", size)
        self.mrmlSliceLogics = application.logic.GetSliceLogics


class OffscreenView:
    """A render window in which Slicer's displayable managers draw the scene."""

    def __init__(self, application, view_node, manager_classes, width, height):
        self.renderer = vtkRenderer()
        self.interactor = vtkRenderWindowInteractor()
        self.window = vtkRenderWindow()
        self.window.SetOffScreenRendering(True)
        self.window.SetSize(width, height)
        self.window.AddRenderer(self.renderer)
        self.window.SetInteractor(self.interactor)

        self.managers = slicer.vtkMRMLDisplayableManagerGroup()
        self.managers.SetRenderer(self.renderer)
        for class_name in manager_classes:
            manager = getattr(slicer, class_name)()
            manager.SetMRMLApplicationLogic(application.logic)
            self.managers.AddDisplayableManager(manager)
        self.managers.SetMRMLDisplayableNode(view_node)


class ThreeDView(OffscreenView):
    """A 3D view that is `size` pixels high, and one and a half times as wide."""

    def __init__(self, application, size):
        view_node = application.scene.AddNewNodeByClass("vtkMRMLViewNode")
        view_node.SetLayoutName("1")
        super().__init__(application, view_node, THREE_D_MANAGERS, width=size * 3 // 2, height=size)


class SliceView(OffscreenView):
    """A square slice view that is `size` pixels wide."""

    def __init__(self, application, name, orientation, size):
        self.logic = slicer.vtkMRMLSliceLogic()
        self.logic.SetMRMLApplicationLogic(application.logic)
        self.logic.SetMRMLScene(application.scene)
        slice_node = self.logic.AddSliceNode(name)
        slice_node.SetOrientation(orientation)
        self.logic.ResizeSliceNode(size, size)
        application.logic.GetSliceLogics().AddItem(self.logic)
        # The slice logic keeps a raw pointer to the application logic, which VTK may delete first when Python ends.
        atexit.register(self.logic.SetMRMLApplicationLogic, None)
        super().__init__(application, slice_node, SLICE_MANAGERS, width=size, height=size)
