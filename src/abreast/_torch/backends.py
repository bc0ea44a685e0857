"""A graph of plain torch calls is handed to a backend of `torch.compile` here, as Dynamo would hand it over.

Like `private.py`, this relies on private names of torch's. The compiler is imported only when a function is called.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, fx

Backend: TypeAlias = Callable[[fx.GraphModule, list[Any]], Callable[..., Any]]

Place: TypeAlias = tuple[int, int | None]
"""The position of an input, and one of its axes if it is a tensor."""


class Compiled(NamedTuple):
    """What a backend has made of a graph."""

    function: Callable[..., Any]
    takes: Callable[[Sequence[Any]], bool]
    """It tells whether the function is right for inputs that differ from the examples only in sizes and strides."""


def compile_graph(
    backend: Backend, graph: fx.Graph, inputs: Sequence[Any], dynamic: Collection[Place] = ()
) -> Compiled:
    """Compile a graph for inputs like these, which are tensors and integers. The `dynamic` sizes may change later."""
    from torch._dynamo.source import LocalSource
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
    # A backward pass may have to go through the replicas' tapes in several parts.
    with tracing(TracingContext(mode)), config.patch(donated_buffer=False), _as_in_dynamo():
        function = backend(fx.GraphModule(torch.nn.Module(), graph), examples)
    guards = shapes.produce_guards_expression(fakes, ignore_static=False)
    return Compiled(function, lambda inputs: not guards or shapes.evaluate_guards_expression(guards, inputs))


@contextmanager
def _as_in_dynamo() -> Iterator[None]:
    """Keep the generators' states, and give the backend the context in which it records its metrics."""
    from torch._dynamo.utils import get_metrics_context, preserve_rng_state

    with preserve_rng_state(), get_metrics_context():
        yield


def tensor_guard(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """Return a quick test of whether as many tensors have the metadata of these, and autocast is as it is now."""
    guards: Any = torch._C._dynamo.guards
    return guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check  # type: ignore[no-any-return]


def example_of(node: fx.Node) -> Any:
    """Return what a node of Dynamo's has given on fake tensors, or `None`."""
    return node.meta.get("example_value")


def is_size(node: fx.Node) -> bool:
    """Tell whether a node of Dynamo's gives integers that follow from the sizes of the graph's inputs."""
    from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

    value = example_of(node)
    return isinstance(value, int | torch.SymInt | torch.SymBool | torch.Size) and not free_unbacked_symbols(value)


def is_checkpoint(node: fx.Node) -> bool:
    """Tell whether a node calls its first argument, a graph, under activation checkpointing."""
    return isinstance(node.target, torch._ops.HigherOrderOperator) and node.target.name() == "tag_activation_checkpoint"


def may_have_effects(node: fx.Node) -> bool:
    """Tell whether a node runs code other than torch's own, and so might do more than return its results."""
    target: Any = node.target
    if isinstance(target, torch._ops.HigherOrderOperator):
        return target.name() not in ("tag_activation_checkpoint", "autograd_function_apply", "cond")
    if isinstance(target, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return not str(target).startswith(("aten.", "prims."))
    module = getattr(target, "__module__", None) or "torch"
    return node.op == "call_module" or module.partition(".")[0] not in ("torch", "_operator", "math", "builtins")
