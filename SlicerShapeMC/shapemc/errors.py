"""The exceptions that ShapeMC raises on purpose."""


class InputError(ValueError):
    """A fault in what the user gave. The message names the input, the cause and the remedy."""


class Cancelled(Exception):
    """Raise this from a progress callback to stop the work."""
