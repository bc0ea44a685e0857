"""The options are what the user has said about splitting, for the model and for each of its methods."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import nn

from ._batch.dims import AUTO, Dims, positional_names
from ._batch.row_axes import RowAxisGuesser

TIMEOUT = 600.0


class Options(NamedTuple):
    """The arguments of `parallelize` that say how calls are divided."""

    in_dims: Dims = AUTO
    out_dims: Dims = AUTO
    verify: bool = True
    methods: Sequence[str] = ()
    """The methods to split besides `forward`."""


class Method:
    """How the calls of one of the model's methods are divided."""

    def __init__(self, model: nn.Module, name: str, options: Options) -> None:
        self.parameters = positional_names(getattr(model, name))
        # What the user has said of the model's code does not go for a library's loop around it.
        self.is_tracked = options.verify or name not in ("forward", *options.methods)
        self.in_dims = options.in_dims if name == "forward" else AUTO
        self.guessers = {mode: RowAxisGuesser(self.in_dims, self.is_tracked) for mode in (False, True)}
        """For evaluation and for training. What one learns must not change the dropout masks of the other."""
        self.out_dims = options.out_dims if name == "forward" else AUTO
