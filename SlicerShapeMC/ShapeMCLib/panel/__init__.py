"""The module's Qt panel.

The panel keeps no state of its own. An action of the user changes the scene, and then each section's `refresh`
makes its widgets show the scene. So the panel also follows the Python console, and a scene that is opened.

Each module imports only from the rows below its own:

| Modules                                | Hold                                                             |
|----------------------------------------|------------------------------------------------------------------|
| panel                                  | `Panel`, which makes the tabs of sections and refreshes them.    |
| cases, build, explore, correct, motion | The sections. None of them imports another.                      |
| controls                               | Groups of widgets that several sections use.                     |
| section                                | `Section`, the base class of the sections.                       |
| context                                | `PanelContext`: the chosen model, the jobs and the message.      |
| status                                 | The progress bar, Cancel and the message, which stay in view.    |
| desktop                                | Single widgets, dialogs and all calls that need Slicer's window. |
"""
