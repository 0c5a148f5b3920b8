"""A `qt` module that runs on PySide6, but behaves like Slicer's PythonQt and refuses what PythonQt refuses.

Every Qt class and object is wrapped in a proxy, which applies these rules of PythonQt:

- A Qt property is a value and not a method: `label.text`, and not `label.text()`.
- A method takes no keyword arguments and no NumPy values.
- An object takes no new attributes.
- A signal is connected by its signature: `button.connect("clicked()", slot)`.
- An enum value is an int, and a list is returned as a tuple.

Qt does not pass on an exception from a slot. The proxy keeps it in `slot_errors`, so that a test can fail on it.
"""

import enum
import inspect
import os
from types import ModuleType

import numpy as np

os.environ.setdefault("QT_QPA_PLATFORM", "offscreen")

import shiboken6
from PySide6 import QtCore, QtGui, QtWidgets

# In PySide6, these functions of QFileDialog return the chosen filter too. In PythonQt, they return only the paths.
FILE_DIALOG_FUNCTIONS = ("getOpenFileName", "getOpenFileNames", "getSaveFileName")

slot_errors = []


def wrap(value):
    """Return a value from PySide6 in the form in which PythonQt would return it."""
    if isinstance(value, enum.Enum):
        return EnumProxy(value)
    if isinstance(value, list):
        return tuple(wrap(item) for item in value)
    if isinstance(value, type) and issubclass(value, shiboken6.Shiboken.Object):
        return ClassProxy(value)
    if isinstance(value, shiboken6.Shiboken.Object):
        return ObjectProxy(value)
    return value


def unwrap(value):
    """Return a value from the extension in the form that PySide6 takes."""
    if isinstance(value, np.generic | np.ndarray):
        raise ValueError(f"PythonQt may not convert {value!r}. Pass a plain int, float, bool or str.")
    if isinstance(value, list | tuple):
        return [unwrap(item) for item in value]
    if isinstance(value, EnumProxy):
        return value.member
    if isinstance(value, ObjectProxy):
        return value._wrapped
    return value


def _wrap_function(function):
    """Return a function that takes only positional arguments, and converts them and the result."""

    def call(*arguments):
        return wrap(function(*map(unwrap, arguments)))

    return call


class EnumProxy(int):
    """An int that remembers its enum `member`, because PySide6 does not accept a plain int for an enum."""

    def __new__(cls, member):
        self = super().__new__(cls, member.value)
        self.member = member
        return self

    def __or__(self, other):
        return EnumProxy(self.member | other.member)


class ClassProxy:
    """A Qt class, with its constructor, its enum values and its static functions."""

    def __init__(self, wrapped):
        self._wrapped = wrapped

    def __call__(self, *arguments):
        return ObjectProxy(self._wrapped(*map(unwrap, arguments)))

    def __getattr__(self, name):
        attribute = getattr(self._wrapped, name)
        if name in FILE_DIALOG_FUNCTIONS:
            return _wrap_function(lambda *arguments: attribute(*arguments)[0])
        if isinstance(attribute, enum.Enum):
            return wrap(attribute)
        return _wrap_function(attribute)


class ObjectProxy:
    """A Qt object. Its `QMetaObject` says which names are properties, and which signals exist."""

    def __init__(self, wrapped):
        object.__setattr__(self, "_wrapped", wrapped)

    def __getattr__(self, name):
        if self._find_property(name) is not None:
            return wrap(self._wrapped.property(name))
        if name.startswith("_"):
            raise AttributeError(f"{name} is private, so PythonQt would not offer it.")
        attribute = getattr(self._wrapped, name)
        if isinstance(attribute, QtCore.SignalInstance):
            raise AttributeError(f"{name} is a signal. Connect it by its signature.")
        return _wrap_function(attribute)

    def __setattr__(self, name, value):
        qt_property = self._find_property(name)
        if qt_property is None or not qt_property.isWritable():
            raise AttributeError(f"{self.className()} has no writable property {name}.")
        if name == "visible" and value and self._wrapped.parent() is None:
            raise ValueError("A widget with no parent would open as a window of its own.")
        if not self._wrapped.setProperty(name, unwrap(value)):
            raise ValueError(f"The property {name} cannot take the value {value!r}.")

    def className(self):
        return self._wrapped.metaObject().className()

    def connect(self, signature, slot):
        """Connect a signal to a function or a method. Return False if there is no such signal, as PythonQt does."""
        # The stand-in for Slicer's node selector sends its nodes as Python objects.
        signature = signature.replace("vtkMRMLNode*", "PyObject")
        normalized_signature = QtCore.QMetaObject.normalizedSignature(signature).data().decode()
        if self._wrapped.metaObject().indexOfSignal(normalized_signature) < 0:
            return False
        if not (inspect.isfunction(slot) or inspect.ismethod(slot)):
            raise TypeError(f"PythonQt would never call {slot!r}. Use a function or a method.")

        # The slot gets as many of the signal's arguments as it takes.
        parameters = inspect.signature(slot).parameters.values()
        takes_any_number = any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters)
        argument_count = None if takes_any_number else len(parameters)

        def call_slot(*arguments):
            try:
                slot(*map(wrap, arguments[:argument_count]))
            except Exception as error:
                slot_errors.append(error)

        return bool(QtCore.QObject.connect(self._wrapped, QtCore.SIGNAL(signature), call_slot))

    def _find_property(self, name):
        """Return the `QMetaProperty` of this name, or None."""
        if not isinstance(self._wrapped, QtCore.QObject):
            return None
        meta_object = self._wrapped.metaObject()
        index = meta_object.indexOfProperty(name)
        return meta_object.property(index) if index >= 0 else None


class QtModule(ModuleType):
    """Slicer's `qt`, which offers the classes of all Qt modules in one namespace."""

    Qt = ClassProxy(QtCore.Qt)

    def __getattr__(self, name):
        for module in (QtWidgets, QtGui, QtCore):
            if name.startswith("Q") and hasattr(module, name):
                return ClassProxy(getattr(module, name))
        raise AttributeError(name)


qt = QtModule("qt")
