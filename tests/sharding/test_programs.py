"""Seeded random programs that chain views, edits in place, indexing, reductions and branches."""

import random
from collections import Counter

import pytest
import torch

from abreast._sharding.placement import Partition, Placement
from abreast._sharding.rules import elementwise
from tests.sharding.ranks import assert_alike, run_plain, run_split
from tests.support import lopsided

SHARES = [(3, 3), (1, 2), (2, 2, 2), (1, 1, 2), (1, 1, 1, 1)]
STEPS = 12


def axis_of(x, chance):
    return chance.randrange(x.ndim)


def some_slice(size, chance):
    return slice(chance.choice([None, 0, 1, -2]), chance.choice([None, size, -1, 3]), chance.choice([1, 1, 2]))


def basic_index(x, chance):
    entries = [
        chance.choice([slice(None), some_slice(size, chance), chance.randrange(-size, size)]) for size in x.shape
    ]
    entries = entries[: chance.randint(1, x.ndim)]
    entries.insert(chance.randint(0, len(entries)), chance.choice([None, ...]))
    return tuple(entries)


def numbers(size, chance, unique=False):
    count = chance.randint(1, size)
    return torch.tensor(chance.sample(range(size), count) if unique else chance.choices(range(size), k=count))


def on_axis(x, chance, unique=False):
    axis = axis_of(x, chance)
    return (*[slice(None)] * axis, numbers(x.shape[axis], chance, unique))


def reshaped(x, chance):
    factor = chance.choice([size for size in range(1, 7) if not x.numel() % size])
    return x.reshape(chance.choice([(factor, -1), (-1, factor), (-1,), (1, -1, factor)]))


def like(x, y):
    """Another value that can be written into `x`."""
    return y.reshape(-1)[: x.numel()].reshape(x.shape).clone() if y.numel() >= x.numel() else y.mean()


def assign(x, index, y):
    x[index] = like(x[index], y)
    return x


def fill_zeros(x, chance):
    out = torch.zeros(x.shape)
    for index in range(min(len(x), 3)):
        out[index] = x[index] * index
    out[x > 1] += 1
    return out


def masked_into_zeros(x, chance):
    out, mask = torch.zeros(x.shape), x.reshape(len(x), -1)[:, 0] > 1
    out[mask] = x[mask].sin()
    return out


def add_at(x, y, chance):
    index = numbers(len(x), chance)
    return chance.choice([x, torch.ones(x.shape)]).index_add_(0, index, x[index].cos())


OPERATIONS = [
    lambda x, y, c: x.transpose(axis_of(x, c), axis_of(x, c)),
    lambda x, y, c: x.permute(c.sample(range(x.ndim), x.ndim)),
    lambda x, y, c: x[basic_index(x, c)],
    lambda x, y, c: x[basic_index(x, c)],
    lambda x, y, c: reshaped(x, c),
    lambda x, y, c: x.flatten(axis_of(x, c)),
    lambda x, y, c: x.view(-1),
    lambda x, y, c: x.squeeze(),
    lambda x, y, c: x.contiguous(),
    lambda x, y, c: x.unsqueeze(0).expand(2, *x.shape),
    lambda x, y, c: c.choice(x.chunk(2, axis_of(x, c))),
    lambda x, y, c: torch.stack(x.unbind(axis_of(x, c))[::-1]),
    lambda x, y, c: torch.cat([x, x.sin()], axis_of(x, c)),
    lambda x, y, c: x.repeat_interleave(2, axis_of(x, c)),
    lambda x, y, c: x.repeat(*(c.randint(1, 2) for _ in x.shape)),
    lambda x, y, c: x.mul_(1.5),
    lambda x, y, c: x.add_(like(x, y)),
    lambda x, y, c: x.cumsum_(axis_of(x, c)),
    lambda x, y, c: x.clone().unsqueeze_(axis_of(x, c)),
    lambda x, y, c: x[basic_index(x, c)].sub_(1),
    lambda x, y, c: assign(x, basic_index(x, c), y),
    lambda x, y, c: assign(x, on_axis(x, c, unique=True), y),
    lambda x, y, c: assign(x, x > 1, y),
    lambda x, y, c: fill_zeros(x, c),
    lambda x, y, c: masked_into_zeros(x, c),
    add_at,
    lambda x, y, c: torch.zeros(x.shape).add_(x),
    lambda x, y, c: x[on_axis(x, c)],
    lambda x, y, c: x[x > 0.5],
    lambda x, y, c: x[torch.arange(len(x)), (x + torch.rand_like(x)).reshape(len(x), -1).argmax(1) % x.shape[1]],
    lambda x, y, c: x.sum(axis_of(x, c), keepdim=c.random() < 0.5),
    lambda x, y, c: x - x.mean(axis_of(x, c), keepdim=True),
    lambda x, y, c: x * x.detach().amax(axis_of(x, c), keepdim=True).tanh(),
    lambda x, y, c: x.var(axis_of(x, c), correction=0),
    lambda x, y, c: x.softmax(axis_of(x, c)),
    lambda x, y, c: (x @ x.mT).tanh(),
    lambda x, y, c: x * like(x, y).cos(),
    lambda x, y, c: sum(row * weight for weight, row in enumerate(x)),
    lambda x, y, c: x.cos() if x.sum() > y.sum() + 0.1234 else y / len(x),
    lambda x, y, c: x[: int((y > 0.777).sum()) % 3 + 1],
]


def program_of(steps):
    def program(*values):
        values = list(values)
        for seed in steps:
            chance = random.Random(seed)
            operation, x, y = chance.choice(OPERATIONS), chance.choice(values[-3:]), chance.choice(values)
            values.append(operation(x, y, chance))
        return values

    return program


def random_case(seed):
    """Return a program that the plain model can run, its inputs, their placements, and the shares."""
    chance = random.Random(seed)
    shares, steps = chance.choice(SHARES), []
    torch.manual_seed(seed)
    tensors = [
        lopsided(*shape).requires_grad_(chance.random() < 0.8)
        for shape in [(2, 3), (4, sum(shares)), (sum(shares), 2, 3)]
    ]
    while len(steps) < STEPS:
        candidate = [*steps, chance.random()]
        try:
            last = run_plain(program_of(candidate), tensors).outputs[-1]
        except (RuntimeError, IndexError, ValueError, TypeError):
            continue
        steps = candidate if 0 < last.numel() < 400 and last.ndim < 6 else steps
    rows = Partition.of_shares(shares)
    return program_of(steps), tensors, [None, Placement(1, rows), Placement(0, rows)], shares


def run_programs(seeds):
    counts = Counter()
    for seed in seeds:
        program, tensors, placements, shares = random_case(seed)
        try:
            found = run_split(program, tensors, placements, shares)
            assert_alike(found, run_plain(program, tensors))
        except Exception as error:
            error.add_note(f"The seed is {seed}.")
            raise
        else:
            counts["divided" if found.report.divided else "repeated"] += 1
    return counts


@pytest.mark.parametrize(
    "seeds", [range(60), pytest.param(range(60, 1500), marks=[pytest.mark.slow, pytest.mark.timeout(900)])], ids=str
)
def test_every_value_and_gradient_is_the_plain_one(seeds):
    assert run_programs(seeds)["divided"] > 0.8 * len(seeds)


@pytest.mark.slow
def test_a_wrong_rule_is_found(break_rule):
    for replicas in {*map(len, SHARES)}:
        break_rule("cumsum_", elementwise.elementwise, replicas)
    with pytest.raises(AssertionError, match="not close"):
        run_programs(range(300))
