"""A private name that this version of torch lacks fails where it is used, and not when abreast is imported."""

import pkgutil
from typing import Any, NoReturn

import torch


class Missing:
    """A stand-in for such a name, which raises an error when it is used."""

    def __init__(self, path: str) -> None:
        self._path = path

    def __call__(self, *_: object, **__: object) -> NoReturn:
        raise RuntimeError(
            f"This needs {self._path}, which torch {torch.__version__} lacks. Upgrade abreast, or install a version "
            "of torch that it is tested with."
        )

    def __getattr__(self, name: str) -> Any:
        return self() if not name.startswith("__") else object.__getattribute__(self, name)


def look_up(path: str) -> Any:
    """Return what a dotted name stands for, or else a `Missing`."""
    try:
        return pkgutil.resolve_name(path)
    except (AttributeError, ImportError):
        return Missing(path)
