"""One test for each use of the private names of torch's compiler."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import cloudpickle
import pytest
import torch
from torch import nn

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


@pytest.mark.parametrize("fullgraph", [False, True])
def test_break_graph(fullgraph):
    def function(x):
        x = x + 1
        if compilers.may_break_graph():
            compilers.break_graph()
        return x.sin()

    torch.compile(function, backend=counting, fullgraph=fullgraph)(torch.zeros(1))
    assert counting.graphs == 2 - fullgraph


def test_replace_backend():
    backends = []

    @compilers.called_while_tracing
    def replace():
        assert compilers.is_tracing_outermost_graph()
        assert not compilers.is_tracing_split_call()
        compilers.replace_backend(lambda backend, graph: backends.append(backend) or (lambda x: [x + 7]))

    assert torch.compile(lambda x: (replace(), x.sin())[1], backend=counting)(torch.zeros(1)) == 7
    assert (len(backends), counting.graphs) == (1, 0)


def test_around_each_compilation():
    counts = []

    @contextmanager
    def count():
        counts.append(counting.graphs)
        yield
        counts.append(counting.graphs)

    with compilers.around_each_compilation(count):
        torch.compile(sine, backend=counting)(torch.zeros(1))
    torch.compile(sine, backend=counting)(torch.zeros(1, 1))
    assert (counts, counting.graphs) == ([0, 1], 2)


def test_a_stance_holds_only_in_its_thread():
    compiled = torch.compile(sine, backend=counting)
    with compilers.stance("force_eager"):
        with compilers.stance("force_eager"):
            pass
        compiled(torch.ones(2))
        assert counting.graphs == 0
        with ThreadPoolExecutor() as other:
            other.submit(compiled, torch.ones(2)).result()
        assert counting.graphs == 1
    compiled(torch.ones(2, 2))
    assert counting.graphs == 2
