"""`replicate`: a copy of a module on each device, whose gradients flow to the original."""

import weakref
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any, TypeVar, cast

import torch
from torch import nn

from .._torch.devices import Device
from .broadcasting import broadcast
from .checks import checked_devices, require_module
from .gathering import tensors_in
from .layout import lay_out_like_torch
from .module_template import ModuleTemplate, SelfReferences

Model = TypeVar("Model", bound=nn.Module)

_ties: weakref.WeakKeyDictionary[nn.Module, SelfReferences] = weakref.WeakKeyDictionary()


def replicate(network: Model, devices: Iterable[Device], detach: bool = False) -> list[Model]:
    """A copy of `network` on each device. It must be on the first, and the first copy uses its very memory.

    The copies' parameters are not leaves: their gradients add up in the original's. With `detach`, or with gradients
    off, they are plain tensors without a graph.
    """
    require_module("network", network)
    targets = checked_devices("devices", devices)
    if not targets:
        return []
    template = ModuleTemplate(network)
    hollow = [template.hollow_copy() for _ in targets]
    if any(tensor.device != targets[0] for tensor in template.tensors):
        require_on(targets[0], network)
    # Every other replica gets copies, even on the same device, so that an edit in `forward` counts once.
    rows = broadcast(template.tensors, targets[1:], torch.is_grad_enabled() and not detach)
    for modules, tensors in zip(hollow, rows, strict=True):
        _ties[modules[0]] = template.fill(modules, tensors)
        for module in modules:
            lay_out_like_torch(module)
    return [cast(Model, modules[0]) for modules in hollow]


def require_on(device: torch.device, module: nn.Module) -> None:
    for name, tensor in chain(module.named_parameters(), module.named_buffers()):
        if tensor.device != device:
            raise RuntimeError(
                f"module must have its parameters and buffers on device {device} (device_ids[0]), but {name} is on "
                f"{tensor.device}. Call module.to({str(device)!r}), or list that device first."
            )


def original_of(replica: nn.Module) -> nn.Module:
    """The module that `replicate` made this one from, or else itself."""
    return _ties[replica].model if replica in _ties else replica


class Lease:
    """When it is dropped, the replicas are freed without waiting for the garbage collector, unless they are in use."""

    def __init__(self, replicas: Sequence[nn.Module]) -> None:
        self._ties = [ties for replica in replicas if (ties := _ties.get(replica))]

    def extend_to_graph_of(self, output: object) -> None:
        """Activation checkpointing calls the replicas again in the backward pass."""
        if self._ties:
            for leaf in tensors_in(output):
                if leaf.grad_fn is not None:
                    cast(dict[Any, Any], leaf.grad_fn.metadata)[self] = None

    def __del__(self) -> None:
        for ties in self._ties:
            ties.free_if_unused()
