"""Works out what a user has to parallelize, so that work which bypasses the model is split."""

import inspect
import sys
import traceback
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from torch import nn

MODEL = "model"
"""The expression for the model itself, with which those for its parts begin."""


class Remedy(NamedTuple):
    """What to parallelize, so that some work is split: a part of the model by its expression, and a method of that."""

    path: str
    method: str | None = None


def advice_for(remedies: Sequence[Remedy], named_methods: Sequence[str]) -> str:
    """Return the lines to add, for a model of which the user has named these methods already."""
    if not remedies:
        return "Move the code that uses it into forward, or into another method that you name in methods=."
    methods = defaultdict[str, list[str]](list)
    for path, method in remedies:
        methods[path] += [*(named_methods if path == MODEL else ()), *filter(None, [method])]
    options = {path: f", methods={(*dict.fromkeys(it),)!r}" if it else "" for path, it in methods.items()}
    lines = "; ".join(f"abreast.parallelize({path}{it})" for path, it in options.items())
    return f"Parallelize what your step calls, as in: {lines}"


def calling_method(modules: dict[str, nn.Module]) -> Remedy | None:
    """Return the innermost public method that is running, or else private one, of the outermost of these modules."""
    running = []
    for frame, _ in traceback.walk_stack(sys._getframe()):
        name = (code := frame.f_code).co_name
        if code.co_argcount and (name == "forward" or not hasattr(nn.Module, name)):
            for path in (it for it in modules if callable(getattr(type(modules[it]), name, None))):
                if frame.f_locals.get(code.co_varnames[0]) is modules[path] and (path, name) != (MODEL, "forward"):
                    running.append(Remedy(path, None if name == "forward" else name))
    return min(running, key=lambda it: (len(it.path), (it.method or "").startswith("_")), default=None)


def methods_that_use(model: nn.Module | None, attributes: set[str]) -> list[Remedy]:
    """Return the public methods of the model's own whose code names one of its attributes, and that take arguments."""
    return [
        Remedy(MODEL, name)
        for name, it in inspect.getmembers_static(type(model), inspect.isfunction)
        if not (name.startswith("_") or hasattr(nn.Module, name))
        and it.__code__.co_argcount > 1
        and attributes.intersection(it.__code__.co_names)
    ]
