"""A compiled model is split, and gives the plain results. Compiled code runs where it is given plain shares."""

import os
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import abreast
from abreast._torch.compilers import stance
from tests.sharding.architectures import build
from tests.support import IGNORE, Function, Twins, assert_same, lopsided, loss_of, mlp


class Log:
    """A backend that notes, in a file, each graph that a process compiles, and each time that it runs one."""

    def __init__(self, path):
        self.path = str(path)
        path.touch()

    def backend(self):
        def note(event, path=self.path):
            with open(path, "a") as file:
                print(event, os.getpid(), file=file)

        def compile_graph(graph, inputs):
            note("compiled")
            compiled = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)
            return lambda *args: (note("ran"), compiled(*args))[1]

        return compile_graph

    def counts(self, event):
        with open(self.path) as file:
            return sorted(Counter(pid for what, pid in map(str.split, file) if what == event).values())


@pytest.fixture
def log(tmp_path, spare_pools):
    """The workers are those of earlier tests, so the compiler is reset in them too."""
    torch.compiler.reset()
    resetting = Function(lambda self, x: abreast.rowwise(lambda x: torch.compiler.reset() or x)(x))
    abreast.parallelize(resetting, 2)(torch.ones(2))
    spare_pools.take_back()
    return Log(tmp_path / "log")


def net():
    return nn.Sequential(nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3))


def after(model, **options):
    return abreast.parallelize(model, 2), torch.compile(model, **options)


def before(model, **options):
    return (compiled := abreast.parallelize(torch.compile(model, **options), 2)), compiled


def in_place_after(model, **options):
    abreast.parallelize(model, 2).compile(**options)
    return model, model


def in_place_before(model, **options):
    model.compile(**options)
    return abreast.parallelize(model, 2), model


def a_part(model, **options):
    return (whole := abreast.parallelize(nn.Sequential(torch.compile(model, **options)), 2)), whole


def a_part_in_place(model, **options):
    whole = abreast.parallelize(nn.Sequential(model), 2)
    model.compile(**options)
    return whole, whole


def its_forward(model, **options):
    model.forward = torch.compile(model.forward, **options)
    return abreast.parallelize(model, 2), model


def train(way, build, batches, **options):
    """Compare steps of a model that is compiled in some `way` with those of an eager one."""
    torch.manual_seed(0)
    model = build()
    torch.manual_seed(0)
    plain, (parallelized, call) = build(), way(model, **options)
    for arguments in batches:
        results = []
        for module, function in ((model, call), (plain, plain)):
            module.zero_grad()
            loss_of(output := function(*arguments)).backward()
            results.append((output, [it.grad for it in module.parameters()], list(module.buffers())))
        assert_same(*results)
    status = abreast.status(parallelized)
    assert (status.split_calls, status.whole_calls) == (len(batches), 0)
    assert status.last_split_fraction > 0.7


@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.parametrize("way", [after, before, in_place_after, in_place_before, a_part, a_part_in_place, its_forward])
def test_every_way_of_compiling(way, fullgraph, log):
    train(way, net, [(lopsided(7, 4),) for _ in range(3)], backend=log.backend(), fullgraph=fullgraph)


def test_changing_batch_sizes(log):
    batches = [(lopsided(rows, 4),) for rows in (8, 8, 6, 6, 11, 11, 3, 3, 14, 14)]
    train(after, net, batches, backend=log.backend())


def with_a_state(self, x, labels):
    steps = torch.cat([self.start.expand(len(x), 1, 3), self.net(x)[:, None]], 1)
    state = torch.zeros(len(x), 3)
    for step in steps.unbind(1):
        state = (state + step).tanh()
    return state.view(len(x), -1, 1)


COMPILED = {
    "cross entropy": lambda self, x, labels: (y := self.net(x), F.cross_entropy(y, labels, torch.arange(1.0, 4))),
    "a loss that it makes": lambda self, x, labels: nn.CrossEntropyLoss(label_smoothing=0.1)(self.net(x), labels),
    "other losses": lambda self, x, labels: F.mse_loss(y := self.net(x), x[:, :3]) + y.abs().sum() / (labels > 0).sum(),
    "sizes in shapes": with_a_state,
    "each row's own place": lambda self, x, labels: self.net(x)[torch.arange(len(x)), labels.clamp(min=0)],
    "a replicated input as long as the batch": lambda self, x, labels: x[:, None, :3] + self.net(torch.ones(7, 4)),
}


def batches():
    return [(lopsided(7, 4), torch.tensor([IGNORE] * 3 + [0, 1, 2, 1])) for _ in range(2)]


def model_of(forward):
    return lambda: Function(forward, net=mlp(), start=nn.Parameter(torch.ones(3)), seen=0)


@pytest.mark.parametrize("name", COMPILED)
def test_a_model_is_compiled_with(name, log):
    train(after, model_of(COMPILED[name]), batches(), backend=log.backend(), fullgraph=True)


class Centred(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: gradient - gradient.mean(0))


MIXING = {
    "a mean over the rows": lambda self, y: y - y.mean(0),
    "the number of rows": lambda self, y: y / len(y),
    "that number as a result": lambda self, y: (y, len(y)),
    "that number as a value": lambda self, y: y * torch.full((len(y), 1), len(y)),
    "a branch on it": lambda self, y: y.sin() if len(y) > 5 else y.cos(),
    "the rows' numbers": lambda self, y: y * torch.arange(len(y))[:, None],
    "those as a result": lambda self, y: (y, torch.arange(len(y))),
    "those as columns": lambda self, y: y.repeat(1, 4)[torch.arange(len(y)), torch.arange(len(y))],
    "a sum over ones": lambda self, y: y * torch.ones(len(y), 1).cumsum(0),
    "every third row": lambda self, y: y[::3],
    "a write to the first row": lambda self, y: (y.__setitem__(slice(0, 1), 0), y)[1],
    "a sum of weights": lambda self, y: y * self.start.sum(),
    "a custom function": lambda self, y: Centred.apply(y),
    "a counter": lambda self, y: (setattr(self, "seen", self.seen + len(y)), y * self.seen)[1],
}


@pytest.mark.parametrize("name", MIXING)
def test_a_compiled_model_whose_rows_meet_through(name, log):
    model = model_of(lambda self, x: MIXING[name](self, self.net(x)))
    train(after, model, [(lopsided(10, 4),) for _ in range(4)], backend=log.backend())


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "name",
    [
        "BertForMaskedLM",
        *(pytest.param(it, marks=pytest.mark.slow) for it in ("LlamaForCausalLM", "ResNetForImageClassification")),
    ],
)
def test_an_architecture_with_its_mask_and_loss(name, log):
    model, batch = build(name)
    twins = Twins(model.train(name.startswith("ResNet")))
    twins.model.compile(backend=log.backend())
    for arguments in (batch(6), batch(6)):
        twins.compare(lambda model, arguments=arguments: model(**arguments).loss.backward())


def test_mixing_that_is_switched_on_later_is_noticed(log):
    twins = Twins(Function(lambda self, x: self.net(x - x.mean(0) if self.mixes else x), net=mlp(), mixes=False))
    twins.model.compile(backend=log.backend())
    twins.step(lopsided(8, 4))
    for model in twins:
        model.mixes = True
    twins.step(lopsided(8, 4))


def test_a_transformer_with_dropout_and_then_in_evaluation(log):
    twins = Twins(nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, 0.5, batch_first=True), 1))
    twins.model.compile(backend=log.backend(), fullgraph=True)
    x = torch.ones(4, 5, 4).cumsum(2)
    first, second = ((torch.manual_seed(0), twins.model(x))[1] for _ in range(2))
    assert first.equal(second)
    assert len(first.unique(dim=0)) == 4
    with torch.no_grad():
        for _ in range(2):
            twins.compare(lambda model: model.eval()(x))


@pytest.mark.parametrize("part", [lambda model: model, lambda model: model[1]], ids=["model", "layer"])
def test_without_tracking_batch_norm_is_still_the_whole_batchs(part, log):
    twins = Twins(net(), verify=False)
    part(twins.model).compile(backend=log.backend(), fullgraph=True)
    for _ in range(2):
        twins.step(lopsided(7, 4))


def test_a_compiled_function_under_rowwise(log):
    activation = abreast.rowwise(torch.compile(lambda y: y.sin() * y, backend=log.backend()))
    Twins(Function(lambda self, x: activation(self.net(x)), net=mlp())).model(lopsided(7, 4))
    assert log.counts("ran") == [1, 1]


def test_a_decorated_forward(log):
    class Net(nn.Linear):
        @torch.compile(backend=log.backend())
        def forward(self, x):
            return F.linear(x, self.weight, self.bias).tanh()

    abreast.parallelize(model := Net(4, 3), 2)
    for x in (lopsided(7, 4), lopsided(7, 4)):
        assert_same(model(x), (x @ model.weight.T + model.bias).tanh())
    assert abreast.status(model).split_calls == 2


@pytest.mark.slow
@pytest.mark.own_workers
def test_the_default_backend():
    train(after, net, [(lopsided(7, 4),) for _ in range(2)])


def test_a_compiled_step_around_the_model(log):
    def way(model, **options):
        return abreast.parallelize(model, 2), torch.compile(lambda x: model(x + 1 - 1) * 1, **options)

    train(way, net, [(lopsided(7, 4),) for _ in range(2)], backend=log.backend())
    assert log.counts("ran") == [4]  # The caller runs the step's two graphs.


def test_a_step_that_must_be_one_graph_runs_whole(log):
    twins, x = Twins(mlp()), lopsided(7, 4)
    with pytest.warns(abreast.NotSplitWarning, match="Compile the model itself"):
        found = torch.compile(lambda: twins.model(x).sin(), backend=log.backend(), fullgraph=True)()
    assert_same(found, twins.plain(x).sin())


def test_calls_that_overlap_in_two_threads_leave_the_compiler_on(log):
    """The first to begin is the first to end, so neither may put back what it found."""
    first, second = stance("force_eager"), stance("force_eager")
    first.__enter__(), second.__enter__()
    first.__exit__(None, None, None), second.__exit__(None, None, None)
    torch.compile(lambda x: x.sin(), backend=log.backend())(torch.ones(2))
    assert log.counts("ran") == [1]
