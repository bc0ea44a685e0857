"""The ambient torch settings under which a call runs, captured in one place and applied in another."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.amp.autocast_mode import is_autocast_available
from torch.backends import cuda, mha, mkldnn


class _Switch(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], object]


def _attribute(owner: object, name: str) -> _Switch:
    return _Switch(partial(getattr, owner, name), partial(setattr, owner, name))


_PROCESS_WIDE = (
    _Switch(torch.get_default_dtype, torch.set_default_dtype),
    _Switch(
        lambda: (torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()),
        lambda flags: torch.use_deterministic_algorithms(flags[0], warn_only=flags[1]),
    ),
    _Switch(
        lambda: (torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()),
        lambda flags: torch.set_anomaly_enabled(*flags),
    ),
    # Despite their home, these two are what `sdpa_kernel` sets for the CPU.
    _Switch(cuda.flash_sdp_enabled, cuda.enable_flash_sdp),
    _Switch(cuda.math_sdp_enabled, cuda.enable_math_sdp),
    _Switch(mha.get_fastpath_enabled, mha.set_fastpath_enabled),
    _attribute(mkldnn, "enabled"),
    *(_attribute(getattr(mkldnn, kernels), "fp32_precision") for kernels in ("matmul", "conv", "rnn")),
)


class ThreadSettings(NamedTuple):
    """The settings that a new thread does not inherit."""

    grad: bool
    inference: bool
    autocast: tuple[tuple[str, torch.dtype], ...]
    """Each device type for which it is on, with the dtype."""

    @classmethod
    def capture(cls, device_types: Iterable[str] = ("cpu",)) -> "ThreadSettings":
        casting = [kind for kind in device_types if is_autocast_available(kind) and torch.is_autocast_enabled(kind)]
        autocast = tuple([(kind, torch.get_autocast_dtype(kind)) for kind in casting])
        return cls(torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocast)

    @contextmanager
    def applied(self) -> Iterator[None]:
        with torch.inference_mode(self.inference), torch.set_grad_enabled(self.grad), ExitStack() as stack:
            for kind, dtype in self.autocast:
                stack.enter_context(torch.autocast(kind, dtype))
            yield


class Settings(NamedTuple):
    thread: ThreadSettings
    process_wide: tuple[Any, ...]

    @classmethod
    def capture(cls) -> "Settings":
        return cls(ThreadSettings.capture(), tuple([switch.get() for switch in _PROCESS_WIDE]))

    def adopt_process_wide(self) -> None:
        """Take over, for good, the settings that all threads of a process share."""
        for switch, value in zip(_PROCESS_WIDE, self.process_wide, strict=True):
            if switch.get() != value:
                switch.set(value)
