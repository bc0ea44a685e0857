"""The sharding rules live here, in a file for each kind of operation. `../registry.py` explains how to write one."""

from . import (  # noqa: F401
    along_axes,
    elementwise,
    indexing,
    joining,
    layers,
    like_another,
    losses,
    products,
    random,
    recurrent,
    reductions,
    reshapes,
    scattering,
    slicing,
)
