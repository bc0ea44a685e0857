"""`parallelize`, `release` and `status` check their arguments here, and hand over to the model's engine."""

import math
from collections.abc import Sequence
from functools import partial
from typing import TypeVar

import torch
from torch import nn

from ._batch.dims import AUTO, Dims, check_dims
from ._engine import Engine
from ._options import TIMEOUT, Options
from ._status import Status
from ._system.interrupts import run_interruptibly
from ._system.support import require_support
from ._torch.devices import GPU, Devices, resolve
from ._workers.launcher import Launcher
from ._workers.local_launcher import LocalLauncher
from ._workers.ray_launcher import RayCluster, RayLauncher

Model = TypeVar("Model", bound=nn.Module)


def parallelize(
    model: Model,
    devices: Devices | RayCluster = None,
    *,
    methods: Sequence[str] = (),
    in_dims: Dims = AUTO,
    out_dims: Dims = AUTO,
    verify: bool = True,
    timeout: float = TIMEOUT,
) -> Model:
    """Make every call of `model` run on several CPU cores, GPUs or nodes, each with a share of the batch's rows.

    The model is changed in place and returned. A call gives what the plain model gives on the whole batch, up to
    rounding. One that cannot be split so runs whole, with a `NotSplitWarning` that says why.

    Args:
        model: Any module, or part of one. If it is parallelized already, the new arguments replace the old.
        devices: `None` offers every GPU if the model is on one, and else each usable core. Each call then gets as many
            replicas as pay off, which may be the plain model. A count, a list such as `["cpu", "cpu"]` or `[0, 1]`, or
            a `RayCluster` is used as given.
        methods: The names of other methods to split, besides `forward`, a transformers model's `generate` and a
            Lightning module's steps.
        in_dims: Where the arguments of `forward` have their rows, which spares abreast the guess: an axis,
            `None` for what every replica gets whole, or `"items"` for a list with one for each row. A tuple or a dict
            by name gives one for each argument, and may follow it further.
        out_dims: With `verify=False`, the same for the output, which may also be the shares' `"mean"` or `"sum"`.
        verify: `False` promises that `forward` treats each row by itself. It then sees only its share, untracked, and
            hooks on inner layers run in every replica. BatchNorm and torch's losses are still the whole batch's.
        timeout: The seconds to wait for a worker before raising `WorkerError`. Start-up does not count.
    """
    run_interruptibly(_parallelize, model, devices, Options(in_dims, out_dims, verify, methods), timeout)
    return model


def _parallelize(model: nn.Module, devices: Devices | RayCluster, options: Options, timeout: float) -> None:
    launcher = launcher_for(devices, device_of(model, "parallelize"))
    if isinstance(timeout, bool) or not isinstance(timeout, int | float) or not 0 < timeout < math.inf:
        raise ValueError(f"timeout={timeout!r} is not a number of seconds. Pass one that is positive and finite.")
    if not isinstance(options.verify, bool):
        raise TypeError(f"verify={options.verify!r} is neither True nor False.")
    check_dims(model.forward, options.in_dims, options.out_dims)
    _check_methods(model, options.methods)
    _start(model, launcher, options._replace(methods=tuple(options.methods)), float(timeout), devices is None)


def _start(model: nn.Module, launcher: Launcher, options: Options, timeout: float, chooses: bool) -> Engine:
    release(model)
    engine = Engine(model, launcher, options, timeout, chooses)
    if chooses:
        engine.on_move = partial(_follow_move, options, timeout)
    return engine


def _follow_move(options: Options, timeout: float, model: nn.Module) -> Engine | None:
    """Offer the devices that suit the model where it is now, as a trainer may have moved it."""
    try:
        device = device_of(model, "parallelize")
    except ValueError:  # The call runs whole, with a warning.
        return None
    return _start(model, launcher_for(None, device), options, timeout, chooses=True)


def _check_methods(model: nn.Module, methods: Sequence[str]) -> None:
    if not isinstance(methods, list | tuple | set) or not all(isinstance(name, str) for name in methods):
        raise TypeError(f'methods={methods!r} is not a list of names. Pass one such as methods=("encode",).')
    for name in methods:
        method, title = getattr(model, name, None), f"{type(model).__name__}.{name}"
        if isinstance(method, nn.Module):
            raise ValueError(f"{title} is a submodule, not a method. Pass it to parallelize() as the model.")
        if not callable(method) or (hasattr(nn.Module, name) and name != "forward"):
            raise ValueError(f"methods names {title}, which is not a method of the model's own. Check its spelling.")


def release(model: nn.Module) -> None:
    """Stop the workers and leave the plain model, with its parameters in ordinary memory. Safe on a plain model."""
    if engine := Engine.of(model):
        run_interruptibly(engine.release)


def status(model: nn.Module) -> Status:
    """Return how a parallelized model is set up, and how its calls have run so far."""
    if engine := Engine.of(model):
        return engine.status()
    raise ValueError(
        f"This {type(model).__name__} is not parallelized. Pass the module that abreast.parallelize() returned: "
        "a copy of it is plain, and so is the module after abreast.release()."
    )


def launcher_for(devices: Devices | RayCluster, model_device: torch.device) -> Launcher:
    if isinstance(devices, RayCluster):
        return RayLauncher(devices, model_device)
    return LocalLauncher.of(resolve(devices, model_device))


def device_of(model: nn.Module, function: str) -> torch.device:
    """Return the device that the model is on. Raise if it is no model that `function` can take."""
    require_support(function)
    name = type(model).__name__
    if not isinstance(model, nn.Module):
        raise TypeError(f"{function}() takes an instance of torch.nn.Module, not a {name}.")
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        raise TypeError(f"parallelize() replaces {name}. Pass {function}() the inner model, wrapper.module.")
    if isinstance(model, torch.jit.ScriptModule):
        raise TypeError(f"{function}() cannot divert a scripted module. Pass the one it was made from.")
    named: list[tuple[str, torch.Tensor]] = [*model.named_parameters()] or [*model.named_buffers()]
    places = {tensor.device: path for path, tensor in reversed(named)}
    for device, path in places.items():
        if device.type not in ("cpu", GPU):
            raise ValueError(f"{name}.{path} is on {device}, but {function}() needs the CPU or a CUDA GPU. Move it.")
    if len(places) > 1:
        spread = " and ".join(f"{path} on {device}" for device, path in places.items())
        raise ValueError(f"{name} has {spread}. Move all of it to one device, with model.to().")
    return next(iter(places), torch.device("cpu"))
