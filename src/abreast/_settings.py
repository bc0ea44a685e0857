"""The ambient torch settings under which a call runs, captured in one place and applied in another."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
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


class Settings(NamedTuple):
    grad: bool
    inference: bool
    autocast: torch.dtype | None
    process_wide: tuple[Any, ...]

    @classmethod
    def capture(cls) -> "Settings":
        return cls(
            torch.is_grad_enabled(),
            torch.is_inference_mode_enabled(),
            torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None,
            tuple([switch.get() for switch in _PROCESS_WIDE]),
        )

    def adopt_process_wide(self) -> None:
        """Take over, for good, the settings that all threads of a process share."""
        for switch, value in zip(_PROCESS_WIDE, self.process_wide, strict=True):
            if switch.get() != value:
                switch.set(value)

    @contextmanager
    def on_this_thread(self) -> Iterator[None]:
        with torch.inference_mode(self.inference), torch.set_grad_enabled(self.grad):
            if self.autocast is None:
                yield
            else:
                with torch.autocast("cpu", self.autocast):
                    yield
