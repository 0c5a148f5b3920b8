"""A `qt` module over PySide6 that behaves as PythonQt does, and refuses what only PySide6 would accept.

Qt properties are values, not methods. There are no keyword arguments, no new attributes, and no NumPy scalars.
Signals are connected by signature. Enums are ints. An exception in a slot is kept in `slot_errors`.
"""

import enum
import inspect
import os
from types import ModuleType

import numpy as np

os.environ.setdefault("QT_QPA_PLATFORM", "offscreen")

import shiboken6
from PySide6 import QtCore, QtGui, QtWidgets

slot_errors = []


class _Enum(int):
    """An int that remembers the enum that PySide6 wants back."""

    def __new__(cls, member):
        self = super().__new__(cls, member.value)
        self.member = member
        return self

    def __or__(self, other):
        return _Enum(self.member | other.member)


def wrap(value):
    if isinstance(value, enum.Enum):
        return _Enum(value)
    if isinstance(value, list):
        return tuple(map(wrap, value))
    if isinstance(value, type) and issubclass(value, shiboken6.Shiboken.Object):
        return Class(value)
    return Proxy(value) if isinstance(value, shiboken6.Shiboken.Object) else value


def unwrap(value):
    if isinstance(value, np.generic | np.ndarray):
        raise ValueError(f"PythonQt may not convert {value!r}. Pass a plain int, float, bool or str.")
    if isinstance(value, list | tuple):
        return [unwrap(item) for item in value]
    return value.member if isinstance(value, _Enum) else value._real if isinstance(value, Proxy) else value


def _method(real):
    return lambda *arguments: wrap(real(*map(unwrap, arguments)))


class Class:
    def __init__(self, real):
        self._real = real

    def __call__(self, *arguments):
        return Proxy(self._real(*map(unwrap, arguments)))

    def __getattr__(self, name):
        found = getattr(self._real, name)
        if name in ("getOpenFileName", "getOpenFileNames", "getSaveFileName"):  # PySide6 adds the chosen filter
            return _method(lambda *arguments: found(*arguments)[0])
        return wrap(found) if isinstance(found, enum.Enum) else _method(found)


class Proxy:
    def __init__(self, real):
        object.__setattr__(self, "_real", real)

    def _property(self, name):
        meta = self._real.metaObject() if isinstance(self._real, QtCore.QObject) else None
        return meta.property(index) if meta and (index := meta.indexOfProperty(name)) >= 0 else None

    def __getattr__(self, name):
        if self._property(name) is not None:
            return wrap(self._real.property(name))
        if name.startswith("_") or isinstance(found := getattr(self._real, name), QtCore.SignalInstance):
            raise AttributeError(f"{name}: connect signals by their signatures")
        return _method(found)

    def __setattr__(self, name, value):
        found = self._property(name)
        if found is None or not found.isWritable():
            raise AttributeError(f"{self.className()} has no writable property {name}")
        if name == "visible" and value and self._real.parent() is None:
            raise ValueError("A widget with no parent would open as a window of its own.")
        if not self._real.setProperty(name, unwrap(value)):
            raise ValueError(f"{name} cannot be {value!r}")

    def className(self):
        return self._real.metaObject().className()

    def connect(self, signature, slot):
        signature = signature.replace("vtkMRMLNode*", "PyObject")
        if self._real.metaObject().indexOfSignal(QtCore.QMetaObject.normalizedSignature(signature).data().decode()) < 0:
            return False
        if not (inspect.isfunction(slot) or inspect.ismethod(slot)):
            raise TypeError(f"PythonQt would never call {slot!r}")
        parameters = inspect.signature(slot).parameters.values()
        count = None if any(one.kind is one.VAR_POSITIONAL for one in parameters) else len(parameters)

        def call(*arguments):
            try:
                slot(*map(wrap, arguments[:count]))
            except Exception as error:
                slot_errors.append(error)

        return bool(QtCore.QObject.connect(self._real, QtCore.SIGNAL(signature), call))


class _Qt(ModuleType):
    Qt = Class(QtCore.Qt)

    def __getattr__(self, name):
        for module in (QtWidgets, QtGui, QtCore):
            if name.startswith("Q") and hasattr(module, name):
                return Class(getattr(module, name))
        raise AttributeError(name)


qt = _Qt("qt")
