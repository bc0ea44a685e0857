"""One test for each use of the private names through which graphs are read, and handed to a backend."""

import pytest
import torch
from torch import fx
from torch.utils.checkpoint import checkpoint

from abreast._torch import backends


def nodes_of(function, *args, **options):
    """Return the nodes of the graph that Dynamo traces."""
    nodes = []
    torch.compiler.reset()
    torch.compile(function, backend=lambda it, _: nodes.extend(it.graph.nodes) or it, fullgraph=True, **options)(*args)
    return nodes


@pytest.mark.parametrize("dynamic", [(), [(0, 0)]])
def test_compile_graph(dynamic):
    graph, x = fx.symbolic_trace(lambda x: (x.sin(),)).graph, torch.ones(3, 2, requires_grad=True)
    compiled = backends.compile_graph(torch._dynamo.lookup_backend("aot_eager"), graph, [x], dynamic)
    assert torch.equal(*(torch.autograd.grad(it(x)[0].sum(), x)[0] for it in (compiled.function, lambda x: [x.sin()])))
    others = [torch.ones(shape, requires_grad=True) for shape in ((3, 2), (5, 2), (3, 4))]
    assert [compiled.takes([it]) for it in others] == [True, bool(dynamic), False]


def test_sizes_and_examples():
    nodes = nodes_of(lambda x: x.view(len(x) * 2), torch.ones(3, 2), dynamic=True)
    assert backends.example_of(nodes[-2]).ndim == 1
    assert (backends.is_size(nodes[-3]), backends.is_size(nodes[-2])) == (True, False)


@torch.library.custom_op("abreast_tests::doubled", mutates_args=())
def doubled(x: torch.Tensor) -> torch.Tensor:
    return x * 2


doubled.register_fake(torch.empty_like)


@pytest.mark.parametrize(
    ("test", "function"),
    [
        (backends.is_checkpoint, lambda x: checkpoint(torch.sin, x, use_reentrant=False)),
        (backends.enters_transform, lambda x: torch.vmap(torch.sin)(x)),
        (backends.users_spelling, lambda x: x.data + 1),
        (backends.may_have_effects, lambda x: doubled(x)),
    ],
)
def test_a_kind_of_node_is_recognized(test, function):
    x = torch.ones(3, requires_grad=True)
    assert any(map(test, nodes_of(function, x)))
    assert not any(map(test, nodes_of(lambda x: x.sin() + 1, x)))
