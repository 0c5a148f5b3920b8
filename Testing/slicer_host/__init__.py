"""Runs the extension on Slicer's real core, the `slicer-core` wheel, with stand-ins for what that wheel lacks.

| Module      | Provides                                                                        |
|-------------|---------------------------------------------------------------------------------|
| application | The scene, the module logics and the event loop. It installs all the stand-ins. |
| pythonqt    | A `qt` module that behaves like Slicer's PythonQt.                              |
| widgets     | Stand-ins for three widgets of Slicer and CTK.                                  |
| scripted    | Stand-ins for the base classes of a scripted module.                            |
| launcher    | A stand-in for the `PythonSlicer` program.                                      |
| views       | 3D and slice views that follow the scene off screen.                            |
| user        | A simulated user, who presses the panel's buttons and reads its messages.       |
| editor      | Segment Editor with the effect, around Slicer's own logic for undo and masking. |
| specimens   | Nodes and models of known geometry, to use as input.                            |
"""
