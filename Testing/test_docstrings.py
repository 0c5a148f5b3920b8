"""Every public name has an example in its docstring, and the example runs."""

import doctest
import inspect

import numpy as np
import pytest

import shapemc


def public_objects():
    """Return the public functions and classes, by their full names."""
    objects = {"shapemc": shapemc}
    objects |= {f"shapemc.{name}": getattr(shapemc, name) for name in shapemc.__all__}
    objects |= {f"shapemc.motion.{name}": getattr(shapemc.motion, name) for name in shapemc.motion.__all__}
    return objects


def examples_in(name, public):
    """Return the examples of an object and, if it is a class, those of its methods."""
    finder = doctest.DocTestFinder(recurse=inspect.isclass(public))
    found = finder.find(public, name, globs={"np": np, "shapemc": shapemc})
    return [test for test in found if test.examples]


@pytest.mark.parametrize("name", public_objects())
def test_the_example_runs(name, example_files):
    examples = examples_in(name, public_objects()[name])
    assert name in [example.name for example in examples], "The docstring has no example."
    example_files(with_motion=name.startswith("shapemc.motion"))
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    for example in examples:
        runner.run(example)
    assert runner.failures == 0


def test_dir_lists_only_public_names():
    assert dir(shapemc) == sorted(shapemc.__all__)
    assert not [name for name in dir(shapemc) if name.startswith("_")]
