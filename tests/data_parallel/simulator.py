"""This module simulates devices `sim:0` to `sim:3`, which compute on the CPU but are as strict as GPUs about devices.

Each has streams and a random generator of its own. Once installed they are the process's accelerator for good, so the
tests that use them run in a process of their own.
"""

import ctypes
import subprocess
import tempfile
import types
from pathlib import Path
from typing import NamedTuple

import torch
from torch.utils._pytree import tree_leaves, tree_map

COUNT = 4
aten = torch.ops.aten


class Transfer(NamedTuple):
    """This record logs one copy between two devices."""

    source: str
    target: str
    stream: int | None
    """The id of the target's current stream, if the target is simulated."""
    non_blocking: bool


transfers: list[Transfer] = []
recorded_streams: list[tuple[str, int]] = []
_generators = [torch.Generator() for _ in range(COUNT)]
_kept = []


class SimTensor(torch.Tensor):
    """This tensor claims to be on a simulated device, and keeps its data in a CPU tensor."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, host, device):
        form = {"strides": host.stride(), "storage_offset": host.storage_offset(), "dtype": host.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, host.shape, device=device, **form)
        tensor.host = host
        return tensor

    def __repr__(self):
        return f"{self.host!r} on {self.device}"

    def tolist(self):
        return self.host.tolist()

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is aten.record_stream.default:
            return recorded_streams.append((str(args[0].device), args[1].stream_id))
        if func is aten.copy_.default:
            return _copy(*args, **kwargs)
        if func is aten._conj.default:  # A wrapper cannot carry the bit that makes it lazy.
            func = aten._conj_physical.default
        if (composite := func.decompose(*args, **kwargs)) is not NotImplemented:  # Under inference mode.
            return composite

        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        devices = {tensor.device for tensor in tensors if tensor.ndim or not tensor.is_cpu}
        if len(devices) > 1:
            raise RuntimeError(f"Expected all tensors on the same device, but {func} got {sorted(map(str, devices))}")
        (source,) = devices
        device = _indexed(kwargs.get("device") or source)
        if func is aten._to_copy.default:
            _log(source, device, kwargs.get("non_blocking", False))
        if device.type == "sim" and "device" in kwargs:
            kwargs = kwargs | {"device": torch.device("cpu")}

        host_args, host_kwargs = tree_map(_host, (args, kwargs))
        with torch.autocast("cpu", enabled=False):
            result = _on_host(func, _generators[source.index], host_args, host_kwargs)
        if device.type != "sim":
            return result
        wrappers = {id(_host(tensor)): tensor for tensor in tensors} if func._schema.is_mutable else {}

        def wrap(value):
            if not isinstance(value, torch.Tensor):
                return value
            if id(value) not in wrappers:
                with torch.inference_mode(tensors[0].is_inference() if func.is_view else value.is_inference()):
                    return SimTensor(value, device)
            return wrappers[id(value)]

        return tree_map(wrap, result)


def _on_host(func, generator, args, kwargs):
    if func is aten.native_dropout.default:
        x, p, _ = args
        mask = torch.rand(x.shape, generator=generator) >= p
        return x * mask / (1 - p), mask
    if any(argument.name == "generator" for argument in func._schema.arguments):
        kwargs = kwargs | {"generator": generator}
    return func(*args, **kwargs)


def _host(value):
    return value.host if isinstance(value, SimTensor) else value


def _indexed(device):
    is_vague = device.type == "sim" and device.index is None
    return torch.device("sim", torch.accelerator.current_device_index()) if is_vague else device


def _log(source, target, non_blocking):
    if source != target:
        stream = torch.accelerator.current_stream(target).stream_id if target.type == "sim" else None
        transfers.append(Transfer(str(source), str(target), stream, non_blocking))


def _copy(target, source, non_blocking=False):
    _log(source.device, target.device, non_blocking)
    _host(target).copy_(_host(source))
    return target


def _empty(size, dtype=None, device=None, memory_format=None, **_):
    return SimTensor(torch.empty(size, dtype=dtype, memory_format=memory_format), _indexed(device))


def _empty_strided(size, stride, dtype=None, device=None, **_):
    return SimTensor(torch.empty_strided(size, stride, dtype=dtype), _indexed(device))


def _index(device):
    return device if isinstance(device, int) else _indexed(torch.device(device)).index


def _device_module():
    module = types.ModuleType("torch.sim")
    vars(module).update(
        _initialized=True,
        _is_in_bad_fork=lambda: False,
        is_available=lambda: True,
        is_initialized=lambda: True,
        device_count=lambda: COUNT,
        current_device=torch.accelerator.current_device_index,
        device=lambda device: torch.accelerator.device_index(_index(device)),
        manual_seed_all=lambda seed: [generator.manual_seed(seed + i) for i, generator in enumerate(_generators)],
        get_rng_state=lambda device="sim": _generators[_index(device)].get_state(),
        set_rng_state=lambda state, device="sim": _generators[_index(device)].set_state(state),
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        Stream=torch.Stream,
    )
    return module


class _Hooks(torch._C._acc.PrivateUse1Hooks):
    """These hooks tell torch that the simulated backend is available."""

    def is_available(self):
        return True

    def is_built(self):
        return True

    def has_primary_context(self, index):
        return True


def _build_guard():
    home = Path(torch.__file__).parent
    with tempfile.TemporaryDirectory() as folder:
        command = ["c++", "-std=c++20", "-shared", "-fPIC", f"-I{home}/include", Path(__file__).with_suffix(".cpp")]
        subprocess.run([*command, f"-L{home}/lib", "-lc10", "-o", f"{folder}/guard.so"], check=True, timeout=300)
        return ctypes.CDLL(f"{folder}/guard.so")


def install():
    """Register the devices with torch. Do so before the process's first backward pass, which counts the devices."""
    torch.utils.rename_privateuse1_backend("sim")
    torch._register_device_module("sim", _device_module())
    library, everything, hooks = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL"), _Hooks()
    _kept.extend((_build_guard(), library, everything, hooks))
    everything.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    torch._C._acc.register_python_privateuseone_hook(hooks)
    library.impl("empty.memory_format", _empty, "PrivateUse1")
    library.impl("empty_strided", _empty_strided, "PrivateUse1")
    library.impl("_copy_from", lambda source, target, non_blocking=False: _copy(target, source), "PrivateUse1")
    # So that `module.to()` replaces its parameters, whose class changes.
    torch.__future__.set_overwrite_module_params_on_conversion(True)


def last_awaited_stream(device):
    return _kept[0].last_awaited_stream(_index(device))
