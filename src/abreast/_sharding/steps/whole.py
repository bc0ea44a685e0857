"""The fallback runs a function on whole tensors in every replica, which is right for any function."""

from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..._torch.gpu_generator import in_unison
from ..._torch.private import versions
from ..calls import Call, names_in, tensors_in
from ..dropout import RECURRENT_LAYERS, uses_dropout
from ..functions import Traits, edited_by
from ..provenance import content_hash, edits_gathered_view
from ..tensor import Sharded, escape
from ..work import operations

if TYPE_CHECKING:
    from ..tracker import Tracker

_IN_PLACE_VIEWS = names_in("resize_ resize_as_ set_ as_strided_")
_RAW_MEMORY = names_in(
    """
    data_ptr const_data_ptr untyped_storage storage _typed_storage storage_offset _cdata _base __dlpack__
    __cuda_array_interface__ is_set_to
    """
)


class Whole:
    """This step gathers the sharded operands, calls the function, and writes edits of the copies back to the shares."""

    def __init__(self, traits: Traits) -> None:
        self._traits = traits
        self._operations: int | None = None

    def __call__(self, tracker: "Tracker", call: Call) -> Any:
        sharded = {id(tensor): tensor for tensor in call.tensors if type(tensor) is Sharded}
        return self._on_copies(tracker, call, sharded) if sharded else self._run(tracker, call)

    def _run(self, tracker: "Tracker", call: Call) -> Any:
        if self._traits.name in RECURRENT_LAYERS and uses_dropout(self._traits.name, call):
            with in_unison(call.tensors[0].device):
                result = call.func(*call.args, **call.kwargs)
        else:
            result = call.func(*call.args, **call.kwargs)
        if self._operations is None:
            self._operations = operations(self._traits.name, call, result)
        tracker.work.repeat(self._operations, call.tensors, result)
        return result

    def _on_copies(self, tracker: "Tracker", call: Call, sharded: dict[int, Sharded]) -> Any:
        name = self._traits.name
        if name in _RAW_MEMORY or name.endswith("="):
            escape(f"{name.rstrip('=')}, which is about the tensor's memory")
        edited = {id(tensor) for tensor in edited_by(self._traits, call)}
        if name in _IN_PLACE_VIEWS and (name == "set_" or edited & sharded.keys()):
            escape(f"{name}, which changes a tensor's shape or memory in place")

        copies = {key: tracker.whole(tensor) for key, tensor in sharded.items()}
        before = versions([*copies.values()])
        tensors = [copies.get(id(tensor), tensor) for tensor in call.tensors]
        result = self._run(tracker, Call(call.func, *call.arguments(tensors), tensors))

        after = versions([*copies.values()])
        for (key, copy), old, new in zip(copies.items(), before, after, strict=True):
            if key in edited or old != new:
                _write_back(tracker, sharded[key], copy, key in edited)
        originals = {id(copies[key]): tensor for key, tensor in sharded.items()}
        if id(result) in originals:
            return originals[id(result)]
        if isinstance(result, tuple) and any(id(item) in originals for item in result):
            return type(result)([originals.get(id(item), item) for item in result])
        _note_views(tracker, result, [(copies[key], tensor) for key, tensor in sharded.items()], name)
        return result


def _write_back(tracker: "Tracker", tensor: Sharded, copy: Tensor, is_announced: bool) -> None:
    if not is_announced:
        tracker.provenance.before_edit(tensor)
    if copy.shape != tensor.shape:
        escape("an out= argument that has to be resized")
    if any(size > 1 and not stride for size, stride in zip(tensor.shape, tensor.spec.strides, strict=True)):
        raise edits_gathered_view()  # Its elements share memory, which those of the copy did not.
    part = tensor.spec.placement.part(copy, tracker.rank)
    tensor.local.copy_(part if part.numel() else part.reshape(tensor.local.shape))


def _note_views(tracker: "Tracker", result: Any, pairs: list[tuple[Tensor, Sharded]], name: str) -> None:
    """Record each gathered copy that a result aliases, so that a later edit of it or of its original is noticed."""
    is_array = name == "numpy"
    storages = {view.untyped_storage() for view in tensors_in(result) if view.layout == torch.strided}
    for copy, original in pairs:
        if is_array or copy.untyped_storage() in storages:
            tracker.provenance.note_copy(copy, original)
        if is_array:  # What NumPy does to it is out of the tracker's sight.
            tracker.checks.append(partial(_require_unedited, copy, content_hash(copy), edits_gathered_view()))


def _require_unedited(copy: Tensor, before: int, obstacle: Exception) -> None:
    if content_hash(copy) != before:
        raise obstacle
