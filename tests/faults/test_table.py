"""Each fault at each moment gives the promised error, and the next step the plain model's weights."""

import json
import signal

import pytest

from tests.faults.table import GROUPS, at_every_moment, seeded_mix, start, survive
from tests.support import is_running, wait_until

pytestmark = pytest.mark.timeout(400)  # On Ray, each fault is followed by the start of new actors.


def slow(*cases):
    return [pytest.param(case, marks=pytest.mark.slow) for case in cases]


@pytest.mark.parametrize("faults", GROUPS, ids="+".join)
def test_the_promised_error_then_the_plain_weights_and_nothing_left(tmp_path, faults, replicas_on):
    survive(tmp_path, at_every_moment(faults), replicas_on)


@pytest.mark.slow
def test_a_seeded_mix_of_faults_and_moments(tmp_path, replicas_on):
    survive(tmp_path, seeded_mix(5), replicas_on)


@pytest.mark.parametrize(
    "moment", ["before a collective", *slow("start-up", "inside a collective", "checkpointed backward", "idle")]
)
def test_a_stuck_worker_does_not_outlive_its_killed_caller(tmp_path, moment, replicas_on):
    with start(tmp_path, [("caller's death", moment)], replicas_on) as script:
        *_, worker = json.loads(script.stdout.readline())["workers"]
        assert script.wait(60) == -signal.SIGKILL
        wait_until(lambda: not is_running(worker))
    assert {path.name for path in tmp_path.iterdir() if not path.name.startswith("torchinductor")} == {"struck"}
