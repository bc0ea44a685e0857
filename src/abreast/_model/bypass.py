"""Notices when a parallelized model's work is done by calls that bypass it, and so are not split."""

import inspect
import keyword
import sys
import traceback
import warnings
import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .._errors import NotSplitWarning, users_stack_level
from .._torch.autograd import after_backward, is_in_backward
from .._torch.compilers import never_compile, outside_of_compiler
from .._torch.modes import is_tracing
from .._torch.modules import CALL_IMPLEMENTATION
from .hidden import hidden_value, hide, remove_hidden
from .overrides import Overrides

_TELLING_CALLS = 3
_MEMORY = 0.75
"""With each call of the model, all earlier work counts so much less."""


class Bypass:
    """A watch on a model's children, which warns once if most work is done by calling them without the model.

    The work of a call is taken to be its rows times the weights that it uses.
    """

    def __init__(self, model: nn.Module, methods: Sequence[str]) -> None:
        """`methods` are those that the user has named."""
        self._model = weakref.ref(model)  # A graph may hold the children, and must not hold the model.
        self._name, self._named_methods, self._size = type(model).__name__, methods, count_weights(model)
        children = {path: it for path, it in _callable_children(model, "model") if not Overrides.of(it)}
        self._sizes = {path: size for path, child in children.items() if (size := count_weights(child))}
        self._children = {path: children[path] for path in self._sizes}
        self.is_in_split_call = False
        self.reason: str | None = None
        """What has been observed, for as long as most of the work bypasses the model."""
        self._work_inside = 0.0
        self._work_outside: dict[str, float] = {}
        self._called_inside: set[str] = set()
        self._calls = Counter[str]()
        self._methods: dict[str, str | None] = {}
        """For each child that has been called without the model, the model's method which did that, if any."""
        self._trained: set[str] = set()
        self._has_warned = False
        self._watchers = {path: self._watcher(path) for path in self._children}
        self._hooks = []
        for path, child in self._children.items():
            hide(child, CALL_IMPLEMENTATION, self._watchers[path])
            if weights := [it for it in child.parameters() if _gets_gradient(it)]:
                hook = partial(self._note_gradient, path)
                self._hooks.append(max(weights, key=Tensor.numel).register_post_accumulate_grad_hook(hook))

    @property
    def fraction(self) -> float:
        """The part of the recent work that has bypassed the model."""
        outside = sum(self._work_outside.values())
        return outside / (outside + self._work_inside) if outside else 0.0

    def stop(self) -> None:
        self._remove_hooks()
        while self._watchers:
            path, watcher = self._watchers.popitem()
            if hidden_value(self._children[path], CALL_IMPLEMENTATION) is watcher:
                remove_hidden(self._children[path], CALL_IMPLEMENTATION)

    def _remove_hooks(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def note_model_call(self, rows: int, is_training: bool) -> None:
        """Count a call of the model itself, once it has returned."""
        if is_training:  # From now on, a gradient is no sign of a bypass.
            self._remove_hooks()
        # A model that is compiled, or uses its children's weights directly, is not seen to call any.
        unused = self._sizes.keys() - self._called_inside if self._called_inside else self._work_outside.keys()
        if self.fraction <= 0.5:
            self.reason = None
            self._calls.clear()
        self._work_inside = self._work_inside * _MEMORY + rows * max(
            self._size - sum(map(self._sizes.__getitem__, unused)), 1
        )
        self._work_outside = {path: work * _MEMORY for path, work in self._work_outside.items()}
        self._called_inside.clear()

    def _watcher(self, path: str) -> Any:
        child = self._children[path]
        call = getattr(type(child), CALL_IMPLEMENTATION)

        @never_compile
        def watched(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
                pass
            elif self.is_in_split_call:
                self._called_inside.add(path)
            else:
                outside_of_compiler(self._note_child_call, path, [*args, *kwargs.values()])
            return call(child, *args, **kwargs)

        return watched

    def _note_child_call(self, path: str, arguments: list[Any], _: object) -> None:
        if is_tracing() or is_in_backward():  # Under a trace, comparing sizes would warn.
            return
        rows = next((it.size(0) for it in arguments if isinstance(it, Tensor) and it.ndim), 2)
        if (model := self._model()) is None or rows < 2 or _is_inside_a_model_call():
            return
        if any(map(Overrides.of, self._children[path].modules())):  # It is split by itself.
            return
        self._methods[path] = None if self._has_warned else _calling_method(model)
        self._work_outside[path] = self._work_outside.get(path, 0.0) + rows * self._sizes[path]
        self._calls[path] += 1
        is_much = sum(self._work_outside.values()) >= rows * self._size
        if self._calls[path] >= _TELLING_CALLS and is_much and self.fraction > 0.5:
            self._warn("{child} keeps being called without {model}")

    def _note_gradient(self, path: str, _: Tensor) -> None:
        if path in self._methods:
            if not self._trained:  # By the end of the pass it is known which is the largest of those in use.
                after_backward(partial(self._warn, "{child} is being trained, but {model} itself has not been called"))
            self._trained.add(path)

    def _warn(self, observation: str) -> None:
        self._remove_hooks()
        paths = sorted(self._work_outside, key=self._work_outside.__getitem__, reverse=True)
        paths = [it for it in paths if self._work_outside[it] >= self._work_outside[paths[0]] / 16]
        title = self._name + paths[0].removeprefix("model")
        self.reason = f"{observation.format(child=title, model=self._name)}, so that work is not split"
        if self._has_warned:
            return
        self._has_warned = True
        if all(methods := [self._methods[it] for it in paths]):
            names = tuple(dict.fromkeys([*self._named_methods, *methods]))
            advice = f"Name the methods that do it, as in: abreast.parallelize(model, methods={names!r})"
        else:
            advice = "Parallelize what your step calls, as in: " + "; ".join(
                f"abreast.parallelize({it})" for it in paths
            )
        warnings.warn(f"{self.reason}. {advice}", NotSplitWarning, stacklevel=users_stack_level())


def _gets_gradient(weight: Tensor) -> bool:
    return weight.requires_grad and weight.is_leaf and not nn.parameter.is_lazy(weight)


def _is_inside_a_model_call() -> bool:
    """Tell whether a parallelized model is being run whole, for which there is another warning."""
    return any(frame.f_code.co_name == "diverted" for frame, _ in traceback.walk_stack(sys._getframe()))


def _calling_method(model: nn.Module) -> str | None:
    """Return the innermost public method of the model that is running, or else the innermost private one."""
    running = []
    for frame, _ in traceback.walk_stack(sys._getframe()):
        code = frame.f_code
        is_method = code.co_argcount and callable(getattr(type(model), code.co_name, None))
        if is_method and not hasattr(nn.Module, code.co_name) and frame.f_locals.get(code.co_varnames[0]) is model:
            running.append(code.co_name)
    return min(running, key=lambda name: name.startswith("_"), default=None)


def count_weights(module: nn.Module) -> int:
    """Return the number of weights that a row passes through. Of an embedding's, that is one vector."""
    tables = {id(it.weight) for it in module.modules() if isinstance(it, nn.Embedding | nn.EmbeddingBag)}
    weights = module.parameters()
    return sum(1 if nn.parameter.is_lazy(it) else it.shape[-1] if id(it) in tables else it.numel() for it in weights)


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
