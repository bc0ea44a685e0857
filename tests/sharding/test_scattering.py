"""Whole rows that are scattered into other rows, which torch's own samples hardly ever do."""

from itertools import product

import pytest
import torch

from abreast._sharding.placement import Partition, Placement
from tests.sharding.ranks import assert_alike, run_plain, run_split
from tests.support import lopsided

SHARES, TARGETS, SOURCES = (2, 2, 3), 7, 40
FUNCTIONS = {
    "scatter": lambda *args: torch.scatter(*args),
    "scatter_add": lambda *args: torch.scatter_add(*args),
    "scatter_add_": lambda target, *args: (target * 2).scatter_add_(*args),
    "into_a_view": lambda target, *args: (target * 2)[:].scatter_add_(*args),
    "amax_": lambda target, *args: (target * 2).scatter_reduce_(*args, "amax", include_self=False),
    "amin": lambda *args: torch.scatter_reduce(*args, reduce="amin"),
    "mean": lambda *args: torch.scatter_reduce(*args, reduce="mean", include_self=False),
    "prod": lambda *args: torch.scatter_reduce(*args, reduce="prod"),
}


def divided(axis, *shares):
    return Placement(axis, Partition.of_shares(shares))


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.sampled(2)
def test_scattered_rows_give_the_plain_result_however_they_are_placed(name, dim):
    def program(target, rows, source):
        index = rows.unsqueeze(1 - dim).expand_as(source)
        return FUNCTIONS[name](target, dim, index.contiguous() if dim else index, source)

    # Rounded, so that there are ties, among which the gradient of an extreme is shared.
    target, source = (lopsided(size, 3).round().movedim(0, dim).requires_grad_() for size in (TARGETS, SOURCES))
    anywhere = torch.randint(TARGETS, (SOURCES,))
    for rows in (anywhere, anywhere.sort().values, anywhere % 2):
        expected = run_plain(program, [target, rows, source])
        for placements in product(
            [None, divided(dim, 4, 0, 3)],
            [None, divided(0, 20, 20, 0), Placement.on(1)],
            [None, divided(dim, 9, 14, 17), divided(dim, 25, 0, 15), Placement.on(1)],
        ):
            assert_alike(run_split(program, [target, rows, source], placements, SHARES), expected)


@pytest.mark.parametrize("name", ["scatter_add_", "amax_", "mean"])
def test_only_rows_that_go_to_another_replica_are_exchanged(name):
    def exchanged(rows):
        def program(source):
            return FUNCTIONS[name](torch.zeros(9, 3), 0, torch.tensor(rows)[:, None].expand(-1, 3), source)

        report = run_split(program, [lopsided(7, 3)], [divided(0, *SHARES)], SHARES).report
        assert not report.gathered
        return sum(report.exchanged.values())

    assert exchanged([1, 0, 2, 2, 8, 3, 5]) == 0
    assert 0 < exchanged([1, 0, 3, 4, 8, 7, 0]) < 2 * lopsided(1, 3).nbytes
