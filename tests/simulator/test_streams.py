"""A program that forgets to wait is caught every time, and each wait of the host is counted."""

import pytest
import torch

from tests import simulator

pytestmark = pytest.mark.simulated


def test_a_stream_must_wait_for_the_writer_and_a_writer_for_the_reader():
    x, main, side = torch.ones(4, device="sim"), torch.sim.current_stream(), torch.Stream("sim")
    with side, pytest.raises(RuntimeError, match=r"test_streams.py:\d+, neg reads .* not waited for its writer, fill_"):
        x.neg()
    side.wait_stream(main)
    with side:
        x.neg()
    with pytest.raises(RuntimeError, match="not waited for its reader, neg"):
        x.zero_()
    side.synchronize()
    assert x.zero_().tolist() == [0] * 4
    assert len(simulator.take_violations()) == 2


def test_disjoint_slices_of_one_storage_do_not_race():
    flat, main, side = torch.zeros(4, device="sim"), torch.sim.current_stream(), torch.Stream("sim")
    side.wait_stream(main)
    with side:
        flat[:2] += 1
    flat[2:] += 2
    main.wait_stream(side)
    assert flat.tolist() == [1, 1, 2, 2]


@pytest.mark.parametrize("records", [False, True])
def test_memory_that_another_stream_uses_may_be_freed_only_after_record_stream(records):
    x, side = torch.ones(4, device="sim"), torch.Stream("sim")
    side.wait_stream(torch.sim.current_stream())
    with side:
        x.neg()
    if records:
        x.record_stream(side)
    del x
    assert ["without record_stream" in it for it in simulator.take_violations()] == [True] * (not records)


def test_pinned_memory_is_the_hosts_only_once_it_has_waited():
    x = torch.ones(2).pin_memory()
    back = x.to("sim", non_blocking=True).to("cpu", non_blocking=True)
    assert back.isnan().all()
    x += 1
    torch.sim.synchronize()
    assert back.tolist() == [1, 1]
    assert ["Pinned memory was changed" in it for it in simulator.take_violations()] == [True]


def test_a_host_wait_is_whatever_tells_the_host_something_new():
    with simulator.counting() as counts:
        x = torch.ones(3).to("sim:1", non_blocking=True)
        x.sum().item()
        torch.sim.synchronize(1)
        x[x > 0].to("sim:2").cpu()
        x.neg()
        torch.sim.current_stream(1).record_event().query()
    assert [it.name for it in counts.host_waits] == ["item", "index", "device-to-host", "Event.query"]
    assert all("test_streams.py:" in it.line for it in counts.host_waits)
    routes = [("host-to-device", 1, 24), ("device-to-device", 1, 24), ("device-to-host", 2, 24)]
    assert [(it.name, it.device, it.bytes) for it in counts.transfers] == routes
