"""A model from wherever the user has one."""

from os import PathLike

from shapemc.errors import InputError
from shapemc.io import model_file
from shapemc.io.files import FilePath, expand_home, file_ending, wrong_kind
from shapemc.io.statismo import STATISMO_FORMATS, read_statismo
from shapemc.models.model import Model

MODEL_NAME = "model.shapemc"  # in a build's folder


def load(source: Model | FilePath) -> Model:
    """The model in a `.shapemc` file, a build's folder, or a Statismo or Scalismo file. Nothing in it is executed.

    Example:
        >>> model = shapemc.load("out/model.shapemc")
    """
    if isinstance(source, Model):
        return source
    if not isinstance(source, str | PathLike):
        raise wrong_kind(source, "a model", "Give a Model, or the path of its file.")
    path = expand_home(source)
    if path.is_dir():
        return model_file.load(path / MODEL_NAME)
    return read_statismo(path) if file_ending(path) in STATISMO_FORMATS else model_file.load(path)


def load_shape_model(source: Model | FilePath) -> Model:
    """The model, if it describes shapes."""
    model = load(source)
    if not model.domain.holds_coordinates(model.mean.shape[1]):
        raise InputError("This model describes motion or intensities, not shapes. Give a shape model.")
    return model
