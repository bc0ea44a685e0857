"""Lists the report's jobs, runs each in its share of the time, and keeps the file up to date."""

import os
import sys
import time
import traceback
from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from . import checking, racing, testing
from .budget import LEAST_SECONDS, Slot, next_slot
from .machine import Machine, find_machine, headline
from .packages import FOR_TESTS, how_to_install
from .rows import Row, cause_in, table_of

_SECONDS_IN_RESERVE = 5
"""They are for killing the last job's processes, and writing the file."""
_MOST_CORES = 64
"""The smallest batch has so many rows, and each replica needs one."""


class Job(NamedTuple):
    stage: str
    subject: str
    weight: float
    """The job gets this share of the time that is left, against the weights of all the jobs that are left."""
    run: Callable[[Slot], list[Row]]


def rows_for_each_replica(gpu_bytes: int) -> int:
    """Return a power of two for which all contestants should fit on the first GPU at once.

    It is an estimate: their weights, optimizers and contexts take some 18 GB, and a row about 50 MB in each of twelve
    replicas.
    """
    return next((rows for rows in (64, 32, 16, 8) if 18e9 + rows * 0.7e9 <= gpu_bytes), 4)


def plan(options: Namespace, machine: Machine, logs: Path) -> Iterator[Job | Row]:
    """Yield the jobs in order, and a row in place of those that cannot run here."""
    found = range(len(machine.gpu_names))
    if options.checks and found:
        chosen = [it for it in options.gpus or found if it in found] or [0]
        yield Job(checking.STAGE, "", 5, partial(checking.run_checks, chosen, logs))
    if options.tests and not found:
        yield Row(testing.STAGE, "", "not run: no GPU was found")
    elif options.tests and (command := how_to_install(FOR_TESTS)):
        yield Row(testing.STAGE, "", f"not run: packages are missing. Run `{command}`")
    elif options.tests:
        yield Job(testing.STAGE, " ".join(options.tests), 3, partial(testing.run_tests, options.tests, machine, logs))

    gpus, rows = options.gpus or list(found), options.rows or rows_for_each_replica(machine.gpu_bytes)
    if options.on_gpus and not gpus:
        yield Row("GPUs", "", "not run: no GPU was found")
    elif options.on_gpus and not set(gpus) <= set(found):
        yield Row("GPUs", "", f"not run: --gpus names {gpus}, but torch finds {len(found)} GPUs", has_failed=True)
    else:
        for name in options.on_gpus:
            yield Job("GPUs", name, 1.5, partial(racing.on_gpus, name, gpus, rows, machine, options.rounds, logs))

    cores = min(machine.cores, _MOST_CORES)
    if options.on_cores and cores < 2:
        yield Row("cores", "", "not run: there is only one core")
    else:
        for name in options.on_cores:
            yield Job(f"{cores} cores", name, 0.7, partial(racing.on_cores, name, cores, options.rounds, logs))


def run_in_time(job: Job, weight_left: float, deadline: float, log: Path) -> list[Row]:
    """Run a job within its share of the time until `deadline`. What it does not use is left for the later ones."""
    if not (slot := next_slot(job.weight / weight_left, deadline)):
        return [Row(job.stage, job.subject, "not run: the time was used up")]
    print(f"{job.stage}, {job.subject}: {slot.end - slot.start:.0f} s allotted", file=sys.stderr, flush=True)
    try:
        return job.run(slot)
    except Exception:
        log.write_text(traceback.format_exc())
        return [Row(job.stage, job.subject, cause_in(log), has_failed=True)]


def write_report(options: Namespace) -> list[Row]:
    """Run everything and print the report. The file is rewritten before each job, so that it survives a kill."""
    start = time.monotonic()
    deadline = start + options.seconds - _SECONDS_IN_RESERVE
    logs = options.output.resolve().with_name(f"{options.output.stem}-logs")
    logs.mkdir(parents=True, exist_ok=True)
    (log := logs / "machine.log").write_text("")

    rows = list[Row]()
    if not (machine := find_machine(start + max(options.seconds / 5, min(options.seconds, LEAST_SECONDS)), log)):
        machine = Machine(cores=len(os.sched_getaffinity(0)))
        rows.append(Row("machine", "looking for GPUs", cause_in(log), has_failed=True))
    title = headline(machine, min(deadline, time.monotonic() + 10), log)
    print(title, file=sys.stderr, flush=True)

    def save(unfinished: list[Job]) -> str:
        pending = [Row(job.stage, job.subject, "not finished: the report was stopped") for job in unfinished]
        spent = f"{time.monotonic() - start:.0f} s of {options.seconds:.0f} s"
        options.output.write_text(text := f"{title}, {spent}\n\n{table_of(rows + pending)}\n", encoding="utf-8")
        return text

    steps = list(plan(options, machine, logs))
    for index, step in enumerate(steps):
        save(jobs := [job for job in steps[index:] if isinstance(job, Job)])
        if isinstance(step, Row):
            rows.append(step)
        else:
            rows += run_in_time(step, sum(job.weight for job in jobs), deadline, logs / f"job-{index}.log")
    print(save([]), flush=True)
    print(f"This is in {options.output}, and the logs are in {logs}.", file=sys.stderr)
    return rows
