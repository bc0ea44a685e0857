"""Where peer-to-peer access is broken, NCCL may deliver stale or wrong data without any error. This test finds that."""

import torch
from torch import Tensor

from .backends import NcclGroup

_LENGTHS = (3, 3, 1 << 12, 1 << 12, 1 << 19, 1 << 19)
"""NCCL chooses its protocol by size. Each comes twice, with other numbers, so that stale data shows."""


def garbled_transfer(group: NcclGroup, device: torch.device) -> str | None:
    """Return the first kind of transfer that has garbled its data here, if any has.

    NCCL opens the connections for each kind when it is first used, which this also gets done.
    """
    wrong = []
    for number, length in enumerate(_LENGTHS):  # Every rank makes every transfer, whatever it has found.
        steps = torch.arange(group.size * length, device=device).view(group.size, length)
        wrong += _wrong_kinds(group, ((steps + number + 1) * 2_654_435_761 % (1 << 32)).double())
    return next(iter(wrong), None)


def _wrong_kinds(group: NcclGroup, patterns: Tensor) -> list[str]:
    """Make each kind of transfer. `patterns` has a row of whole numbers for each rank, so that sums are exact."""
    size, others, own = group.size, range(1, group.size), patterns[group.rank]
    down, up, total = own.clone(), own + 1, own + 2
    table, echoes = torch.zeros_like(patterns), torch.zeros_like(patterns)
    group.broadcast(down)
    group.reduce(up, size)
    group.all_reduce(total, size)
    group.all_gather(table, own + 3)
    if group.rank:
        group.receive([(echoes[0], 0)])
        group.send([(echoes[0] + 4, 0)])
    else:
        group.send([(patterns[rank], rank) for rank in others])
        group.receive([(echoes[rank], rank) for rank in others])
    checks = {
        "broadcast": down.equal(patterns[0]),
        "reduce": bool(group.rank) or up.equal((patterns + 1).sum(0)),
        "all-reduce": total.equal((patterns + 2).sum(0)),
        "all-gather": table.equal(patterns + 3),
        **{f"send to replica {rank}": bool(group.rank) or echoes[rank].equal(patterns[rank] + 4) for rank in others},
    }
    return [kind for kind, is_right in checks.items() if not is_right]
