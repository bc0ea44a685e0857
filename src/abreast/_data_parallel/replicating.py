"""`replicate` makes a copy of a module on each device, whose gradients flow to the original."""

from collections.abc import Iterable, Sequence
from functools import partial
from itertools import chain
from typing import Any, TypeVar, cast

import torch
from torch import nn

from .._system.lifetimes import WeakMap, finalize
from .._torch.devices import Device
from .broadcasting import broadcast
from .checks import checked_devices, require_module
from .gathering import tensors_in
from .layout import lay_out_like_torch
from .module_copies import ModuleCopier, SelfReferences

Model = TypeVar("Model", bound=nn.Module)

_self_references = WeakMap[nn.Module, SelfReferences]()


def replicate(network: Model, devices: Iterable[Device], detach: bool = False) -> list[Model]:
    """Return a copy of `network` on each device. It must be on the first, and the first copy uses its very memory.

    The copies' parameters are not leaves: their gradients add up in the original's. With `detach`, or with gradients
    off, they are plain tensors without a graph.
    """
    require_module("network", network)
    targets = checked_devices("devices", devices)
    if not targets:
        return []
    copier = ModuleCopier(network)
    replicas = [copier.shallow_copies() for _ in targets]
    if any(tensor.device != targets[0] for tensor in copier.tensors):
        require_on(targets[0], network)
    # Every other replica gets copies, even on the same device, so that an edit in `forward` counts once.
    rows = broadcast(copier.tensors, targets[1:], torch.is_grad_enabled() and not detach)
    for modules, tensors in zip(replicas, rows, strict=True):
        _self_references[modules[0]] = copier.fill(modules, tensors)
        for module in modules:
            lay_out_like_torch(module)
    return [cast(Model, modules[0]) for modules in replicas]


def require_on(device: torch.device, module: nn.Module) -> None:
    """Raise an error that names the first parameter or buffer of `module` that is not on `device`, if any."""
    for name, tensor in chain(module.named_parameters(), module.named_buffers()):
        if tensor.device != device:
            raise RuntimeError(
                f"module must have its parameters and buffers on device {device} (device_ids[0]), but {name} is on "
                f"{tensor.device}. Call module.to({str(device)!r}), or list that device first."
            )


def original_of(replica: nn.Module) -> nn.Module:
    """Return the module that `replicate` made `replica` from, or `replica` itself if it was not made so."""
    return _self_references[replica].model if replica in _self_references else replica


class Lease:
    """A lease frees unused replicas as soon as it is dropped, without waiting for the garbage collector."""

    def __init__(self, replicas: Sequence[nn.Module]) -> None:
        self._self_references = [references for replica in replicas if (references := _self_references.get(replica))]
        if self._self_references:
            finalize(self, partial(_free_if_unused, self._self_references)).atexit = False

    def extend_to_graph_of(self, output: object) -> None:
        """Keep the lease alive as long as the graph of `output`, since checkpointing calls the replicas in backward."""
        if self._self_references:
            for leaf in tensors_in(output):
                if leaf.grad_fn is not None:
                    cast(dict[Any, Any], leaf.grad_fn.metadata)[self] = None


def _free_if_unused(self_references: Sequence[SelfReferences]) -> None:
    for references in self_references:
        references.free_if_unused()
