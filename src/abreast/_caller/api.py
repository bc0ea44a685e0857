"""`parallelize`, `release` and `status`."""

import itertools
import math
from typing import TypeVar

import torch
from torch import nn

from .._devices import Devices, resolve
from .._mirror.overrides import Overrides
from .._private_torch import is_compiled_wrapper
from .engine import Engine, Status

Model = TypeVar("Model", bound=nn.Module)


def parallelize(model: Model, devices: Devices = None, *, timeout: float = 600.0) -> Model:
    """Make every call of `model` run on several CPU cores, each with a share of the batch's rows.

    The model is changed in place and returned. A call gives what the plain model gives on the whole batch, up to
    rounding. One that cannot be split so runs whole, with a `NotSplitWarning` that says why.

    Args:
        model: Any module, or part of one. If it is parallelized already, the new arguments replace the old.
        devices: `None` for one replica on each usable core, a count, or a list such as `["cpu", "cpu"]`.
        timeout: The seconds to wait for a worker before raising `WorkerError`. Start-up does not count.
    """
    _check_model(model)
    resolved = resolve(devices)
    if isinstance(timeout, bool) or not isinstance(timeout, int | float) or not 0 < timeout < math.inf:
        raise ValueError(f"timeout={timeout!r} is not a number of seconds. Pass one that is positive and finite.")
    release(model)
    Engine(model, resolved, float(timeout))
    return model


def release(model: nn.Module) -> None:
    """Stop the workers and leave the plain model, with its parameters in ordinary memory. Safe on a plain model."""
    if engine := _engine_of(model):
        engine.release()


def status(model: nn.Module) -> Status:
    """How a parallelized model is set up, and how its calls have run so far."""
    if engine := _engine_of(model):
        return engine.status()
    raise ValueError(
        f"This {type(model).__name__} is not parallelized. Pass the module that abreast.parallelize() returned: "
        "a copy of it is plain, and so is the module after abreast.release()."
    )


def _engine_of(model: nn.Module) -> Engine | None:
    overrides = Overrides.of(model)
    return overrides.handler if overrides and isinstance(overrides.handler, Engine) else None


def _check_model(model: nn.Module) -> None:
    name = type(model).__name__
    if not isinstance(model, nn.Module):
        raise TypeError(f"parallelize() takes an instance of torch.nn.Module, not a {name}.")
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        raise TypeError(f"parallelize() replaces {name}. Pass it the inner model, wrapper.module.")
    if isinstance(model, torch.jit.ScriptModule) or is_compiled_wrapper(model):
        raise TypeError(
            "parallelize() cannot divert a scripted or compiled module. Pass it the module it was made from."
        )
    for path, tensor in itertools.chain(model.named_parameters(), model.named_buffers()):
        if not tensor.is_cpu:
            raise ValueError(f"{name}.{path} is on {tensor.device}, but parallelize() runs on CPU. Call model.cpu().")
