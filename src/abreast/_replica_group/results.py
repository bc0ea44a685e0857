"""The whole batch's result is gathered here from the replies to a tracked pass."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from .._batch.arguments import ScatteredArguments
from .._batch.placements import Partial
from .._batch.tree import flatten, unflatten
from .._errors import USE_A_SUBMODULE, CannotSplit
from .._model.record import ModelRecord
from .._model.watch import Edits
from .._replica.messages import Forwarded
from .._sharding.placement import partial_weights
from .._torch.device_contents import are_same
from .graph import OutputPlacement


class Result(NamedTuple):
    """This is what the plain model's call would have returned and written."""

    output: Any
    stored: dict[str, Any]
    """The values of the slots."""
    entries: dict[int, dict[Any, Any]]
    """What was set in each mapping among the arguments."""
    edits: Edits
    differentiable: list[tuple[Tensor, OutputPlacement]]
    """The tensors that need a `grad_fn`."""
    survivors: Sequence[tuple[Tensor, Tensor]] = ()
    """Each tensor that replica 0 has left outside the model, with the whole batch's for it."""


def gather_result(
    record: ModelRecord, scattered: ScatteredArguments, replies: Sequence[Forwarded], written: dict[int, Tensor]
) -> Result:
    """Gather the sharded tensors, and take everything else from replica 0."""
    first, replicas = replies[0], len(replies)
    assert first.tracked is not None
    distinct = {id(reply): reply for reply in replies}.values()
    agree_on_device([reply.edits for reply in distinct])
    for index in {index for reply in distinct for index in reply.edits.contents}:
        if any(reply.edits.contents.get(index) != first.edits.contents.get(index) for reply in distinct):
            name = record.name_of_tensor(record.tensors[index])
            raise CannotSplit(f"the replicas have written different values to {name}", USE_A_SUBMODULE)

    leaves, differentiable, given = [], [], flatten(scattered.arguments.tree)[0] if first.returned else []
    for index, leaf in enumerate(first.leaves):
        sharding = first.tracked.shardings.get(index)
        if index in first.returned:
            leaf = given[first.returned[index]]
        elif index in written:
            leaf = written[index]
        elif sharding is not None:
            leaf = sharding.gather([reply.leaves[index] for reply in replies])
        elif isinstance(leaf, Tensor | np.ndarray):  # It may be a view of a weight, or of memory that is reused.
            leaf = leaf.clone() if isinstance(leaf, Tensor) else leaf.copy("K")
        leaves.append(leaf)
        if any(reply.differentiable[index] for reply in distinct):
            placement = OutputPlacement(sharding or Partial(partial_weights(replicas)), (index,) * replicas)
            differentiable.append((leaf, placement))
    end = len(leaves) - len(first.tracked.survivors)
    output, stored, entries = unflatten(leaves[:end], first.tree_spec, list(scattered.containers))
    survivors = list(zip(first.tracked.survivors, leaves[end:], strict=True))
    return Result(output, stored, entries, first.edits, differentiable, survivors)


def agree_on_device(edits: Sequence[Edits]) -> None:
    """If the replicas that report buffers on a GPU have written different bytes, bring those to the host."""
    if len(reported := [it.packed for it in edits if it.packed]) > 1 and not are_same(reported):
        for own in edits:
            own.bring_to_host()


def inputs_reached(scattered: ScatteredArguments, replies: Sequence[Forwarded]) -> list[Tensor]:
    """Return the call's inputs. Stored state that the graph does not lead to is detached, as its own may be freed."""
    if not replies[0].reached:
        return scattered.inputs
    given = {id(leaf) for leaf in flatten((scattered.arguments.args, scattered.arguments.kwargs))[0]}
    reached = map(any, zip(*(reply.reached for reply in replies), strict=True))
    pairs = zip(scattered.inputs, reached, strict=True)
    return [tensor if is_reached or id(tensor) in given else tensor.detach() for tensor, is_reached in pairs]
