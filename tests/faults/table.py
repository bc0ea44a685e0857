"""The table of each fault at each moment. A real script suffers them, and checks its own weights.

`python -m tests.faults.table SITE` runs all of it, and prints how soon each kind of fault was reported.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support import ROOT

IN_A_PASS = [
    "an operation",
    "a backward operation",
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


def start(folder, cases, site):
    command = [sys.executable, "-u", "-m", "tests.faults.victim", site, *map(":".join, cases)]
    variables = {"TMPDIR": str(folder), "PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, cwd=folder, env=os.environ | variables, process_group=0, **pipes)


def survive(folder, cases, site):
    """Have a script suffer each case at one of `victim.py`'s sites, check what it saw, and return its reports."""
    with start(folder, cases, site) as script:
        try:
            output, errors = script.communicate(timeout=390)
        finally:
            script.kill()
    assert script.returncode == 0, output + errors
    assert "Traceback" not in errors, errors
    *lines, last = [json.loads(line) for line in output.splitlines() if line.startswith("{")]  # Ray prints too.
    reports = [line for line in lines if "case" in line]
    assert [tuple(report["case"]) for report in reports] == cases
    for (fault, moment), report in zip(cases, reports, strict=True):
        _, error, text = TABLE[fault]
        if fault in DEATHS and site == "ray":
            text = "lost"  # Ray does not say how.
        if fault in DEATHS and moment in ("start-up", "idle") and report["error"] == "NoneType":
            continue  # It was replaced quietly.
        assert (report["error"], text in report["text"]) == (error, True), report
        assert fault == "Ctrl-C" or f"replica {max(site.count(','), 1)}" in report["text"], report
    if site == "ray":  # Which keeps connections of its own.
        last["after"]["descriptors"] = last["before"]["descriptors"]
    assert last["after"] == last["before"]
    assert [path.name for path in folder.iterdir() if not path.name.startswith("torchinductor")] == []
    return reports


GROUPS = [EXCEPTIONS, *(pytest.param([it], marks=pytest.mark.slow) for it in TABLE if it not in EXCEPTIONS)]


def at_every_moment(faults):
    return [(fault, moment) for fault in faults for moment in TABLE[fault][0]]


def seeded_mix(seed):
    """Return each fault once, at a random moment."""
    chance = random.Random(seed)
    return [(fault, chance.choice(TABLE[fault][0])) for fault in chance.sample([*TABLE], k=len(TABLE))]


if __name__ == "__main__":
    for fault in sys.argv[2:] or TABLE:
        with tempfile.TemporaryDirectory() as folder:
            reports = survive(Path(folder), at_every_moment([fault]), sys.argv[1])
        print(fault, {it["case"][1]: round(it["seconds"], 2) for it in reports if it["error"] != "NoneType"})
