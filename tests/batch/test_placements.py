import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from abreast._batch.placements import Partial, Shard
from abreast._sharding.placement import share_sizes

SHARES = st.builds(share_sizes, st.integers(1, 20), st.integers(1, 6))


@given(st.integers(1, 100), st.integers(1, 20))
def test_shares_are_even_and_none_is_empty(rows, replicas):
    shares = share_sizes(rows, replicas)
    assert (sum(shares), len(shares)) == (rows, min(rows, replicas))
    assert 1 <= min(shares) >= max(shares) - 1


@given(SHARES, st.integers(0, 2))
def test_joining_undoes_cutting(shares, axis):
    whole = torch.randn(sum(shares), 2, 3).movedim(0, axis)
    cut = Shard(axis, shares)
    assert cut.gather(cut.scatter(whole)).equal(whole)


@given(SHARES, st.sampled_from([lambda shares: Shard(0, shares), Partial.sum, Partial.mean]), st.data())
def test_spreading_is_the_transpose_of_joining_also_with_parts_missing(shares, make, data):
    placement, whole = make(shares), torch.randn(sum(shares), 2)
    spread = placement.scatter(whole)
    missing = data.draw(st.sets(st.integers(0, len(shares) - 1), max_size=len(shares) - 1))
    parts = [None if rank in missing else torch.randn_like(part) for rank, part in enumerate(spread)]
    in_parts = sum((a * b).sum() for a, b in zip(spread, parts, strict=True) if b is not None)
    assert (placement.gather(parts) * whole).sum().item() == pytest.approx(in_parts.item())
