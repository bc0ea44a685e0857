"""`check` and `profile` work on a model that is on a GPU, and leave it and the generators alone."""

import copy

import pytest
import torch
from torch import nn

import abreast
from abreast._reports import profile
from abreast._torch import devices
from tests import launchers
from tests.gpus.support import normalized_mlp
from tests.reports.test_check import Tagger
from tests.support import assert_same, lopsided, mlp, state_of

pytestmark = pytest.mark.parametrize("gpus", [launchers.on_gpus([0])])


def everything(model, index):
    return state_of(copy.deepcopy(model)), torch.get_rng_state(), devices.gpus.get_rng_state(index)


def test_check_finds_the_split_right_and_tells_where_rows_meet(gpus):
    model, x = Tagger().to(gpus[0]), torch.randn(3, 6, 4, device=gpus[0])
    before = everything(model, gpus[0])
    report = abreast.check(model, x, list("abcdef"))
    assert report.ok, report
    assert "self.norm.running_var" in [finding.name for finding in report.results]
    assert max(finding.error for finding in report.gradients) < 1e-9
    assert [line.function for line in report.exchanges] == ["batch_norm", "mean"]
    assert_same(everything(model, gpus[0]), before)


@pytest.mark.slow
def test_check_allows_for_autocast_but_finds_a_false_promise(gpus):
    x = lopsided(16, 4).to(gpus[0], torch.float32)
    models = normalized_mlp(), nn.Sequential(mlp(), abreast.rowwise(nn.Softmax(0)))
    with torch.autocast(devices.GPU, torch.float16):
        right, wrong = (abreast.check(model.to(x), x) for model in models)
    assert right.ok, right
    assert "is split wrongly: output differs" in str(wrong)


def test_profile_times_the_plain_model_and_more_and_more_gpus(gpus, monkeypatch):
    monkeypatch.setattr(profile, "_MOST_ROUNDS", 5)
    model, x = nn.Sequential(normalized_mlp(), nn.Dropout()).to(gpus[0]), lopsided(64, 4).to(gpus[0])
    before = everything(model, gpus[0])
    report = abreast.profile(model, x)
    assert (report.reason, report.chosen) == (None, 1)
    counts = [timing.replicas for timing in report.timings]
    assert (counts[:2], counts[-1]) == ([1, 2], max(2, devices.gpus.device_count()))
    for timing in report.timings[1:]:
        assert (len(timing.lanes), timing.memory > 0) == (timing.replicas, True)
        assert sum(timing.where.values()) == pytest.approx(1)
    assert_same(everything(model, gpus[0]), before)
