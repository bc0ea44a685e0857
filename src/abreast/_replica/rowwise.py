"""`rowwise` is the user's promise that a function or module treats each row by itself."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial, update_wrapper
from types import MethodType
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch import Tensor, nn

from .._batch.arguments import ITEMS, Arguments
from .._batch.dims import AUTO, Dims, check_dims, positional_names, stated_axes, stated_gathers
from .._batch.tree import flatten, leaf_key_paths, unflatten
from .._errors import CannotSplit, users_line
from .._sharding.calls import name_hash
from .._sharding.checkpointing import recomputed_by
from .._sharding.collectives import Communicator, communicating_through
from .._sharding.placement import Partition, Placement
from .._sharding.tensor import Sharded, current
from .._sharding.tracker import Tracker
from .._torch.compilers import stance
from .._torch.gpu_generator import in_unison
from .._torch.private import versions
from .._torch.rng import advance, call_with_own_seeds

Target = TypeVar("Target", bound=Callable[..., Any])

_PROMISE = "_abreast_rowwise"
"""The attribute that marks a module. It holds plain data, so that a saved model loads without abreast."""


def rowwise(function_or_module: Target, in_dims: Dims = 0, out_dims: Dims = 0) -> Target:
    """Promise that a function or module treats each row by itself, so that it may be given one share's plain tensors.

    That is the way to split a custom kernel, a scripted function or NumPy code, which abreast cannot see into. Nothing
    checks the promise. In a plain model, and in a call that runs whole, this changes nothing.

    Args:
        function_or_module: A function is wrapped, so use the result in its place. A module is marked and returned.
        in_dims: The axis on which the tensor arguments have their rows. A tuple or a dict by name gives one for each
            argument, with `None` for what is needed whole. So is any tensor that is not as long as the first.
        out_dims: The same for the results, which may also be the shares' `"mean"` or `"sum"`.
    """
    if not callable(function_or_module):
        raise TypeError(f"rowwise() takes a function or a module, not a {type(function_or_module).__name__}.")
    check_dims(lambda *args, **kwargs: None, in_dims, out_dims)
    if any(word in (AUTO, ITEMS) for word in flatten([in_dims, out_dims])[0]):
        raise ValueError(f"rowwise() takes neither {AUTO!r} nor {ITEMS!r}. Give an axis, or None.")
    if isinstance(function_or_module, nn.Module) and current.tracker is None:
        vars(function_or_module)[_PROMISE] = in_dims, out_dims
        return function_or_module
    return cast(Target, _Rowwise(function_or_module, in_dims, out_dims))


def keep_promises(modules: Iterable[nn.Module]) -> None:
    """Make the marked modules of a replica run on plain shares."""
    for module in modules:
        if _PROMISE in vars(module):
            vars(module)["forward"] = _Rowwise(module.forward, *vars(module)[_PROMISE])


class _Rowwise:
    """This wraps a function, which is then given plain shares when it is called from tracked code."""

    def __init__(self, function: Callable[..., Any], in_dims: Dims, out_dims: Dims) -> None:
        update_wrapper(self, function, updated=())
        self._function, self._dims = function, (in_dims, out_dims)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or (tracker := current.tracker) is None:
            return self._function(*args, **kwargs)
        tracker.has_unseen_code = True
        return OnPlainShares(tracker, self._function, *self._dims).run(args, kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else _Rowwise(MethodType(self._function, instance), *self._dims)


class OnPlainShares:
    """This is one call of a function on the local tensors, whose results become sharded tensors again."""

    def __init__(self, tracker: Tracker, function: Callable[..., Any], in_dims: Dims, out_dims: Dims) -> None:
        self._tracker = tracker
        self._function = function
        self._in_dims, self._out_dims = in_dims, out_dims

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any], may_draw: bool = True) -> Any:
        tracker = self._tracker
        leaves, tree_spec = flatten((args, kwargs, {}))
        stated = stated_axes(self._in_dims, Arguments(args, kwargs, {}, self._parameters()))
        axes = [stated.get(key_path) for key_path in leaf_key_paths(tree_spec)]
        with tracker.paused(), recomputed_by(tracker), stance("default"):
            tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
            fingerprint = hash((name_hash(self._function), *map(tracker.fingerprint_of, tensors)))
            tracker.communicator.fingerprint, tracker.work.function = fingerprint, "rowwise"
            partition = self._partition(leaves, axes)
            own = [self._own(leaf, axis, partition) for leaf, axis in zip(leaves, axes, strict=True)]
            own_args, own_kwargs, _ = unflatten(own, tree_spec)

            # An edit of anything but a sharded tensor's own part would reach only some of the places that it should.
            pairs = zip(own, leaves, strict=True)
            fixed = [
                it
                for it, leaf in pairs
                if isinstance(it, Tensor) and (type(leaf) is not Sharded or it is not leaf.local)
            ]
            before = versions(fixed)
            call = partial(self._function, *own_args, **own_kwargs)
            output = self._on_all_rows(call) if partition is None else self._on_own_rows(call, partition, may_draw)
            if versions(fixed) != before:
                tracker.refuse(
                    CannotSplit(
                        f"the rowwise function at {users_line()} edits an argument in place", "Have it work on a copy."
                    )
                )

            results = [leaf for leaf in flatten(output)[0] if isinstance(leaf, Tensor)]
            for position, result in enumerate(results):
                tracker.provenance.record(result, hash((fingerprint, position)))
            if partition is None:
                tracker.work.repeat(self._operations([*tensors, *results]))
            else:
                tracker.work.divided += self._operations([*tensors, *results])
        return output

    def _parameters(self) -> tuple[str, ...]:
        with suppress(ValueError, TypeError):  # A builtin or scripted function has no signature.
            return () if isinstance(self._in_dims, int) else positional_names(self._function)
        return ()

    def _partition(self, leaves: Sequence[Any], axes: Sequence[int | None]) -> Partition | None:
        """Return how the rows are divided, so that every replica has some, or `None` if there are too few for that."""
        ranks = range(len(self._tracker.shares))
        with_rows = [(leaf, axis) for leaf, axis in zip(leaves, axes, strict=True) if self._has_rows(leaf, axis)]
        for leaf, axis in with_rows:
            if type(leaf) is Sharded and leaf.spec.placement.axis == axis:
                partition = leaf.spec.placement.partition
                if all(map(partition.count, ranks)) and len(partition.runs) == len(ranks):
                    return Partition.of_shares(list(map(partition.count, ranks)))
        size = next((leaf.shape[axis] for leaf, axis in with_rows if leaf.shape[axis] > 1), 0)
        return self._tracker.partition_for(size) if size >= len(ranks) else None

    def _has_rows(self, leaf: Any, axis: int | None) -> bool:
        is_the_models = isinstance(self._in_dims, int) and id(leaf) in self._tracker.provenance.model.indices
        return axis is not None and not is_the_models

    def _own(self, leaf: Any, axis: int | None, partition: Partition | None) -> Any:
        if partition is None or not self._has_rows(leaf, axis) or leaf.shape[axis] != partition.size:
            return self._tracker.whole(leaf) if isinstance(leaf, Tensor) else leaf
        if isinstance(leaf, Tensor):
            return self._tracker.part(leaf, Placement(axis, partition))
        return leaf.take(partition.indices(self._tracker.rank).numpy(), axis)

    def _on_all_rows(self, call: Callable[[], Any]) -> Any:
        with communicating_through(Communicator.alone()), in_unison(self._tracker.device):
            return call()

    def _on_own_rows(self, call: Callable[[], Any], partition: Partition, may_draw: bool) -> Any:
        communicator, device = self._tracker.communicator, self._tracker.device
        output, drew = call_with_own_seeds(call, communicator.rank, device) if may_draw else (call(), (False,) * 3)

        leaves, tree_spec = flatten(output)
        stated = stated_gathers(self._out_dims, output, ())
        gathers = [stated.get(key_path) for key_path in leaf_key_paths(tree_spec)]
        sizes = [
            leaf.shape[gather] if isinstance(gather, int) else 0 for leaf, gather in zip(leaves, gathers, strict=True)
        ]
        table = communicator.all_gather_array(communicator.next_tag("rowwise"), np.array([*drew, *sizes]))
        advance([*map(any, table[:, : len(drew)].T)], device)
        columns = table[:, len(drew) :].T.tolist()
        return unflatten(
            [self._gathered(*it, partition) for it in zip(leaves, gathers, columns, strict=True)], tree_spec
        )

    def _gathered(self, own: Any, gather: int | str | None, sizes: list[int], rows: Partition) -> Any:
        if gather is None:
            return own
        tracker, tensor = self._tracker, own if isinstance(own, Tensor) else torch.from_numpy(np.array(own))
        if isinstance(gather, int):
            shape = (*own.shape[:gather], sum(sizes), *own.shape[gather + 1 :])
            like = tensor.stride() if min(sizes) > 1 else ()
            whole: Tensor = Sharded.around(tensor, shape, Placement(gather, Partition.of_shares(sizes)), like)
        else:
            term = tensor * (rows.count(tracker.rank) / rows.size) if gather == "mean" else tensor
            whole = tracker.communicator.all_reduce(gather, term)
        if isinstance(own, Tensor):
            return whole
        return tracker.whole(whole).numpy() if isinstance(own, np.ndarray) else whole.item()

    def _operations(self, tensors: Sequence[Tensor]) -> int:
        """Estimate the work, which cannot be counted: a module applies each weight to each vector of its input."""
        module = self._function.__self__ if inspect.ismethod(self._function) else self._function
        weights = sum(it.numel() for it in module.parameters()) if isinstance(module, nn.Module) else 0
        vectors = tensors[0].shape[:-1].numel() if tensors else 0
        return max((tensor.shape.numel() for tensor in tensors), default=0) + 2 * weights * vectors
