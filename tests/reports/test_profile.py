"""`profile`, and the phases in `torch.profiler`. No test here depends on how long anything takes."""

import copy
import random
import re
import threading

import pytest
import torch
from torch import nn

import abreast
from abreast._reports import profile
from abreast._reports.noise import CoreTimes, distortion_of
from abreast._reports.timings import Span, Timing
from tests.support import Function, Twins, assert_same, lopsided, mlp, state_of


@pytest.fixture(autouse=True)
def few_rounds_on_two_cores(monkeypatch):
    monkeypatch.setattr(profile, "_MOST_ROUNDS", 5)
    monkeypatch.setattr("abreast._torch.devices.usable_cores", lambda: 2)


def test_it_accounts_for_a_whole_step_in_each_replica_and_changes_nothing(tmp_path, capsys):
    model, x = nn.Sequential(mlp(), nn.BatchNorm1d(3), nn.Dropout()), lopsided(8, 4).requires_grad_()
    before = copy.deepcopy(model), torch.get_rng_state(), random.getstate()
    report = abreast.profile(model, x)
    assert_same((state_of(model), torch.get_rng_state(), x.grad), (state_of(before[0]), before[1], None))
    assert "Timing Sequential" in capsys.readouterr().err

    plain, split = report.timings
    assert (plain.replicas, plain.speed_up, split.replicas, len(split.lanes)) == (1, 1, 2, 2)
    assert split.memory > plain.memory > 0
    for lane in split.lanes:
        assert {span.account for span in lane} - {"joining"} == {"compute", "waiting", "transfer"}
        assert all(span.start <= span.stop for span in lane)
        assert sum(span.stop - span.start for span in lane) == pytest.approx(split.seconds)
    assert "joining" in {span.account for span in split.lanes[0]}
    assert sum(split.where.values()) == pytest.approx(1)
    assert repr(report).splitlines()[2].split()[:4] == ["replicas", "step", "speed-up", "memory"]
    assert report._repr_html_().count("<tr>") == 3
    timeline = report.plot(tmp_path / "step.png").axes[1]
    assert [label.get_text() for label in timeline.get_yticklabels()] == ["replica 0", "replica 1"]
    assert (tmp_path / "step.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("speed_ups", "best", "headline"),
    [
        ((0.4, 0.2), 1, "The plain Net is fastest"),
        ((1.01, 0.9), 1, "The plain Net is fastest"),
        ((1.5, 1.51), 2, "Net is fastest with 2 replicas, at 1.50x"),
        ((1.5, 2.5), 4, "Net is fastest with 4 replicas"),
    ],
)
def test_the_best_count_is_the_smallest_that_is_as_fast_as_any(speed_ups, best, headline):
    lanes = ((Span(0, 1, "compute"),),)
    timings = [Timing(count, 1 / up, up, 1, lanes) for count, up in zip((1, 2, 4), (1.0, *speed_ups), strict=True)]
    report = abreast.Profile("Net", tuple(timings))
    assert report.best == best
    assert repr(report).startswith(headline)


def test_a_model_that_would_run_whole_gets_the_reason():
    report = abreast.profile(Function(lambda self, rows: self.net(torch.ones(rows, 4)), net=mlp()), 8)
    assert (report.best, len(report.timings)) == (1, 1)
    assert "would run whole: no argument has a batch axis" in repr(report)
    assert len(report.plot().axes) == 2


def test_a_model_that_holds_a_lock_is_profiled():
    model = mlp()
    model.lock = threading.Lock()
    report = abreast.profile(model, lopsided(8, 4))
    assert (report.reason, report.timings[1].replicas) == (None, 2)


def test_a_parallelized_model_is_profiled_without_gradients_and_counts_no_call():
    twins = Twins(nn.GRU(4, 3), in_dims=1, out_dims=1)
    with torch.no_grad():
        assert abreast.profile(twins.model, lopsided(6, 6, 4)).reason is None
    assert twins.status.split_calls == 0
    twins.step(lopsided(6, 6, 4))


def test_torchs_profiler_sees_the_phases():
    twins = Twins(mlp())
    with torch.profiler.profile() as profiler:
        twins.step(lopsided(6, 4))
    phases = "forward backward compute waiting transfer"
    assert {event.name for event in profiler.events() if "abreast::" in event.name} == {
        f"abreast::{name}" for name in phases.split()
    }


def test_it_shows_what_the_default_chooses_beside_the_timings():
    report = abreast.profile(mlp(), lopsided(8, 4))
    assert report.chosen == 1
    assert re.search(r"^plain .*<- devices=None$", repr(report), re.MULTILINE)
    assert "With devices=None, the plain model was chosen" in report._repr_html_()


@pytest.mark.parametrize(
    ("foreign", "speed_ups", "words"),
    [(0.1, [1, 1.02, 1.05, 0.98, 3], None), (3, [1] * 5, "took 50%"), (0, [0.6, 0.8, 1, 1.2, 1.4], "0.80x to 1.20x")],
)
def test_a_busy_machine_or_a_wide_spread_is_flagged(foreign, speed_ups, words):
    distortion = distortion_of(CoreTimes(10, 2, 100), CoreTimes(13, 2, 100 + foreign), speed_ups)
    assert distortion is None if words is None else words in distortion
    report = abreast.Profile("Net", (Timing(1, 1, 1, 1),), distortion=distortion)
    assert ("may be distorted" in repr(report)) == (words is not None)
