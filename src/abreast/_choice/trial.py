"""A trial runs one forward pass on a hollow copy of the model, to list its kernels, and leaves no trace.

The copy's weights are zeros that take no memory, and the generators start from a fixed seed. So what a trial finds does
not depend on how far training has come.
"""

import mmap
import sys
import threading
import warnings
from collections import Counter
from collections.abc import Iterable
from contextlib import redirect_stdout
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._batch.leaves import is_ordinary
from .._batch.tree import flatten
from .._errors import CannotSplit, is_out_of_memory
from .._model.cargo import Cargo
from .._model.copying import copy_of_tensor, private_copy
from .._model.stand_ins import Tripwire
from .._model.tensors import is_weight
from .._torch.compilers import stance
from .._torch.private import FORWARD_HOOK_TABLES
from .._torch.rng import RngState, Seeds, preserved, reseed
from .costs import Kernel, Work
from .counting import Enough, KernelCounter
from .surroundings import is_users, restored

_LARGEST_COPIED_BUFFER = 1 << 20
_CPU = torch.device("cpu")
_LEAST_TOKENS = 8
"""Zero weights choose token 0, which may be the one that ends a text."""


class Trial(NamedTuple):
    """This is what a trial has seen, as far as it got."""

    calls: list[tuple[Kernel, int]]
    traffic_bytes: int
    gradient_bytes: int
    has_failed: bool
    draws: bool
    """Whether it has drawn random numbers."""

    def work(self, rows: int, is_tracked: bool) -> Work:
        kernels, meetings = Counter(kernel for kernel, _ in self.calls), sum(count for _, count in self.calls)
        return Work(rows, kernels, meetings, self.traffic_bytes, self.gradient_bytes, is_tracked)


def run_trial(model: nn.Module, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Trial:
    """Try a call. Raise `CannotSplit` if the model or the arguments cannot be copied."""
    cargo = Cargo()
    while True:  # Each round withholds less.
        try:
            return _try(model, cargo, method, args, kwargs)
        except CannotSplit as obstacle:
            if obstacle.lesson is None or obstacle.lesson.read_place is None:
                raise
            cargo.note_reading(obstacle.lesson.read_place)


def _try(model: nn.Module, cargo: Cargo, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Trial:
    is_generating = method == "generate" and hasattr(model, "generation_config")
    holder = nn.Module()  # As part of a model, even a callback's closure is copied.
    vars(holder)["arguments"] = args, kwargs | ({"min_new_tokens": _LEAST_TOKENS} if is_generating else {})
    with preserved(), warnings.catch_warnings(action="ignore"):
        twin = private_copy(model, _hollow, False, cargo.manifest(model, {}), wire := Tripwire())
        args, kwargs = vars(private_copy(holder, _detached))["arguments"]
        _remove_users_hooks(twin)
        inputs, outputs, has_failed, is_cut_short = _tensors_in((args, kwargs)), list[Tensor](), False, False
        counter = KernelCounter([*twin.parameters(), *filter(torch.is_tensor, twin.buffers())], inputs)
        reseed(Seeds((0, 0, 0)), _CPU)
        before = RngState.capture()
        with restored([twin, args, kwargs]), stance("force_eager"), _muted(), wire.armed():
            try:
                with counter:
                    output = getattr(twin, method)(*args, **kwargs)
                outputs = _tensors_in(output)
            except Enough:
                is_cut_short = True
            except Exception as error:  # The zeros may be to blame. If the user is, the call itself will say so.
                if is_out_of_memory(error):
                    raise
                has_failed = True
        draws = RngState.capture() != before

    # A long call spends its time in its loop, and not in what comes first, such as reading a prompt.
    calls = counter.calls[len(counter.calls) // 2 :] if is_cut_short or is_generating else counter.calls
    trained = (
        [it for it in twin.parameters() if it.requires_grad] if torch.is_grad_enabled() and not is_generating else []
    )
    return Trial(calls, _bytes_of([*inputs, *outputs]), _bytes_of(trained), has_failed, draws)


def _tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in flatten(value)[0] if isinstance(leaf, Tensor)]


def _bytes_of(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors if is_ordinary(tensor))


def _hollow(tensor: Tensor, memo: dict[int, Any]) -> Tensor:
    """Return zeros in the place of a weight or a large buffer. Pages that are only read are never allocated."""
    if not is_ordinary(tensor):
        if not nn.parameter.is_lazy(tensor):
            raise CannotSplit("it has a tensor that is not plain and dense", "")
        return copy_of_tensor(tensor, memo)
    if not tensor.numel() or not (is_weight(tensor) or tensor.nbytes > _LARGEST_COPIED_BUFFER):
        return _detached(tensor, memo)
    pages = mmap.mmap(-1, tensor.nbytes, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    return _like(tensor, torch.frombuffer(pages, dtype=tensor.dtype).view(tensor.shape))


def _detached(tensor: Tensor, memo: dict[int, Any]) -> Tensor:
    return _like(tensor, tensor.detach().clone())


def _like(tensor: Tensor, data: Tensor) -> Tensor:
    duplicate = nn.Parameter(data, False) if isinstance(tensor, nn.Parameter) else data
    vars(duplicate).update(vars(tensor))
    return duplicate.requires_grad_(tensor.requires_grad)


def _remove_users_hooks(twin: nn.Module) -> None:
    """Remove the hooks that look at a batch, and keep those that are part of how a library's layer computes."""
    for hooks in (vars(module)[table] for module in twin.modules() for table in FORWARD_HOOK_TABLES):
        for key, hook in list(hooks.items()):
            if is_users(getattr(getattr(hook, "func", hook), "__module__", None)):
                del hooks[key]


class _OtherThreadsOnly:
    """This stands in for `sys.stdout`, and drops what the thread that made it prints."""

    def __init__(self) -> None:
        self._stream, self._thread = sys.stdout, threading.get_ident()

    def write(self, text: str) -> int:
        return len(text) if threading.get_ident() == self._thread else self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def _muted() -> Any:
    stream: Any = _OtherThreadsOnly()
    return redirect_stdout(stream)
