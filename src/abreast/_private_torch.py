"""Every private torch name that abreast relies on. Each has a test, so that an upgrade fails in one place."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, _engine_run_backward
from torch.utils._python_dispatch import TorchDispatchMode

BatchNorm = nn.modules.batchnorm._BatchNorm
Operator = torch._ops.OpOverload

HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
MEMBER_TABLES = ("_modules", "_parameters", "_buffers")
COMPILED_CALL = "_compiled_call_impl"
"""What `module.compile()` sets, and pickling leaves out."""
DATA_PARALLEL_COPY = "_replicate_for_data_parallel"
"""The method with which torch.nn.DataParallel copies each module."""
REPLICA_FLAG = "_is_replica"
"""The attribute of such a copy that makes `zero_grad` warn."""
RNN_WEIGHTS = "_flat_weights"
"""The list from which an RNN reads its parameters."""

PACK_PADDED, PAD_PACKED = torch._pack_padded_sequence, torch._pad_packed_sequence
PAD_SEQUENCE = torch._C._nn.pad_sequence
"""What a function mode sees of `pack_padded_sequence`, `pad_packed_sequence` and `pad_sequence`."""

is_profiling = torch._C._autograd._profiler_enabled
is_tracing = torch._C._is_tracing
without_function_modes = torch._C.DisableTorchFunction

_version = attrgetter("_version")


class DispatchMode(TorchDispatchMode):
    """A dispatch mode whose first use does not import torch._dynamo, which would add seconds to a worker's start."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def versions(tensors: Sequence[Tensor]) -> list[int]:
    """How often each tensor has been edited in place. Inference tensors keep no count."""
    try:
        return list(map(_version, tensors))
    except RuntimeError:
        return [0 if tensor.is_inference() else tensor._version for tensor in tensors]


def run_backward(
    roots: Sequence[GradientEdge],
    seeds: Sequence[Tensor],
    keep_graph: bool,
    differentiable_for: Sequence[Tensor] = (),
) -> tuple[Tensor | None, ...]:
    """Accumulate into `.grad`, or, given `differentiable_for`, return those tensors' gradients with a graph.

    `torch.autograd.backward` would do, but imports sympy to check the seeds' shapes.
    """
    create_graph = bool(differentiable_for)
    return _engine_run_backward(
        tuple(roots),
        tuple(seeds),
        keep_graph,
        create_graph,
        tuple(differentiable_for),
        allow_unreachable=True,
        accumulate_grad=not create_graph,
    )


def backward_keeps_graph() -> bool:
    """Whether the backward pass now running was started with `retain_graph`."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def after_backward(callback: Callable[[], None]) -> None:
    """From within a backward pass: call this at its end."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def is_vmapped(tensor: Tensor) -> bool:
    return torch._C._functorch.is_legacy_batchedtensor(tensor) or torch._C._functorch.is_batchedtensor(tensor)


def gradient_hooks(tensor: Tensor) -> dict[int, Any]:
    """The live table that `Tensor.register_hook` fills."""
    return tensor._backward_hooks or {}


def has_global_module_hooks() -> bool:
    return any(getattr(nn.modules.module, f"_global{table}") for table in HOOK_TABLES)


def is_compiled_wrapper(module: nn.Module) -> bool:
    """Whether `torch.compile(...)` returned this module."""
    return "_orig_mod" in module._modules


def is_compiled(module: nn.Module) -> bool:
    """Whether `torch.compile(...)` returned this module, or `module.compile()` was called."""
    return is_compiled_wrapper(module) or getattr(module, COMPILED_CALL) is not None


def is_waiting_for_shapes(module: nn.Module) -> bool:
    return "_initialize_hook" in vars(module)


def materialize(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Do what a lazy module does at the start of its first call."""
    module._infer_parameters(module, args, kwargs)


def active_transform(count_hooks: bool = True) -> str | None:
    """The name of whatever now intercepts this thread's tensor operations, and so would miss any other's."""
    if torch._C._are_functorch_transforms_active():
        return "a torch.func transform such as vmap"
    if torch.autograd.forward_ad._current_level >= 0:
        return "forward-mode AD"
    if is_tracing():
        return "torch.jit.trace"
    if torch._C._len_torch_dispatch_stack():
        return "a TorchDispatchMode"
    if torch._C._len_torch_function_stack():
        for mode in torch.overrides._get_current_function_mode_stack():
            if type(mode).__name__ != "DeviceContext" or mode.device.type != "cpu":
                return f"the TorchFunctionMode {type(mode).__name__}"
    if count_hooks and torch._C._autograd._top_saved_tensors_default_hooks(True) is not None:
        return "saved-tensor hooks (activation checkpointing or offloading)"
    return None


@contextmanager
def without_saved_tensor_hooks() -> Iterator[None]:
    autograd = torch._C._autograd
    with ExitStack() as stack:
        while (hooks := autograd._top_saved_tensors_default_hooks(True)) is not None:
            autograd._pop_saved_tensors_default_hooks()
            stack.callback(autograd._push_saved_tensors_default_hooks, *hooks)
        yield


def written_arguments(operator: Operator) -> list[tuple[int, str]]:
    """The position and name of each argument that an operator edits in place."""
    return [
        (position, argument.name)
        for position, argument in enumerate(operator._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]


def can_swap_memory() -> bool:
    """False before torch 2.12."""
    return hasattr(torch.UntypedStorage, "_swap_data_ptr_")


def swap_memory(first: torch.UntypedStorage, second: torch.UntypedStorage) -> None:
    """Exchange the memory of two storages of one size, under every tensor that uses them."""
    first._swap_data_ptr_(second)  # type: ignore[attr-defined]


def tensors_using(storage: torch.UntypedStorage) -> int:
    return torch._C._storage_Use_Count(storage._cdata) - 1  # One use is the Python object's own.


def sparse_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """The indices and values of a sparse COO tensor, on its own memory, also if it is not coalesced."""
    return tensor._indices(), tensor._values()


def copy_each(targets: list[Tensor], sources: list[Tensor]) -> None:
    if targets:
        torch._foreach_copy_(targets, sources)


def add_each(targets: list[Tensor], sources: list[Tensor]) -> None:
    if targets:
        torch._foreach_add_(targets, sources)


def gloo_backend(store: Any, rank: int, size: int, host: str, interface: str | None, timeout: timedelta) -> Any:
    """One that listens only at `host`, or on `interface`. The public constructor takes the machine's host name."""
    gloo: Any = torch.distributed.ProcessGroupGloo
    options = gloo._Options()
    options._devices = [gloo.create_device(interface=interface) if interface else gloo.create_device(hostname=host)]
    options._timeout, options._threads = timeout, 1
    return gloo(store, rank, size, options)


def nccl_backend(store: Any, rank: int, size: int, timeout: timedelta) -> Any:
    nccl: Any = torch.distributed.ProcessGroupNCCL
    options = nccl.Options()
    options._timeout = timeout
    return nccl(store, rank, size, options)
