"""Library calls in a child process. It loads `worker`, `workspace` and `calls`, which must not import Slicer."""
