"""The tracker counts a call's arithmetic, to tell how much of it was divided and where replicas communicated."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from .._errors import users_line
from .._system.lifetimes import WeakMap
from .calls import Call, names_in, tensors_in


class WorkReport(NamedTuple):
    """A work report says how the arithmetic of one forward pass was divided among the replicas."""

    divided: int
    """The operations that the replicas divided among themselves."""
    repeated: dict[tuple[str, str], int]
    """The operations that were not divided, by line and function."""
    exchanged: dict[tuple[str, str], int]
    """The bytes that the replicas exchanged, by line and function."""
    gathered: dict[tuple[str, str], int]
    """The work that was done on a gathered tensor and its results, by the line and function that gathered it."""

    @property
    def split_fraction(self) -> float:
        repeated = sum(self.repeated.values())
        return self.divided / (self.divided + repeated) if repeated else 1.0

    def blame(self) -> tuple[str, str]:
        """Return the line that most of the undivided work goes back to, and an explanation with the way out."""
        if 2 * sum(self.gathered.values()) >= sum(self.repeated.values()):
            line, function = max(self.gathered, key=self.gathered.__getitem__)
            return line, (
                f"At {line}, the rows were gathered for {function}, and one process went on with all of them. If that "
                "step treats each row by itself, put it in a function and call abreast.rowwise(function) in its "
                "place, or mark its layer with abreast.rowwise(module). Otherwise do it outside forward()."
            )
        line, function = max(self.repeated, key=self.repeated.__getitem__)
        return line, (
            f"At {line}, {function} works on tensors that are not divided by rows, such as weights or a sum over the "
            "batch. Use a larger batch, or do that step outside forward()."
        )


class WorkCounter:
    """A work counter collects the `WorkReport` of one forward pass."""

    def __init__(self) -> None:
        self.divided = 0
        self.function = ""
        """The name of the function that is running."""
        self._repeated = Counter[tuple[str, str]]()
        self._exchanged = Counter[tuple[str, str]]()
        self._gathered = Counter[tuple[str, str]]()
        self._origins = WeakMap[UntypedStorage, tuple[str, str]]()
        self._last_gather: tuple[tuple[str, str], torch.Size] | None = None
        """The origin and the first size of the tensor that was gathered last."""

    def repeat(self, operations: int, inputs: Sequence[Tensor] = (), result: Any = None) -> None:
        """Count a call that has run whole. If its inputs go back to a gather, so do its results."""
        if operations:
            self._repeated[users_line(), self.function] += operations
        if self._gathered and (origin := next(filter(None, map(self._origin_of, _plain(inputs))), None)):
            self._gathered[origin] += operations
            for tensor in _plain(tensors_in(result)):
                self._origins[tensor.untyped_storage()] = origin

    def _origin_of(self, tensor: Tensor) -> tuple[str, str] | None:
        """Return the gather that a tensor goes back to.

        NumPy, transforms and extensions compute unseen. So a tensor is presumed to go back to the last gather if it has
        as many rows, or memory that cannot be resized, which is mostly NumPy's.
        """
        if (origin := self._origins.get(storage := tensor.untyped_storage())) or self._last_gather is None:
            return origin
        origin, rows = self._last_gather
        return origin if tensor.shape[:1] == rows or not storage.resizable() else None

    def exchange(self, size: int) -> None:
        self._exchanged[users_line(), self.function] += size

    def gather(self, whole: Tensor) -> None:
        self.exchange(whole.nbytes)
        if self.function in _ONLY_LOOK:  # The tensor is sharded again when it is used.
            return
        self._origins[whole.untyped_storage()] = origin = users_line(), self.function
        self._gathered[origin] += 0
        self._last_gather = origin, whole.shape[:1]

    def report(self) -> WorkReport:
        return WorkReport(self.divided, dict(self._repeated), dict(self._exchanged), dict(self._gathered))


def _plain(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [it for it in tensors if type(it) is Tensor and it.layout == torch.strided and not it.is_nested]


def operations(name: str, call: Call, result: Any) -> int:
    """Return the arithmetic of a call on the whole batch.

    A product counts its multiplications and additions, as torch's profiler does. Making, moving and drawing values
    counts nothing, and any other function counts the elements of its largest tensor.
    """
    outputs = [tensor for tensor in tensors_in(result) if not tensor.is_nested]
    inputs = [tensor for tensor in call.tensors if not tensor.is_nested]
    if not inputs or name.startswith("new") or name.endswith("_like") or name in _MOVES:
        return 0
    if outputs and name in _PRODUCTS and len(inputs) > 1:
        return _PRODUCTS[name](inputs, outputs[0], call)
    return max(tensor.numel() for tensor in (outputs if name in _LOOKUPS else [*inputs, *outputs]))


def _matrix_product(first: int) -> Callable[[Sequence[Tensor], Tensor, Call], int]:
    return lambda inputs, output, _: 2 * output.numel() * math.prod(inputs[first].shape[-1:])


def _convolution(inputs: Sequence[Tensor], output: Tensor, call: Call) -> int:
    return 2 * output.numel() * math.prod(inputs[1].shape[1:])


def _transposed_convolution(inputs: Sequence[Tensor], output: Tensor, call: Call) -> int:
    return 2 * inputs[0].numel() * math.prod(inputs[1].shape[1:])


def _attention(inputs: Sequence[Tensor], output: Tensor, call: Call) -> int:
    query, key, value = inputs[:3]
    return 2 * math.prod(output.shape[:-1]) * key.shape[-2] * (query.shape[-1] + value.shape[-1])


def _recurrence(inputs: Sequence[Tensor], output: Tensor, call: Call) -> int:
    weights = call.args[3] if isinstance(call.args[3], list | tuple) else call.args[2]
    return 2 * math.prod(inputs[0].shape[:-1]) * sum(weight.numel() for weight in weights if weight.ndim == 2)


def _cell(inputs: Sequence[Tensor], output: Tensor, call: Call) -> int:
    return 2 * len(output) * sum(weight.numel() for weight in call.args[2:4])


def _einsum(inputs: Sequence[Tensor], output: Tensor, call: Call) -> int:
    terms, _, kept = str(call.args[0]).replace(" ", "").partition("->")
    summed: dict[str, int] = {}
    for term, tensor in zip(terms.split(","), inputs, strict=False):
        before, _, after = term.partition("...")
        sizes = [*zip(before, tensor.shape, strict=False), *zip(after[::-1], tensor.shape[::-1], strict=False)]
        summed |= {label: size for label, size in sizes if label not in kept and (kept or terms.count(label) > 1)}
    return 2 * output.numel() * math.prod(summed.values())


_PRODUCTS: dict[str, Callable[[Sequence[Tensor], Tensor, Call], int]] = {
    **dict.fromkeys(
        ["linear", "matmul", "__matmul__", "mm", "bmm", "mv", "inner", "_grouped_mm", "cdist"], _matrix_product(0)
    ),
    **dict.fromkeys(["addmm", "baddbmm", "addmv"], _matrix_product(1)),
    **dict.fromkeys(["conv1d", "conv2d", "conv3d"], _convolution),
    **dict.fromkeys(["conv_transpose1d", "conv_transpose2d", "conv_transpose3d"], _transposed_convolution),
    **dict.fromkeys(["lstm", "gru", "rnn_tanh", "rnn_relu"], _recurrence),
    **dict.fromkeys(["lstm_cell", "gru_cell", "rnn_tanh_cell", "rnn_relu_cell"], _cell),
    "chunked_loss_terms": lambda inputs, output, _: 2 * len(output) * inputs[1].numel(),
    "bilinear": lambda inputs, output, _: 2 * output.numel() * math.prod(inputs[2].shape[1:]),
    "scaled_dot_product_attention": _attention,
    "einsum": _einsum,
    "tensordot": lambda inputs, output, call: 2 * output.numel() * math.prod(inputs[0].size(at) for at in call.args[2]),
}
_ONLY_LOOK = names_in("__reduce_ex__ __repr__ __format__ register_hook retain_grad")
_LOOKUPS = names_in("embedding embedding_bag")
_MOVES = names_in(
    """
    T mT H mH t transpose swapaxes swapdims permute movedim moveaxis view view_as reshape reshape_as flatten unflatten
    ravel squeeze unsqueeze expand expand_as broadcast_to broadcast_tensors narrow select unbind chunk split
    split_with_sizes tensor_split unfold diagonal as_strided detach data real imag conj view_as_real view_as_complex
    contiguous clone copy_ to type type_as float double half bfloat16 long int bool byte cpu cuda cat concat stack
    repeat tile repeat_interleave roll flip pad meshgrid __getitem__ __setitem__ index_select gather tensor as_tensor
    item tolist numpy zero_ fill_ requires_grad_ normal_ uniform_ bernoulli_ exponential_ random_ resize_
    _pack_padded_sequence _pad_packed_sequence pad_sequence register_hook retain_grad backward grad
    """
)
