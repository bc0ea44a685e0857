"""What `forward` writes to the model and to its arguments."""

import gc
import operator
import weakref

import pytest
import torch
import transformers
from torch import nn
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

import abreast
from tests.support import (
    Function,
    Twins,
    assert_same,
    assert_split_like_plain,
    is_running,
    lopsided,
    loss_of,
    mlp,
    wait_until,
)


def writing(write, **members):
    """A model that calls `write` on the output of a small net."""
    return Function(lambda self, x: (write(self, y := self.net(x)), y)[1], net=mlp(), **members)


WRITES = {
    "a mean": lambda self, y: setattr(self, "kept", y.square().mean()),
    "a sum": lambda self, y: setattr(self.net[0], "kept", y.square().sum()),
    "rows": lambda self, y: setattr(self, "kept", y.exp().T),
    "a term of the weights": lambda self, y: setattr(self, "kept", self.net[0].weight.norm()),
    "a container": lambda self, y: setattr(self, "kept", {"rows": [y.sin()], "mean": y.mean().item()}),
    "an item": lambda self, y: self.log.update(kept=y.mean(0), calls=self.log["calls"] + 1),
    "a count of rows": lambda self, y: setattr(self, "seen", self.seen + len(y)),
    "the last size": lambda self, y: setattr(self, "seen", len(y)),
    "a new attribute": lambda self, y: setattr(self, "fresh", getattr(self, "fresh", 0) + 1),
    "a running total": lambda self, y: setattr(self, "total", self.total + y.detach().sum(0)),
    "a number that becomes a tensor": lambda self, y: setattr(self, "seen", operator.iadd(self.seen, (y > -9).sum())),
    "a moving average, in place": lambda self, y: self.total.lerp_(y.detach().mean(0), 0.1),
    "a counter, in place": lambda self, y: self.total.add_(len(y)),
    "a list, extended": lambda self, y: self.history.extend([y.mean().item(), *y.detach()[:, 0].tolist()][1:]),
    "a list, refilled": lambda self, y: (self.history.clear(), self.history.append(y.mean())),
}


@pytest.mark.parametrize("write", WRITES)
def test_forward_stores(write, replicas):
    members = {"kept": None, "log": {"calls": 0}, "seen": 0, "total": nn.Buffer(torch.zeros(3)), "history": []}
    twins = Twins(writing(WRITES[write], **members), replicas)

    def train(model, x):
        model.zero_grad()
        output = model(x)
        loss_of((output, model.kept, model.log, model.history, getattr(model.net[0], "kept", None))).backward()
        return output, model.kept

    for rows in (8, 8, 4, 8, 7, 6, 6, 9):
        twins.compare(lambda model, x=lopsided(rows, 4): train(model, x))  # noqa: B008


def test_a_term_that_the_user_resets_and_forward_adds_to():
    twins = Twins(writing(lambda self, y: setattr(self, "penalty", self.penalty + y.square().mean()), penalty=0))

    def train(model, batches):
        model.penalty = 0
        (loss_of(list(map(model, batches))) + model.penalty).backward()

    for _ in range(3):
        twins.compare(lambda model, batches=(lopsided(6, 4), lopsided(7, 4)): train(model, batches))  # noqa: B008


@pytest.mark.parametrize("detach", ["when storing", "when reading"])
def test_a_state_that_is_kept_from_call_to_call(detach, replicas):
    def forward(self, x):
        fits = self.state is not None and self.state.shape[1] == len(x)
        output, state = self.rnn(x, (self.state.detach() if detach == "when reading" else self.state) if fits else None)
        self.state = state.detach() if detach == "when storing" else state
        return output

    twins = Twins(Function(forward, rnn=nn.GRU(4, 3, batch_first=True), state=None), replicas)
    for rows in (8, 8, 8, 7, 7, 8, 8):
        twins.step(lopsided(rows, 5, 4))


def test_a_state_that_is_as_large_as_a_share_of_the_next_batch():
    def forward(self, x):
        self.state = (self.net(x) + (self.state if len(self.state) == len(x) else 0)).detach()
        return self.state

    twins = Twins(Function(forward, net=mlp(), state=torch.ones(8, 3)))
    for rows in (8, 8, 4, 8, 8):
        twins.step(lopsided(rows, 4))


def test_a_cache_that_is_built_once_and_then_read():
    def forward(self, x):
        if self.table is None or len(self.table) < x.shape[1]:
            self.table = torch.arange(x.shape[1] * 4.0).view(-1, 4).sin()
        return self.net(x + self.table[: x.shape[1]])

    twins = Twins(Function(forward, net=mlp(), table=None))
    for steps in [3] * 12 + [4, 2, 6, 6]:
        twins.step(lopsided(6, steps, 4))


def test_a_count_of_rare_rows():
    def write(self, y):
        self.in_python += int((y[:, 0].abs() > 5).sum())
        self.in_place += (y[:, 0].abs() > 5).sum()

    twins = Twins(Function(lambda self, x: write(self, x) or self.net(x), net=mlp(), in_python=3))
    for model in twins:
        model.in_place = torch.tensor(3)
    twins.step(x := torch.rand(8, 4))
    x[[0, 7], 0] = 9
    twins.step(x)
    assert (twins.model.in_python, twins.model.in_place) == (5, 5)


def test_a_running_maximum():
    twins = Twins(
        Function(lambda self, x: self.top.copy_(self.top.maximum(x.amax(0))) * 0 + x, top=nn.Buffer(torch.ones(2)))
    )
    x = torch.zeros(8, 2)
    x[7] = 2
    twins.step(x)
    x[0], x[7] = 3, 4
    twins.step(x)


def test_a_list_outside_the_model_gets_only_what_the_call_adds():
    seen = []

    class Net(nn.Linear):
        def forward(self, x):
            seen.append(len(x))
            return super().forward(x)

    model = abreast.parallelize(Net(4, 2), 2)
    model(lopsided(8, 4))
    assert (seen, abreast.status(model).split_calls) == ([8], 1)


def test_a_tensor_with_a_graph_that_the_user_puts_on_the_model():
    twins = Twins(Function(lambda self, x: self.net(x + self.context), net=mlp()))

    def train(model, x):
        source = torch.ones(len(x), 4, requires_grad=True)
        model.context = source.cumsum(0)
        loss_of(model(x)).backward()
        return source.grad

    for rows in (8, 8, 7):
        twins.compare(lambda model, x=lopsided(rows, 4): train(model, x))  # noqa: B008


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpointed_layer_finds_what_forward_has_stored(reentrant):
    def block(self, x):
        self.runs += 1
        return self.net(x) * self.gain

    def forward(self, x):
        self.gain = x.detach().sum(1, keepdim=True)
        return checkpoint(block, self, x, use_reentrant=reentrant)

    twins = Twins(Function(forward, net=mlp(), runs=0))
    for _ in range(3):
        twins.step(lopsided(6, 4).requires_grad_())


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "reparametrize",
    [
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
        nn.utils.parametrizations.weight_norm,
        nn.utils.parametrizations.spectral_norm,
        lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    ],
)
@pytest.mark.parametrize("is_root", [False, True])
def test_weight_norm_spectral_norm_and_pruning(reparametrize, is_root, replicas):
    def build():
        layer = reparametrize(nn.Linear(4, 3))
        return layer if is_root else nn.Sequential(layer, nn.BatchNorm1d(3), reparametrize(nn.Linear(3, 1)))

    twins, batches = Twins.built_by(build, replicas), [lopsided(7, 4), lopsided(6, 4)]
    for training in (True, True, False, True):
        for model in twins:
            model.train(training)
        twins.step(lopsided(7, 4))
        twins.compare(lambda model: loss_of(list(map(model, batches))).backward())


def test_instance_norm_with_running_estimates():
    twins = Twins(nn.InstanceNorm1d(3, affine=True, track_running_stats=True))
    for rows in (7, 6):
        twins.step(lopsided(rows, 3, 5))


@pytest.mark.parametrize("mapping", [dict, transformers.BatchEncoding])
def test_keys_set_in_a_mapping_argument_which_keeps_its_identity(mapping, replicas):
    def forward(self, features):
        features["y"] = self.net(features["x"]) * features.pop("scale")
        features.update(x=features["x"] + 1, loss=features["y"].mean())
        return features, features["y"]

    def train(model, x):
        features = mapping({"scale": 2.0, "x": x, "untouched": x[:, 0]})
        untouched = features["untouched"]
        returned, y = model(features)
        assert returned is features
        assert (features["y"] is y, features["untouched"] is untouched) == (True, True)
        loss_of(features).backward()
        return features

    twins = Twins(Function(forward, net=mlp()), replicas)
    for rows in (7, 6):
        twins.compare(lambda model, x=lopsided(rows, 4): train(model, x))  # noqa: B008


def test_a_failed_call_keeps_what_it_has_written():
    def forward(self, features):
        self.calls += 1
        features["y"] = self.kept = self.net(features["x"])
        assert features["x"][-1, 0] < 50

    twins, x = Twins(Function(forward, net=mlp(), calls=0)), lopsided(8, 4)
    twins.compare(lambda model: model({"x": x}))
    x[-1, 0] = 99
    found, expected = {"x": x}, {"x": x}
    for model, features in zip(twins, (found, expected), strict=True):
        with pytest.raises(AssertionError):
            model(features)
    assert_same((found, twins.model.calls, twins.model.kept), (expected, 2, twins.plain.kept))


@pytest.mark.own_workers
@pytest.mark.only_on("shared", "gloo")
def test_a_model_that_stores_its_graph_is_still_collected():
    model = abreast.parallelize(writing(WRITES["a mean"]), 2)
    model(lopsided(6, 4))
    (worker,), reference = abreast.status(model).worker_pids, weakref.ref(model)
    del model
    for _ in range(3):
        gc.collect()
    assert reference() is None
    wait_until(lambda: not is_running(worker))


def test_lazy_modules_are_split_from_the_first_call_and_start_as_the_plain_ones(replicas):
    def build():
        return nn.Sequential(nn.LazyConv1d(3, 2), nn.LazyBatchNorm1d(), nn.Flatten(), nn.LazyLinear(2))

    twins, x = Twins.built_by(build, replicas), lopsided(7, 2, 5)
    twins.compare(
        lambda model: (torch.manual_seed(1), loss_of(output := model(x)).backward(), output, torch.rand(1))[2:]
    )
    twins.step(x)


def test_an_item_of_a_list_argument_gets_the_key_that_forward_adds():
    twins = Twins(Function(lambda self, x, targets: targets[-1].update(seen=len(x)) or self.net(x), net=mlp()))
    x = lopsided(8, 4)
    twins.compare(lambda model: (model(x, targets := [{"row": row} for row in range(8)]), targets))


def grow(self, y):
    self.seen.resize_(len(self.seen) + 1)[-1] = y.detach().mean()


def replace_data(self, y):
    self.seen.data = torch.cat([self.seen, y.detach()[:, 0]])


def resize_once_and_edit_data(self, y):
    if len(self.seen) == 1:
        self.seen.resize_(3).zero_()
    self.seen.data += y.detach().mean(0)


@pytest.mark.parametrize("write", [grow, replace_data, resize_once_and_edit_data])
def test_a_buffer_that_forward_resizes_stays_the_same_object(write):
    twins = Twins(writing(write, seen=nn.Buffer(torch.zeros(1))))
    buffer = twins.model.seen
    for _ in range(12):
        twins.step(lopsided(6, 4))
    assert twins.model.seen is buffer


def test_a_resized_buffer_may_have_two_names():
    model = writing(grow, seen=nn.Buffer(torch.zeros(1)))
    model.alias = [model.seen]
    assert_split_like_plain(model, lopsided(6, 4))
    assert model.alias[0] is model.seen
