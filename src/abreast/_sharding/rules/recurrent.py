"""Rules for recurrent layers and packed sequences."""

from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..context import Context
from ..dropout import seed_masks
from ..placement import Partition, Placement
from ..registry import Labels, Operand, handler, labels
from ..tensor import Sharded


def _states(hidden: Any) -> list[Any]:
    return list(hidden) if isinstance(hidden, list | tuple) else [hidden]


@labels("lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell", for_replicated=True)
def cell(input: Operand, hidden: Any, *weights: Any) -> Labels | None:
    if any(state.shape[0] != input.shape[0] for state in _states(hidden)):
        return None
    return Labels(dict.fromkeys([input, *_states(hidden)], (0, None)), layer_input=input)


@labels("lstm gru rnn_tanh rnn_relu", for_replicated=True)
def recurrence(input: Operand, hidden: Any, weights: Any, *options: Any) -> Any:
    if isinstance(options[0], list | tuple):  # The form for a packed sequence has its batch sizes second.
        return _on_packed
    _, layers, dropout, train, _, batch_first = options
    states, axis = _states(hidden), 0 if batch_first else 1
    if any(state.shape[1] != input.shape[axis] for state in states):
        return None
    own = {input: [0 if at == axis else None for at in range(3)], **dict.fromkeys(states, (None, 0, None))}
    return Labels(own, layer_input=input, result_axes={0: [axis, 1, 1]}, draws=train and dropout > 0 and layers > 1)


class _PackedShare(NamedTuple):
    """One replica's rows of a packed sequence form a packed sequence of their own."""

    data: Tensor
    batch_sizes: Tensor
    rows: Partition
    placement: Placement
    """The placement of the whole sequence's data."""

    @classmethod
    def of(cls, context: Context, data: Tensor, batch_sizes: Tensor) -> "_PackedShare | None":
        sizes, ranks = context.whole(batch_sizes).tolist(), context.ranks
        if not sizes or sizes[0] < len(ranks) or sum(sizes) != len(data):
            return None
        owners = np.resize(ranks, sizes[0])  # The rows are sorted by length, so this evens out the work.
        if type(data) is Sharded and data.spec.placement.axis == 0:
            first_step = data.spec.placement.partition.owners()[: sizes[0]]
            owners = first_step if set(first_step.tolist()) == set(ranks) else owners
        placement = Placement(0, Partition.of_owners(np.concatenate([owners[:size] for size in sizes])))
        own_sizes = np.cumsum(owners == context.rank)[np.array(sizes) - 1]
        return cls(
            context.part(data, placement),
            torch.from_numpy(own_sizes[own_sizes > 0]),
            Partition.of_owners(owners),
            placement,
        )


def _on_packed(
    context: Context, func: Any, data: Tensor, batch_sizes: Tensor, hidden: Any, weights: Any, *options: Any
) -> Any:
    _, layers, dropout, train, _ = options
    draws = train and dropout > 0 and layers > 1
    if (draws and not context.division.own_dropout) or (share := _PackedShare.of(context, data, batch_sizes)) is None:
        return NotImplemented
    rows, states = Placement(1, share.rows), _states(hidden)
    own_states = [context.part(state, rows) for state in states]
    own_data, own_sizes = share.data, share.batch_sizes
    if is_idle := context.rank not in context.ranks:  # The kernel refuses an empty batch, so it gets a row of zeros.
        own_data, own_sizes = F.pad(own_data, (0, 0, 0, 1)), own_sizes.new_ones(1)
        own_states = [F.pad(state, (0, 0, 0, 1)) for state in own_states]
    if draws:
        seed_masks(context.rank, context.seed, data.device)
    own_hidden = own_states if isinstance(hidden, list | tuple) else own_states[0]
    output, *last = func(own_data, own_sizes, own_hidden, [*map(context.whole, weights)], *options)
    if is_idle:
        output, last = output[:0], [state[:, :0] for state in last]
    context.work.divided += 2 * len(data) * sum(weight.numel() for weight in weights if weight.ndim == 2)
    wrapped = [Sharded.around(local, state.shape, rows) for local, state in zip(last, states, strict=True)]
    return Sharded.around(output, (len(data), output.shape[1]), share.placement), *wrapped


@handler("_pack_padded_sequence")
def pack(context: Context, func: Any, input: Tensor, lengths: Tensor, batch_first: bool) -> Any:
    """Pack a sharded tensor by indexing it. Packing the numbers of its positions tells which ones to pick."""
    lengths = context.whole(lengths).cpu()  # A caller without a GPU has no way to keep them off a replica's.
    if type(input) is not Sharded:
        return NotImplemented
    positions = torch.arange(input.shape[:2].numel(), device="cpu").view(input.shape[:2])
    places, batch_sizes = func(positions, lengths, batch_first)
    return input.flatten(0, 1)[places], batch_sizes


@handler("_pad_packed_sequence")
def unpack(
    context: Context, func: Any, data: Tensor, batch_sizes: Tensor, batch_first: bool, value: float, length: int
) -> Any:
    if (share := _PackedShare.of(context, data, batch_sizes)) is None:
        return NotImplemented
    _, lengths = func(torch.empty(len(data), 0, device="cpu"), context.whole(batch_sizes), batch_first, value, length)
    steps = max(length, len(batch_sizes))
    if context.rank in context.ranks:
        local, _ = func(share.data, share.batch_sizes, False, value, steps)
    else:
        local = share.data.repeat(steps, *[1] * data.ndim)
    padded = Sharded.around(local, (len(local), share.rows.size, *local.shape[2:]), Placement(1, share.rows))
    return padded.transpose(0, 1) if batch_first else padded, lengths
