"""A compiled model is split, and gives the plain results. Every replica runs its rows through the backend."""

import os
import threading
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import abreast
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
    """It has a `forward` of its own, since `compile()` does nothing to one of torch's before torch 2.14."""
    layers = nn.Sequential(nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3))
    return Function(lambda self, x: self.layers(x), layers=layers)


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
@pytest.mark.sampled(4)
def test_every_way_of_compiling(way, fullgraph, log):
    train(way, net, [(lopsided(7, 4),) for _ in range(3)], backend=log.backend(), fullgraph=fullgraph)
    assert log.counts("compiled") == [1, 1]
    assert log.counts("ran") == [3, 3]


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
@pytest.mark.sampled(2)
def test_a_model_is_compiled_with(name, log):
    train(after, model_of(COMPILED[name]), batches(), backend=log.backend(), fullgraph=True)
    assert len(log.counts("ran")) == 2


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
@pytest.mark.sampled(3)
def test_a_compiled_model_whose_rows_meet_through(name, log):
    model = model_of(lambda self, x: MIXING[name](self, self.net(x)))
    train(after, model, [(lopsided(10, 4),) for _ in range(4)], backend=log.backend())
    assert len(log.counts("ran")) == 2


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
    assert len(log.counts("ran")) == 2


def test_mixing_that_is_switched_on_later_is_noticed(log):
    twins = Twins(Function(lambda self, x: self.net(x - x.mean(0) if self.mixes else x), net=mlp(), mixes=False))
    twins.model.compile(backend=log.backend())
    twins.step(lopsided(8, 4))
    for model in twins:
        model.mixes = True
    twins.step(lopsided(8, 4))


@pytest.mark.slow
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
            assert twins.status.last_split_fraction == 1


@pytest.mark.parametrize("mask", ["key_padding_mask", "attn_mask"])
def test_fused_attention_with_a_mask(mask, log):
    twins, x = Twins(nn.MultiheadAttention(4, 2, batch_first=True).eval()), lopsided(6, 5, 4)
    hidden = torch.ones(6 if mask == "key_padding_mask" else 5, 5, dtype=torch.bool).triu(1)
    twins.model.compile(backend=log.backend())
    with torch.no_grad():
        twins.compare(lambda model: model(x, x, x, **{mask: hidden}))
    assert twins.status.last_split_fraction > 0.9


@pytest.mark.parametrize("part", [lambda model: model, lambda model: model.layers[1]], ids=["model", "layer"])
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


@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_compiled_step_around_the_model(fullgraph, log):
    def way(model, **options):
        return abreast.parallelize(model, 2), torch.compile(lambda x: model(x + 1 - 1) * 1, **options)

    train(way, net, [(lopsided(7, 4),) for _ in range(2)], backend=log.backend(), fullgraph=fullgraph)
    assert sum(log.counts("ran")) == 8  # In each step, two replicas' programs and the step's own two graphs.


def test_a_step_that_is_one_graph_and_gives_the_model_an_object_runs_whole(log):
    twins, batch = Twins(Function(lambda self, it: self.net(it.x), net=mlp())), SimpleNamespace(x=lopsided(7, 4))
    with pytest.warns(abreast.NotSplitWarning, match="Compile the model itself"):
        found = torch.compile(lambda: twins.model(batch).sin(), backend=log.backend(), fullgraph=True)()
    assert_same(found, twins.plain(batch).sin())


@pytest.mark.slow
def test_two_models_in_a_step_that_is_one_graph(log):
    first, second, x = Twins(mlp()), Twins(nn.Sequential(nn.Linear(3, 5), nn.Tanh())), lopsided(7, 4)

    def step(first, second):
        with torch.no_grad():
            target = first(x).flip(0)
        return second(first(x) - target).square().mean()

    torch.compile(step, backend=log.backend(), fullgraph=True)(first.model, second.model).backward()
    step(first.plain, second.plain).backward()
    for twins, calls in (first, 2), (second, 1):
        assert_same(*[[it.grad for it in model.parameters()] for model in twins])
        assert abreast.status(twins.model).split_calls == calls


def test_status_and_release_take_the_compiled_wrapper(log):
    compiled = torch.compile(model := abreast.parallelize(mlp(), 2), backend=log.backend())
    found = compiled(x := lopsided(7, 4))
    assert abreast.status(compiled).split_calls == 1
    abreast.release(compiled)
    with pytest.raises(ValueError, match="not parallelized"):
        abreast.status(model)
    assert_same(compiled(x), found)


def attending(self, x):
    query, key, value = self.net(x).view(len(x), -1, 3, 1).unbind(2)
    return (F.scaled_dot_product_attention(query, key, value)[:, 1:] / x.shape[1]).reshape(len(x), x.shape[1] - 1)


@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.sampled(1)
def test_new_lengths_are_not_compiled_anew(dynamic, log):
    batches = [(lopsided(6, length, 4),) for length in range(5, 13) for _ in range(2)]
    train(after, model_of(attending), batches, backend=log.backend(), dynamic=dynamic)
    assert log.counts("compiled") == [2, 2]
    assert min(log.counts("ran")) >= 9


def edits_its_input(y):
    y[:, 0] += 1
    return y.relu_().sin() * 2


def keeps_aliases(y):
    z = y.sin() * 2
    return z, z[:, :2], z.detach(), y.t(), *z.chunk(3, 1)


def edits_a_view(y):
    z = y.sin()
    z[:, 1].mul_(2)
    return z.view(len(y), 3, 1)


def under_autocast(y):
    z = y.cos() * 2
    with torch.autocast("cpu", torch.bfloat16):
        return (z.float()[:, None] @ torch.eye(3, dtype=torch.float32)).exp(), z


def without_grad(y):
    with torch.no_grad():
        scale = y.abs().amax(1, keepdim=True) + 1
    return (y / scale).tanh()


PARTS = {
    "edits its input": edits_its_input,
    "returns aliases": keeps_aliases,
    "edits a view": edits_a_view,
    "switches autocast": under_autocast,
    "switches grad mode": without_grad,
    "asks for the history": lambda y: y.sin().exp() if y.requires_grad and not y.is_leaf else y,
    "has a custom function": lambda y: Centred.apply(y.sin() * 2).cos() * y,
    "has a checkpoint": lambda y: checkpoint(lambda z: z.sin().exp() * z.mean(0), y.cos(), use_reentrant=False),
    "breaks its graph": lambda y: (z := y.sin() * 2, print(end=""), z.cos() * y)[2],
    "branches on a value": lambda y: y.sin() * 2 if y.sum() > 0 else y.cos() * 3,
    "indexes with a value": lambda y: (y.sin() * 2)[:, y.sum(0).argmax()].cos(),
    "selects by a mask": lambda y: (y.sin() * 2)[y[:, 0] > y[:, 0].median()].cos() * 2,
    "edits some rows": lambda y: (z := (y.sin() * 2)[:, None].expand(-1, 2, -1).reshape(len(y), 6), z[1:5].mul_(2))[0],
    "edits its data": lambda y: (z := y.sin() * 2, z.data.add_(1), z.cos())[2],
    "uses vmap": lambda y: torch.vmap(lambda row: row * y[0])(y.sin() * 2).cos() * 2,
    "uses grad": lambda y: torch.func.grad(lambda z: (z * y.cos()).sin().sum())((y.sin() * 2).exp()).cos() * 2,
    "uses cond": lambda y: torch.cond(y.sum() > 0, torch.sin, torch.cos, (y.exp() * 2,)),
    "has a rowwise function": lambda y: doubled_in_numpy(y.detach().sin() * 2) * y,
}
doubled_in_numpy = abreast.rowwise(lambda y: torch.from_numpy(y.numpy() * 2))


@pytest.mark.parametrize("name", PARTS)
@pytest.mark.sampled(4)
def test_a_compiled_part_is_given_rows_and(name, log):
    compiled = torch.compile(PARTS[name], backend=log.backend())
    twins = Twins(Function(lambda self, x: (y := self.net(x), self.part(y)), net=mlp(), part=PARTS[name]))
    twins.model.part = compiled
    for sign in (1, -1, 1):
        twins.step(sign * lopsided(7, 4))
        assert twins.status.last_split_fraction > 0.7
    assert len(log.counts("ran")) == 2


def test_a_layer_that_no_gradient_reaches_gets_none(log):
    def forward(self, x):
        y, metric = self.net(x), self.probe(x).tanh()
        return y, metric.mean(0).detach()

    twins = Twins(Function(forward, net=mlp(), probe=mlp()))
    twins.model.compile(backend=log.backend())
    twins.step(lopsided(7, 4))
    assert all(it.grad is None for it in twins.model.probe.parameters())


def test_a_checkpoint_in_a_graph_that_cannot_be_run_twice(log):
    def forward(self, x):
        x.add_((y := self.first(x + 1)).cos())
        return checkpoint(self.first, y, use_reentrant=False)

    twins = Twins(Function(forward, first=nn.Linear(4, 4)))
    twins.model.compile(backend=log.backend())
    for _ in range(2):
        twins.compare(lambda model: model(torch.arange(28.0).view(7, 4)).sum().backward())


def test_a_compiled_part_under_a_checkpoint_that_closes_over_rows(log):
    def part(y, gate):
        return (y.sin() * gate[:, :1].contiguous()).exp() * y

    def forward(self, x):
        gate = x.tanh()
        return checkpoint(lambda y: self.part(y, gate), self.net(x), use_reentrant=False)

    twins = Twins(Function(forward, net=mlp(), part=part))
    twins.model.part = torch.compile(part, backend=log.backend())
    twins.step(lopsided(7, 4))
    assert log.counts("ran") == [2, 2]


def test_a_compiled_part_under_a_checkpoint(log):
    twins = Twins(Function(lambda self, x: checkpoint(self.net, x, use_reentrant=False), net=net()))
    twins.model.net.compile(backend=log.backend())
    for _ in range(2):
        twins.step(lopsided(7, 4))
    assert log.counts("ran") == [4, 4]


def test_a_graph_may_be_kept_after_one_has_been_freed(log):
    def passes(model):
        model = torch.compile(model, backend=log.backend()) if model is twins.model else model
        loss_of(model(x)).backward()
        (loss := loss_of(model(x))).backward(retain_graph=True)
        loss.backward()

    twins, x = (
        Twins(Function(lambda self, x: self.b(self.a(x).tanh()), a=nn.Linear(4, 8), b=nn.Linear(8, 2))),
        lopsided(6, 4),
    )
    twins.compare(passes)
    assert log.counts("ran") == [2, 2]


def test_an_error_in_compiled_code_is_the_plain_models(log):
    twins = Twins(nn.Sequential(nn.Embedding(5, 4), nn.Tanh(), nn.Linear(4, 2)))
    twins.model.compile(backend=log.backend())
    for bad in ([9, 1, 2, 3], [0, 1, 2, 9]):
        with pytest.raises(IndexError):
            twins.model(torch.tensor(bad))
        twins.step(torch.arange(4))


def test_an_error_in_a_graph_leaves_grad_mode_and_autocast_as_they_were(log):
    def forward(self, x):
        with torch.no_grad(), torch.autocast("cpu"):
            return self.table(x)

    model = abreast.parallelize(Function(forward, table=nn.Embedding(5, 4)), 2)
    model.compile(backend=log.backend())
    model(torch.arange(4))
    with pytest.raises(IndexError):
        model(torch.tensor([9, 1, 2, 3]))
    assert torch.is_grad_enabled()
    assert not torch.is_autocast_enabled("cpu")


def test_a_backend_that_fails_says_so(log):
    def failing(graph, inputs):
        raise NotImplementedError("Nothing is supported.")

    with pytest.raises(NotImplementedError, match="Nothing is supported"):
        torch.compile(abreast.parallelize(mlp(), 2), backend=failing)(lopsided(7, 4))


def test_a_backend_that_cannot_be_pickled(log):
    lock = threading.Lock()
    with pytest.warns(UserWarning, match="cannot be pickled"):
        train(after, net, [(lopsided(7, 4),)], backend=lambda graph, _: lock and graph.forward)
