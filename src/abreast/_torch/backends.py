"""A graph of plain torch calls is handed to a backend of `torch.compile` here, as Dynamo would hand it over.

The compiler is imported only when a function is called.
"""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, fx

from .rng import Rewind

Backend: TypeAlias = Callable[[fx.GraphModule, list[Any]], Callable[..., Any]]

InputAxis: TypeAlias = tuple[int, int | None]
"""The position of an input, and one of its axes if it is a tensor."""


class Compiled(NamedTuple):
    """What a backend has made of a graph."""

    function: Callable[..., Any]
    takes: Callable[[Sequence[Any]], bool]
    """Tells whether the function is right for inputs that differ from the examples only in sizes and strides."""


def compile_graph(
    backend: Backend, graph: fx.Graph, inputs: Sequence[Any], dynamic: Collection[InputAxis] = ()
) -> Compiled:
    """Compile a graph for inputs like these, which are tensors and integers. The `dynamic` sizes may change later."""
    from torch._dynamo.source import LocalSource
    from torch._dynamo.utils import get_metrics_context
    from torch._functorch import config
    from torch._guards import TracingContext, tracing
    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext

    shapes, examples, fakes = ShapeEnv(), list[Any](), list[Any]()
    mode = FakeTensorMode(shape_env=shapes, static_shapes=not dynamic)
    for position, (node, value) in enumerate(zip(graph.find_nodes(op="placeholder"), inputs, strict=True)):
        source = LocalSource(node.name)
        if isinstance(value, Tensor):
            value = value.detach().requires_grad_(value.requires_grad)
            sizes = [DimDynamic.DUCK if (position, at) in dynamic else DimDynamic.STATIC for at in range(value.ndim)]
            context: Any = StatelessSymbolicContext(dynamic_sizes=sizes) if dynamic else None
            fake: Any = mode.from_tensor(value, source=source, symbolic_context=context)
        else:
            fake = shapes.create_symintnode(shapes.create_symbol(value, source, DimDynamic.DUCK), hint=value)
        examples.append(fake if dynamic else value)
        fakes.append(node.meta.setdefault("example_value", fake))
    device = next((it.device for it in inputs if isinstance(it, Tensor) and not it.is_cpu), torch.device("cpu"))
    # A backward pass may have to go through the replicas' tapes in several parts. A backend may try the graph out.
    with tracing(TracingContext(mode)), config.patch(donated_buffer=False), Rewind(device), get_metrics_context():
        function = partial(_call_for_many_passes, backend(fx.GraphModule(torch.nn.Module(), graph), examples))
    if not dynamic:
        layouts = layouts_of(inputs)
        return Compiled(function, lambda others: layouts_of(others) == layouts)
    guards: Any = compile(shapes.produce_guards_expression(fakes, ignore_static=False) or "True", __file__, "eval")
    return Compiled(function, partial(shapes.evaluate_guards_expression, guards))


def _call_for_many_passes(function: Callable[..., Any], *inputs: Any) -> Any:
    """Call a function that was compiled without donated buffers, and let its graph be retained.

    AOTAutograd records that there are none as `None`, but refuses to retain a graph unless it finds an empty list.
    """
    results = function(*inputs)
    for result in results:
        node = (result if result._base is None else result._base).grad_fn
        metadata: Any = getattr(getattr(node, "_forward_cls", None), "metadata", None)
        if getattr(metadata, "bw_donated_idxs", ()) is None:
            metadata.bw_donated_idxs = []
    return results


def layouts_of(tensors: Sequence[Tensor]) -> list[Any]:
    """Return what a function that has been compiled for some tensors takes for granted, besides their dtypes."""
    return [*map(Tensor.size, tensors), *map(Tensor.stride, tensors), *map(attrgetter("requires_grad"), tensors)]


def example_of(node: fx.Node) -> Any:
    """Return what a node of Dynamo's has given on fake tensors, or `None`."""
    return node.meta.get("example_value")


def may_require_grad(node: fx.Node) -> bool:
    """Tell whether a gradient may flow through a node of Dynamo's. Within a transform, the flag does not show that."""
    return not all(
        isinstance(it, int | float | torch.SymInt | torch.SymFloat | torch.SymBool)
        or (isinstance(it, Tensor) and not (it.requires_grad or torch._C._functorch.is_functorch_wrapped_tensor(it)))
        for it in torch.utils._pytree.tree_leaves(example_of(node))
    )


def is_size(node: fx.Node) -> bool:
    """Tell whether a node of Dynamo's gives integers that follow from the sizes of the graph's inputs."""
    from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

    value = example_of(node)
    return isinstance(value, int | torch.SymInt | torch.SymBool | torch.Size) and not free_unbacked_symbols(value)


def is_checkpoint(node: fx.Node) -> bool:
    """Tell whether a node calls its first argument, a graph, under activation checkpointing."""
    return isinstance(node.target, torch._ops.HigherOrderOperator) and node.target.name() == "tag_activation_checkpoint"


def enters_transform(node: fx.Node) -> bool:
    """Tell whether a node begins a transform such as `vmap`, or forward-mode AD."""
    return getattr(node.target, "__name__", "").endswith(("_increment_nesting", "enter_dual_level"))


def uses_autograd(node: fx.Node) -> bool:
    """Tell whether a node takes gradients, or asks for those of a tensor."""
    return getattr(node.target, "__name__", node.target) in ("grad", "backward", "register_hook", "retain_grad")


def users_spelling(node: fx.Node) -> Callable[..., Any] | None:
    """Return what to call in the place of a function of Dynamo's that a function mode would not see, or not know."""
    spellings: dict[str, Any] = {
        "_get_data_attr": lambda tensor: tensor.data,
        "sym_size.int": Tensor.size,
        "sym_stride.int": Tensor.stride,
        "sym_numel.default": Tensor.numel,
    }
    return spellings.get(getattr(node.target, "__name__", ""))


def may_have_effects(node: fx.Node) -> bool:
    """Tell whether a node runs code other than torch's own, and so might do more than return its results."""
    target: Any = node.target
    if isinstance(target, torch._ops.HigherOrderOperator):
        return target.name() not in ("tag_activation_checkpoint", "autograd_function_apply", "cond")
    if isinstance(target, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return not str(target).startswith(("aten.", "prims."))
    module = getattr(target, "__module__", None) or "torch"
    return node.op == "call_module" or module.partition(".")[0] not in ("torch", "_operator", "math", "builtins")
