"""This stage runs the GPU tests in several pytest processes, until they are done or the time is up."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from ..processes import end_within, family_of
from . import ROOT
from .budget import Slot
from .machine import Machine
from .rows import Row, cause_in, shortened

STAGE = "tests"
_FOLDERS = ["tests/gpus", "tests/data_parallel"]
"""In these, a test gets the marker `gpu` with its devices. Elsewhere its file has to name the marker."""

SECONDS_A_TEST = 75
_MOST_PROCESSES = 8
_GPU_BYTES_A_PROCESS = 4 << 30
"""A pytest process and each of its workers has a CUDA context of about half a gigabyte."""
_OUTCOMES = ["not run", "started", "passed", "skipped", "failed"]
"""Of the outcomes that are recorded for one test, the one that comes last here counts."""


def paths_of_gpu_tests() -> list[str]:
    """Return the folders and files that have tests for GPUs. To collect all the others would take too long."""
    files = [str(path.relative_to(ROOT)) for path in sorted(ROOT.glob("tests/**/test_*.py"))]
    sources = {file: (ROOT / file).read_text(encoding="utf-8") for file in files if not file.startswith((*_FOLDERS,))}
    return _FOLDERS + [file for file, text in sources.items() if "mark.gpu" in text and 'only_on("ray")' not in text]


class Event(NamedTuple):
    test: str
    outcome: str
    cause: str


class Runner:
    """A runner is one pytest process. It takes the tests that no other has taken, in the order of `paths`."""

    def __init__(self, paths: list[str], arguments: list[str], ledger: Path, log: Path) -> None:
        self.paths, self.log = paths, log
        command = [sys.executable, "-m", "pytest", "-p", "benchmarks.gpu_report.pytest_plugin", f"--ledger={ledger}"]
        command += ["-p", "no:cacheprovider", "-q", "--tb=short", f"--basetemp={ledger / log.stem}"]
        variables = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        with log.open("wb") as output:
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            self.process = subprocess.Popen([*command, *arguments, *paths], cwd=ROOT, env=variables, **streams)
        self._events = ledger / f"{self.process.pid}.jsonl"

    def events(self) -> list[Event]:
        """Return what it has recorded. A line without an end is one that it was killed in."""
        lines = self._events.read_text().split("\n")[:-1] if self._events.exists() else []
        events = [Event(*json.loads(line)) for line in lines]
        return [event._replace(cause=f"{shortened(event.cause)} ({self.log.name})") for event in events]

    def fatal_test(self) -> Event | None:
        """Return the failure of the test in which the process has ended, if it has ended in one."""
        events = [event for event in self.events() if event.outcome in ("started", "passed")]
        if not events or events[-1].outcome == "passed":
            return None
        has_hung = "Timeout (" in self.log.read_text(errors="replace")
        cause = (
            "it hangs or is slow, and was killed"
            if has_hung
            else f"its process ended with status {self.process.returncode}"
        )
        return Event(events[-1].test, "failed", f"{cause} ({self.log.name})")


def run_tests(
    paths: list[str], machine: Machine, logs: Path, slot: Slot, seconds_a_test: float = SECONDS_A_TEST
) -> list[Row]:
    """Return a row for each path. A process that a test has ended is replaced, so that the other tests still run."""
    count = max(1, min(_MOST_PROCESSES, machine.cores // 2, machine.gpu_bytes // _GPU_BYTES_A_PROCESS))
    arguments = [f"--seconds-a-test={seconds_a_test}", *(["--simulated"] if machine.is_simulated else ["-m", "gpu"])]
    runners, running, events, failures = list[Runner](), list[Runner](), list[Event](), list[Row]()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as ledger:

        def start(order: list[str]) -> None:
            runners.append(Runner(order, arguments, Path(ledger), logs / f"tests-{len(runners)}.log"))
            running.append(runners[-1])

        try:
            # The processes begin with different paths, so that none is left out if the time runs out.
            for index in range(count):
                start(paths[index % len(paths) :] + paths[: index % len(paths)])
            while running and time.monotonic() < slot.end:
                time.sleep(0.1)
                for runner in [it for it in running if it.process.poll() is not None]:
                    running.remove(runner)
                    if fatal := runner.fatal_test():
                        events.append(fatal)
                        start(runner.paths)
                    elif runner.process.returncode and not any(it.outcome == "failed" for it in runner.events()):
                        failures.append(Row(STAGE, "pytest", cause_in(runner.log), has_failed=True))
        finally:
            end_within(0, family_of(*(runner.process.pid for runner in running)))
        events += [event for runner in runners for event in runner.events()]
    if not events:
        return failures[:1] or [Row(STAGE, "pytest", "it had not found the tests in time", has_failed=True)]
    outcomes = {event.test: event for event in sorted(events, key=lambda event: _OUTCOMES.index(event.outcome))}
    by_path = {path: list[Event]() for path in paths}
    for event in outcomes.values():
        by_path[next((path for path in paths if event.test.startswith(path)), paths[0])].append(event)
    return [summary(path, tests) for path, tests in by_path.items() if tests] + failures[:1]


def summary(path: str, tests: list[Event]) -> Row:
    counts = Counter(test.outcome for test in tests)
    result = ", ".join(f"{counts[outcome]} {outcome}" for outcome in ("passed", "failed", "skipped"))
    if counts["started"] or counts["not run"]:
        result += f"; cut short for lack of time, with {counts['started']} stopped and {counts['not run']} not run"
    if failed := [test for test in tests if test.outcome == "failed"]:
        result += f"; first `{failed[0].test}`: {failed[0].cause}"
    return Row(STAGE, path, result, has_failed=bool(failed))
