"""The cheaper dropout masks have torch's distribution, and all around the draw is as in torch. Every test is seeded."""

import math
from contextlib import nullcontext
from itertools import combinations

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import abreast
from abreast._sharding import masks
from tests.support import Function, assert_same

FLOATS = [torch.float64, torch.float32, torch.bfloat16, torch.float16]

GENERATOR = np.random.Generator(np.random.SFC64(0))


def seeder(seed=0, rank=0):
    return masks.reseed(GENERATOR, seed, rank)


def assert_frequency(events, probability):
    events = np.asarray(events)
    assert abs(events.mean() - probability) <= 4.5 * math.sqrt(probability * (1 - probability) / events.size)


@pytest.mark.parametrize("p", [1e-9, 1e-4, 0.1, 0.25, 0.5 + 1 / 512, 0.999])
@pytest.mark.parametrize("count", [8000, 2_000_003])
def test_elements_are_dropped_independently_with_the_probability(p, count):
    source = np.random.default_rng(0)
    dropped = ~np.concatenate([masks.kept(source, count, p) for _ in range(4_000_006 // count)])
    assert_frequency(dropped, p)
    for lag in (1, 7, 8, 64):
        first, second = dropped[: len(dropped) // (2 * lag) * 2 * lag].reshape(-1, 2, lag).swapaxes(0, 1)
        assert_frequency(first & second, p * p)


def test_the_first_numbers_of_neighbouring_ranks_are_unrelated():
    def first_bits(seed, rank):
        return np.unpackbits(seeder(seed, rank).bit_generator.random_raw(2).view(np.uint8))

    bits = np.array([[first_bits(seed, rank) for seed in range(1000)] for rank in range(4)])
    for one, other in combinations(bits, 2):
        for position in (one == other).T:
            assert_frequency(position, 0.5)


LAYOUTS = {
    "contiguous": lambda x: x,
    "channels last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "transposed": lambda x: x.transpose(0, 2),
    "with gaps": lambda x: x.mT[..., ::2],
    "expanded": lambda x: x[:, :1].expand(x.shape),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", FLOATS)
def test_dropout_has_torchs_layout_and_scale(dtype, layout):
    x = LAYOUTS[layout](torch.rand(8, 6, 20, 20).add(1).to(dtype))
    found, expected = masks.CHEAPER_FORMS[torch.dropout](seeder, x, 0.3, True), torch.dropout(x, 0.3, True)
    assert (found.dtype, found.shape, found.stride()) == (expected.dtype, expected.shape, expected.stride())
    assert_frequency(found == 0, 0.3)
    both = (found != 0) & (expected != 0)
    assert_same(found[both], expected[both])


def test_a_dropped_infinity_is_nan_as_in_torch():
    found = masks.CHEAPER_FORMS[torch.dropout](seeder, torch.full((10_000,), math.inf), 0.3, True)
    assert_frequency(found.isnan(), 0.3)


def with_gradients(function, *operands, **options):
    """Return the result, and the first and second gradients of a function of it."""
    torch.manual_seed(1)
    operands = [it.detach().requires_grad_(it.is_floating_point()) for it in operands]
    leaves = [it for it in operands if it.requires_grad]
    result = function(*operands, **options)
    with torch.autocast("cpu", enabled=False):
        first = torch.autograd.grad(result.sin().sum(), leaves, create_graph=True)
        return result, first, torch.autograd.grad(sum(it.square().sum() for it in first), leaves)


def blind_rows():
    return (torch.rand(3, 1, 48, 40) < 0.7).index_fill(2, torch.tensor([0, 5]), False)


ATTENTIONS = {
    "plain": lambda q, k, v: ((q, k, v), {}),
    "causal": lambda q, k, v: ((q, k, v), {"is_causal": True}),
    "scaled": lambda q, k, v: ((q, k, v), {"scale": -0.3}),
    "boolean mask": lambda q, k, v: ((q, k, v, blind_rows()), {}),
    "added mask": lambda q, k, v: ((q, k, v, torch.randn(48, 40).to(q.dtype)), {}),
    "float32 mask": lambda q, k, v: ((q, k, v, torch.where(blind_rows(), 0.0, -math.inf).float()), {}),
    "grouped": lambda q, k, v: ((q, k[:, :2], v[:, :2]), {"enable_gqa": True}),
    "broadcast": lambda q, k, v: ((q, k[0], v[:, :1]), {}),
    "three axes": lambda q, k, v: ([it.flatten(0, 1) for it in (q, k, v)], {}),
}


def attention_operands(dtype=torch.float64):
    return [torch.randn(3, *shape).to(dtype).transpose(1, 2) for shape in ((48, 4, 8), (40, 4, 8), (40, 4, 6))]


@pytest.mark.parametrize("case", ATTENTIONS)
@pytest.mark.parametrize(("dtype", "autocast"), [*((it, False) for it in FLOATS), (torch.float32, True)])
def test_given_torchs_mask_attention_is_torchs(case, dtype, autocast, monkeypatch):
    monkeypatch.setattr(masks, "_factors", lambda _, like, p: torch.dropout(torch.ones_like(like), p, True))
    operands, options = ATTENTIONS[case](*attention_operands(dtype))
    with torch.autocast("cpu", enabled=autocast):
        found = with_gradients(lambda *a, **k: masks.attention(seeder, *a, **k), *operands, dropout_p=0.2, **options)
        expected = with_gradients(F.scaled_dot_product_attention, *operands, dropout_p=0.2, **options)
    assert found[0].stride() == expected[0].stride()
    assert_same(found[0], expected[0])
    for ours, torchs in zip((*found[1], *found[2]), (*expected[1], *expected[2]), strict=True):
        rounding = max(torch.finfo(ours.dtype).eps, torch.finfo(found[0].dtype).eps)
        assert_same(ours, torchs, rtol=0, atol=max(rounding, min(100 * rounding, 1e-4)) * torchs.abs().max().item())


@pytest.mark.parametrize(
    ("change", "backends"),
    [
        (lambda q, k, v: {"attn_mask": blind_rows(), "is_causal": True}, None),
        (lambda q, k, v: {"attn_mask": blind_rows().long()}, None),
        (lambda q, k, v: {"attn_mask": blind_rows().half()}, None),
        (lambda q, k, v: {"key": k.float()}, None),
        (lambda q, k, v: {"key": k[:, :3], "value": v[:, :3], "enable_gqa": True}, None),
        (lambda q, k, v: {"dropout_p": 1.5}, None),
        (lambda q, k, v: {}, SDPBackend.FLASH_ATTENTION),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_attention_that_torch_refuses_is_left_to_torch(change, backends):
    q, k, v = attention_operands()
    arguments = {"query": q, "key": k, "value": v, "dropout_p": 0.2} | change(q, k, v)
    with sdpa_kernel(backends) if backends else nullcontext():
        assert masks.attention(None, **arguments) is None
        with pytest.raises(RuntimeError):
            F.scaled_dot_product_attention(**arguments)


def attended(x):
    """With equal weights, and the identity for values, attention returns its mask. Times `x`, that is dropout."""
    query, identity = x.view(len(x), -1, 64) * 0, torch.eye(64)
    return F.scaled_dot_product_attention(query, identity, 64 * identity, dropout_p=0.3).flatten(1) * x


DROPOUTS = {
    "dropout": lambda x: F.dropout(x, 0.3),
    "in place": lambda x: (F.dropout(y := x.clone(), 0.3, inplace=True), y)[1],
    "row by row": lambda x: torch.stack([F.dropout(row, 0.3) for row in x]),
    "attention": attended,
}


@pytest.mark.parametrize("kind", DROPOUTS)
def test_the_masks_of_replicas_layers_and_calls_are_independent_and_cheap(kind, monkeypatch):
    counts, kept = [], masks.kept
    monkeypatch.setattr(masks, "kept", lambda *args: (counts.append(args[1]), kept(*args))[1])
    model = abreast.parallelize(Function(lambda self, x: [DROPOUTS[kind](x) for _ in range(2)]), 3)
    outputs = [output for _ in range(2) for output in model(torch.ones(6, 1 << 14))]
    shares = [share == 0 for output in outputs for share in output.chunk(3)]
    assert_same(torch.cat(outputs).round(decimals=9).unique(), torch.tensor([0, 1 / 0.7]))
    for share in shares:
        assert_frequency(share, 0.3)
    for one, other in combinations(shares, 2):
        assert_frequency(one & other, 0.3**2)
    assert sum(counts) == 4 * shares[0].numel()
    assert abreast.status(model).split_calls == 2


@pytest.mark.parametrize(
    ("kind", "reentrant"),  # Under a non-reentrant checkpoint, single rows are gathered.
    [(kind, it) for kind in DROPOUTS for it in (None, True, False) if (kind, it) != ("row by row", False)],
)
def test_gradients_belong_to_the_mask_and_the_generator_repeats_it(kind, reentrant):
    def forward(self, x):
        function = DROPOUTS[kind]
        return function(x) if reentrant is None else checkpoint(function, x, use_reentrant=reentrant)

    # Attention on the first replica's two rows is large enough for NumPy's mask, and on the others' single ones is not.
    model, x = abreast.parallelize(Function(forward), 3), torch.ones(4, 10240, requires_grad=True)
    state, output = torch.get_rng_state(), model(x)
    assert not model(x).equal(output)
    (output**3).sum().backward()
    assert_same(x.grad, 3 * output.detach() ** 3)
    torch.set_rng_state(state)
    again = model(x)
    assert again.equal(output)
    if not reentrant:
        (first,) = torch.autograd.grad((again**3).sum(), x, create_graph=True)
        assert_same(torch.autograd.grad(first.sum(), x)[0], 6 * output.detach() ** 3)
    assert abreast.status(model).split_calls == 3


def test_small_masks_are_independent_too():
    model = abreast.parallelize(Function(lambda self, x: [F.dropout(x, 0.3) == 0 for _ in range(4)]), 2)
    for one, other in combinations(torch.cat(model(torch.ones(2, 5000))), 2):
        assert_frequency(one & other, 0.3**2)


def test_a_draw_after_dropout_is_the_same_in_replicas_with_and_without_rows():
    model = abreast.parallelize(Function(lambda self, x: (F.dropout(x[:1]), attended(x[2:]), x * torch.rand(()))), 2)
    assert len(model(torch.ones(4, 16384))[2].unique()) == 1
    assert abreast.status(model).split_calls == 1
