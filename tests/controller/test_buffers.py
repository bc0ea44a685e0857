"""Rows that are written into a buffer, through views or with `out=`, stay divided."""

import pytest
import torch
from torch import nn

import abreast
from tests.controller.support import ROWS, WIDTH, TiledSquares, batch, each, like_plain, net, raised_by, step, steps
from tests.support import IGNORE, Twins


@pytest.mark.parametrize("chunk", [100, 6])
@like_plain(fraction=0.95, also_on_three=True)
def test_a_head_that_fills_one_buffer_tile_by_tile(parallelize, chunk):
    words = nn.Parameter(torch.randn(250, WIDTH) / 50)
    yield steps(parallelize(net(lambda self, x: TiledSquares.apply(self.a(x), self.words, chunk), words=words)))


def through_a_column(h):
    buffer = torch.ones(3, len(h), WIDTH)
    first, last = buffer[0], buffer.transpose(0, 2)[..., 2].T
    first.copy_(h)
    last[:, 2:] *= h[:, :-2]
    return buffer.sum(0) + first


def into_given_values(h):
    buffer = torch.arange(2.0 * h.numel()).view(WIDTH, -1).clone()
    buffer[0] = 1
    (part := buffer[:, : len(h)].T).add_(h)
    return part + buffer[:, len(h) :].T


def with_a_detached_alias(h):
    alias = (buffer := h.new_zeros(h.shape)).detach()
    buffer[:, :3].add_(h[:, :3])
    return buffer + alias


def with_an_array(h):
    array = (buffer := torch.zeros(h.shape)).numpy()
    torch.add(h.detach(), 1, out=buffer)
    return h * float(array.sum())


WRITES = {
    "through views": through_a_column,
    "among given values": into_given_values,
    "with a detached alias": with_a_detached_alias,
    "with an array on it": with_an_array,
    "to an operand": lambda h: h * torch.add(other := h.detach() + 1, other.cos(), out=other),
    "to an empty tensor": lambda h: h * torch.sin(h.detach(), out=torch.empty(0)),
    "to another dtype": lambda h: h * torch.sum(h.detach().float(), 1, True, out=torch.empty(len(h), 1)).round(),
    "a sum over the rows": lambda h: h * torch.mean(h.detach(), 0, out=torch.empty(WIDTH)),
    "addmm_ with gradients": lambda h: (h + 1).addmm_(h, torch.ones(WIDTH, WIDTH), alpha=0.1),
    "addmm_ over the rows": lambda h: h @ torch.eye(WIDTH).addmm_(h.T, h),
}


@each("write", WRITES)
@like_plain(fraction=0.6, also_on_three=True)
def test_rows_are_written(parallelize, write):
    yield steps(parallelize(net(lambda self, x: self.b(write(self.a(x))))))


@like_plain(fraction=0)
def test_out_refuses_what_it_refuses_in_the_plain_model(parallelize):
    def forward(self, x):
        h = self.a(x)
        with_history = raised_by(lambda: torch.sin(h, out=torch.empty(h.shape)))
        narrower = raised_by(lambda: torch.mm(x, x.T, out=torch.empty(ROWS, ROWS, dtype=torch.float32)))
        return self.b(h), with_history, narrower

    yield step(parallelize(net(forward)), batch())


@like_plain
def test_autocast_leaves_a_product_into_a_buffer_alone(parallelize):
    def forward(self, x):
        with torch.autocast("cpu"), torch.no_grad():
            out = torch.mm(x, self.a.weight, out=torch.empty_like(x)).addmm_(x, self.b.weight)
        return out.double()

    model = parallelize(net(forward).float())
    yield model(batch().round().float()).round(decimals=3)


@pytest.mark.skipif(not hasattr(nn, "LinearCrossEntropyOptions"), reason="needs torch 2.13")
@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("chunk", [None, 4])
@pytest.mark.sampled(6)
def test_torchs_linear_cross_entropy(chunk, reduction, is_weighted, replicas):
    options = chunk and nn.LinearCrossEntropyOptions(batch_chunk_size=chunk, chunking_method=None)
    weight = torch.rand(300) if is_weighted else None
    loss = nn.LinearCrossEntropyLoss(WIDTH, 300, weight=weight, reduction=reduction, options=options)
    twins = Twins(net(lambda self, x, labels: self.loss(self.a(x), labels), loss=loss), replicas)
    labels = torch.randint(300, (ROWS,))
    labels[-7:] = IGNORE
    for _ in range(2):
        twins.step(batch(), labels)
    assert twins.status.last_split_fraction > 0.95


def shifted(self, x):
    h = x.new_zeros(x.shape)
    h[:, 0] = 1
    h[:, 1:] = x[:, :-1]
    (padded := torch.zeros(len(x), WIDTH + 2) + 1)[:, 1:-1].copy_(self.a(h))
    return self.b(padded[:, 2:] + padded[:, :-2])


def test_a_profiler_that_records_shapes_does_not_change_how_a_call_runs(replicas_on):
    twins = Twins(net(shifted))
    twins.step(batch())
    usual = abreast._engine.Engine.of(twins.model).last_report
    with torch.profiler.profile(record_shapes=True) as profiler:
        twins.step(batch())
    assert abreast._engine.Engine.of(twins.model).last_report == usual
    assert not usual.exchanged
    share = 0 if replicas_on == "ray" else ROWS // 2
    assert [share, WIDTH] in [it.input_shapes[0] for it in profiler.events() if it.name == "aten::linear"]
