"""A call that involves no rows, or that no rule covers, runs in the caller alone, on ordinary tensors."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from .._sharding.calls import Call, describe, names_in, operands_of, tensors_in
from .._sharding.context import Division
from .._sharding.functions import Traits, edited_by, traits_of
from .._sharding.work import operations
from .._torch.autograd import with_saved_tensor_hooks_allowed
from .._torch.modes import active_functorch_transform, without_function_modes
from .._torch.rng import private_draws
from .._torch.storage import storage_of
from .._torch.swapping import hidden_from_shape_profiler
from .journal import Journal
from .proxies import HANDLES
from .sessions import Sessions, current
from .temporaries import Temporaries
from .weights import Weights

_ONLY_READ = names_in(
    """
    item tolist __bool__ __int__ __float__ __index__ __complex__ __contains__ equal allclose is_nonzero nonzero argwhere
    _unique2 unique_dim unique_consecutive bincount histc multinomial bernoulli normal poisson quantile
    """
)
"""Functions without a rule that neither edit nor view their operands, so that a gathered copy serves them."""
_WRITE_UNANNOUNCED = ("batch_norm", "instance_norm", "moving_avg", "rrelu_with_noise")


class WholeCalls(Sessions):
    """The calls that the caller runs by itself, and what the replicas have to know of them."""

    def __init__(self, weights: Weights, division: Division) -> None:
        super().__init__(weights, division)
        self.journal: Journal | None = None
        """While the call could still be started again, what that would have to undo."""
        self.temporaries = Temporaries()
        self.is_rehearsing = False
        """Whether the calls are about to be undone."""

    def drawing(self) -> AbstractContextManager[Any]:
        """Return the context for a call that may draw random numbers. A rehearsal must not use up the user's."""
        return private_draws() if self.is_rehearsing else nullcontext()

    def run_whole(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Run a call in the caller alone, on ordinary tensors."""
        traits = traits_of(func)
        call = Call(func, args, kwargs, operands_of(args, kwargs))
        self.work.function = traits.name
        self.note_not_local()
        if self.is_intercepted:
            self.work.function = f"the saved-tensor hooks or dispatch mode around {traits.name}"
        edited = edited_by(traits, call) if traits.edits or "out" in kwargs else ()
        if any(word in traits.name for word in _WRITE_UNANNOUNCED):
            edited = [it for it in call.tensors[1:] if not isinstance(it, torch.nn.Parameter) and id(it) not in HANDLES]
        if own := [it for it in call.tensors if id(it) in HANDLES and HANDLES[id(it)].owner is self]:
            is_pure = traits.name in _ONLY_READ or (traits.rule is not None and traits.rule.kind == "labels")
            if is_pure and not edited and (result := self._on_copies(traits, call)) is not NotImplemented:
                return result
            self.make_whole(own)
        for tensor in edited:
            self.before_whole_edit(tensor)
        with hidden_from_shape_profiler(traits.name), self.drawing():
            result = func(*args, **kwargs)
        self._note_whole(traits, call, result)
        for tensor in edited:
            self.inputs.check_hint(tensor)
        return result

    def _on_copies(self, traits: Traits, call: Call) -> Any:
        describe([*call.args, *call.kwargs.values()], [], tensors := list[Tensor]())
        copies = self.copies(tensors)
        with hidden_from_shape_profiler(traits.name), self.drawing():
            result = call.on(copies)
        gathered = [copy.untyped_storage() for copy, it in zip(copies, tensors, strict=True) if copy is not it]
        if any(storage_of(it) is storage for it in tensors_in(result) for storage in gathered):
            return NotImplemented
        self._note_whole(traits, call._replace(tensors=copies), result)
        return result

    def _note_whole(self, traits: Traits, call: Call, result: Any) -> None:
        with without_function_modes():
            if not active_functorch_transform():
                self.work.repeat(operations(traits.name, call, result), call.tensors, result)
                self.temporaries.note_result(traits, call, result)

    def before_whole_edit(self, tensor: Tensor, is_exposed: bool = False, is_certain: bool = True) -> None:
        """Prepare for a change to an ordinary tensor's values or history. An exposed one may change at any time."""
        self.note_not_local(has_edits=True)
        with without_function_modes():
            if (storage := storage_of(tensor)) is None:
                return
            if id(storage) in self.segment.storages:  # The segment's edge must lead to what the tensor was.
                self.seal()
            self.inputs.before_edit(storage, is_exposed)
            self.temporaries.note_edit(storage, is_exposed)
            if self.journal is not None and storage not in self.temporaries:
                self.journal.note_edit(storage, is_certain and not is_exposed)
                if not is_certain:
                    self.journal.watch(tensor)

    def make_all_whole_for(self, title: str) -> None:
        """Prepare for code that may reach any of the call's tensors unseen. `title` is what reports are to call it."""
        self.work.function = title
        self.make_all_whole()
        self.before_unseen_code()

    def before_unseen_code(self) -> None:
        """Prepare for code that may edit any ordinary tensor, or run a backward pass."""
        self.note_not_local(has_edits=True)
        with without_function_modes():
            self.seal()
            self.inputs.forget()
            self.temporaries.note_any_edit()
            self.weights.before_any_edit()


def enter_transform(enter: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call the function of torch's that begins `vmap`, forward-mode AD or the like, which wraps tensors unseen."""
    if (controller := current.controller) is not None:
        with controller.paused(), with_saved_tensor_hooks_allowed():
            controller.configure()
            if not controller.is_intercepted:
                controller.make_all_whole_for("a transform such as vmap or forward-mode AD")
    return enter(*args, **kwargs)
