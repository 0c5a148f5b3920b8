"""Slicer's own 3D and slice rendering, off screen, and the layout manager's calls that reach it."""

import atexit

import numpy as np
import slicer
import vtkmodules.vtkRenderingFreeType
import vtkmodules.vtkRenderingOpenGL2  # noqa: F401
from vtkmodules.util.numpy_support import vtk_to_numpy
from vtkmodules.vtkRenderingCore import (
    vtkActor2D,
    vtkImageMapper,
    vtkRenderer,
    vtkRenderWindow,
    vtkRenderWindowInteractor,
    vtkWindowToImageFilter,
)


class View:
    def __init__(self, application, node, managers, size):
        self.renderer, self.window, self.interactor = vtkRenderer(), vtkRenderWindow(), vtkRenderWindowInteractor()
        self.window.SetOffScreenRendering(True)
        self.window.SetSize(*size)
        self.window.SetMultiSamples(0)
        self.window.AddRenderer(self.renderer)
        self.window.SetInteractor(self.interactor)
        self.group = slicer.vtkMRMLDisplayableManagerGroup()
        self.group.SetRenderer(self.renderer)
        for name in managers:
            manager = getattr(slicer, f"vtkMRML{name}")()
            manager.SetMRMLApplicationLogic(application.logic)
            self.group.AddDisplayableManager(manager)
        self.group.SetMRMLDisplayableNode(node)

    def picture(self):
        """(rows, columns, 3) bytes."""
        self.window.Render()
        grab = vtkWindowToImageFilter()
        grab.SetInput(self.window)
        grab.ReadFrontBufferOff()
        grab.Update()
        pixels = vtk_to_numpy(grab.GetOutput().GetPointData().GetScalars())
        return np.array(pixels.reshape(*self.window.GetSize()[::-1], 3)[::-1])


class ThreeDView(View):
    def __init__(self, application, size):
        node = application.scene.AddNewNodeByClass("vtkMRMLViewNode")
        node.SetLayoutName("1")
        managers = [f"{kind}DisplayableManager" for kind in ("Camera", "Model", "ColorLegend", "Markups")]
        super().__init__(application, node, managers, (size * 3 // 2, size))
        self.renderer.SetBackground(0.3, 0.32, 0.42)

    def reset(self):
        self.window.Render()
        camera = self.renderer.GetActiveCamera()
        camera.SetFocalPoint(0, 0, 0)
        camera.SetPosition(0, 500, 0)  # from the front, as the desktop starts
        camera.SetViewUp(0, 0, 1)
        self.renderer.ResetCamera()


class SliceView(View):
    def __init__(self, application, name, orientation, size):
        self.logic = slicer.vtkMRMLSliceLogic()
        self.logic.SetMRMLApplicationLogic(application.logic)
        self.logic.SetMRMLScene(application.scene)
        node = self.logic.AddSliceNode(name)
        node.SetOrientation(orientation)
        self.logic.ResizeSliceNode(size, size)
        application.logic.GetSliceLogics().AddItem(self.logic)
        # It keeps a bare pointer to the application's logic, which VTK may delete first when Python ends.
        atexit.register(self.logic.SetMRMLApplicationLogic, None)
        managers = ["ModelSliceDisplayableManager", "SegmentationsDisplayableManager2D"]
        self.mapper, actor = vtkImageMapper(), vtkActor2D()
        self.mapper.SetColorWindow(255)
        self.mapper.SetColorLevel(127.5)
        actor.SetMapper(self.mapper)
        actor.GetProperty().SetDisplayLocationToBackground()
        super().__init__(application, node, managers, (size, size))
        self.renderer.AddViewProp(actor)

    def picture(self):
        self.mapper.SetInputConnection(self.logic.GetImageDataConnection())
        return super().picture()


class Views:
    """Set this as the application's `views`."""

    def __init__(self, application, size=400):
        slicer.vtkMRMLSliceNode.AddDefaultSliceOrientationPresets(application.scene)
        self.three_d = ThreeDView(application, size)
        self.slices = [SliceView(application, *kind, size) for kind in (("Red", "Axial"), ("Green", "Coronal"))]
        self.mrmlSliceLogics = application.logic.GetSliceLogics
