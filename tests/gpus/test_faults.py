"""The table of faults holds on GPUs. With the default timeout, a call that waited for a lost transfer would not end."""

import json
import signal

import pytest

from tests.faults.table import EXCEPTIONS, GROUPS, at_every_moment, seeded_mix, start, survive
from tests.launchers import on_gpus
from tests.support import is_running, wait_until

pytestmark = pytest.mark.timeout(400)


def outside_meetings(cases):
    """An exception within one is a failed transfer, which has a test of its own. None of the user's code runs there."""
    return [(fault, moment) for fault, moment in cases if not (fault in EXCEPTIONS and moment.startswith("inside"))]


@pytest.mark.simulated
@pytest.mark.slow
@pytest.mark.parametrize("site", ["0,1,2,3", "1,0", "0,0"])
@pytest.mark.parametrize("faults", GROUPS, ids="+".join)
def test_the_promised_error_with_nothing_in_flight_then_the_plain_weights(tmp_path, faults, site):
    survive(tmp_path, outside_meetings(at_every_moment(faults)), site)


@pytest.mark.parametrize(
    "gpus", [on_gpus([0, 0], pytest.mark.slow), on_gpus([1, 0]), on_gpus([0, 1, 2], pytest.mark.slow)]
)
@pytest.mark.slow
def test_a_seeded_mix_of_faults_and_moments(tmp_path, gpus):
    survive(tmp_path, outside_meetings(seeded_mix(sum(gpus))), ",".join(map(str, gpus)))


@pytest.mark.simulated
@pytest.mark.slow
def test_a_worker_that_fails_to_start_the_collective_it_has_agreed_on_is_replaced(tmp_path):
    cases = [("ValueError", "inside a collective"), ("ValueError", "inside a backward collective")]
    with start(tmp_path, cases, "1,0") as script:
        output, errors = script.communicate(timeout=390)
    assert script.returncode == 0, errors
    reports = [report for report in map(json.loads, output.splitlines()) if "case" in report]
    assert [(it["error"], "on purpose" in it["text"]) for it in reports] == [("WorkerError", True)] * 2, reports


@pytest.mark.simulated
@pytest.mark.slow
def test_workers_that_spin_in_nccl_do_not_outlive_their_killed_caller(tmp_path):
    with start(tmp_path, [("caller's death", "before a collective")], "0,1,2") as script:
        workers = json.loads(script.stdout.readline())["workers"]
        assert script.wait(60) == -signal.SIGKILL
        wait_until(lambda: not any(map(is_running, workers)))
