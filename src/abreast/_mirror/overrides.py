"""The entries in a model's own `__dict__` that divert its calls, while its class and its copies stay plain."""

import copy
import inspect
from collections.abc import Callable
from functools import partial, update_wrapper
from types import FunctionType, MethodType
from typing import Any, NoReturn, SupportsIndex

from torch import nn

from .._integrations.transformers import trainer_advice
from .._private_torch import DATA_PARALLEL_COPY

Handler = Callable[[tuple[Any, ...], dict[str, Any]], Any]

_PLAIN = "_abreast_plain"


def plain_function(function: FunctionType) -> Callable[..., Any] | None:
    """If this is the function of a diverted `forward`, which a library may have kept, the one that it stands for."""
    owner, plain = vars(function).get(_PLAIN, (None, None))
    return plain if owner == id(function) else None  # `functools.wraps` copies the entry to its wrapper.


def _without_model(forward: Callable[..., Any], model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return forward(*args, **kwargs)


class Overrides:
    """Sends the calls of `model.forward` to `handler`, until `remove`."""

    def __init__(self, model: nn.Module, handler: Handler) -> None:
        self.model = model
        self.handler: Handler | None = handler
        own = vars(model).get("forward")
        self._ours: dict[str, Any] = {
            "forward": self._diverting_forward(),
            "__reduce_ex__": self._reduce,
            "__deepcopy__": self._deep_copy,
            DATA_PARALLEL_COPY: self._refuse_data_parallel,
        }
        self._theirs = {name: vars(model)[name] for name in self._ours if name in vars(model)}
        vars(model).update(self._ours)
        is_bound = isinstance(own, MethodType) and own.__self__ is model
        plain = type(model).forward if own is None else own.__func__ if is_bound else partial(_without_model, own)
        vars(self._ours["forward"].__func__)[_PLAIN] = id(self._ours["forward"].__func__), plain

    @staticmethod
    def of(model: object) -> "Overrides | None":
        overrides = getattr(getattr(model, "__dict__", {}).get("__reduce_ex__"), "__self__", None)
        return overrides if isinstance(overrides, Overrides) and overrides.model is model else None

    def plain_forward(self, model: nn.Module) -> Callable[..., Any]:
        """What `model.forward` would be without us."""
        forward: Callable[..., Any] = self._theirs.get("forward") or MethodType(type(model).forward, model)
        return forward

    def remove(self) -> None:
        self._strip(vars(self.model))
        self.handler = None

    def plain_twin(self, *, unwrapped: bool = False) -> nn.Module:
        """A shallow copy without our entries, and if `unwrapped`, without what others wrapped around our `forward`."""
        twin = object.__new__(type(self.model))
        vars(twin).update(vars(self.model), **(self._ours if unwrapped else {}))
        self._strip(vars(twin))
        return twin

    def _strip(self, attributes: dict[str, Any]) -> None:
        for name, value in self._ours.items():
            if attributes.get(name) is value:
                if name in self._theirs:
                    attributes[name] = self._theirs[name]
                else:
                    del attributes[name]

    def _diverting_forward(self) -> MethodType:
        # A real bound method, since libraries that wrap `forward` reach for its `__func__` and bind that to copies.
        def forward(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if self.handler is None or model is not self.model:
                return self.plain_forward(model)(*args, **kwargs)
            return self.handler(args, kwargs)

        plain = self.model.forward
        if isinstance(plain, MethodType):
            update_wrapper(forward, plain.__func__)
        else:
            signature = inspect.signature(plain)
            receiver = inspect.Parameter("_model", inspect.Parameter.POSITIONAL_ONLY)
            vars(forward)["__signature__"] = signature.replace(parameters=[receiver, *signature.parameters.values()])
        return MethodType(forward, self.model)

    def _reduce(self, protocol: SupportsIndex) -> Any:
        return self.plain_twin().__reduce_ex__(protocol)

    def _deep_copy(self, memo: dict[int, Any]) -> nn.Module:
        # A twin will not do here: a class's own `__deepcopy__` must see the model itself, to which its parts may
        # refer. A call from another thread in the meantime merely runs whole.
        attributes = vars(self.model)
        ours = {name: value for name, value in self._ours.items() if attributes.get(name) is value}
        self._strip(attributes)
        try:
            return copy.deepcopy(self.model, memo)
        finally:
            attributes.update(ours)

    def _refuse_data_parallel(self) -> NoReturn:
        raise RuntimeError(
            f"{type(self.model).__name__} is parallelized by abreast, so DataParallel cannot copy it. "
            "Remove the DataParallel wrapper, or call abreast.release(model) first." + trainer_advice()
        )
