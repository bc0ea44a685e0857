"""A function whose operands all lie on one replica, as single rows do, runs in that replica alone."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._errors import tolerating
from ..._torch.tensors import is_view
from ..calls import Call, map_result, refilled, tensors_in
from ..context import Context
from ..dropout import uses_dropout, with_own_masks
from ..functions import Traits
from ..placement import Placement, in_layout, no_elements
from ..tensor import Sharded, Spec, local_of
from ..work import operations
from .dry_runs import circumstances, dry_run, without_computing

_META = torch.device("meta")
_NOTHING = torch.empty(0, device=_META)
_LARGE = 1 << 14
"""With fewer elements, a dry run on real zeros is faster than one on the meta device."""


class _PredictedTensor(NamedTuple):
    """A dry run predicts this much about one tensor that a call returns."""

    spec: Spec
    requires_grad: bool
    source: int | None
    """The index of the operand whose memory the result shares, if any."""
    is_source: bool
    """Whether the result is that very operand."""
    is_view: bool
    """Whether autograd takes the result for a view, which it does not after `detach`."""

    @property
    def dtype(self) -> torch.dtype:
        return self.spec.dtype


class _Prediction(NamedTuple):
    """A prediction describes what a call returns, as far as every replica can tell without the data."""

    skeleton: Any
    results: list[_PredictedTensor]
    operations: int


class OnOneReplica:
    """A step that runs a call in the replica that owns its operands.

    The other replicas make empty tensors that report the same shapes, which a dry run tells them.
    """

    def __init__(self, traits: Traits, call: Call) -> None:
        self._traits = traits
        sharded = [tensor for tensor in call.tensors if type(tensor) is Sharded]
        # An accumulator tends to come first, and had better move on to the replica of the newest term.
        anchor = sharded[0] if traits.edits else max(reversed(sharded), key=Sharded.numel)
        assert anchor.spec.placement.owner is not None
        self._owner = anchor.spec.placement.owner
        self._remote_operands = [index for index, it in enumerate(call.tensors) if not _is_at(it, self._owner)]
        # The layout of attention's result depends on the kernel, and the meta device knows none of the fused ones.
        self._suits_meta = anchor.numel() > _LARGE and traits.name != "scaled_dot_product_attention"
        self._draws = uses_dropout(traits.name, call)
        shapes = [call.tensors[index].shape for index in self._remote_operands]
        self.likely_rows = next((shape[0] for shape in shapes if len(shape) > 1), None)
        """The length of a state that is passed from replica to replica, as in a loop over a sharded time axis."""
        self._predictions: dict[Any, _Prediction | None] = {}

    def __call__(self, context: Context, call: Call) -> Any:
        if (key := circumstances(call)) not in self._predictions:
            # Autocast leaves meta tensors alone, and they would not show which of two devices the result is on.
            is_simple = not torch.is_autocast_enabled(call.device.type) and len({it.device for it in call.tensors}) == 1
            self._predictions[key] = self._predict(call, may_use_meta=self._suits_meta and is_simple)
        prediction = self._predictions[key]
        edits_replicated = self._traits.edits and type(call.tensors[0]) is not Sharded
        if prediction is None or edits_replicated or (self._draws and not context.division.own_dropout):
            return NotImplemented

        context.has_idle_replicas = True
        parts = list(map(local_of, call.tensors))
        for index in self._remote_operands:
            parts[index] = context.whole(call.tensors[index])
        if context.rank == self._owner:
            locals_ = self._compute(context, call, parts, prediction)
        else:
            locals_ = self._empty_results(parts, prediction)
        context.work.divided += prediction.operations
        results = iter(
            call.tensors[it.source] if it.is_source and it.source is not None else Sharded.of(local, it.spec)
            for local, it in zip(locals_, prediction.results, strict=True)
        )
        return refilled(prediction.skeleton, results)

    def _compute(self, context: Context, call: Call, parts: list[Tensor], prediction: _Prediction) -> list[Tensor]:
        args, kwargs = call.arguments(parts)
        output = with_own_masks(context, call.func, *args, **kwargs) if self._draws else call.func(*args, **kwargs)
        results = tensors_in(output)
        pairs = list(zip(results, prediction.results, strict=True))
        assert all(local.shape == it.spec.shape for local, it in pairs), f"The rule for {self._traits.name} is wrong."
        return [local if it.source is not None else in_layout(local, it.spec.strides) for local, it in pairs]

    def _empty_results(self, parts: list[Tensor], prediction: _Prediction) -> list[Tensor]:
        """Return empty local tensors for the results, in a replica that does not compute them."""
        results = prediction.results
        device = results[0].spec.device
        if self._traits.edits and results[0].requires_grad:
            parts[0].add_(without_computing(parts[1:], results[:1], [()], device)[0])
        new = [it for it in results if it.source is None]
        made = iter(without_computing(parts, new, [(0,)] * len(new), device))
        return [next(made) if it.source is None else _alias(parts[it.source], it) for it in results]

    def _predict(self, call: Call, may_use_meta: bool) -> _Prediction | None:
        for on_meta in (True, False) if may_use_meta else (False,):
            with tolerating(RuntimeError, IndexError, ValueError, TypeError):
                return self._dry_run(call, on_meta)
        return None

    def _dry_run(self, call: Call, on_meta: bool) -> _Prediction | None:
        operands = [
            _like(it, _META if on_meta else it.device) if on_meta or type(it) is Sharded else it for it in call.tensors
        ]
        if self._traits.edits:
            operands[0] = _like(call.tensors[0], operands[0].device).clone()
        example = dry_run(call, operands)
        results = []
        for result in tensors_in(example):
            sources = [at for at, it in enumerate(operands) if it.untyped_storage() is result.untyped_storage()]
            if sources and (type(call.tensors[sources[0]]) is not Sharded or sources[0] in self._remote_operands):
                return None
            like = call.tensors[0].new_empty(0, dtype=result.dtype) if result.is_meta else result
            spec = Spec.of(result.shape, result.stride(), like, Placement.on(self._owner))
            source = sources[0] if sources else None
            is_source = source is not None and result is operands[source]
            results.append(_PredictedTensor(spec, result.requires_grad, source, is_source, is_view(result)))
        if not results:
            return None
        return _Prediction(
            map_result(lambda _: _NOTHING, example), results, operations(self._traits.name, call, example)
        )


def _is_at(tensor: Tensor, rank: int) -> bool:
    return type(tensor) is not Sharded or tensor.spec.placement.owner == rank


def _like(tensor: Tensor, device: torch.device) -> Tensor:
    """Return zeros with the exact strides of `tensor`, so that a view function treats both alike."""
    extent = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)) + 1
    memory = torch.empty(max(extent, 0), dtype=tensor.dtype, device=device)
    memory = memory if memory.is_meta else memory.zero_()
    return memory.as_strided(tensor.shape, tensor.stride()).requires_grad_(local_of(tensor).requires_grad)


def _alias(source: Tensor, result: _PredictedTensor) -> Tensor:
    """Return an empty view of `source`, so that an edit of it in place reaches the graph of `source`."""
    if source.dtype != result.dtype:
        return without_computing([source], [result], [(0,)], source.device)[0]
    return no_elements(source if result.is_view or result.requires_grad else source.detach())
