"""This stage runs the checks in a process of their own, which is replaced if a check ends it or hangs."""

import json
import subprocess
import sys
import time
from pathlib import Path

from ..processes import end_within, family_of
from . import ROOT
from .budget import Slot
from .rows import Row, cause_in, shortened

STAGE = "checks"
SECONDS_A_CHECK = 90
_SWEEP = "transformers: "


def run_checks(gpus: list[int], logs: Path, slot: Slot, program: str = "benchmarks.gpu_report.checks") -> list[Row]:
    """Return a row for each check. The architectures that pass share one."""
    titles, outcomes = list[str](), list[tuple[str, bool]]()
    while time.monotonic() < slot.end and (not titles or len(outcomes) < len(titles)):
        log, events = (logs / f"checks-{len(outcomes)}.{it}" for it in ("log", "jsonl"))
        command = [sys.executable, "-m", program, *map(str, gpus * 2 if len(gpus) == 1 else gpus), str(len(outcomes))]
        has_hung = _run(command, events, log, slot.end)
        if not (lines := [*map(json.loads, events.read_text().split("\n")[:-1])]):
            return [Row(STAGE, "", f"they did not start: {cause_in(log)}", has_failed=True)]
        titles = lines[0]
        outcomes += [(f"{shortened(text)} ({log.name})" if failed else text, failed) for text, failed in lines[1:]]
        if len(outcomes) < len(titles) and time.monotonic() < slot.end:
            outcomes.append((f"it hangs, and was killed ({log.name})" if has_hung else cause_in(log), True))

    rows = [Row(STAGE, title, *outcome) for title, outcome in zip(titles, outcomes, strict=False)]
    exact = [it for it in rows if it.subject.startswith(_SWEEP) and not it.has_failed]
    count = sum(it.startswith(_SWEEP) for it in titles)
    sweep = f"{len(exact)} of {count} architectures are exact" if count else "not run: transformers is not installed"
    rows = [*(it for it in rows if it not in exact), Row(STAGE, "transformers", sweep)]
    if left := len(titles) - len(outcomes):
        rows.append(Row(STAGE, "", f"cut short for lack of time, with {left} not run"))
    return rows


def _run(command: list[str], events: Path, log: Path, deadline: float) -> bool:
    """Run a process until it ends or the time is up. Tell whether it has been silent for too long."""
    with events.open("wb") as output, log.open("wb") as errors:
        process = subprocess.Popen(command, cwd=ROOT, stdin=subprocess.DEVNULL, stdout=output, stderr=errors)
    try:
        while process.poll() is None and time.monotonic() < deadline:
            if time.time() - events.stat().st_mtime > SECONDS_A_CHECK:
                return True
            time.sleep(0.1)
        return False
    finally:
        end_within(0, family_of(process.pid))
        process.wait()
