"""Captures the ambient torch settings of a call, so that another thread or process can apply them."""

import operator
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.amp.autocast_mode import is_autocast_available
from torch.backends import cuda, cudnn, mha, mkldnn
from torch.nn import attention

from .modes import default_device, fp32_precision


class _Switch(NamedTuple):
    """A switch is the getter and the setter of one process-wide setting. `None` means that it cannot be read."""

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
    # Though they are in `cuda`, these three govern attention on the CPU too.
    _Switch(cuda.flash_sdp_enabled, cuda.enable_flash_sdp),
    _Switch(cuda.math_sdp_enabled, cuda.enable_math_sdp),
    _Switch(cuda.fp16_bf16_reduction_math_sdp_allowed, cuda.allow_fp16_bf16_reduction_math_sdp),
    _Switch(mha.get_fastpath_enabled, mha.set_fastpath_enabled),
    _attribute(mkldnn, "enabled"),
    # The first use of torch.compile turns this off.
    _attribute(torch.distributions.Distribution, "_validate_args"),
    *(
        _Switch(
            partial(fp32_precision, "mkldnn", kernels), partial(setattr, getattr(mkldnn, kernels), "fp32_precision")
        )
        for kernels in ("matmul", "conv", "rnn")
    ),
)


def _unless_mixed(get: Callable[[], Any], set: Callable[[Any], object]) -> _Switch:
    """Return a switch for an older TF32 setting, which torch refuses to read once a newer one contradicts it."""

    def read() -> Any:
        with suppress(RuntimeError):
            return get()

    return _Switch(read, set)


def _if_present(owner: object, name: str) -> _Switch:
    """Return a switch for a setting that some builds or versions of torch lack."""
    return _Switch(partial(getattr, owner, name, None), partial(setattr, owner, name))


def _reduction(kind: str) -> _Switch:
    """Return the switch for reduced precision in a product's sums. Its two flags can only be set together."""
    name = f"allow_{kind}_reduced_precision_reduction"
    return _Switch(
        lambda: (getattr(cuda.matmul, name), getattr(cuda.matmul, f"{name}_split_k")),
        partial(setattr, cuda.matmul, name),
    )


def _library(preferred: Callable[..., Any]) -> _Switch:
    """Return the switch for a preferred library, by its name. A build without CUDA has no preference to pass on."""
    return _Switch(lambda: preferred().name.lower() if cuda.is_built() else None, preferred)


def attention_order() -> tuple[int, ...]:
    """Return the order in which a GPU's attention kernels are tried, which `sdpa_kernel` can set."""
    return tuple(torch._C._get_sdp_priority_order())


def set_attention_order(order: Sequence[int]) -> None:
    if torch.cuda.is_available():
        # On some GPUs, a process's first choice of a kernel replaces the order. So that choice has to come before ours.
        nothing = torch.empty(0, 1, 1, 8, dtype=torch.float16, device="cuda")
        with suppress(RuntimeError), warnings.catch_warnings(action="ignore"):
            torch._fused_sdp_choice(nothing, nothing, nothing)
    torch._C._set_sdp_priority_order(list(order))


def _use_flash_attention(name: str) -> None:
    if name:
        attention.activate_flash_attention_impl(name)
    else:
        attention.restore_flash_attention_impl()


_FOR_GPUS = (
    _Switch(cuda.mem_efficient_sdp_enabled, cuda.enable_mem_efficient_sdp),
    _Switch(cuda.cudnn_sdp_enabled, cuda.enable_cudnn_sdp),
    _Switch(attention_order, set_attention_order),
    _Switch(lambda: attention.current_flash_attention_impl() or "", _use_flash_attention),
    *(_attribute(cudnn, name) for name in ("enabled", "benchmark", "deterministic")),
    *(_if_present(cudnn, name) for name in ("benchmark_limit", "depthwise_kernel")),
    *map(_reduction, ("fp16", "bf16")),
    _attribute(cuda.matmul, "allow_fp16_accumulation"),
    *map(_library, (cuda.preferred_blas_library, cuda.preferred_linalg_library)),
    _unless_mixed(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    _unless_mixed(*_attribute(cudnn, "allow_tf32")),
    *(
        _attribute(kernels, "fp32_precision")
        for kernels in (cuda.matmul, *(getattr(cudnn, it) for it in ("conv", "rnn")))
    ),
)
_GETTERS = [switch.get for switch in _PROCESS_WIDE + _FOR_GPUS]


class ThreadSettings(NamedTuple):
    """The settings that a new thread does not inherit."""

    grad: bool
    inference: bool
    autocast: tuple[tuple[str, torch.dtype], ...]
    """Each device type for which autocast is on, with its dtype."""
    device: torch.device | None
    """The default device. Without an index, it means each replica's current GPU."""

    @classmethod
    def capture(cls, device_types: Iterable[str] = ("cpu",)) -> "ThreadSettings":
        casting = [kind for kind in device_types if is_autocast_available(kind) and torch.is_autocast_enabled(kind)]
        autocast = tuple([(kind, torch.get_autocast_dtype(kind)) for kind in casting])
        return cls(torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocast, default_device())

    @contextmanager
    def applied(self) -> Iterator[None]:
        with torch.inference_mode(self.inference), torch.set_grad_enabled(self.grad), ExitStack() as stack:
            for kind, dtype in self.autocast:
                stack.enter_context(torch.autocast(kind, dtype))
            if self.device is not None:
                stack.enter_context(self.device)
            yield


class Settings(NamedTuple):
    """All the settings that a replica takes over from the caller: the thread's and the process's."""

    thread: ThreadSettings
    process_wide: tuple[Any, ...]

    @classmethod
    def capture(cls, home: str = "cpu", replicas: str = "cpu") -> "Settings":
        """Capture the settings for replicas on the device type `replicas`, of a model on the type `home`.

        The replicas autocast as the model would on its own device. If theirs is of another type, it also takes the
        place of any GPU that is the default device.
        """
        thread = ThreadSettings.capture(dict.fromkeys(("cpu", home)))
        if home != replicas:
            dtypes = dict(thread.autocast)
            kinds = {"cpu": dtypes.get("cpu"), replicas: dtypes.get(home)}
            thread = thread._replace(autocast=tuple([(kind, dtype) for kind, dtype in kinds.items() if dtype]))
            if thread.device is not None and thread.device.type != "cpu":
                thread = thread._replace(device=torch.device(replicas))
        return cls(thread, tuple(map(operator.call, _GETTERS[: len(_PROCESS_WIDE)] if replicas == "cpu" else _GETTERS)))

    def are_outdated(self) -> bool:
        """Tell whether any of the process's settings has changed since."""
        return self.process_wide != tuple(map(operator.call, _GETTERS[: len(self.process_wide)]))

    def adopt_process_wide(self) -> None:
        """Take over, for good, the settings that all threads of a process share."""
        for switch, value in zip(_PROCESS_WIDE + _FOR_GPUS, self.process_wide, strict=False):
            if value is not None and switch.get() != value:
                switch.set(value)
