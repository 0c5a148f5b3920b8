"""Loading a model from wherever the user has one: a `.shapemc` file, a build's folder or a Statismo file."""

from os import PathLike

from shapemc.errors import InputError
from shapemc.io import model_file
from shapemc.io.files import FilePath, expand_home, file_ending, wrong_type_error
from shapemc.io.statismo import STATISMO_FORMATS, read_statismo
from shapemc.models.model import Model

MODEL_NAME = "model.shapemc"  # The name of the model's file in a build's folder.


def load(source: Model | FilePath) -> Model:
    """Load a shape model or a motion model. Nothing in the file is executed.

    Args:
        source: The path of a .shapemc file, of a build's folder, or of a Statismo or Scalismo file (.h5 or .h5.json).
            A `Model` is returned as it is.

    Returns:
        The model, in LPS mm.

    Example:
        >>> model = shapemc.load("out/model.shapemc")
        >>> model.mean.shape
        (300, 3)
    """
    if isinstance(source, Model):
        return source
    if not isinstance(source, str | PathLike):
        raise wrong_type_error(source, "a model", "Give a Model, or the path of its file.")
    path = expand_home(source)
    if path.is_dir():
        return model_file.load(path / MODEL_NAME)
    if file_ending(path) in STATISMO_FORMATS:
        return read_statismo(path)
    return model_file.load(path)


def load_shape_model(source: Model | FilePath) -> Model:
    """Load a model as `load` does, and refuse one that does not describe shapes."""
    model = load(source)
    if not model.domain.holds_coordinates(model.mean.shape[1]):
        raise InputError("This model describes motion or intensities, not shapes. Give a shape model.")
    return model
