"""torch's private names for backward passes, their nodes and their hooks."""

import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from .lookup import look_up

_engine_run_backward: Callable[..., tuple[Tensor | None, ...]] = look_up("torch.autograd.graph._engine_run_backward")
backward_task: Callable[[], int] = look_up("torch._C._current_graph_task_id")
"""Return a number that identifies the backward pass that is running."""
is_complete_pass: Callable[[], bool] = look_up("torch.autograd._is_checkpoint_valid")
"""Tell whether the running backward pass is for all leaves, and not for some `inputs`."""
next_sequence_number: Callable[[], int] = look_up("torch.autograd._get_sequence_nr")
saved_tensor_hooks: Callable[[], Any] = partial(look_up("torch._C._autograd._top_saved_tensors_default_hooks"), True)
"""Return the innermost pair of pack and unpack hooks, or `None`."""
push_saved_tensor_hooks = look_up("torch._C._autograd._push_saved_tensors_default_hooks")
pop_saved_tensor_hooks = look_up("torch._C._autograd._pop_saved_tensors_default_hooks")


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


def nodes_behind(roots: Sequence[GradientEdge]) -> dict[Any, Any]:
    """Return each node that the roots lead to, with its own edges."""
    unvisited: list[Any] = [root.node for root in roots]
    nodes = {}
    while unvisited:
        if (node := unvisited.pop()) is not None and node not in nodes:
            nodes[node] = edges = node.next_functions
            unvisited += [edge[0] for edge in edges]
    return nodes


def nodes_of_running_pass() -> Iterable[Any]:
    """Return the nodes of the running backward pass. In a GPU's own thread, it is taken to be the main thread's."""
    for thread in (threading.get_ident(), threading.main_thread().ident or 0):
        for frame, _ in traceback.walk_stack(sys._current_frames().get(thread)):
            if frame.f_code is _engine_run_backward.__code__:
                roots = frame.f_locals["t_outputs"]
                return nodes_behind([get_gradient_edge(it) if isinstance(it, Tensor) else it for it in roots])
    return ()


def stay_in_callers_thread(_: object) -> None:
    """As a node's pre-hook, have the nodes that follow it run in the thread that has started the backward pass."""
    torch._C._set_multithreading_enabled(False)  # Autograd puts that back when it has queued them.


def is_checkpointed(node: Any) -> bool:
    """Tell whether a node is a reentrant checkpoint's, or has left a saved tensor to hooks such as a checkpoint's."""
    values = [getattr(node, name) for name in dir(node) if name.startswith("_raw_saved_")]
    hooks = [getattr(it, "unpack_hook", None) for it in torch.utils._pytree.tree_leaves(values)]
    return any(hooks) or "Checkpoint" in node.name()


def context_class(function: Any) -> Any:
    """Return the class of a custom function's `ctx`, which is also its node."""
    return function._backward_cls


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


def is_nested_output(node: Any) -> bool:
    return bool(node._input_metadata[0].is_nested_tensor)


def sparse_bag_gradient(node: Any, gradient: Tensor) -> Tensor:
    """Return the gradient that the node of an `embedding_bag` would give its weight with `sparse=True`."""
    tensors = [saved(node, name) for name in ("indices", "offsets", "result1", "result2", "result3")]
    padding = saved(node, "padding_idx")
    options = False, saved(node, "mode"), True, saved(node, "per_sample_weights"), padding if padding < 1 << 62 else -1
    result: Tensor = torch.ops.aten._embedding_bag_backward(
        gradient, *tensors, saved(node, "weight_sym_argsize_0"), *options
    )
    return result


def has_node_hooks(node: Any) -> bool:
    """Tell whether a hook has been registered on an autograd node. Each kind shares one table with any new one."""
    with node.register_hook(_do_nothing) as after, node.register_prehook(_do_nothing) as before:
        return len(after.hooks_dict_ref()) + len(before.hooks_dict_ref()) > 2


def _do_nothing(*_: Any) -> None:
    pass


def gradient_hooks(tensor: Tensor) -> dict[int, Any]:
    """Return the live table that `Tensor.register_hook` fills."""
    return {} if tensor._backward_hooks is None else tensor._backward_hooks


def spare_hooks_from_none(tensor: Tensor) -> None:
    """Keep a tensor's hooks from being called with `None`.

    The plain model's graph would not reach an unused tensor at all. Ours does, and gives it `None` as its gradient.
    """
    spare_from_none(gradient_hooks(tensor))


def spare_from_none(hooks: dict[int, Any]) -> None:
    """Wrap each hook in a table, in place, so that it is skipped when the gradient is `None`."""
    for key, hook in hooks.items():
        if getattr(hook, "func", None) is not _unless_none:
            hooks[key] = update_wrapper(partial(_unless_none, hook), hook, assigned=())


def _unless_none(hook: Callable[[Tensor], Any], gradient: Tensor | None) -> Any:
    return None if gradient is None else hook(gradient)


@contextmanager
def without_saved_tensor_hooks() -> Iterator[None]:
    with ExitStack() as stack:
        while (hooks := saved_tensor_hooks()) is not None:
            pop_saved_tensor_hooks()
            stack.callback(push_saved_tensor_hooks, *hooks)
        yield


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
