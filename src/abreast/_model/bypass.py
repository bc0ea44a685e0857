"""This module warns when a parallelized model's work is done by calls that bypass it, and so are not split."""

import inspect
import sys
import traceback
import warnings
import weakref
from collections import Counter
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .._errors import NotSplitWarning, users_stack_level
from .._torch.compilers import never_compile, outside_of_compiler
from .._torch.private import CALL_IMPLEMENTATION, after_backward, is_in_backward, is_tracing
from .hidden import hidden_value, hide, remove_hidden
from .overrides import Overrides

_TELLING_CALLS = 3


class Bypass:
    """This watches a model's children, and warns once if they keep being called without the model."""

    def __init__(self, model: nn.Module) -> None:
        self._model = weakref.ref(model)  # A graph may hold the children, and must not hold the model.
        self._name = type(model).__name__
        children = _callable_children(model)
        self._sizes = {name: size for name, child in children.items() if (size := count_weights(child))}
        self._children = {name: children[name] for name in self._sizes}
        self.is_in_split_call = False
        """While it is set, the watchers return at once."""
        self._work = 0
        """The number of weights that bypassing calls have used. Each call of the model takes off half of its own."""
        self._calls = Counter[tuple[str | None, str]]()
        self._methods: dict[str, str | None] = {}
        self._trained: set[str] = set()
        self._watchers = {name: self._watcher(name) for name in self._children}
        self._hooks = []
        for name, child in self._children.items():
            hide(child, CALL_IMPLEMENTATION, self._watchers[name])
            if weights := [it for it in child.parameters() if it.requires_grad and not nn.parameter.is_lazy(it)]:
                hook = partial(self._note_gradient, name)
                self._hooks.append(max(weights, key=Tensor.numel).register_post_accumulate_grad_hook(hook))

    def stop(self) -> None:
        self._remove_hooks()
        while self._watchers:
            name, watcher = self._watchers.popitem()
            if hidden_value(self._children[name], CALL_IMPLEMENTATION) is watcher:
                remove_hidden(self._children[name], CALL_IMPLEMENTATION)

    def _remove_hooks(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def note_model_call(self, is_training: bool) -> None:
        """Count a call of the model itself, which weighs against the calls that bypassed it."""
        if is_training:  # From now on, a gradient is no sign of a bypass.
            self._remove_hooks()
        if self._work:
            self._work = max(self._work - sum(self._sizes.values()) // 2 - 1, 0)
            if not self._work:
                self._calls.clear()

    def _watcher(self, name: str) -> Any:
        child = self._children[name]
        call = getattr(type(child), CALL_IMPLEMENTATION)

        @never_compile
        def watched(*args: Any, **kwargs: Any) -> Any:
            if not (torch.compiler.is_compiling() or self.is_in_split_call):
                outside_of_compiler(self._note_child_call, name, [*args, *kwargs.values()])
            return call(child, *args, **kwargs)

        return watched

    def _note_child_call(self, name: str, arguments: list[Any], _: object) -> None:
        if is_tracing():  # Comparing sizes would warn.
            return
        rows = next((it.size(0) for it in arguments if isinstance(it, Tensor) and it.ndim), None)
        if (model := self._model()) is None or rows == 1 or is_in_backward() or _is_inside_a_model_call():
            return
        if any(map(Overrides.of, self._children[name].modules())):  # It is split by itself.
            return
        self._methods[name] = method = _calling_method(model)
        self._work += self._sizes[name]
        self._calls[method, name] += 1
        if self._calls[method, name] >= _TELLING_CALLS and self._work >= sum(self._sizes.values()):
            self._warn(f"{self._title(name)} keeps being called without {self._name}", name)

    def _note_gradient(self, name: str, _: Tensor) -> None:
        if name in self._methods:
            if not self._trained:
                after_backward(self._warn_of_training)  # By then it is known which is the largest of those in use.
            self._trained.add(name)

    def _warn_of_training(self) -> None:
        name = max(self._trained, key=self._sizes.__getitem__)
        self._warn(f"{self._title(name)} is being trained, but {self._name} itself has not been called", name)

    def _title(self, name: str) -> str:
        return f"{self._name}.{name}"

    def _warn(self, observation: str, name: str) -> None:
        self.stop()
        advice = f"Parallelize the module that your step calls: abreast.parallelize(model.{name})."
        if (method := self._methods[name]) is not None:
            advice = (
                f'It is called by {method}(), so add that: abreast.parallelize(model, methods=("{method}",)). '
                f"If that method does more than compute, use abreast.parallelize(model.{name})."
            )
        message = f"{observation}, so that work is not split. {advice}"
        warnings.warn(message, NotSplitWarning, stacklevel=users_stack_level())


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


def _callable_children(model: nn.Module) -> dict[str, nn.Module]:
    """Return a model's children, by the expression that leads to each.

    A `ModuleList` has no `forward`, so its items stand in for it.
    """
    found = {}
    for name, child in model.named_children():
        if inspect.getattr_static(type(child), "forward") is not nn.Module.forward:
            found[name] = child
            continue
        for inner, module in _callable_children(child).items():
            found[f"{name}[{inner}]" if inner.isdigit() else f"{name}.{inner}"] = module
    return found
