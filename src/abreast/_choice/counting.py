"""This module lists the kernels of a trial, and keeps it away from every tensor that is not its own."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage, nn
from torch.overrides import TorchFunctionMode

from .._sharding.calls import Call, describe, names_in, tensors_in
from .._sharding.work import is_product, operations
from . import costs
from .costs import Kernel

MOST_CALLS = 2000
"""A trial ends after so many torch calls, so that it is short even if the call is a long `generate`."""

_ATTENTION_CALLS = 25
"""A replica follows `multi_head_attention_forward` from within, where it makes about so many calls."""
_RECURRENT = names_in("lstm gru rnn_tanh rnn_relu")
_READS = names_in("item tolist numpy __array__ __bool__ __int__ __float__ __index__ nonzero unique masked_select")


class Enough(BaseException):
    """This ends a trial. It is no `Exception`, so that the model's code does not catch it."""


class KernelCounter(TorchFunctionMode):
    """This mode records each torch call as the cost model sees it."""

    def __init__(self, weights: Iterable[Tensor], arguments: Iterable[Tensor]) -> None:
        super().__init__()
        self.calls: list[tuple[Kernel, int]] = []
        """Each call's kernel, and the number of times that replicas would meet in it."""
        self._has_rows = WeakKeyDictionary[UntypedStorage, bool]()
        self._stand_ins: dict[int, tuple[Tensor, Tensor]] = {}
        self._admit(weights, False)
        self._admit(arguments, True)

    def _admit(self, tensors: Iterable[Tensor], has_rows: bool) -> None:
        self._has_rows.update((storage, has_rows) for it in tensors if (storage := _storage_of(it)) is not None)

    def _own(self, tensor: Tensor) -> Tensor:
        """Return a copy in the place of a tensor from outside, such as a global, which the call might write to."""
        if (storage := _storage_of(tensor)) is None or storage in self._has_rows:
            return tensor
        if id(tensor) not in self._stand_ins:
            self._stand_ins[id(tensor)] = tensor, tensor.detach().clone().requires_grad_(tensor.requires_grad)
            self._admit(self._stand_ins[id(tensor)][1:], False)
        return self._stand_ins[id(tensor)][1]

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name == "__get__" or any(map(nn.parameter.is_lazy, args)):
            return func(*args, **kwargs)
        if len(self.calls) >= MOST_CALLS:
            raise Enough
        describe([*args, *kwargs.values()], [], given := list[Tensor]())
        call = Call(func, args, kwargs, [self._own(tensor) for tensor in given])
        result = call.on(call.tensors)
        outputs = tensors_in(result)
        inputs = [(it, self._has_rows.get(own, False)) for it in call.tensors if (own := _storage_of(it)) is not None]
        has_rows = any(has_rows for _, has_rows in inputs)
        is_reduced = bool(outputs) and not outputs[0].ndim and any(it.ndim for it, has_rows in inputs if has_rows)
        self._admit(outputs, has_rows and not is_reduced)
        if outputs or name in _READS or name == "__setitem__":
            has_backward = any(output.requires_grad for output in outputs)
            meets = has_rows and (is_reduced or name in _READS or _takes_batch_statistics(name, call))
            weights = sum(it.nbytes for it, has_rows in inputs if not has_rows) if is_product(name) else 0
            for index, (alone, serial_part) in enumerate(_pieces(name, call, result)):
                repeated = 0.0 if index else weights * costs.WEIGHT_BYTE
                parts = (alone, repeated) if has_rows else (0.0, alone + repeated)
                self.calls.append((Kernel(*parts, serial_part, has_backward), meets * (1 + has_backward)))
        return result


def _storage_of(tensor: Tensor) -> UntypedStorage | None:
    is_dense = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and not tensor.is_nested
    return tensor.untyped_storage() if is_dense else None


def _argument(call: Call, position: int, name: str, default: Any) -> Any:
    return call.args[position] if len(call.args) > position else call.kwargs.get(name, default)


def _takes_batch_statistics(name: str, call: Call) -> bool:
    return name == "batch_norm" and bool(_argument(call, 5, "training", False))


def _pieces(name: str, call: Call, result: Any) -> list[tuple[float, float]]:
    """Return the seconds and the serial part of each kernel that a call consists of."""
    outputs = tensors_in(result)
    if not outputs or not call.tensors:
        return [(0.0, 1.0)]
    product = costs.PRODUCT_OPERATION * outputs[0].element_size() / 4
    dropout = costs.DROPOUT_ELEMENT / (1 + costs.BACKWARD * outputs[0].requires_grad)  # It is drawn only once.
    if name == "multi_head_attention_forward":
        query, key = call.tensors[:2]
        scores = query.numel() // query.shape[-1] * len(key) * call.args[4]
        projections = 4 * (query.numel() + key.numel()) * query.shape[-1]
        dropped = scores if call.args[10] and _argument(call, 13, "training", True) else 0
        products = [(count * product, costs.SERIAL_PART) for count in (projections, 4 * query.numel() * len(key))]
        return [*products, (dropped * dropout, 1.0), *[(0.0, 1.0)] * (_ATTENTION_CALLS - 3)]
    if name == "dropout":
        is_drawn = _argument(call, 1, "p", 0.5) and _argument(call, 2, "training", call.kwargs.get("train", True))
        return [(outputs[0].numel() * dropout if is_drawn else 0.0, 1.0)]
    count = operations(name, call, result)
    if name.endswith("_cell") and count:
        each = outputs[0].numel() * costs.ELEMENT
        dense, gates = count * product, each * costs.CELL_KERNELS
        serial = dense * costs.RECURRENT_SERIAL_PART + gates * (1 if each < costs.GRAIN else costs.SERIAL_PART)
        return [(dense + gates, serial / (dense + gates))]
    serial_part = costs.RECURRENT_SERIAL_PART if name in _RECURRENT and outputs[0].requires_grad else costs.SERIAL_PART
    return [(count * (product if is_product(name) else costs.ELEMENT), serial_part)]
