"""A proxy is what the user's code holds in the place of a sharded tensor.

It is a `torch.Tensor` without memory, which has the whole batch's shape. All that is known of it is in its handle.
Autograd never holds a proxy, so a proxy that is alive is one that the user's code can still reach. Every other tensor
in the caller is an ordinary one, with ordinary autograd.
"""

import copy
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._program.tape import anchor
from .._program.templates import CallTemplate
from .._sharding.calls import operands_of, tensors_in
from .._sharding.functions import traits_of
from .._sharding.tensor import Spec
from .._torch.compilers import never_compile
from .._torch.modes import without_function_modes
from .._torch.swapping import profiled, swap_contents
from .._torch.tensors import forbid_data_pointer, make_wrapper
from .ports import Port
from .team import Register, Team


class Owner(ABC):
    """The controller that a proxy belongs to."""

    team: Team

    @abstractmethod
    def is_in_session_here(self) -> bool:
        """Tell whether this thread has a session of this controller's."""

    @abstractmethod
    def can_resume(self) -> bool:
        """Tell whether a call on one of its large outputs could be split now."""

    @abstractmethod
    def resume(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Split a call on large outputs, after the model's call has returned."""

    @abstractmethod
    def gather_output(self, proxy: Tensor) -> None:
        """Make a large output whole."""

    @abstractmethod
    def serve_escaped(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run an operator that has been given a proxy by code which no function mode sees."""


class ViewCall(NamedTuple):
    """The call that has made some views of one tensor."""

    register: Register
    template: CallTemplate
    has_grad: bool
    """Whether grad mode was on."""
    has_many: bool
    """Whether the function gives a sequence of views, as `chunk` does."""

    def of(self, tensor: Tensor) -> list[Tensor]:
        """Make the same views of an ordinary tensor."""
        with torch.set_grad_enabled(self.has_grad):
            return tensors_in(self.template([tensor]))


class Handle:
    """The controller's record of a sharded tensor. It outlives its proxy for as long as a view of that is alive."""

    __slots__ = ("__del__", "__dict__", "__weakref__", "has_history", "local", "number", "owner", "proxy", "spec")

    # One is made for every call, so what most of them never change is left to the class.
    token: Tensor | None = None
    """Once its segment is sealed, an ordinary tensor without memory that has its place in the user's graph."""
    port: Port | None = None
    segment: object = None
    """For a handle with a token, the segment on whose tape its register has been entered again."""
    is_kept = False
    """Whether only abreast holds the proxy, for a backward pass. It then stays sharded when the call ends."""
    parent: "Handle | None" = None
    """The tensor whose memory it shares. The next three say how."""
    view: ViewCall | None = None
    position = 0
    follows_parent = False
    """Whether autograd takes it for a view, which it does not after `detach`."""
    is_fragile = False
    """Whether autograd forbids its use after an edit, as with a view from `chunk`, or one taken under `no_grad`."""
    family: "list[weakref.ref[Handle]] | None" = None
    """For a handle without a parent, all its descendants, in the order in which they were made."""
    edited_at = 0
    """For a handle without a parent, the serial number of the last instruction that edited its memory."""
    _register: Register | None = None

    def __init__(self, owner: Owner, number: int, local: Tensor, spec: Spec, has_history: bool) -> None:
        """The workers have their parts in the register with this number, which is freed when the handle goes."""
        self.owner, self.number, self.local, self.spec = owner, number, local, spec
        self.has_history = has_history
        """Whether a gradient can flow back from it."""
        self.proxy: Callable[[], Tensor | None] = type(None)
        self.__del__: Callable[[], Any] = partial(owner.team.stream.append, number)

    @property
    def register(self) -> Register:
        """The handle's register. The caller's replica fills it only on demand, since a shortcut needs none."""
        if self._register is None:
            registers = self.owner.team.replica.registers
            self._register, self.__del__ = Register(self.number, registers, self.__del__), type(None)
            registers[self.number] = self.local, self.spec
        return self._register

    def move_to(self, register: Register) -> None:
        """Stand for the tensor in a register from now on."""
        if register.number != self.number:
            self.__del__()
        self._register, self.number, self.local, self.__del__ = register, register.number, register.local, type(None)

    @property
    def root(self) -> "Handle":
        """The ancestor that owns the memory."""
        handle = self
        while handle.parent is not None:
            handle = handle.parent
        return handle

    def relatives(self) -> list["Handle"]:
        """Return all that share its memory, each after its parent."""
        root = self.root
        if not root.family:
            return [root]
        descendants = [it for reference in root.family if (it := reference()) is not None and it.parent is not None]
        root.family = list(map(weakref.ref, descendants))
        return [root, *descendants]

    def descend_from(self, parent: "Handle", view: ViewCall | None, position: int, is_detached: bool) -> None:
        """Make it a view of `parent`. Without a call, it has the same elements."""
        self.parent, self.view, self.position = parent, view, position
        self.follows_parent = not is_detached and view is not None and view.has_grad
        self.is_fragile = not is_detached and (parent.is_fragile or view is None or view.has_many or not view.has_grad)
        root = parent if parent.parent is None else parent.root
        if root.family is None:
            root.family = [weakref.ref(self)]
        else:
            root.family.append(weakref.ref(self))


HANDLES: dict[int, Handle] = {}
"""The handle of every proxy in the process, by the proxy's `id`."""


class _Staying(weakref.ref[Tensor]):
    """A proxy that outlives its call."""

    __slots__ = ("handle",)
    handle: Handle


STAYING: dict[int, _Staying] = {}
"""The large outputs that are still with the replicas, by their `id`."""


class _Wrapper(Tensor):
    """The class that a proxy is made as. Only a tensor of such a class is handed to Python by the dispatcher."""

    @classmethod
    def __torch_dispatch__(cls, *_: Any) -> Any:
        raise AssertionError


def new_proxy(handle: Handle) -> Tensor:
    proxy: Tensor = make_wrapper(_Wrapper, *handle.spec.wrapper, False, handle.has_history)
    forbid_data_pointer(proxy)  # A C extension then gets an error, and not a null pointer.
    proxy.__class__ = Tensor  # So that `type(x) is torch.Tensor`.
    HANDLES[key := id(proxy)] = handle
    handle.proxy = weakref.ref(proxy, partial(HANDLES.pop, key))
    return proxy


def show_histories(owner: Owner) -> None:
    """Make the proxies that have a history look to the compiler as if autograd knew of that."""
    with without_function_modes(), torch.inference_mode(False), torch.enable_grad(), profiled(False):
        for handle in [*HANDLES.values()]:
            proxy = handle.proxy()
            if handle.owner is owner and proxy is not None and proxy.requires_grad and proxy.is_leaf:
                _History.apply(anchor(), [proxy.requires_grad_(False)])  # type: ignore[no-untyped-call]


class _History(torch.autograd.Function):
    """A node that only keeps a proxy from being a leaf. No gradient ever reaches it."""

    @staticmethod
    def forward(ctx: Any, _: Tensor, proxy: list[Tensor]) -> Tensor:
        return proxy[0]


def attach(proxy: Tensor, handle: Handle) -> None:
    HANDLES[key := id(proxy)] = handle
    handle.proxy = weakref.ref(proxy, partial(HANDLES.pop, key))


def stay(proxy: Tensor, cls: type[Tensor]) -> None:
    """Let a proxy outlive its call as an instance of `cls`, until it is detached."""
    record = _Staying(proxy, partial(STAYING.pop, id(proxy)))
    record.handle = HANDLES[id(proxy)]
    STAYING[id(proxy)], proxy.__class__ = record, cls


def detach(proxy: Tensor) -> Handle:
    """Separate a proxy from its handle, as if it had died."""
    handle = HANDLES.pop(id(proxy))
    handle.proxy = type(None)
    if STAYING.pop(id(proxy), None) is not None:
        proxy.__class__ = Tensor
    return handle


def become(target: Tensor, other: Tensor) -> None:
    """Turn a tensor or proxy into another, wherever it is held. It keeps its class and attributes. `other` is spent."""
    swap_contents(target, other)
    if id(target) in HANDLES:
        detach(target)
    if id(other) in HANDLES:
        attach(target, detach(other))


@partial(never_compile, nor_its_callees=True)
def dispatch(func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    """The `__torch_dispatch__` of every proxy."""
    for tensor in operands_of(args, kwargs):
        if (handle := HANDLES.get(id(tensor))) is not None:
            return handle.owner.serve_escaped(func, args, kwargs or {})
    return func(*args, **kwargs or {})  # Another thread has just made it whole.


class Lost(Tensor):
    """A proxy whose rows are gone. It still has its shape, and any other use raises an error that says why."""

    _error: BaseException

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if traits_of(func).asks:
            with without_function_modes():
                return func(*args, **kwargs or {})
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise copy.copy(next(it for it in operands_of(args, kwargs) if type(it) is cls)._error)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<a tensor of shape {tuple(self.shape)} whose rows were lost>"


def lose(proxy: Tensor, error: BaseException) -> None:
    """Make every later use of a proxy raise `error`, which must have no traceback."""
    detach(proxy)
    proxy.__class__ = Lost
    vars(proxy)["_error"] = error
