"""The sharding rules, with a file for each kind of operation. `../registry.py` explains how one is written."""

from . import (
    along_axes,
    elementwise,
    gradients,
    indexing,
    joining,
    layers,
    losses,
    products,
    random,
    recurrent,
    reductions,
    reshapes,
    scattering,
    slicing,
    templates,
)

__all__ = [
    "along_axes",
    "elementwise",
    "gradients",
    "indexing",
    "joining",
    "layers",
    "losses",
    "products",
    "random",
    "recurrent",
    "reductions",
    "reshapes",
    "scattering",
    "slicing",
    "templates",
]
