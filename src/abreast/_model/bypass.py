"""Notices when a parallelized model's work is done by calls that bypass it, and so are not split."""

import inspect
import keyword
import sys
import threading
import traceback
import warnings
import weakref
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from .._errors import NotSplitWarning, users_stack_level
from .._torch.autograd import after_backward, backward_task, is_in_backward, next_sequence_number
from .._torch.compilers import never_compile, outside_of_compiler
from .._torch.modes import is_tracing
from .._torch.modules import CALL_IMPLEMENTATION
from .direct_use import operations_by_weight
from .hidden import hidden_value, hide, remove_hidden
from .overrides import Overrides
from .remedies import MODEL, Remedy, advice_for, calling_method, methods_that_use

_TELLING_CALLS = 3
_MOST_PENDING_CALLS = 256
_MEMORY = 0.75
"""With each call of the model, all earlier work counts so much less."""
_LEAST_OPENED = 1 / 8
"""The children of a part with so much of the weights are watched too. Watching every layer would slow each call."""


class _InsidePart(threading.local):
    """Each thread's own record of whether it is within a part that has been called without the model."""

    is_in_part = False


class Bypass:
    """A watch on a model's larger parts, which warns once if most work is done by using them without the model.

    The work of a call is taken to be its rows times the weights that it uses. Torch's functions may be given a weight
    without any call, which shows in the graph. So the first backward passes are looked into, and more if it does.
    """

    def __init__(self, model: nn.Module, methods: Sequence[str]) -> None:
        """`methods` are those that the user has named."""
        self._model = weakref.ref(model)  # A graph may hold the parts, and must not hold the model.
        self._name, self._named_methods, self._size = type(model).__name__, methods, count_weights(model)
        parts = [*_larger_parts(model, MODEL, self._size * _LEAST_OPENED, set())]
        self._parts, self._sizes = {path: it for path, it, _ in parts}, {path: size for path, _, size in parts}
        self._children = {path for path, _ in _callable_children(model, MODEL)} & self._parts.keys()
        self.is_in_split_call = False
        self.reason: str | None = None
        """What has been observed, for as long as most of the work bypasses the model."""
        self._work_inside = 0.0
        self._work_outside: dict[str, float] = {}
        self._called_inside: set[str] = set()
        self._calls, self._remedies, self._thread = Counter[str](), dict[str, Remedy](), _InsidePart()
        self._weights = {id(it): name for name, it in model.named_parameters() if _gets_gradient(it)}
        self._used_directly: set[str] = set()
        self._calls_nodes = deque[range](maxlen=_MOST_PENDING_CALLS)
        """The sequence numbers of the nodes that each recent call of the model has put into the user's graph."""
        self._operations_per_work, self._pass, self._quiet_passes = 2.0, -1, 0
        self._has_warned = False
        self._watchers = {path: self._watcher(path) for path in self._parts}
        for path, part in self._parts.items():
            hide(part, CALL_IMPLEMENTATION, self._watchers[path])
        groups = [model.parameters(recurse=False), *(it.parameters() for it in self._parts.values())]
        largest = {max(filter(_gets_gradient, it), key=Tensor.numel, default=None) for it in groups} - {None}
        self._hooks = [it.register_post_accumulate_grad_hook(self._note_gradient) for it in largest]  # type: ignore[union-attr]

    @property
    def fraction(self) -> float:
        """The part of the recent work that has bypassed the model."""
        outside = sum(self._work_outside.values())
        return outside / (outside + self._work_inside) if outside else 0.0

    @property
    def watches_gradients(self) -> bool:
        return bool(self._hooks)

    def stop(self) -> None:
        self.stop_watching_gradients()
        while self._watchers:
            path, watcher = self._watchers.popitem()
            if hidden_value(self._parts[path], CALL_IMPLEMENTATION) is watcher:
                remove_hidden(self._parts[path], CALL_IMPLEMENTATION)

    def stop_watching_gradients(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    @contextmanager
    def in_model_call(self) -> Iterator[None]:
        """Surround a call of the model. The products that it leaves in the user's graph have not bypassed it."""
        first = next_sequence_number()
        try:
            yield
        finally:
            if torch.is_grad_enabled():
                self._calls_nodes.append(range(first, next_sequence_number()))

    def note_model_call(self, rows: int, operations: int = 0) -> None:
        """Count a call of the model itself, once it has returned, with its arithmetic if that is known."""
        # A model that is compiled, or uses its children's weights directly, is not seen to call any.
        unused = self._children - self._called_inside if self._called_inside else self._work_outside.keys()
        if self.fraction <= 0.5:
            self.reason = None
            self._calls.clear()
        used = self._size - sum(self._sizes.get(it, 0) for it in unused)
        self._work_inside = self._work_inside * _MEMORY + (work := max(rows * used, 1))
        self._operations_per_work = operations / work or self._operations_per_work
        self._work_outside = {path: work * _MEMORY for path, work in self._work_outside.items()}
        self._called_inside.clear()

    def _watcher(self, path: str) -> Any:
        part = self._parts[path]
        call = getattr(type(part), CALL_IMPLEMENTATION)

        @never_compile
        def watched(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
                return call(part, *args, **kwargs)
            if self.is_in_split_call:
                self._called_inside.add(path)
            elif not self._thread.is_in_part:
                outside_of_compiler(self._note_call, path, [*args, *kwargs.values()])
                try:
                    self._thread.is_in_part = True
                    return call(part, *args, **kwargs)
                finally:
                    self._thread.is_in_part = False
            return call(part, *args, **kwargs)

        return watched

    def _note_call(self, path: str, arguments: list[Any], _: object) -> None:
        if is_tracing() or is_in_backward():  # Under a trace, comparing sizes would warn.
            return
        rows = next((it.size(0) for it in arguments if isinstance(it, Tensor) and it.ndim), 2)
        is_split_by_itself = any(map(Overrides.of, self._parts[path].modules()))
        if (model := self._model()) is None or rows < 2 or is_split_by_itself or _is_inside_a_model_call():
            self.stop_watching_gradients()  # This call's products would pass for a direct use of the weights.
            return
        if path not in self._remedies:
            self._remedies[path] = calling_method({MODEL: model, **self._parts}) or Remedy(path)
        self._work_outside[path] = self._work_outside.get(path, 0.0) + rows * self._sizes[path]
        self._calls[path] += 1
        is_much = sum(self._work_outside.values()) >= rows * self._size
        if self._calls[path] >= _TELLING_CALLS and is_much and self.fraction > 0.5:
            self._warn("{part} keeps being called without {model}")

    def _note_gradient(self, _: Tensor) -> None:
        if self._pass != (task := backward_task()) and not (self.is_in_split_call or _is_inside_a_model_call()):
            self._pass = task
            after_backward(self._after_training)

    def _after_training(self) -> None:
        """Count the products that have used the weights directly. A part that was called has been counted already."""
        if (model := self._model()) is None:
            return
        operations = operations_by_weight(self._weights, self._calls_nodes)
        others = [self._parts[it] for it in self._remedies] + [it for it in model.modules() if Overrides.of(it)][1:]
        for key in (id(it) for part in others for it in part.parameters()):
            del operations[key]
        self._used_directly = {self._weights[it] for it in operations}
        work = operations.total() / self._operations_per_work
        self._work_outside[MODEL] = self._work_outside.get(MODEL, 0.0) + work
        self._calls[MODEL] += work > 0
        self._quiet_passes = 0 if work and self.fraction > 0.25 else self._quiet_passes + 1
        if self._remedies and not self._calls_nodes:
            self._warn("{part} is being trained, but {model} itself has not been called")
        elif work and self._calls[MODEL] >= _TELLING_CALLS and self.fraction > 0.5:
            self._warn("{part} keeps being used without {model}")
        if self._quiet_passes >= _TELLING_CALLS:
            self.stop_watching_gradients()

    def _warn(self, observation: str) -> None:
        paths = sorted(self._work_outside, key=self._work_outside.__getitem__, reverse=True)
        paths = [it for it in paths if self._work_outside[it] >= self._work_outside[paths[0]] / 16]
        part = f".{min(self._used_directly, default='')}" if paths[0] == MODEL else paths[0].removeprefix(MODEL)
        self.reason = f"{observation.format(part=self._name + part, model=self._name)}, so that work is not split"
        if not self._has_warned:
            self._has_warned = True
            direct = methods_that_use(self._model(), {it.partition(".")[0] for it in self._used_directly})
            remedies = [it for path in paths for it in (direct if path == MODEL else [self._remedies[path]])]
            advice = advice_for(remedies, self._named_methods)
            warnings.warn(f"{self.reason}. {advice}", NotSplitWarning, stacklevel=users_stack_level())


def _gets_gradient(weight: Tensor) -> bool:
    return weight.requires_grad and weight.is_leaf and not nn.parameter.is_lazy(weight)


def _is_inside_a_model_call() -> bool:
    """Tell whether a parallelized model is being run whole, for which there is another warning."""
    return any(frame.f_code.co_name == "diverted" for frame, _ in traceback.walk_stack(sys._getframe()))


def count_weights(module: nn.Module) -> int:
    """Return the number of weights that a row passes through. Of an embedding's, that is one vector."""
    tables = {id(it.weight) for it in module.modules() if isinstance(it, nn.Embedding | nn.EmbeddingBag)}
    weights = module.parameters()
    return sum(1 if nn.parameter.is_lazy(it) else it.shape[-1] if id(it) in tables else it.numel() for it in weights)


def _larger_parts(module: nn.Module, path: str, least: float, met: set[int]) -> Iterator[tuple[str, nn.Module, int]]:
    """Yield the children that have weights, and theirs if they have at least so many: expression, module and count."""
    for own, child in _callable_children(module, path):
        is_watched = id(child) in met or Overrides.of(child) or hidden_value(child, CALL_IMPLEMENTATION) is not None
        met.add(id(child))
        if not is_watched and (size := count_weights(child)):
            yield own, child, size
            if size >= least and not isinstance(child, torch.jit.ScriptModule):
                yield from _larger_parts(child, own, least, met)


def _callable_children(module: nn.Module, path: str) -> Iterator[tuple[str, nn.Module]]:
    """Yield the children of the module that the expression `path` gives, each with its own expression.

    A `ModuleList` has no `forward`, so its items stand in for it.
    """
    for name, child in module.named_children():
        is_attribute = name.isidentifier() and not keyword.iskeyword(name)
        own = f"{path}.{name}" if is_attribute else f"{path}.get_submodule({name!r})"
        if inspect.getattr_static(type(child), "forward") is nn.Module.forward:
            yield from _callable_children(child, own)
        else:
            yield own, child
