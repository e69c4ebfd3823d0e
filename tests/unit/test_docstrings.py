"""The public API has docstrings, and they name every argument."""

import inspect
import re

import pytest

import batchwell
from batchwell._local.local_loader import LocalLoader

EXPORTED = {name: getattr(batchwell, name) for name in batchwell.__all__}
CALLED_BY_SYNTAX = ("__call__", "__getitem__", "__iter__", "__aiter__", "__len__")


def public_members(cls):
    """Yield the name and function of each method and property that batchwell defines for `cls`."""
    for name in dir(cls):
        if not name.startswith("_") or name in CALLED_BY_SYNTAX:
            member = inspect.getattr_static(cls, name)
            function = getattr(member, "fget", None) or getattr(member, "func", member)
            if inspect.isfunction(function) and function.__module__.startswith("batchwell"):
                yield name, function


MEMBERS = {
    f"{cls.__name__}.{name}": function
    for cls in (*filter(inspect.isclass, EXPORTED.values()), LocalLoader)
    for name, function in public_members(cls)
}
PUBLIC = EXPORTED | MEMBERS


@pytest.mark.parametrize("name", PUBLIC)
def test_the_docstring_names_every_argument(name):
    value = PUBLIC[name]
    text = value.__doc__
    assert text
    if inspect.isclass(value) and issubclass(value, batchwell.Error):
        text += batchwell.Error.__doc__  # the subclasses share its constructor
    arguments = inspect.signature(value).parameters.keys() - {"self", "unknown"}  # `**unknown` only raises an error
    assert [each for each in arguments if not re.search(rf"`{each}`|^ +\**{each}:", text, re.M)] == []
