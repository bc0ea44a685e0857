"""`rowwise` gives a function or module one share's plain tensors."""

import time
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import abreast
from abreast._engine import Engine
from abreast._workers.coordinator import Coordinator
from tests.support import Function, Twins, lopsided, loss_of, mlp, run_script


def of(function, **members):
    return Function(lambda self, x: function(self, self.net(x)), net=mlp(), **members)


def test_the_function_sees_plain_tensors_with_one_shares_rows(replicas):
    size = abreast.rowwise(lambda x: x.new_full((len(x),), len(x) * (type(x) is torch.Tensor)))
    model = abreast.parallelize(of(lambda self, y: size(y)), replicas)
    assert model(lopsided(7, 4)).tolist() == {2: [3] * 3 + [4] * 4, 3: [2] * 4 + [3] * 3}[replicas]


def weighted(x, weight, shift=0.0):
    return (x * weight + shift).sin()


USES = {
    "a parameter": lambda self, y: abreast.rowwise(weighted)(y, self.net[2].bias),
    "a mean of the batch": lambda self, y: abreast.rowwise(weighted, (0, None))(y, y.mean(0)),
    "dims by name": lambda self, y: abreast.rowwise(weighted, {"x": 0, "weight": None})(y, weight=y[0], shift=1.0),
    "other axes": lambda self, y: abreast.rowwise(lambda x: x.T[None].exp(), 1, 1)(y.T),
    "a replicated input": lambda self, y: abreast.rowwise(torch.sin)(y.cumsum(0)),
    "rows in another order": lambda self, y: abreast.rowwise(torch.sin)(torch.cat([y, y.cos()])),
    "several results": lambda self, y: abreast.rowwise(lambda x: {"a": x.sin(), "b": [x.sum(1), None]})(y),
    "a mean and a sum": lambda self, y: abreast.rowwise(lambda x: (x.mean(), x.sum(0)), 0, ("mean", "sum"))(y),
    "results of other lengths": lambda self, y: abreast.rowwise(lambda x: x[x > 0])(y),
    "an array": lambda self, y: (y, abreast.rowwise(np.sin)(y.detach().numpy())),
    "an edit of its own rows": lambda self, y: (abreast.rowwise(lambda x: x.mul_(2))(y), y + 1),
    "fewer rows than replicas": lambda self, y: abreast.rowwise(torch.sin)(y[:1]),
    "a checkpoint": lambda self, y: checkpoint(abreast.rowwise(torch.sin), y, use_reentrant=False),
    "another rowwise function": lambda self, y: abreast.rowwise(abreast.rowwise(torch.sin))(y),
    "a layer": lambda self, y: abreast.rowwise(self.net[1])(y),
}


@pytest.mark.parametrize("use", USES)
def test_it_gives_the_plain_results_with(use, replicas):
    twins = Twins(of(USES[use]), replicas)
    for rows in (7, 3, 2):  # With 3 rows, the bias is as long as the batch.
        twins.step(lopsided(rows, 4))


def under_a_checkpoint(reentrant):
    return Function(
        lambda self, x: checkpoint(self.net, x * self.scale, use_reentrant=reentrant), net=mlp(), scale=ones()
    )


def ones():
    return nn.Parameter(torch.ones(4))


def with_a_computed_weight(self, x):
    scale = self.scale.exp()
    return abreast.rowwise(lambda x: self.net(x * scale))(x)


PROMISED = {
    "a marked module": lambda: Twins.built_by(lambda: nn.Sequential(abreast.rowwise(mlp()))),
    "verify=False": lambda: Twins(mlp(), verify=False),
    "a checkpoint": lambda: Twins(under_a_checkpoint(False), verify=False),
    "a reentrant checkpoint": lambda: Twins(under_a_checkpoint(True), verify=False),
    "a computed weight": lambda: Twins(Function(with_a_computed_weight, net=mlp(), scale=ones())),
}


@pytest.mark.parametrize("name", PROMISED)
@pytest.mark.parametrize("profiled", ["all", "forward", "backward", "an earlier step"])
def test_a_profiler_that_records_shapes_changes_nothing(name, profiled):
    def profiler(*parts):
        profilers.append(torch.profiler.profile(record_shapes=True) if profiled in parts else nullcontext())
        return profilers[-1]

    def train(model):
        hooks, optimizer = [], torch.optim.SGD(model.parameters(), 0.01)
        for parameter in model.parameters():
            parameter.register_hook(lambda gradient: hooks.append(gradient.sum().item()))
        with profiler("an earlier step"):
            [it.sum() for it in model.parameters()]
        with profiler("all"):
            for _ in range(2):
                optimizer.zero_grad()
                with profiler("forward"):
                    loss = loss_of(model(x))
                with profiler("backward"):
                    if name != "a reentrant checkpoint":
                        slopes = torch.autograd.grad(loss, [*model.parameters()], create_graph=True)
                        loss = loss + sum(it.square().sum() for it in slopes)
                    loss.backward()
                optimizer.step()
        return loss, sorted(hooks), [it.is_leaf for it in model.parameters()]

    twins, x, profilers = PROMISED[name](), lopsided(7, 4), []
    seen = []
    layer = next(it for it in twins.model.modules() if type(it) is nn.Tanh)
    layer.register_forward_pre_hook(lambda _, args: seen.append(len(args[0])))
    twins.compare(train)
    assert {*seen} == {3}  # The caller's share.


@pytest.mark.only_on("shared")
@pytest.mark.parametrize("is_edited", [False, True])
def test_a_later_call_without_verifying_is_started_again_unless_it_has_edited_a_large_buffer(is_edited):
    def forward(self, x, clips=False):
        if is_edited:
            self.table += 1
        if clips:
            with torch.no_grad():
                self.net[0].weight.clamp_(-0.1, 0.1)
        return self.net(x) + self.table[0]

    twins = Twins(Function(forward, net=mlp(), table=nn.Buffer(torch.zeros(1 << 18))), verify=False)
    twins.step(lopsided(6, 4))
    if is_edited:
        with pytest.raises(RuntimeError, match="cannot be started again"):
            twins.model(lopsided(6, 4), clips=True)
    else:
        with pytest.warns(abreast.NotSplitWarning, match="ran twice"):
            twins.step(lopsided(6, 4), clips=True, split=False)


def test_as_a_decorator_of_a_method():
    class Net(nn.Linear):
        @abreast.rowwise
        def forward(self, x):
            return super().forward(x) + (x.data_ptr() == 0)

    Twins(Net(4, 3)).step(lopsided(7, 4))


def test_a_marked_module_keeps_whole_batch_statistics_in_batch_norm():
    Twins(nn.Sequential(abreast.rowwise(nn.Sequential(mlp(), nn.BatchNorm1d(3).eval())))).step(lopsided(7, 4))


@pytest.mark.slow
def test_a_marked_module_is_saved_as_a_plain_one(tmp_path):
    torch.save(abreast.rowwise(mlp()), tmp_path / "model.pt")
    source = """
        import sys, torch
        print(len(torch.load("model.pt", weights_only=False)), "abreast" in sys.modules)
    """
    assert run_script(tmp_path, source) == "3 False\n"


def test_each_replica_draws_its_own_numbers_and_the_seed_repeats_them():
    model = abreast.parallelize(of(lambda self, y: (abreast.rowwise(torch.rand_like)(y), y + torch.rand(3))), 2)
    x = lopsided(4, 4)
    first, second = ((torch.manual_seed(1), model(x))[1] for _ in range(2))
    assert first[0].equal(second[0])
    assert len(first[0].unique()) == first[0].numel()


def test_in_a_plain_model_it_does_nothing():
    x = lopsided(4, 3)
    assert abreast.rowwise(weighted)(x, 2).equal(weighted(x, 2))
    assert abreast.rowwise(weighted).__name__ == "weighted"


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        ((3,), TypeError, "takes a function or a module, not a int"),
        ((weighted, "auto"), ValueError, "Give an axis"),
        ((weighted, 0, "median"), ValueError, "out_dims"),
    ],
)
def test_bad_arguments(arguments, error, text):
    with pytest.raises(error, match=text):
        abreast.rowwise(*arguments)


def test_a_hook_on_an_argument_that_is_returned_as_it_is_fires(replicas):
    hooked = abreast.rowwise(lambda y: (y.register_hook(lambda gradient: gradient * 3), y)[1])
    Twins(Function(lambda self, x: hooked(self.net(x)).sin(), net=mlp()), replicas).step(lopsided(7, 4))


def promising(function, how, devices=2, **members):
    """Twins whose `forward` is `function`, which is given plain shares in one of the two ways."""
    model = Function(abreast.rowwise(function) if how == "rowwise" else function, net=mlp(), **members)
    return Twins(model, devices, verify=how == "rowwise")


def scale_of(parameter):
    return 1 if parameter.grad is None else parameter.grad.sum().cos()


either_promise = pytest.mark.parametrize("how", ["rowwise", "verify=False"])
USES_OF_GRADIENTS = {
    "read": lambda net, x: scale_of(net[0].weight),
    "read in the last share": lambda net, x: (
        torch.where(x[:, :1] > 50, scale_of(net[0].weight), 1) if (x > 50).any() else 1
    ),
    "cleared": lambda net, x: net.zero_grad() or scale_of(net[0].weight),
    "zeroed": lambda net, x: net.zero_grad(set_to_none=False) or scale_of(net[0].weight),
    "assigned": lambda net, x: setattr(net[0].bias, "grad", net[0].bias.detach() * 2) or scale_of(net[0].bias),
    "deleted": lambda net, x: delattr(net[0].bias, "grad") or scale_of(net[0].bias),
    "clipped": lambda net, x: 1 + nn.utils.clip_grad_norm_(net.parameters(), 0.1).cos(),
}


@either_promise
@pytest.mark.parametrize("use", USES_OF_GRADIENTS)
def test_a_parameters_gradient_is_the_users(use, how, replicas):
    function, x = USES_OF_GRADIENTS[use], lopsided(7, 4)
    twins = promising(lambda self, x: self.net(x) * function(self.net, x), how, replicas)
    x[-1, 0] = 99
    for _ in range(2):
        twins.compare(lambda model: (y := model(x), loss_of(y).backward()))
    with torch.no_grad():
        twins.compare(lambda model: model(x))


def test_gradients_that_nobody_reads_are_not_sent():
    twins, sizes = promising(lambda self, x: self.net(x), "rowwise"), []
    for _ in range(2):
        twins.compare(lambda model: loss_of(model(torch.ones(6, 4))).backward())
        sizes.append(sum(Engine.of(twins.model).last_report.exchanged.values()))
    assert sizes[0] == sizes[1]


@either_promise
@pytest.mark.parametrize("bad_row", [0, -1])
def test_what_is_written_before_an_error_stays(bad_row, how, replicas):
    def forward(self, x):
        self.calls += 1
        self.total += 2
        self.doubled = self.doubled * 2
        self.net[0].zero_grad()
        self.net[2].zero_grad(set_to_none=False)
        assert x.max() < 50
        return self.net(x) + 0 * abreast.all_sum(self.total)

    def fail(model):
        with pytest.raises(AssertionError):
            model(bad)
        return model(x)

    buffers = {"total": nn.Buffer(torch.zeros(3)), "doubled": nn.Buffer(torch.ones(2))}
    twins, x = promising(forward, how, replicas, calls=0, **buffers), lopsided(7, 4)
    (bad := x.clone())[bad_row, 0] = 99
    twins.step(x)
    twins.compare(fail)
    twins.step(x)


@pytest.mark.only_on("shared")
def test_the_caller_runs_its_share_even_if_a_worker_fails_before_it_has_woken(monkeypatch):
    def forward(self, x):
        self.calls += 1
        assert x.max() < 50
        return x

    def listen_late(*args, listen=Coordinator.listen):
        time.sleep(0.1)
        listen(*args)

    model = abreast.parallelize(Function(forward, calls=0), 2, verify=False)
    monkeypatch.setattr("abreast._transport.shared_memory.collectives.spin_seconds", lambda size: 0)
    monkeypatch.setattr(Coordinator, "listen", listen_late)
    for calls in (1, 2, 3):
        with pytest.raises(AssertionError, match="replica 1"):
            model(torch.tensor([1.0, 99.0]))
        assert model.calls == calls


CHANGES_TO_PARAMETERS = {
    "max_norm": lambda net, x: nn.functional.embedding((x[:, 0] > 1).long(), net[0].weight, max_norm=0.1),
    "through .data": lambda net, x: net[0].weight.data[1:].mul_(0.5),
    "new .data": lambda net, x: setattr(net[0].bias, "data", net[0].bias.data / 2),
    "init": lambda net, x: nn.init.constant_(net[0].bias, 0.3),
    "out": lambda net, x: torch.mul(net[0].bias.detach(), 2, out=net[0].bias.detach()),
    "backward": lambda net, x: net(x).mean().backward(),
    "after its gradient": lambda net, x: net[0].bias.data.sub_(net[0].bias.grad.mul_(0.1)),
}


@pytest.mark.parametrize("name", CHANGES_TO_PARAMETERS)
def test_without_verifying_a_change_to_a_parameter_is_made_once_and_later_calls_are_tracked(name, replicas):
    def forward(self, x):
        self.calls += 1
        change(self.net, x)
        return self.net(x)

    change, x = CHANGES_TO_PARAMETERS[name], lopsided(7, 4)
    twins = promising(forward, "verify=False", replicas, calls=nn.Buffer(torch.zeros(())))
    for model in twins:
        model.net[0].bias.grad = torch.ones(8)
    with pytest.warns(abreast.NotSplitWarning, match="verify=False.*ran twice"):
        twins.compare(lambda model: loss_of(model(x)).backward(), split=False)
    twins.compare(lambda model: loss_of(model(x)).backward())
