"""`parallel_apply` calls each replica on its device, under the caller's settings."""

import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .._batch.tree import flatten, is_container
from .._system.interrupts import run_interruptibly
from .._torch.autograd import without_saved_tensor_hooks
from .._torch.devices import Device, as_device, has_streams, made_current, shortest_name
from .._torch.modes import active_transform
from .._torch.modules import REPLICA_FLAG
from .checks import checked_device, refuse, require_callable, require_keywords, require_sized
from .repeated_rows import ShareArguments, warn_of_repeated_rows
from .run_queues import RunQueues
from .scheduling import Schedule, repeatable_by_a_checkpoint


def parallel_apply(
    modules: Sequence[Callable[..., Any]],
    inputs: Sequence[Any],
    kwargs_tup: Sequence[dict[str, Any]] | None = None,
    devices: Sequence[Device | None] | None = None,
) -> list[Any]:
    """Call each module on its input, which is a tuple or list of arguments, or else the one argument.

    Each runs with its device as the current one, by default that of its first tensor. Modules on different devices
    run at the same time, unless they share a random generator.
    """
    outputs = apply_to_shares(modules, inputs, kwargs_tup, devices)
    if all(getattr(module, REPLICA_FLAG, False) for module in modules):  # Unrelated modules may well get one input.
        warn_of_repeated_rows(share_arguments(inputs, kwargs_tup), outputs)
    return outputs


def share_arguments(inputs: Sequence[Any], kwargs_tup: Sequence[dict[str, Any]] | None) -> list[ShareArguments]:
    """Return the arguments of each replica's call."""
    positional = [it if isinstance(it, tuple | list) else (it,) for it in map(inputs.__getitem__, range(len(inputs)))]
    return [ShareArguments(args, {} if kwargs_tup is None else kwargs_tup[at]) for at, args in enumerate(positional)]


def apply_to_shares(
    modules: Sequence[Callable[..., Any]],
    inputs: Sequence[Any],
    kwargs_tup: Sequence[dict[str, Any]] | None,
    devices: Sequence[Device | None] | None,
) -> list[Any]:
    """Do what `parallel_apply` does, without looking for a batch that comes back repeated."""
    require_sized("modules", modules, "a list of modules, such as replicate() returns")
    for name, values in {"inputs": inputs, "kwargs_tup": kwargs_tup, "devices": devices}.items():
        if values is not None or name == "inputs":
            require_sized(name, values, "a list with one entry for each module")
        if values is not None and len(values) != len(modules):
            raise AssertionError(f"There are {len(modules)} modules, but {len(values)} {name}. Pass one for each.")
    if isinstance(kwargs_tup, Mapping) and 0 not in kwargs_tup:
        refuse("kwargs_tup", kwargs_tup, "a list with one dict of keyword arguments for each module")
    calls: list[Callable[[], Any]] = []
    targets: list[torch.device] = []
    for rank, (module, (args, kwargs)) in enumerate(zip(modules, share_arguments(inputs, kwargs_tup), strict=True)):
        require_callable(f"modules[{rank}]", module)
        require_keywords(f"kwargs_tup[{rank}]", kwargs)
        named = None if devices is None else devices[rank]
        targets.append(_device_of(module, args, kwargs) if named is None else checked_device(f"devices[{rank}]", named))
        stream = torch.accelerator.current_stream(targets[rank]) if has_streams(targets[rank]) else None
        calls.append(partial(_call, rank, targets[rank], stream, module, args, kwargs))
    return _run_all(calls, targets, modules)


def _run_all(calls: list[Callable[[], Any]], targets: list[torch.device], modules: Sequence[object]) -> list[Any]:
    if len(set(targets)) > 1:
        # The backward pass has a thread for each device. With an enclosing checkpoint's hooks in every replica, they
        # would all start to recompute it at once.
        calls[1:] = map(without_saved_tensor_hooks(), calls[1:])
    with repeatable_by_a_checkpoint(targets):
        if len(calls) < 2 or torch.compiler.is_compiling():
            return [call() for call in calls]
        kinds = {"cpu", *(target.type for target in targets)}
        if transform := active_transform(count_hooks=len(set(targets)) == 1):  # It belongs to this thread.
            outputs = run_interruptibly((queues := RunQueues(calls, [range(len(calls))], kinds)).run)
            if queues.were_broken_up:
                raise RuntimeError(
                    f"The replicas wait for each other, so they need threads of their own, which {transform} cannot "
                    "reach. Call the module itself under it."
                )
            return outputs
        schedule = Schedule(modules[0], targets)
        queues = RunQueues(calls, schedule.queues, kinds)
        return schedule.review(run_interruptibly(queues.run), queues.were_broken_up)


def _device_of(module: object, args: Sequence[Any], kwargs: dict[str, Any]) -> torch.device:
    tensors: Iterable[Tensor] = [leaf for leaf in flatten((args, kwargs), is_container)[0] if isinstance(leaf, Tensor)]
    if isinstance(module, nn.Module):
        tensors = [*tensors, *module.parameters()]
    devices = [tensor.device for tensor in tensors]
    # A GPU module may well take some arguments, such as lengths, from the host.
    return min(devices, key=lambda device: device.type == "cpu") if devices else as_device(None)


def _call(
    rank: int,
    device: torch.device,
    stream: torch.Stream | None,
    module: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
) -> Any:
    try:
        with made_current(device, stream):
            return module(*args, **kwargs)
    except Exception as error:
        _say_where(error, f"in replica {rank} on device {shortest_name(device)}")
        raise error.with_traceback(None) from error.__cause__


def _say_where(error: Exception, where: str) -> None:
    """Give an error the message that torch would. It stays the same object, with its type and attributes."""
    message = f"Caught {type(error).__name__} {where}.\nOriginal {''.join(traceback.format_exception(error))}"
    args, error.args = error.args, (_Verbatim(message) if isinstance(error, KeyError) else message,)
    try:
        is_shown = message in str(error)
    except Exception:
        is_shown = False
    if not is_shown:  # Its class builds the message from something else.
        error.args = args
        error.add_note(message)


class _Verbatim(str):
    """A string that is its own `repr`, which `KeyError` shows. An ordinary one would put a traceback on one line."""

    __repr__ = str.__str__
