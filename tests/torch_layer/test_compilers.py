"""One test for each use of the private names of torch's compiler."""

import pickle

import cloudpickle
import pytest
import torch
from torch import nn

import abreast
from abreast._torch import compilers


def counting(graph, _):
    counting.graphs += 1
    return graph.forward


@pytest.fixture(autouse=True)
def no_graphs_yet():
    torch.compiler.reset()
    counting.graphs = 0


def sine(x):
    return x.sin()


def test_a_compiled_function_tells_its_compiler_and_its_original():
    compiled = torch.compile(sine, backend=counting)
    assert compilers.is_compiler_imported()
    assert (compilers.compiler_of(sine), compilers.uncompiled(compiled)) == (None, sine)
    compiler = compilers.compiler_of(compiled)
    assert compilers.is_compiler(compiler)
    compiler(lambda x: x.cos())(torch.ones(2))
    assert counting.graphs == 1


def test_a_compiler_is_pickled_with_its_options():
    compiler = compilers.compiler_of(torch.compile(sine, backend=counting, fullgraph=True, dynamic=True))
    load, arguments = pickle.loads(cloudpickle.dumps(compilers.reduce_compiler(compiler)))
    compiled = load(*arguments)(sine)
    for size in (2, 3):
        compiled(torch.ones(size))
    assert (counting.graphs, compilers.compiler_of(compiled).fullgraph) == (1, True)


@pytest.mark.parametrize("nor_its_callees", [False, True])
def test_never_compile(nor_its_callees):
    def outer(x):
        return sine(x.cos())

    outer.__code__ = outer.__code__.replace()  # The strategy stays with the code.
    compilers.never_compile(outer, nor_its_callees)
    compilers.compiler_of(torch.compile(sine, backend=counting))(outer)(torch.ones(2))
    assert counting.graphs == (not nor_its_callees)


def test_outside_of_compiler():
    @compilers.never_compile
    def outer(x):
        return compilers.outside_of_compiler(lambda x, compiler: (sine(x), compiler), x)

    compiled = torch.compile(outer, backend=counting)
    assert (outer(torch.ones(2))[1], compiled(torch.ones(2))[1]) == (None, compilers.compiler_of(compiled))
    assert counting.graphs == 0


def test_is_exporting():
    class Net(nn.Module):
        def forward(self, x):
            return x + compilers.is_exporting()

    x = torch.zeros(1)
    assert (torch.export.export(Net(), (x,)).module()(x), torch.compile(Net(), backend="eager")(x)) == (1, 0)


def test_leave_graph():
    def function(x):
        return (x + 1).sin() * compilers.leave_graph()

    assert torch.compile(function, backend=counting)(torch.zeros(1)) > 0
    assert counting.graphs == 2
    torch.compiler.reset()
    with pytest.warns(abreast.NotSplitWarning, match="fullgraph=True"):
        assert torch.compile(function, backend=counting, fullgraph=True)(torch.zeros(1)) == 0


def test_stances_may_be_left_in_any_order():
    compiled, stances = torch.compile(sine, backend=counting), [compilers.stance("force_eager") for _ in range(2)]
    for stance in stances:
        stance.__enter__()
    for stance in stances:
        compiled(torch.ones(2))
        assert counting.graphs == 0
        stance.__exit__(None, None, None)
    compiled(torch.ones(2))
    assert counting.graphs == 1
