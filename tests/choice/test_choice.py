"""With `devices=None`, each call gets as many replicas as pay off, whatever came before it."""

import copy
import itertools
import random
import sys

import numpy as np
import psutil
import pytest
import torch
import transformers
from torch import nn

import abreast
from abreast._choice import chooser, costs, counting
from abreast._transport.shared_memory.parameters import _location_of
from tests.support import Function, Twins, assert_same, lopsided, loss_of, mlp, state_of

pytestmark = pytest.mark.only_on("shared")

CALLS, SEEN, TOTAL = 0, [], torch.zeros((), dtype=torch.float64)


@pytest.fixture(autouse=True)
def four_cores(monkeypatch):
    monkeypatch.setattr("abreast._torch.devices.usable_cores", lambda: 4)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical=True: 4)


@pytest.fixture
def trials(monkeypatch):
    """The trials that have run."""
    found, run_trial = [], chooser.run_trial
    monkeypatch.setattr(chooser, "run_trial", lambda *given: found.append(run_trial(*given)) or found[-1])
    return found


@pytest.fixture
def slow_cores(monkeypatch):
    """On these, even a test's model is worth splitting."""
    for name in ("PRODUCT_OPERATION", "ELEMENT", "DROPOUT_ELEMENT", "GRAIN"):
        monkeypatch.setattr(costs, name, getattr(costs, name) * 1e7)


@pytest.fixture
def never_worth_it(slow_cores, monkeypatch):
    monkeypatch.setattr(costs, "LEAST_GAIN", 100)


def chosen(model, *args, **kwargs):
    return abreast._engine.Engine.of(model).choice_for(args, kwargs).replicas


@pytest.mark.own_workers
def test_a_small_model_stays_plain_without_a_worker_a_snapshot_or_a_trial(trials, monkeypatch):
    monkeypatch.setattr("abreast._model.snapshot.Snapshot.__init__", None)
    before, twins = psutil.Process().children(), Twins(nn.Sequential(mlp(), nn.Dropout()), None)
    for rows in (4, 4, 7, 1, 4):
        twins.step(lopsided(rows, 4), split=False, seed=rows)
    status = twins.status
    assert (status.worker_pids, status.whole_calls, status.last_shares, len(status.devices)) == ((), 5, (4,), 4)
    assert status.last_reason == status.last_choice
    assert "too small" in status.last_choice
    assert (status.last_threads, trials, psutil.Process().children()) == (torch.get_num_threads(), [], before)
    assert all(_location_of(weight.untyped_storage()) for weight in twins.model.parameters())
    abreast.release(twins.model)
    assert not any(_location_of(weight.untyped_storage()) for weight in twins.model.parameters())


@pytest.mark.parametrize("width", [4, 256])
def test_a_steady_plain_call_adds_a_few_python_calls_however_many_layers(width):
    def python_calls(model):
        model(x)
        events = []
        sys.setprofile(lambda frame, event, _: events.append(event))
        model(x)
        sys.setprofile(None)
        return events.count("call")

    x, twins = torch.randn(64, width), Twins(nn.Sequential(*(nn.Linear(width, width) for _ in range(8))), None)
    assert python_calls(twins.model) - python_calls(twins.plain) <= 12


def test_workers_start_when_needed_and_a_graph_outlives_its_pool(slow_cores):
    twins = Twins(mlp(), None)
    assert twins.status.worker_pids == ()

    def two_passes(model):
        outputs = [model(few), model(many), model(few)]
        loss_of(outputs).backward()
        return outputs

    few, many = lopsided(2, 4), lopsided(16, 4)
    twins.step(few)
    assert len(twins.status.worker_pids) == 1
    twins.compare(two_passes)
    assert (len(twins.status.worker_pids), twins.status.last_shares, twins.status.last_threads) == (3, (1, 1), 1)
    assert twins.status.last_choice.startswith("2 replicas were chosen")
    assert twins.status.last_reason is None
    twins.step(lopsided(1, 4), split=False)


def test_explicit_devices_are_used_as_given():
    twins = Twins(mlp(), 2)
    twins.step(lopsided(2, 4))
    assert twins.status.last_choice is None


def test_restoring_the_generators_resumes_a_run_in_a_new_model(slow_cores, monkeypatch):
    monkeypatch.setattr(costs, "SPLIT_CALL", 30.0)

    def run(model, batches):
        return [(model(x), abreast.status(model).last_shares) for x in batches]

    plain = nn.Sequential(nn.Linear(4, 5), nn.Dropout())
    batches = [lopsided(rows, length, 4) for rows, length in [(2, 2), (15, 63), (9, 33), (3, 3), (8, 32), (15, 7)]]
    first = abreast.parallelize(copy.deepcopy(plain))
    run(first, batches[:2])
    state = torch.get_rng_state()
    expected = run(first, batches[2:])
    assert {len(shares) > 1 for _, shares in expected} == {False, True}
    torch.set_rng_state(state)
    assert_same(run(abreast.parallelize(copy.deepcopy(plain)), batches[2:]), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("build", "arguments"),
    [
        (lambda: nn.Sequential(nn.Embedding(9, 6), nn.Linear(6, 6)), lambda n: [torch.randint(9, (n, 2 * n))]),
        (lambda: nn.Sequential(nn.Flatten(), nn.Linear(121, 2)), lambda n: [torch.randn(n, 11, 11)]),
        (lambda: Function(lambda _, xs: [x @ x.T for x in xs]), lambda n: [[torch.randn(n, 3) for _ in range(n)]]),
        (lambda: Function(lambda _, x, edges: x[edges[0]]), lambda n: [torch.randn(n, 3), torch.randint(n, (2, n))]),
    ],
    ids=["lengths", "fixed sizes", "a list", "indices"],
)
def test_all_calls_of_a_kind_get_the_same_trial_and_only_the_first_runs_it(never_worth_it, trials, build, arguments):
    ends = []
    for sizes in (range(17, 32), range(31, 16, -1)):
        model = abreast.parallelize(build())
        for size in sizes:
            model(*arguments(size))
        ends.append(trials[-1])
    assert ends[0] == ends[1]
    assert not ends[0].has_failed
    assert len(trials) <= 4


class Busy(nn.Module):
    """Writes to all that it can reach."""

    instances_called = 0

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.LazyLinear(4), nn.BatchNorm1d(4), nn.Dropout())
        self.table, self.count, self.generator = nn.Embedding(3, 4, max_norm=0.1), 0, torch.Generator()

    def forward(self, x, notes):
        global CALLS
        CALLS, self.count, Busy.instances_called = CALLS + 1, self.count + 1, Busy.instances_called + 1
        SEEN.append(len(x))
        TOTAL.add_(1)
        notes[len(notes)] = 1
        print("forward")
        noise = torch.rand((), generator=self.generator) + np.random.random() + random.random()
        return self.net(x.mul_(2)) + self.table(torch.arange(3)).sum(0) + noise


def test_a_trial_leaves_no_trace(never_worth_it, trials, capsys):
    twins, hooked = Twins.built_by(Busy, None), []
    for model in twins:
        model.net.register_forward_hook(lambda *_: hooked.append(1))
    before = CALLS, len(SEEN), TOTAL.item(), Busy.instances_called
    twins.step(lopsided(6, 4), {}, split=False, seed=1)
    after = CALLS, len(SEEN), TOTAL.item(), Busy.instances_called
    assert [trial.has_failed for trial in trials] == [False]
    assert [new - old for new, old in zip(after, before, strict=True)] == [2] * 4
    assert (len(hooked), capsys.readouterr().out) == (2, "forward\n" * 2)


def test_attention_keeps_its_fused_path(never_worth_it, trials):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    twins = Twins(nn.TransformerEncoder(layer, 1).eval(), None)
    x, padding = lopsided(4, 5, 8), torch.arange(5) > torch.arange(4)[:, None]
    with torch.no_grad():
        twins.compare(lambda model: model(x, src_key_padding_mask=padding), split=False, rtol=0, atol=0)
    assert not trials[-1].has_failed


def test_a_long_call_has_a_short_trial(never_worth_it, trials, monkeypatch):
    monkeypatch.setattr(counting, "MOST_CALLS", 20)

    def forward(self, x):
        for _ in range(100):
            x = x.tanh()
        return x

    Twins(Function(forward), None).step(lopsided(4, 4), split=False)
    assert [len(trial.calls) for trial in trials] == [10]


def test_a_changed_model_gets_a_fitting_choice():
    torch.set_default_dtype(torch.float32)
    model, x = abreast.parallelize(nn.Sequential(nn.Linear(2, 2))), torch.randn(64, 64, 2)
    model(x)
    assert chosen(model, x) == 1
    model.append(nn.Sequential(nn.Linear(2, 1024), nn.Dropout(), nn.Linear(1024, 1)))
    model(x)
    assert len(abreast.status(model).last_shares) > 1
    with torch.no_grad():
        model.eval()
        model(x[:32])
        assert abreast.status(model).last_shares == (32,)
        model[1][1].train()
        model(x[:32])
        assert len(abreast.status(model).last_shares) > 1


def test_a_model_that_cannot_be_tried_stays_plain_and_says_why(slow_cores):
    numbers = itertools.count()

    class Counting(nn.Linear):
        def forward(self, x):
            return super().forward(x) * next(numbers)

    model = abreast.parallelize(Counting(4, 4))
    assert not model(lopsided(8, 4)).any()
    assert "a trial would use up" in abreast.status(model).last_choice


def test_a_bad_call_does_not_speak_for_its_kind(slow_cores):
    twins = Twins(mlp(), None)
    with pytest.raises(RuntimeError, match="dtype"):
        twins.model(lopsided(8, 4).float())
    twins.step(lopsided(8, 4))


def test_bad_in_dims_are_reported_even_for_a_small_call():
    with pytest.raises(ValueError, match="in_dims"):
        abreast.parallelize(nn.Bilinear(4, 4, 1), in_dims=(0, 1))(lopsided(6, 4), lopsided(6, 4))


def test_a_compiled_model_that_stays_plain_is_compiled_once():
    graphs = []
    twins = Twins(Function(lambda self, x: self.net(x), net=mlp()), None)
    compiled = torch.compile(
        twins.model, backend=lambda graph, _: graphs.append(graph) or graph.forward, fullgraph=True
    )
    for _ in range(3):
        assert_same(compiled(x := lopsided(6, 4)), twins.plain(x))
    assert (len(graphs), twins.status.whole_calls) == (1, 3)
    assert_same(*map(state_of, twins))


@pytest.mark.parametrize("is_worth_it", [False, True])
def test_generate_is_one_call_with_one_choice(slow_cores, monkeypatch, trials, is_worth_it):
    monkeypatch.setattr(costs, "LEAST_GAIN", 1.06 if is_worth_it else 100)
    config = transformers.GPT2Config(vocab_size=11, n_embd=8, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    twins, tokens = Twins(transformers.GPT2LMHeadModel(config).eval(), None), torch.randint(1, 11, (2, 5))
    options = {"attention_mask": torch.ones_like(tokens), "max_new_tokens": 6, "pad_token_id": 0}
    twins.compare(lambda model: model.generate(tokens, **options), split=is_worth_it)
    assert [trial.has_failed for trial in trials] == [False]
    assert twins.status.split_calls + twins.status.whole_calls == 1


def test_more_cores_favour_replicas_and_meetings_count_against_them():
    kernels = {costs.Kernel(1e-3, 0, costs.SERIAL_PART, True): 100}
    work = costs.Work(64, kernels, 0, 0, 0, True)
    assert costs.best_count(costs.speed_ups(work, 2, 2)) == 1
    assert costs.best_count(costs.speed_ups(work, 16, 16)) >= 8
    assert costs.best_count(costs.speed_ups(work._replace(meetings=200), 16, 16)) == 1
    assert max(costs.speed_ups(work._replace(rows=3), 16, 16)) == 3


def test_on_two_cores_a_recurrent_layer_is_split_only_for_training(monkeypatch):
    monkeypatch.setattr("abreast._torch.devices.usable_cores", lambda: 2)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    model, steps = abreast.parallelize(nn.LSTM(256, 256, 2, batch_first=True)), torch.zeros(64, 64, 256)
    assert chosen(model, steps) == 2
    with torch.no_grad():
        assert chosen(model, steps) == 1
