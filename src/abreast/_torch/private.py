"""This module holds the private torch names that abreast uses. Each has a test, so an upgrade fails in one place."""

import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge

from .lookup import look_up

HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
MEMBER_TABLES = ("_modules", "_parameters", "_buffers")
BUFFER_TABLE = "_buffers"
COMPILED_CALL = "_compiled_call_impl"
"""The attribute that `module.compile()` sets, and pickling leaves out."""
CALL_IMPLEMENTATION = "_call_impl"
"""The method to which a module's `__call__` leads, unless it is compiled."""
DATA_PARALLEL_COPY = "_replicate_for_data_parallel"
"""The method with which torch.nn.DataParallel copies each module."""
REPLICA_FLAG = "_is_replica"
"""The attribute of such a copy that makes `zero_grad` warn."""
PARAMETER_TABLE, FORMER_PARAMETERS = "_parameters", "_former_parameters"
"""A module lists its parameters in the first, and torch.nn.DataParallel's copy lists their stand-ins in the second."""
BATCH_SHAPE = "_batch_shape"
"""The attribute behind a distribution's `batch_shape`."""
HIDDEN_EVENT_DIMS = {
    "_unbroadcasted_scale_tril": 2,
    "_unbroadcasted_cov_factor": 2,
    "_unbroadcasted_cov_diag": 1,
    "_capacitance_tril": 2,
}
"""The tensors that distributions keep without broadcasting them, each with the number of its axes for one row."""
TRANSFORM_CACHE = "_cached_x_y"
"""The last input and output of a distribution's transform."""
RNN_WEIGHTS = "_flat_weights"
"""The list from which an RNN reads its parameters."""

_engine_run_backward: Callable[..., tuple[Tensor | None, ...]] = look_up("torch.autograd.graph._engine_run_backward")
PACK_PADDED, PAD_PACKED = look_up("torch._pack_padded_sequence"), look_up("torch._pad_packed_sequence")
PAD_SEQUENCE = look_up("torch._C._nn.pad_sequence")
"""A function mode sees these in place of `pack_padded_sequence`, `pad_packed_sequence` and `pad_sequence`."""

batch_norm_backward = look_up("torch:ops.aten.native_batch_norm_backward.default._op")
SILU = look_up("torch._C._nn.silu")
is_cudnn_enabled: Callable[[], bool] = look_up("torch._C._get_cudnn_enabled")

backward_task: Callable[[], int] = look_up("torch._C._current_graph_task_id")
"""Return a number that identifies the backward pass that is running."""
is_profiling: Callable[[], bool] = look_up("torch._C._autograd._profiler_enabled")
is_tracing: Callable[[], bool] = look_up("torch._C._is_tracing")
without_function_modes = look_up("torch._C.DisableTorchFunction")
without_function_subclasses = look_up("torch._C.DisableTorchFunctionSubclass")
with_function_subclasses = look_up("torch._C._EnableTorchFunction")
are_function_subclasses_on: Callable[[], bool] = look_up("torch._C._is_torch_function_enabled")
without_dispatch_modes: Callable[[], Any] = look_up("torch.utils._python_dispatch._disable_current_modes")
dispatch_modes: Callable[[], list[Any]] = look_up("torch.utils._python_dispatch._get_current_dispatch_mode_stack")
overloaded_arguments: Callable[..., list[Any]] = look_up("torch.overrides._get_overloaded_args")
is_complete_pass: Callable[[], bool] = look_up("torch.autograd._is_checkpoint_valid")
"""Tell whether the running backward pass is for all leaves, and not for some `inputs`."""
active_functorch_transform: Callable[[], bool] = look_up("torch._C._are_functorch_transforms_active")
function_modes: Callable[[], list[Any]] = look_up("torch.overrides._get_current_function_mode_stack")
without_top_function_mode: Callable[[], Any] = look_up("torch.overrides._pop_mode_temporarily")

make_wrapper: Callable[..., Any] = look_up("torch.Tensor._make_wrapper_subclass")
forbid_data_pointer = look_up("torch._C._set_throw_on_mutable_data_ptr")
saved_tensor_hooks: Callable[[], Any] = partial(look_up("torch._C._autograd._top_saved_tensors_default_hooks"), True)
"""Return the innermost pair of pack and unpack hooks, or `None`."""

_version = attrgetter("_version")


def version_of(tensor: Tensor) -> int:
    """Return how often a tensor has been edited in place. An inference tensor keeps no count, and gives 0."""
    return 0 if tensor.is_inference() else tensor._version


def versions(tensors: Sequence[Tensor]) -> list[int]:
    try:
        return list(map(_version, tensors))
    except RuntimeError:
        return list(map(version_of, tensors))


def run_backward(
    roots: Sequence[GradientEdge],
    output_gradients: Sequence[Tensor],
    keep_graph: bool,
    inputs: Sequence[Tensor | GradientEdge] = (),
    create_graph: bool = False,
    ends: Sequence[GradientEdge] = (),
) -> tuple[Tensor | None, ...]:
    """Run a backward pass that accumulates into `.grad`, or, given `inputs`, returns their gradients.

    With `ends`, only the nodes on the way to those are run, and each computes only what the next ones need.
    `torch.autograd.backward` would do, but imports sympy to check the shapes of the output gradients.
    """
    options = {"allow_unreachable": True, "accumulate_grad": not inputs}
    return _engine_run_backward(
        tuple(roots), tuple(output_gradients), keep_graph, create_graph, tuple(inputs or ends), **options
    )


def differentiated_nodes() -> list[Any] | None:
    """Return the nodes of the running backward pass's `inputs`, or `None` if this thread cannot tell."""
    if is_complete_pass():
        return []
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code is _engine_run_backward.__code__:
            return [it.grad_fn if isinstance(it, Tensor) else it.node for it in frame.f_locals["args"][3]]
    return None


def will_run(node: Any) -> bool:
    """Tell whether the running backward pass needs the gradient that flows into a node."""
    try:
        return node is not None and torch._C._will_engine_execute_node(node)
    except RuntimeError:  # That is torch's answer for a leaf whose gradient `autograd.grad` is to return.
        return True


def backward_keeps_graph() -> bool:
    """Tell whether the running backward pass was started with `retain_graph`."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def after_backward(callback: Callable[[], None]) -> None:
    """Have the running backward pass call `callback` at its end."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def is_in_backward() -> bool:
    return backward_task() != -1


def is_vmapped(tensor: Tensor) -> bool:
    return torch._C._functorch.is_legacy_batchedtensor(tensor) or torch._C._functorch.is_batchedtensor(tensor)


def gradient_hooks(tensor: Tensor) -> dict[int, Any]:
    """Return the live table that `Tensor.register_hook` fills."""
    return {} if tensor._backward_hooks is None else tensor._backward_hooks


def distributions_validate() -> bool:
    """Tell whether `torch.distributions` checks its arguments by default."""
    return torch.distributions.Distribution._validate_args


def transform_state(transform: Any) -> dict[str, Any]:
    """Return the attributes of a distribution's transform, without the inverse that it has made on demand."""
    is_an_inverse = isinstance(transform, torch.distributions.transforms._InverseTransform)
    return dict(vars(transform)) if is_an_inverse else {**vars(transform), "_inv": None}


def is_compiled_wrapper(module: nn.Module) -> bool:
    """Tell whether `torch.compile(...)` returned this module."""
    return "_orig_mod" in module._modules


def compiled_from(module: object) -> nn.Module | None:
    """Return the module that was given to `torch.compile`, if that has returned this one."""
    return module._modules.get("_orig_mod") if isinstance(module, nn.Module) else None


def is_compiled(module: nn.Module) -> bool:
    """Tell whether `torch.compile(...)` returned this module, or `module.compile()` was called."""
    return is_compiled_wrapper(module) or getattr(module, COMPILED_CALL) is not None


def active_transform(count_hooks: bool = True) -> str | None:
    """Name whatever now intercepts this thread's tensor operations, and so would miss another's, or return `None`."""
    if active_functorch_transform():
        return "a torch.func transform such as vmap"
    if torch.autograd.forward_ad._current_level >= 0:
        return "forward-mode AD"
    if is_tracing():
        return "torch.jit.trace"
    if torch._C._len_torch_dispatch_stack():
        return "a TorchDispatchMode"
    if torch._C._len_torch_function_stack():
        for mode in function_modes():
            if type(mode).__name__ != "DeviceContext" or mode.device.type == "meta":
                return f"the TorchFunctionMode {type(mode).__name__}"
    if count_hooks and saved_tensor_hooks() is not None:
        return "saved-tensor hooks (activation checkpointing or offloading)"
    return None


@contextmanager
def without_saved_tensor_hooks() -> Iterator[None]:
    with ExitStack() as stack:
        while (hooks := saved_tensor_hooks()) is not None:
            pop_saved_tensor_hooks()
            stack.callback(push_saved_tensor_hooks, *hooks)
        yield


push_saved_tensor_hooks = look_up("torch._C._autograd._push_saved_tensors_default_hooks")
pop_saved_tensor_hooks = look_up("torch._C._autograd._pop_saved_tensors_default_hooks")


def is_operator(func: object) -> bool:
    """Tell whether a function is one from `torch.ops`."""
    return isinstance(func, torch._ops.OpOverload | torch._ops.OpOverloadPacket)


def written_arguments(operator: Any) -> list[tuple[int, str]]:
    """Return the position and name of each argument that any overload of an operator edits in place, except `out`."""
    schemas = operator._schemas.values() if isinstance(operator, torch._ops.OpOverloadPacket) else [operator._schema]
    return [
        (position, argument.name)
        for schema in schemas
        for position, argument in enumerate(schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write and not argument.is_out
    ]


def named_arguments(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments of a call of one overload of an operator, by name."""
    return dict(zip([it.name for it in operator._schema.arguments], args, strict=False)) | kwargs


def may_alias_or_write(operator: Any) -> bool:
    """Tell whether one overload of an operator returns a view of an argument, or edits one."""
    return any(argument.alias_info is not None for argument in operator._schema.arguments)


def sequence_number(node: Any) -> int:
    return int(node._sequence_nr())


def set_sequence_number(node: Any, number: int) -> None:
    node._set_sequence_nr(number)


def saved(node: Any, name: str) -> Any:
    """Return what one of torch's own autograd nodes has saved under a name."""
    return getattr(node, f"_saved_{name}")


def is_saved_plainly(node: Any, name: str) -> bool:
    """Tell whether a saved tensor can be read without effects, unlike one that a checkpoint has to recompute."""
    return getattr(node, f"_raw_saved_{name}").unpack_hook is None


def output_shape(node: Any) -> Sequence[int]:
    shape: Sequence[int] = node._input_metadata[0].shape
    return shape


def has_node_hooks(node: Any) -> bool:
    """Tell whether a hook has been registered on an autograd node. Each kind shares one table with any new one."""
    with node.register_hook(_do_nothing) as after, node.register_prehook(_do_nothing) as before:
        return len(after.hooks_dict_ref()) + len(before.hooks_dict_ref()) > 2


def _do_nothing(*_: Any) -> None:
    pass


def sparse_bag_gradient(node: Any, gradient: Tensor) -> Tensor:
    """Return the gradient that the node of an `embedding_bag` would give its weight with `sparse=True`."""
    tensors = [saved(node, name) for name in ("indices", "offsets", "result1", "result2", "result3")]
    padding = saved(node, "padding_idx")
    options = False, saved(node, "mode"), True, saved(node, "per_sample_weights"), padding if padding < 1 << 62 else -1
    result: Tensor = torch.ops.aten._embedding_bag_backward(
        gradient, *tensors, saved(node, "weight_sym_argsize_0"), *options
    )
    return result


@contextmanager
def with_saved_tensor_hooks_allowed() -> Iterator[None]:
    """Lift the ban that `torch.func.grad` puts on them."""
    message = torch._C._autograd._saved_tensors_hooks_get_disabled_error_message()
    torch._C._autograd._saved_tensors_hooks_enable()
    try:
        yield
    finally:
        if message is not None:
            torch._C._autograd._saved_tensors_hooks_disable(message)


def is_view(tensor: Tensor) -> bool:
    return tensor._base is not None


def base_of(tensor: Tensor) -> Tensor | None:
    """Return the tensor that a view was taken of in the first place, or `None` if it is no view."""
    return tensor._base


def has_owners(tensor: Any, count: int) -> bool:
    """Tell whether a tensor has no hooks, and so many owners: its Python object, its views, and nodes of a graph."""
    return tensor._use_count() == count and not tensor._backward_hooks


def swap_tensors(first: Tensor, second: Tensor) -> None:
    """Let each Python object be the other's tensor, with its class. Unlike torch's own, it allows weak references."""
    with without_function_modes():
        first.__class__, second.__class__ = second.__class__, first.__class__
        first.__dict__, second.__dict__ = second.__dict__, first.__dict__
        torch._C._swap_tensor_impl(first, second)


def can_swap_memory() -> bool:
    """Tell whether `swap_memory` works, which it does from torch 2.12 on."""
    return hasattr(torch.UntypedStorage, "_swap_data_ptr_")


def swap_memory(first: torch.UntypedStorage, second: torch.UntypedStorage) -> None:
    """Exchange the memory of two storages of one size, under every tensor that uses them."""
    first._swap_data_ptr_(second)  # type: ignore[attr-defined]


def tensors_using(storage: torch.UntypedStorage) -> int:
    """Return the number of tensors that use a storage."""
    return torch._C._storage_Use_Count(storage._cdata) - 1  # One use is the Python object's own.


def is_allocated_by_torch(storage: torch.UntypedStorage) -> bool:
    """Tell whether a CPU storage owns its memory, and does not borrow an array's or a file's."""
    try:  # Only such memory can be made copy-on-write.
        torch._lazy_clone(torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage))
    except RuntimeError:
        return False
    return True


def sparse_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """Return the indices and values of a sparse COO tensor, on its own memory, even if it is not coalesced."""
    return tensor._indices(), tensor._values()


def copy_each(targets: list[Tensor], sources: list[Tensor]) -> None:
    if targets:
        torch._foreach_copy_(targets, sources)


def add_each(targets: list[Tensor], sources: list[Tensor]) -> None:
    if targets:
        torch._foreach_add_(targets, sources)


def gloo_backend(store: Any, rank: int, size: int, host: str, interface: str | None, timeout: timedelta) -> Any:
    """Return a Gloo backend that listens only at `host`, or on `interface`.

    The public constructor would take the machine's host name.
    """
    gloo: Any = torch.distributed.ProcessGroupGloo
    options = gloo._Options()
    options._devices = [gloo.create_device(interface=interface) if interface else gloo.create_device(hostname=host)]
    options._timeout, options._threads = timeout, 1
    return gloo(store, rank, size, options)


def nccl_backend(store: Any, rank: int, size: int, timeout: timedelta) -> Any:
    """Return an NCCL backend with torch's default options, which are those that DDP runs on."""
    nccl: Any = torch.distributed.ProcessGroupNCCL
    options = nccl.Options()
    options._timeout = timeout
    return nccl(store, rank, size, options)


def coalesced(backend: Any, transfer: Callable[..., Any], tensors: Sequence[tuple[Tensor, int]]) -> Any:
    """Send or receive tensors, each with its peer, as one operation of the backend's own communicator."""
    backend._start_coalescing()
    try:
        for tensor, rank in tensors:
            transfer([tensor], rank, 0)
    finally:
        work = backend._end_coalescing()
    return work


def all_gather_into(backend: Any, flat: Tensor, own: Tensor) -> Any:
    return backend._allgather_base(flat, own, torch._C._distributed_c10d.AllgatherOptions())
