"""A tracker runs torch functions on one replica's sharded tensors. All replicas' trackers make the same calls.

For each call it finds a plan, which depends only on the function, the operands' specs and the other arguments, and so
is made once (`planning.py`).
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from .._system.caches import BoundedCache
from .._torch.private import without_function_modes
from . import planning, rules  # noqa: F401  Importing the rules registers them.
from .calls import Call, describe
from .collectives import Communicator
from .dropout import reseed
from .functions import traits_of
from .placement import Partition, Placement, partial_weights
from .steps.gathered import on_gathered
from .tensor import Sharded, Spec, current, local_of
from .work import WorkCounter

CACHE_BYTES = 32 << 20

plans = BoundedCache[Any, planning.Step | None](CACHE_BYTES)


def bytes_of_plan(key: Sequence[Any], step: Any = None) -> int:
    """Estimate the memory that a plan takes with its key. Lists, scattered rows and many results make it large."""
    results = getattr(getattr(step, "shortcut", None), "spec", None)
    parts = [*key, *(results if type(results) is tuple else [results])]
    specs = {it for part in parts for it in (part if type(part) is tuple else [part]) if type(it) is Spec}
    return 2048 + 64 * len(parts) + sum(128 * len(it.placement.partition.runs) for it in specs)


class Division(NamedTuple):
    """How the batch of one call of the model is divided."""

    shares: tuple[int, ...]
    """The number of rows for each rank."""
    first_rank: int = 0
    """The first rank that is given rows. On a cluster it is 1, since the caller only follows the shapes."""
    own_dropout: bool = True
    """Whether each replica draws dropout masks for its own rows. If not, dropout needs the whole batch."""
    partitions: tuple[Partition, ...] = ()
    """Those of the arguments' sharded axes, such as the nodes of a batch of graphs."""
    is_rowwise: bool = False
    """Whether the model's own method is called on plain shares, as it is with `verify=False`."""

    @property
    def digest(self) -> int:
        """A hash of all that a plan may depend on."""
        return hash((self.shares, self.first_rank, self.own_dropout))


class Tracker:
    """One replica's means of running torch functions on sharded tensors."""

    def __init__(self, communicator: Communicator) -> None:
        self.communicator = communicator
        self.rank = communicator.rank
        self.work = WorkCounter()
        self.seed = 0
        """The seed from which the running call's dropout masks are derived."""
        self.estimates: tuple[Tensor | None, Tensor | None] = None, None
        """In the caller, the running mean and variance that the next BatchNorm is to update."""
        self.has_idle_replicas = False
        """Whether some replica has had no part in a call. Its graph then only resembles the others'."""
        self._generator = np.random.Generator(np.random.SFC64(0))
        self._opened: list[Callable[..., Any]] = []
        self._outer: list[Tracker | None] = []
        self.divide(Division((1,)))

    def divide(self, division: Division) -> None:
        """Run the following calls under this division of the batch."""
        self.division, self.shares, self.context = division, division.shares, division.digest
        self.ranks = range(division.first_rank, len(self.shares))
        """The ranks that are given rows."""
        self.rows = Partition.of_shares(self.shares)

    def mask_generator(self) -> np.random.Generator:
        """Return the generator for this replica's dropout mask in the running call."""
        return reseed(self._generator, self.seed, self.rank)

    @property
    def partial_weight(self) -> float:
        """The fraction of a replicated tensor's total gradient from which this replica's backward pass starts."""
        return partial_weights(len(self.ranks))[self.rank - self.ranks.start] if self.rank in self.ranks else 0.0

    def __enter__(self) -> None:
        """Run the calls that rules make in this thread."""
        self._outer.append(current.tracker)
        current.tracker = self

    def __exit__(self, *_: object) -> None:
        current.tracker = self._outer.pop()

    def plan(self, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, Call]:
        """Return the step that runs a call on shares, or `None` if no rule allows that, and the call."""
        key: list[Any] = [func, self.context, self.rank, *kwargs]
        call = Call(func, args, kwargs, [])
        describe([*args, *kwargs.values()], key, call.tensors)
        try:
            return plans[tuple(key)], call
        except KeyError:
            pass
        step = planning.step_for(self, traits_of(func), call)
        return plans.put(tuple(key), step, bytes_of_plan(key, step)), call

    def run(self, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Run a call that a rule makes on the way to its result: on shares if possible, and else on gathered inputs."""
        traits = traits_of(func)
        if traits.asks == "local":
            return func(*map(local_of, args), **kwargs)
        if traits.asks == "whole":
            with without_function_modes():
                return func(*args, **kwargs)
        if traits.body is not None and func not in self._opened:
            self._opened.append(func)  # If the body leads back to `func`, that inner call has no rule.
            try:
                return traits.body(*args, **kwargs)
            finally:
                self._opened.pop()
        step, call = self.plan(func, args, kwargs)
        result = NotImplemented if step is None else step(self, call)
        return on_gathered(self, traits, call) if result is NotImplemented else result

    def whole(self, tensor: Tensor) -> Tensor:
        """Return the whole tensor, with an all-gather if it is sharded."""
        return self.communicator.all_gather(tensor.local, tensor.spec) if type(tensor) is Sharded else tensor

    def part(self, tensor: Tensor, placement: Placement) -> Tensor:
        """Return what this replica holds of a tensor under `placement`, whatever placement the tensor has now."""
        if type(tensor) is Sharded and tensor.spec.placement == placement:
            return tensor.local
        return placement.part(self.whole(tensor), self.rank)

    def partition_for(self, size: int) -> Partition:
        """Return a partition of an axis of this size that is likely to agree with that of the arguments."""
        factor, rest = divmod(size, self.rows.size)
        if not rest:
            return self.rows.stretched(factor)
        count = len(self.ranks)
        return Partition.of_runs(
            (it, size * (at + 1) // count - size * at // count) for at, it in enumerate(self.ranks)
        )
