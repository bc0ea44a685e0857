"""`DataParallel` and `data_parallel` run a call in four steps: scatter, replicate, apply and gather."""

from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from numbers import Integral
from typing import Any, TypeVar

import torch
from torch import nn

from .._batch.tree import map_tensors
from .._system.lifetimes import WeakMap
from .._torch.devices import Device, accelerator, as_device, as_devices, shortest_name
from .._torch.modules import MEMBER_TABLES
from .._torch.rng import Rewind
from . import checks
from .applying import apply_to_shares, share_arguments
from .gathering import gather
from .repeated_rows import repeated_batch, uncut_batches
from .replicating import Lease, replicate, require_on
from .scattering import scatter_kwargs

Model = TypeVar("Model", bound=nn.Module)

_PREFIX = "module."

_known_batches = WeakMap[nn.Module, set[tuple[str, type]]]()
"""For each module, the place and type of the arguments that have turned out to be batches which cannot be cut."""


class DataParallel(nn.DataParallel[Model]):
    """A drop-in for `torch.nn.DataParallel` that works on any devices.

    Each call splits the tensors among its arguments along `dim`, runs a copy of `module` on each device's share, and
    gathers the outputs. As in torch, BatchNorm sees one share at a time, and only the first copy's edits of parameters
    and buffers last. For the plain model's results, and for speed on CPU cores, use `abreast.parallelize`.

    Args:
        module: It must be on the first device by the time of a call.
        device_ids: GPU indices, or any devices, such as `["cpu", "cpu"]`. One may repeat. By default every GPU.
            On a machine without GPUs, the default and GPU indices both mean that `module` is simply called.
        output_device: Where the outputs are gathered. By default the first device.
        dim: The batch axis of the arguments and outputs.
    """

    __module__ = "abreast"  # The name under which `torch.save` finds it, in every release.

    device_ids: list[Any]
    output_device: Any

    def __init__(
        self,
        module: Model,
        device_ids: Iterable[Device] | None = None,
        output_device: Device | None = None,
        dim: int = 0,
    ) -> None:
        nn.Module.__init__(self)  # Not torch's wrapper's, which knows only GPUs.
        devices = _devices_for(device_ids)
        # As in torch, any function will do while calls are only passed through.
        (checks.require_module if devices else checks.require_callable)("module", module)
        checks.require_device_name("output_device", output_device)
        checks.require_integer("dim", dim)
        self.module = module
        self.dim = dim
        self.device_ids = []
        if devices:
            self.device_ids = list(map(shortest_name, devices))
            self.output_device = shortest_name(_output_device(output_device, devices))
            self.src_device_obj = devices[0]
            if len(devices) == 1:
                module.to(devices[0])

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        if not self.device_ids:
            return self.module(*inputs, **kwargs)
        steps = self.scatter, self.replicate, self.parallel_apply, self.gather
        return _uncompiled(_run)(self.module, inputs, kwargs, self.device_ids, self.output_device, self.dim, *steps)

    def scatter(self, inputs: tuple[Any, ...], kwargs: dict[str, Any] | None, device_ids: Sequence[Device]) -> Any:
        return scatter_kwargs(inputs, kwargs, device_ids, self.dim)

    def replicate(self, module: Model, device_ids: Sequence[Device]) -> list[Model]:
        return replicate(module, device_ids)

    def parallel_apply(self, replicas: Sequence[Model], inputs: Sequence[Any], kwargs: Any) -> list[Any]:
        return apply_to_shares(replicas, inputs, kwargs, self.device_ids[: len(replicas)])

    def gather(self, outputs: Any, output_device: Device) -> Any:
        return gather(outputs, output_device, self.dim)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            # Python's protocols, such as `__deepcopy__`, must find the wrapper's own or none.
            if name == "module" or name.startswith("__"):
                raise
        return getattr(self.module, name)

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        """Load a `state_dict` of the wrapper, or of the bare module."""
        # The keys are renamed below, which a larger model calls too. But only here are the layers' versions in reach.
        if hasattr(state_dict, "_metadata") and self._lacks_prefix(state_dict):
            versions = {(_PREFIX + path).rstrip("."): entry for path, entry in state_dict._metadata.items()}
            state_dict = OrderedDict(state_dict)
            vars(state_dict)["_metadata"] = versions
        return super().load_state_dict(state_dict, strict, assign)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        keys = [key.removeprefix(prefix) for key in state_dict if key.startswith(prefix)]
        own = {name for table in MEMBER_TABLES for name in vars(self)[table]} - {"module"}  # A subclass's.
        keys = [key for key in keys if key.partition(".")[0] not in own]
        if self._lacks_prefix(keys):
            state_dict.update({prefix + _PREFIX + key: state_dict.pop(prefix + key) for key in keys})
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def _lacks_prefix(self, keys: Collection[str]) -> bool:
        if not any(key.startswith(_PREFIX) for key in keys):
            return True
        if not hasattr(self.module, "module"):
            return False
        own = self.module.state_dict().keys()
        return len(own & set(keys)) > len({_PREFIX + key for key in own}.intersection(keys))


def data_parallel(
    module: nn.Module,
    inputs: Any,
    device_ids: Iterable[Device] | None = None,
    output_device: Device | None = None,
    dim: int = 0,
    module_kwargs: dict[str, Any] | None = None,
) -> Any:
    """Call `module` as `DataParallel` would. `inputs` is a tuple of arguments, the one argument, or `None` for none."""
    checks.require_module("module", module)
    checks.require_integer("dim", dim)
    if module_kwargs is not None:
        checks.require_keywords("module_kwargs", module_kwargs)
    if not isinstance(inputs, tuple):
        inputs = () if inputs is None else (inputs,)
    devices = _every_gpu() if device_ids is None else checks.checked_devices("device_ids", device_ids)
    if not devices:
        raise RuntimeError("data_parallel() has no device to run on. Pass device_ids, such as ['cpu', 'cpu'].")

    def apply(replicas: Sequence[nn.Module], shares: Sequence[Any], kwargs: Any) -> list[Any]:
        return apply_to_shares(replicas, shares, kwargs, devices[: len(replicas)])

    steps = partial(scatter_kwargs, dim=dim), replicate, apply, partial(gather, dim=dim)
    target = _output_device(output_device, devices)
    return _uncompiled(_run)(module, inputs, module_kwargs, devices, target, dim, *steps)


def _run(
    module: nn.Module,
    inputs: tuple[Any, ...],
    kwargs: dict[str, Any] | None,
    devices: Sequence[Device],
    output_device: Device,
    dim: int,
    scatter: Callable[..., Any],
    replicate: Callable[..., Any],
    apply: Callable[..., Any],
    gather: Callable[..., Any],
) -> Any:
    with torch.profiler.record_function("DataParallel.forward"):
        shares, share_kwargs = scatter(inputs, kwargs, devices)
        if not shares and not share_kwargs:
            shares, share_kwargs = ((),), ({},)
        if len(devices) == 1:
            require_on(as_device(devices[0]), module)
            return module(*shares[0], **share_kwargs[0])
        calls, known = share_arguments(shares, share_kwargs or None), _known_batches.get(module) or ()
        uncut = uncut_batches(calls, dim)
        if not any(it.is_certain or (it.path, it.kind) in known for it in uncut):
            put_back = _saved_state(module, as_device(devices[0])) if uncut else None
            replicas = replicate(module, devices[: len(shares)])
            lease = Lease(replicas)
            try:
                outputs = apply(replicas, shares, share_kwargs)
                if (batch := repeated_batch(uncut, calls, outputs, dim)) is None:
                    output = gather(outputs, output_device)
            finally:
                del replicas  # Before the lease.
            if batch is None or put_back is None:
                lease.extend_to_graph_of(output)
                return output
            _known_batches.setdefault(module, set()).add((batch.path, batch.kind))
            put_back()

        require_on(first := as_device(devices[0]), module)
        (args,), (named,) = scatter(inputs, kwargs, devices[:1])
        output, target = module(*args, **named), as_device(output_device)
        return output if target == first else map_tensors(lambda it: it.to(target), output)


def _saved_state(module: nn.Module, device: torch.device) -> Callable[[], None]:
    """Return a function that undoes what a call does to the module's buffers and to the generators."""
    buffers, rewind = [(it, it.detach().clone()) for it in module.buffers()], Rewind(device)

    def put_back() -> None:
        rewind()
        for buffer, before in buffers:
            buffer.data.copy_(before)

    return put_back


def _uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keep `torch.compile` from tracing the copies and threads. A decorator would import the compiler for everyone."""
    return torch.compiler.disable(function) if torch.compiler.is_compiling() else function


def _every_gpu() -> list[torch.device]:
    kind = accelerator()
    if kind is None or kind == "mps":  # There torch's wrapper passes calls through too.
        return []
    return as_devices(range(torch.get_device_module(kind).device_count()))


def _devices_for(device_ids: Iterable[Device] | None) -> list[torch.device]:
    if device_ids is None:
        return _every_gpu()
    names = checks.device_names("device_ids", device_ids)
    if all(map(_names_a_gpu, names)) and not _every_gpu():
        return []
    return checks.checked_devices("device_ids", names)


def _output_device(name: Device | None, devices: Sequence[torch.device]) -> torch.device:
    return devices[0] if name is None else checks.checked_device("output_device", name)


def _names_a_gpu(name: object) -> bool:
    return isinstance(name, Integral) or str(name).partition(":")[0] == "cuda"
