"""With `verify=False`, the result is gathered as `out_dims` states, and otherwise as the shapes suggest."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from .._batch.arguments import ITEMS, Batch, is_plain_list
from .._batch.dims import Dims, stated_gathers
from .._batch.gathering import Gather, GatheredTensor, Misfit, Parts, guess_gather
from .._batch.library_batches import refuse_untracked
from .._batch.tree import (
    NOWHERE,
    Key,
    KeyPath,
    TreeSpec,
    already_met,
    flatten,
    follow,
    is_branch,
    leaf_key_paths,
    members_of,
    unflatten,
)
from .._errors import CannotSplit
from .._model.record import ModelRecord
from .._model.watch import Edits
from .._replica.messages import Forwarded, result_names
from .._torch.storage import contents_of
from .graph import OutputPlacement
from .results import Result, agree_on_device

OUTPUT, STORED = Key(0), Key(1)
"""These keys lead from a replica's result to its output, and to the values of its slots."""

_SAME_OUTPUTS = "Return per-row tensors of one shape, or leave out verify=False."


class UntrackedReplies:
    """These are the replicas' replies to one forward pass on plain shares. They are valid until the next pass."""

    def __init__(self, record: ModelRecord, batch: Batch, shares: Sequence[int], replies: Sequence[Forwarded]) -> None:
        self._record = record
        self._batch = batch
        self._shares = shares
        self._replies = replies
        self._results = [unflatten(reply.leaves, reply.tree_spec, batch.containers) for reply in replies]
        self._containers = set(map(id, batch.containers))
        self._packed = [leaf for leaf in batch.leaves if isinstance(leaf, PackedSequence)]

    def gather(self, out_dims: Dims) -> Result:
        """Return the whole batch's result."""
        stated = stated_gathers(out_dims, self._results[0][0], (OUTPUT,))
        tree_spec, columns = self._columns(list(self._lists(self._results, (), (), stated)))
        axis = next((axis for axis in self._batch.axes if isinstance(axis, int)), 0)
        leaves, tensors = [], []
        for index, (key_path, values) in enumerate(zip(leaf_key_paths(tree_spec), columns, strict=True)):
            parts = self._parts(values, key_path)
            is_stated = key_path in stated and not isinstance(values[0], PackedSequence)
            try:
                leaf, new_tensors = (_stated_gather(stated[key_path]) if is_stated else guess_gather(parts, axis))(
                    parts
                )
            except Misfit:
                cause = f"the replicas' parts of {result_names(tree_spec)[index]} do not fit together"
                raise CannotSplit(cause, _SAME_OUTPUTS) from None
            leaves.append(leaf)
            tensors += new_tensors
        agree_on_device([reply.edits for reply in self._replies])
        first = self._replies[0].edits
        edits = Edits(contents=self._buffers(), generators=first.generators, packed=first.packed)
        output, stored, entries = unflatten(leaves, tree_spec, self._batch.containers)
        return Result(output, stored, entries, edits, self._differentiable(tensors))

    def _lists(
        self, values: Sequence[Any], key_path: KeyPath, ends: Sequence[Any], stated: Mapping[KeyPath, Any]
    ) -> Iterator[KeyPath]:
        """Yield where the results have packed sequences, or lists with one item for each row."""
        first = values[0]
        is_met = id(first) in self._containers or any(first is end for end in ends)
        if is_met or any(type(value) is not type(first) for value in values):
            return
        if len(values) > 1:
            refuse_untracked(first)
        is_list = is_plain_list(first) and bool(key_path)
        if isinstance(first, PackedSequence) or (
            is_list and stated.get(key_path, self._is_per_row(values)) in (ITEMS, True)
        ):
            yield key_path
        elif is_branch(first):
            members = list(map(members_of, values))
            for step in members[0]:
                yield from self._lists([own.get(step) for own in members], (*key_path, step), (*ends, first), stated)

    def _is_per_row(self, lists: Sequence[Any]) -> bool:
        lengths, shares = tuple(map(len, lists)), self._shares
        holds_batches = any(getattr(item, "shape", ())[:1] == shares[:1] for item in lists[0])
        return len(set(lengths)) > 1 or (lengths == shares and type(lists[0]) is list and not holds_batches)

    def _columns(self, lists: Sequence[KeyPath]) -> tuple[TreeSpec, list[Sequence[Any]]]:
        """Return the results' tree_spec with `lists` as leaves, and every replica's value for each leaf."""
        flat = [(reply.leaves, reply.tree_spec) for reply in self._replies]
        if lists:
            flat = [self._flatten(result, lists) for result in self._results]
        if any(tree_spec != flat[0][1] for _, tree_spec in flat):
            raise CannotSplit("the structure of the output depends on the rows", _SAME_OUTPUTS)
        return flat[0][1], list(zip(*(leaves for leaves, _ in flat), strict=True))

    def _flatten(self, result: Any, lists: Sequence[KeyPath]) -> tuple[list[Any], TreeSpec]:
        closed = {id(follow(result, key_path)) for key_path in lists}
        return flatten(result, lambda it: id(it) not in closed and is_branch(it), already_met(self._batch.containers))

    def _parts(self, values: Sequence[Any], key_path: KeyPath) -> Parts:
        is_slot = key_path[0] == STORED
        before = follow(self._batch.arguments.state, key_path[1:]) if is_slot else NOWHERE
        before = None if before is NOWHERE else before.detach() if isinstance(before, Tensor) else before
        return Parts(values, self._shares, before, self._packed, any(any(reply.drew) for reply in self._replies))

    def _buffers(self) -> dict[int, bytes]:
        """Return the new contents of the written buffers. Values that differ are averaged, and counts are added."""
        contents = {}
        for index in {index for reply in self._replies for index in reply.edits.contents}:
            written = [reply.edits.contents.get(index) for reply in self._replies]
            if written[0] is not None and written.count(written[0]) == len(written):
                contents[index] = written[0]
                continue
            own = self._record.tensors[index]
            before = torch.frombuffer(bytearray(self._record.saved_contents(index)), dtype=own.dtype)
            values = [torch.frombuffer(bytearray(new), dtype=own.dtype) if new else before for new in written]
            try:
                whole, _ = Gather("mean" if own.is_floating_point() else "increment")(
                    Parts(values, self._shares, before)
                )
            except Misfit:
                name = self._record.name_of_tensor(own)
                raise CannotSplit(
                    f"forward() writes a value to {name} that depends on the rows", "Leave out verify=False."
                ) from None
            contents[index] = contents_of(whole.untyped_storage())[: whole.nbytes]
        return contents

    def _differentiable(self, tensors: Sequence[GatheredTensor]) -> list[tuple[Tensor, OutputPlacement]]:
        """Return the gathered tensors through which gradients flow."""
        positions = [
            {id(leaf): at for at, leaf in enumerate(reply.leaves) if reply.differentiable[at]}
            for reply in self._replies
        ]
        outputs = []
        for whole, placement, parts in tensors:
            found = tuple([own.get(id(part)) for own, part in zip(positions, parts, strict=True)])
            if found.count(None) < len(found):
                outputs.append((whole, OutputPlacement(placement, found)))
        return outputs


def _stated_gather(dims: Any) -> Gather:
    if isinstance(dims, int):
        return Gather("concatenate", dims)
    return Gather("same" if dims is None else dims)
