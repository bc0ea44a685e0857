"""The sharding rules live here, in a file for each kind of operation. `../registry.py` explains how to write one."""

from . import (
    along_axes,
    elementwise,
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
