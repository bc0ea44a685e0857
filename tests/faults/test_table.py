"""Each fault at each moment, in a real script. The script itself checks its weights against the plain model's."""

import json
import os
import random
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import is_running, wait_until

pytestmark = pytest.mark.timeout(400)  # On Ray, each fault is followed by the start of new actors.
ROOT = Path(__file__).parents[2]
IN_A_PASS = [
    "inside a collective",
    "inside a backward collective",
    "forward",
    "before a collective",
    "backward",
    "checkpointed backward",
]
IN_A_WORKER = ["loading", *IN_A_PASS, "between the passes", "idle"]
ALL = ["start-up", *IN_A_WORKER]

# The fault, its moments, and the error's type and text.
TABLE = {
    "SIGKILL": (ALL, "WorkerError", "was killed by SIGKILL"),
    "segfault": (ALL, "WorkerError", "was killed by SIGSEGV"),
    "os._exit": (IN_A_WORKER, "WorkerError", "exited with code 7"),
    "SIGSTOP": (ALL, "WorkerError", "did not answer for 1 seconds"),
    "endless loop": (IN_A_WORKER, "WorkerError", "did not answer for 1 seconds"),
    "ValueError": (IN_A_PASS, "ValueError", "on purpose"),
    "WillNotPickle": (IN_A_PASS, "WillNotPickle", "on purpose"),
    "WillNotUnpickle": (IN_A_PASS, "WillNotUnpickle", "on purpose"),
    "Ctrl-C": (ALL, "KeyboardInterrupt", ""),
}
EXCEPTIONS = ["ValueError", "WillNotPickle", "WillNotUnpickle"]
DEATHS = ("SIGKILL", "segfault", "os._exit")


def start(folder, cases, replicas_on):
    command = [sys.executable, "-u", "-m", "tests.faults.victim", replicas_on, *map(":".join, cases)]
    variables = {"TMPDIR": str(folder), "PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, cwd=folder, env=os.environ | variables, process_group=0, **pipes)


def survive(folder, cases, replicas_on):
    with start(folder, cases, replicas_on) as script:
        try:
            output, errors = script.communicate(timeout=390)
        finally:
            script.kill()
    assert script.returncode == 0, output + errors
    assert "Traceback" not in errors
    *lines, last = [json.loads(line) for line in output.splitlines() if line.startswith("{")]  # Ray prints too.
    reports = [line for line in lines if "case" in line]
    assert [tuple(report["case"]) for report in reports] == cases
    for (fault, moment), report in zip(cases, reports, strict=True):
        _, error, text = TABLE[fault]
        if fault in DEATHS and replicas_on == "ray":
            text = "lost"  # Ray does not say how.
        if fault in DEATHS and moment in ("start-up", "idle") and report["error"] == "NoneType":
            continue  # It was replaced quietly.
        assert (report["error"], text in report["text"]) == (error, True), report
        assert fault == "Ctrl-C" or "replica 1" in report["text"], report
    if replicas_on == "ray":  # Which keeps connections of its own.
        last["after"]["descriptors"] = last["before"]["descriptors"]
    assert last["after"] == last["before"]
    assert [path.name for path in folder.iterdir() if not path.name.startswith("torchinductor")] == []


def slow(*cases):
    return [pytest.param(case, marks=pytest.mark.slow) for case in cases]


@pytest.mark.parametrize("faults", [EXCEPTIONS, *slow(*([it] for it in TABLE if it not in EXCEPTIONS))], ids="+".join)
def test_the_promised_error_then_the_plain_weights_and_nothing_left(tmp_path, faults, replicas_on):
    survive(tmp_path, [(fault, moment) for fault in faults for moment in TABLE[fault][0]], replicas_on)


def test_a_seeded_mix_of_faults_and_moments(tmp_path, replicas_on):
    chance = random.Random(5)
    faults = chance.sample([*TABLE], k=len(TABLE))
    survive(tmp_path, [(fault, chance.choice(TABLE[fault][0])) for fault in faults], replicas_on)


@pytest.mark.parametrize(
    "moment", ["before a collective", *slow("start-up", "inside a collective", "checkpointed backward", "idle")]
)
def test_a_stuck_worker_does_not_outlive_its_killed_caller(tmp_path, moment, replicas_on):
    with start(tmp_path, [("caller's death", moment)], replicas_on) as script:
        *_, worker = json.loads(script.stdout.readline())["workers"]
        assert script.wait(60) == -signal.SIGKILL
        wait_until(lambda: not is_running(worker))
    assert {path.name for path in tmp_path.iterdir() if not path.name.startswith("torchinductor")} == {"struck"}
