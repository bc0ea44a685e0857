"""On GPUs and Ray, a large output stays with the replicas. Here every output of 4 KiB counts as large."""

import copy
import gc
import io
import os
import pickle
import signal
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import abreast
from abreast._api import launcher_for
from abreast._controller.proxies import STAYING
from abreast._transport.distributed.transport import DistributedTransport
from tests import launchers
from tests.controller.support import SavesItsInput, each
from tests.support import IGNORE, Function, Twins, assert_same, lopsided, loss_of

ROWS, LENGTH, WORDS = 7, 5, 64


@pytest.fixture(autouse=True)
def small_limit(monkeypatch, replicas_on, workers):
    monkeypatch.setattr(DistributedTransport, "staying_bytes", 4096)
    if replicas_on == "shared":
        monkeypatch.setattr("abreast._api.launcher_for", launchers.launcher_for("gloo", launcher_for))
    yield
    gc.collect()
    assert not STAYING


@pytest.fixture
def moved(monkeypatch):
    """The bytes of each tensor that the caller sends to the replicas, or gathers from them."""
    sizes, send, gather = [], DistributedTransport.send, DistributedTransport.gather

    def counted_send(self, tensor, *args):
        sizes.append(tensor.nbytes)
        return send(self, tensor, *args)

    def counted_gather(self, *args):
        wholes = gather(self, *args)
        sizes.extend(it.nbytes for it in wholes)
        return wholes

    monkeypatch.setattr(DistributedTransport, "send", counted_send)
    monkeypatch.setattr(DistributedTransport, "gather", counted_gather)
    return sizes


def language_model(forward=lambda self, x: self.head(self.body(x).tanh())):
    return Function(forward, body=nn.Linear(4, 4), head=nn.Linear(4, WORDS))


def batch():
    labels = torch.randint(WORDS, (ROWS, LENGTH))
    labels[-3:, 1:] = IGNORE
    return lopsided(ROWS, LENGTH, 4), labels


def test_logits_that_nobody_reads_never_travel(moved, replicas):
    def with_loss(self, x, labels):
        logits = self.head(self.body(x))
        return {"loss": F.cross_entropy(logits.flatten(0, 1), labels.flatten()), "logits": logits}

    def train(model):
        output = model(x, labels)
        output["loss"].backward()
        return output["loss"], output["logits"].shape, output["logits"].dtype, output["logits"].requires_grad

    twins, (x, labels) = Twins(language_model(with_loss), replicas), batch()
    for _ in range(2):
        moved.clear()
        twins.compare(train)
        assert sum(moved) <= x.nbytes + labels.nbytes + 8


LOSSES = {
    "flattened": lambda logits, labels: F.cross_entropy(logits.view(-1, WORDS), labels.view(-1)),
    "transposed": lambda logits, labels: F.cross_entropy(logits.transpose(1, 2), labels),
    "shifted": lambda logits, labels: F.cross_entropy(
        logits[:, :-1].contiguous().view(-1, WORDS), labels[:, 1:].reshape(-1)
    ),
    "by hand": lambda logits, labels: (logits / 2).log_softmax(-1).gather(2, labels.clamp(0)[..., None]).mean(),
    "two": lambda logits, labels: (
        nn.CrossEntropyLoss()(logits.flatten(0, 1), labels.flatten()) + logits.square().mean()
    ),
    "edited": lambda logits, labels: F.cross_entropy(logits.div_(2).mT, labels),
}


@each("loss", LOSSES)
@pytest.mark.sampled(3)
def test_a_loss_outside_the_model_moves_only_the_labels_and_a_scalar(loss, moved, replicas):
    def train(model):
        logits = model(x)
        moved.clear()
        (value := loss(logits, labels)).backward()
        counts.append(sum(moved))
        return value

    twins, (x, labels), counts = Twins(language_model(), replicas), batch(), []
    for _ in range(2):
        twins.compare(train)
    assert (
        0 < max(counts) <= labels.nbytes * (3 if loss is LOSSES["by hand"] else 1) + 16
    )  # Its picks are small outputs.


def saved_and_loaded(tensor):
    torch.save(tensor.detach(), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def hooked(logits):
    seen = []
    flat = logits.view(-1, WORDS)
    loss = flat.sin().sum() + flat.cos().sum()
    flat.register_hook(seen.append)
    logits.retain_grad()
    loss.backward(retain_graph=True)
    return seen[0], logits.grad.clone()


def in_a_thread(logits):
    results = []
    (thread := threading.Thread(target=lambda: results.append(logits.sum(2)))).start()
    thread.join()
    return results


def edited_through_a_view(logits):
    (last := logits[:, -1]).mul_(3)
    logits[0, 0] = 0
    return last, logits


def second_order(logits):
    (slope,) = torch.autograd.grad(logits.sin().sum(), logits, create_graph=True)
    return slope.square().sum()


def sine(x: torch.Tensor):
    return x.sin()


USES = {
    "nothing": lambda it: it,
    "repr": lambda it: repr(it.detach().round(decimals=3)),
    "tolist": lambda it: it.tolist(),
    "NumPy": lambda it: np.asarray(it.detach()),
    "torch.save": saved_and_loaded,
    "pickle": lambda it: pickle.loads(pickle.dumps(it.detach())),
    "deepcopy": lambda it: copy.deepcopy(it.detach()),
    "argmax": lambda it: it.argmax(-1),
    "iteration": lambda it: list(it),
    "no rule": lambda it: it.flatten().cummax(0).values,
    "a draw": lambda it: it + torch.randn_like(it),
    "a hook on a view": hooked,
    "a view's gradient": lambda it: torch.autograd.grad((flat := it.flatten(0, 1)).sin().sum(), flat),
    "second order": second_order,
    "edits": edited_through_a_view,
    "squeeze_": lambda it: it.unsqueeze_(1),
    "no_grad": lambda it: torch.no_grad()(sine)(it),
    "a custom function": lambda it: SavesItsInput.apply(it),
    "TorchScript": lambda it: torch.jit.script(sine)(it),
    "vmap": lambda it: torch.vmap(sine)(it),
    "a checkpoint": lambda it: checkpoint(sine, it, use_reentrant=False),
    "a checkpoint's closure": lambda it: checkpoint(
        lambda scale: sine(it * scale), torch.ones(()), use_reentrant=False
    ),
    "a reentrant checkpoint": lambda it: checkpoint(sine, it, use_reentrant=True),
    "compiled": lambda it: torch.compile(sine, backend="aot_eager")(it),
    "a parameter": lambda it: nn.Parameter(it.detach()).data,
    "a distribution": lambda it: torch.distributions.Categorical(logits=it).entropy(),
    "a thread": in_a_thread,
    "the drop-in": lambda it: abreast.DataParallel(nn.Tanh(), ["cpu"] * 2)(it),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@each("use", USES)
@pytest.mark.sampled(8)
def test_a_large_output_serves_as_an_ordinary_tensor_for(use):
    def train(model):
        torch.manual_seed(0)
        logits = model(x)
        assert (id(logits) in STAYING) == (model is twins.model)
        if torch.is_tensor(loss := loss_of(result := use(logits))):
            loss.backward()
        return result, logits

    twins, (x, _) = Twins(language_model()), batch()
    twins.compare(train)


def test_it_meets_a_weight_that_has_changed_since():
    def train(model):
        logits = model(x)
        with torch.no_grad():
            model.head.bias += 1
        (logits * model.head.bias).sin().sum().backward()

    twins, (x, _) = Twins(language_model()), batch()
    twins.compare(train)


@pytest.mark.parametrize("is_an_argument", [False, True])
def test_it_reaches_a_later_call(is_an_argument):
    def forward(self, x, earlier=None):
        earlier = earlier if is_an_argument else getattr(self, "earlier", [None])[0]
        return self.head(x) if earlier is None else self.head(x) * earlier.tanh()

    def train(model):
        vars(model).pop("earlier", None)
        model.earlier = [first := model(x)]
        model(x, first if is_an_argument else None).sin().sum().backward()
        del model.earlier

    twins, (x, _) = Twins(language_model(forward)), batch()
    twins.compare(train)


def test_the_outputs_of_two_calls_meet():
    twins, (x, _) = Twins(language_model()), batch()
    twins.compare(lambda model: F.kl_div(model(x), model(x.flip(0)).exp(), reduction="sum").backward())


def test_what_is_stored_or_small_is_an_ordinary_tensor():
    def forward(self, x):
        self.stored = self.head(x)
        return self.stored.mT, (self.stored * 2)[:, -1], self.stored + 1

    twins, (x, _) = Twins(language_model(forward)), batch()
    assert [type(it) is torch.Tensor for it in (*twins.model(x), twins.model.stored)] == [True, True, False, True]


def test_an_error_in_the_loss_leaves_the_output_as_it_was():
    def train(model):
        logits, bad = model(x), labels.clone()
        bad[-1, 0] = WORDS
        with pytest.raises(IndexError, match="out of bounds"):
            F.cross_entropy(logits.mT, bad)
        F.cross_entropy(logits.mT, labels).backward()

    twins, (x, labels) = Twins(language_model()), batch()
    twins.compare(train)


def test_release_makes_it_whole():
    twins, (x, _) = Twins(language_model()), batch()
    logits = twins.model(x)
    abreast.release(twins.model)
    assert type(logits) is torch.Tensor
    assert_same(logits, twins.plain(x))


def test_it_says_so_if_its_rows_have_died_with_a_worker():
    twins, (x, _) = Twins(language_model()), batch()
    logits = twins.model(x)
    os.kill(twins.status.worker_pids[-1], signal.SIGKILL)
    for _ in range(2):
        with pytest.raises(abreast.WorkerError):
            logits.sum().item()
    assert logits.shape == (ROWS, LENGTH, WORDS)
    twins.step(x)
    abreast.release(twins.model)
