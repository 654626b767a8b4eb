"""Checks the shapes and dtypes in the signatures of every module, as the tests call them."""

import inspect
import typing

import jaxtyping
from beartype import beartype

jaxtyped = jaxtyping.jaxtyped


def has_shape(annotation):
    is_array = isinstance(annotation, type) and issubclass(annotation, jaxtyping.AbstractArray)
    return is_array or any(map(has_shape, typing.get_args(annotation)))


def checked(function):
    """Other types are mypy's job, and checking them would slow the readers' inner loops."""
    hints = function.__annotations__ if inspect.isfunction(function) else {}
    if not (shaped := {name: hint for name, hint in hints.items() if has_shape(hint)}):
        return function
    function.__annotations__ = shaped
    return jaxtyped(function, typechecker=beartype)


def install():
    """Before jaxemb is imported. The hook puts `jaxtyping.jaxtyped` on every function."""
    jaxtyping.jaxtyped = lambda typechecker: checked
    jaxtyping.install_import_hook("jaxemb", "beartype.beartype")
