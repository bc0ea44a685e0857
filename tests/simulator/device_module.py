"""`torch.sim`, which is to the simulated devices what `torch.cuda` is to GPUs."""

import uuid
from contextlib import nullcontext
from types import SimpleNamespace

import torch
from torch import accelerator

from .loading import native

_UUIDS = [uuid.UUID(int=0x51A0 + index << 112) for index in range(4)]

Stream, Event = torch.Stream, torch.Event
default_generators = ()
_initialized = True


def _index(device=None):
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return current_device() if index is None else index


def init():
    """There is nothing to start."""


def _lazy_init():
    """Without this, torch 2.11 never counts the devices as started, and its `synchronize` does nothing."""


def _is_in_bad_fork():
    return False


def is_initialized():
    return True


def is_available():
    return device_count() > 0


def is_bf16_supported():
    return True


def get_amp_supported_dtype():
    return [torch.float16, torch.bfloat16]


def device_count():
    return native().sim_device_count()


def current_device():
    return accelerator.current_device_index()


def set_device(device):
    accelerator.set_device_index(_index(device))


def device(device):
    return accelerator.device_index(_index(device))


def get_device_name(device=None):
    return "Simulated GPU"


def get_device_properties(device=None):
    name = native().sim_visible_devices().decode().split(",")[_index(device)].strip()
    (own,) = [it for index, it in enumerate(_UUIDS) if name == str(index) or f"GPU-{it}".startswith(name)]
    return SimpleNamespace(name=get_device_name(), uuid=own, total_memory=16 << 30, major=9, minor=0)


def synchronize(device=None):
    accelerator.synchronize(_index(device))


def current_stream(device=None):
    return accelerator.current_stream(_index(device))


def default_stream(device=None):
    return Stream(0, _index(device), current_stream(device).device_type)


def set_stream(stream):
    accelerator.set_stream(stream)


def stream(stream):
    return nullcontext() if stream is None else Stream(stream.stream_id, stream.device_index, stream.device_type)


def _sleep(cycles):
    """Launch a kernel. Its length does not matter, since a missing wait is caught however short it is."""
    torch.zeros(1, device="sim")


def empty_cache():
    accelerator.empty_cache()


def memory_allocated(device=None):
    return accelerator.memory_allocated(_index(device))


def max_memory_allocated(device=None):
    return accelerator.max_memory_allocated(_index(device))


def reset_peak_memory_stats(device=None):
    accelerator.reset_peak_memory_stats(_index(device))


memory_reserved, max_memory_reserved = memory_allocated, max_memory_allocated


def manual_seed(seed):
    default_generators[current_device()].manual_seed(seed)


def manual_seed_all(seed):
    for generator in default_generators:
        generator.manual_seed(seed)


def get_rng_state(device="sim"):
    return default_generators[_index(device)].get_state()


def set_rng_state(new_state, device="sim"):
    default_generators[_index(device)].set_state(new_state)
