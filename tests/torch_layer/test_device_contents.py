"""The code that watches buffers on a GPU works on the host's memory too, where it can be tried on many cases."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from abreast._torch.device_contents import DeviceContents
from abreast._torch.storage import HostContents, as_bytes, contents_of


@given(st.lists(st.tuples(st.binary(min_size=1, max_size=9), st.sampled_from([1, 32, 99]), st.booleans()), min_size=1))
def test_buffers_are_watched_on_a_gpu_as_on_the_host(buffers):
    originals = {2 * at: pattern * times for at, (pattern, times, _) in enumerate(buffers)}
    edited = [2 * at for at, (*_, is_edited) in enumerate(buffers) if is_edited]
    for kind, on_host in ((HostContents, dict), (DeviceContents, lambda packed: packed.on_host())):
        storages = {at: torch.tensor([*it], dtype=torch.uint8).untyped_storage() for at, it in originals.items()}
        saved = kind(storages)
        for index in edited:
            as_bytes(storages[index])[-1:] += 1
        edits = {index: contents_of(storages[index]) for index in edited}
        assert on_host(saved.changed()) == edits
        saved.restore(edits)
        assert {index: contents_of(it) for index, it in storages.items()} == originals
        saved.write(edits)
        assert {index: contents_of(it) for index, it in storages.items()} == originals | edits
        assert on_host(saved.changed()) == {}
