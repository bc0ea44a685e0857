"""With `devices=None`, each call gets as many replicas as pay off, whatever came before it."""

import copy
import functools
import sys
import threading

import psutil
import pytest
import torch
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

import abreast
from abreast._choice import costs
from abreast._transport.shared_memory.parameters import _location_of
from tests.support import Function, Twins, assert_same, lopsided, loss_of, mlp, state_of

pytestmark = pytest.mark.only_on("shared")


@pytest.fixture(autouse=True)
def four_cores(monkeypatch):
    monkeypatch.setattr("abreast._torch.devices.usable_cores", lambda: 4)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical=True: 4)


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
def test_a_small_model_stays_plain_without_a_worker():
    before, twins = psutil.Process().children(), Twins(nn.Sequential(mlp(), nn.Dropout()), None)
    for rows in (4, 4, 7, 1, 4):
        twins.step(lopsided(rows, 4), split=False, seed=rows)
    status = twins.status
    assert (status.worker_pids, status.whole_calls, status.last_shares, len(status.devices)) == ((), 5, (4,), 4)
    assert status.last_reason == status.last_choice
    assert "too small" in status.last_choice
    assert (status.last_threads, psutil.Process().children()) == (torch.get_num_threads(), before)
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
    assert python_calls(twins.model) - python_calls(twins.plain) <= 15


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


@pytest.mark.parametrize("is_worth_it", [False, True])
def test_choosing_runs_no_forward_hook_or_parametrization(slow_cores, monkeypatch, is_worth_it):
    monkeypatch.setattr(costs, "LEAST_GAIN", 1.06 if is_worth_it else 100)
    ran = []
    model = Function(lambda self, x: ran.append("forward") or self.net(x), net=mlp())
    model.net.register_forward_hook(lambda *_: ran.append("hook"))
    nn.utils.parametrize.register_parametrization(model.net[0], "weight", Function(lambda _, w: ran.append("w") or w))
    abreast.parallelize(model)
    ran.clear()
    assert (chosen(model, lopsided(8, 4)) > 1, ran) == (is_worth_it, [])


@pytest.mark.parametrize("is_worth_it", [False, True])
def test_forward_and_hooks_run_once_in_each_call(slow_cores, monkeypatch, is_worth_it, tmp_path):
    def note(event, x):
        with (tmp_path / "log").open("a") as log:  # A worker's line would arrive too.
            print(event, len(x), file=log)

    monkeypatch.setattr(costs, "LEAST_GAIN", 1.06 if is_worth_it else 100)
    model = Function(lambda self, x: note("forward", x) or self.net(x), net=mlp())
    model.register_forward_pre_hook(lambda _, args: note("before", args[0]))
    model.net.register_forward_hook(lambda _, args, output: note("inner", output))
    model.register_forward_hook(lambda _, args, output: note("after", output))
    model.net[2].register_full_backward_hook(lambda _, of_input, of_output: note("backward", of_output[0]))
    abreast.parallelize(model)
    for rows in (8, 8, 33):
        model(lopsided(rows, 4)).sum().backward()
    events = "before", "forward", "inner", "after", "backward"
    assert (tmp_path / "log").read_text().splitlines() == [f"{it} {rows}" for rows in (8, 8, 33) for it in events]
    status = abreast.status(model)
    assert (status.split_calls, status.whole_calls) == ((3, 0) if is_worth_it else (0, 3))
    assert (status.last_split_fraction > 0.75) == is_worth_it


def test_a_cached_draw_is_the_plain_models(never_worth_it):
    def build():
        noise = functools.lru_cache(lambda width: torch.randn(width))
        return Function(lambda self, x: self.net(x + noise(4)), net=mlp())

    twins = Twins.built_by(build, None)
    for seed in (1, 2):
        twins.step(lopsided(8, 4), split=False, seed=seed)
    assert "estimated" in twins.status.last_choice


def test_a_model_that_holds_a_lock_is_split(slow_cores):
    twins = Twins.built_by(lambda: Function(lambda self, x: self.net(x), net=mlp(), lock=threading.Lock()), None)
    twins.step(lopsided(8, 4))
    assert twins.status.split_calls == 1


def test_neither_a_hook_on_all_modules_nor_a_lock_changes_the_choice(slow_cores):
    model, x = abreast.parallelize(Function(lambda self, x, extra: self.net(x), net=mlp())), lopsided(8, 4)
    expected, model.lock = chosen(model, x, None), threading.Lock()
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert chosen(model, x, threading.Lock()) == expected > 1


def test_a_call_under_vmap_is_plain_whatever_came_before(slow_cores):
    twins = Twins(mlp(), None)
    twins.step(lopsided(8, 4))
    x = lopsided(3, 8, 4)
    twins.compare(lambda model: torch.vmap(model)(x), split=False)
    assert "transformed" in twins.status.last_choice


def test_a_call_under_a_checkpoint_is_split(slow_cores):
    twins, x = Twins(mlp(), None), lopsided(8, 4)
    twins.compare(lambda model: loss_of(checkpoint(model, x, use_reentrant=False)).backward())


def test_attention_keeps_its_fused_path(never_worth_it):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    twins = Twins(nn.TransformerEncoder(layer, 1).eval(), None)
    x, padding = lopsided(4, 5, 8), torch.arange(5) > torch.arange(4)[:, None]
    with torch.no_grad():
        twins.compare(lambda model: model(x, src_key_padding_mask=padding), split=False, rtol=0, atol=0)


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


def widen_in_place(model):
    model[0].weight.data = torch.zeros(2048, 512)
    model[0].out_features = 2048


@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model[1], "p", 0.5),
        lambda model: model[0].requires_grad_(False),
        lambda model: model.__setitem__(1, nn.BatchNorm1d(512)),
        lambda model: setattr(model[0], "weight", nn.Parameter(torch.zeros(512, 512), requires_grad=False)),
        lambda model: model.bfloat16(),
        widen_in_place,
    ],
    ids=["a rate", "frozen", "another layer", "another weight", "precision", "a size"],
)
def test_after_a_change_the_choice_is_that_of_a_new_model(change):
    def choice(model):
        return abreast._engine.Engine.of(model).choice_for((torch.zeros(512, 512),), {})

    model = abreast.parallelize(nn.Sequential(nn.Linear(512, 512, False), nn.Dropout(0), nn.Linear(512, 512)))
    before = choice(model)
    change(model)
    assert choice(model) == choice(abreast.parallelize(copy.deepcopy(model))) != before


def test_a_bad_call_does_not_speak_for_later_ones(slow_cores):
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
def test_generate_is_one_call_with_one_choice(slow_cores, monkeypatch, is_worth_it):
    monkeypatch.setattr(costs, "LEAST_GAIN", 1.06 if is_worth_it else 100)
    config = transformers.GPT2Config(vocab_size=11, n_embd=8, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    twins, tokens = Twins(transformers.GPT2LMHeadModel(config).eval(), None), torch.randint(1, 11, (2, 5))
    options = {"attention_mask": torch.ones_like(tokens), "max_new_tokens": 6, "pad_token_id": 0}
    twins.compare(lambda model: model.generate(tokens, **options), split=is_worth_it)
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
