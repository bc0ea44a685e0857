"""This pytest plugin lets several processes share the tests, and records each outcome the moment that it is known.

The processes have a ledger, which is a folder with one file for each test. Whoever creates that file runs the test.
"""

import faulthandler
import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--ledger", type=Path, help="the folder that the processes share")
    parser.addoption("--seconds-a-test", type=float, help="a test that takes longer ends its process")


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(Ledger(config.option.ledger, config.option.seconds_a_test))


class Ledger:
    def __init__(self, folder: Path, seconds_a_test: float) -> None:
        self._folder, self._seconds_a_test = folder, seconds_a_test
        self._log = os.dup(2)  # During a test, pytest captures descriptor 2.

    def _record(self, test: str, outcome: str, cause: str = "") -> None:
        with (self._folder / f"{os.getpid()}.jsonl").open("a") as events:
            print(json.dumps([test, outcome, cause]), file=events)

    def _record_failure(self, report: pytest.TestReport | pytest.CollectReport) -> None:
        """The traceback is printed at once, since this process may be killed before pytest's summary."""
        os.write(self._log, f"\n{report.nodeid}\n{report.longreprtext}\n{report.capstderr}\n".encode())
        errors = [line[1:].strip() for line in report.longreprtext.splitlines() if line.startswith("E ")]
        crash = getattr(report.longrepr, "reprcrash", None)
        cause = crash.message if crash else errors[-1] if errors else report.longreprtext
        self._record(report.nodeid, "failed", cause.partition("\n")[0])

    def _claim(self, test: str) -> bool:
        with suppress(FileExistsError):
            (self._folder / hashlib.sha256(test.encode()).hexdigest()).touch(exist_ok=False)
            return True
        return False

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._record_failure(report)

    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        for item in session.items:
            self._record(item.nodeid, "not run")
        for item in session.items:
            if self._claim(item.nodeid):
                self._record(item.nodeid, "started")
                faulthandler.dump_traceback_later(self._seconds_a_test, file=self._log, exit=True)
                # The next test is not known yet, so only the session's fixtures are kept for it.
                item.config.hook.pytest_runtest_protocol(item=item, nextitem=session)
                faulthandler.cancel_dump_traceback_later()
                self._record(item.nodeid, "passed")
        return True

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed:
            self._record_failure(report)
        elif report.skipped:
            self._record(report.nodeid, "skipped")
