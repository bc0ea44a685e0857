"""`make gpu-report` writes its table, whatever fails, hangs or does not fit into the time."""

import math
import os
import re
import signal
import subprocess
import sys
import time
from argparse import Namespace

import pytest
import torch

from benchmarks.gpu_report import budget, checking, racing, report, testing
from benchmarks.gpu_report.machine import Machine
from benchmarks.gpu_report.rows import HEADER, Row
from tests.support import ROOT, is_running

ONE_GPU = Machine(cores=4, gpu_names=("A GPU",), gpu_bytes=80 << 30)
SPEED = re.compile(r"(\S+) \((\S+)-(\S+)\)")
TESTS = """
import os, time, pytest
def test_without_the_marker(): assert False
@pytest.mark.gpu
class TestOnGpus:
    def test_fails(self): raise ValueError("a | b")
    def test_crashes(self): os._exit(3)
    def test_hangs(self): time.sleep(999)
    def test_skips(self): pytest.skip()
    @pytest.mark.parametrize("number", range(20))
    def test_runs_once(self, number): open(f"{__file__}.{number}", "x").close()
"""
CHECK_TITLES = ["fails", "crashes", "hangs", "passes"]
CHECKS = f"""
import json, os, sys, time
print(json.dumps({CHECK_TITLES}), flush=True)
for title in {CHECK_TITLES}[int(sys.argv[-1]):]:
    if title == "crashes": os.abort()
    if title == "hangs": time.sleep(999)
    print(json.dumps([title, title == "fails"]), flush=True)
"""


def read(text):
    """Return a report's first line, and each row of its table as a dictionary."""
    title, _, *lines = text.splitlines()
    header, _, *rows = ([cell.strip() for cell in line[2:-2].split(" | ")] for line in lines)
    assert header == HEADER
    return title, [dict(zip(header, row, strict=True)) for row in rows]


def run_report(folder, *options):
    """Return the command's exit status, first line and rows."""
    command = [sys.executable, "-m", "benchmarks.gpu_report", f"--output={folder / 'it.md'}", "--rounds=2", *options]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=175)
    assert result.stdout == (folder / "it.md").read_text() + "\n", result.stderr
    return result.returncode, *read(result.stdout.strip())


def assert_timed(rows):
    """With two rounds, the ratio of two median times must lie within the range that the quartiles imply."""
    assert all(row["result"].startswith("2 rounds") for row in rows.values()), rows
    for name, row in rows.items():
        for column, ours, theirs in ("speed against plain", name, "plain"), ("abreast against it", "abreast", name):
            if ours != theirs:
                median, low, high = map(float, SPEED.fullmatch(row[column]).groups())
                ratio = float(rows[theirs]["ms"]) / float(rows[ours]["ms"])
                assert ratio == pytest.approx(median, abs=high - low + 0.02 + median / 10)


def slot_of(seconds):
    return budget.Slot(now := time.monotonic(), now + seconds, now + seconds)


@pytest.mark.simulated
@pytest.mark.slow
def test_the_table_has_every_contestant_on_simulated_gpus_though_the_tests_cannot_run(tmp_path):
    options = "--tests=tests/missing", "--gpus=1", "--rows=4", "--on-gpus=tiny-bert", "--on-cores", "--no-checks"
    status, title, (tests, *others) = run_report(tmp_path, *options)
    assert status == 1
    assert re.search(rf"^4 x .*simulated.* torch {re.escape(torch.__version__)}, NCCL .*, commit ", title)
    assert re.match(r"\*\*FAILED\*\*: .*not found: tests/missing \(tests-0.log\)", tests["result"])

    rows = {row["contestant"]: row for row in others}
    assert [rows.pop(name)["result"] for name in ("DDP", "DataParallel")] == ["not run: it needs real GPUs"] * 2
    assert list(rows) == ["abreast", "plain", "drop-in"]
    assert {(row["stage"], row["subject"]) for row in others} == {("GPUs [1, 1]", "tiny-bert, 8 rows")}
    assert_timed(rows)
    assert "2 replicas; replicas share a GPU, so this shows overhead and is no speed-up" in rows["abreast"]["result"]


@pytest.mark.simulated
@pytest.mark.slow
@pytest.mark.timeout(400)
def test_every_check_passes_with_two_replicas_on_one_simulated_gpu(tmp_path):
    rows = checking.run_checks([0], tmp_path, slot_of(380))
    assert [it for it in rows if it.has_failed] == []
    assert re.fullmatch(r"(\d\d) of \1 architectures are exact", rows[-1].result)


@pytest.mark.slow
def test_the_checks_go_on_after_one_that_fails_crashes_or_hangs(tmp_path, monkeypatch):
    (tmp_path / "sample_checks.py").write_text(CHECKS)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(checking, "SECONDS_A_CHECK", 2)
    rows = checking.run_checks([0], tmp_path, slot_of(60), "sample_checks")
    assert [(it.subject, it.has_failed) for it in rows[:4]] == [(it, it != "passes") for it in CHECK_TITLES]
    assert "it hangs" in rows[2].result


@pytest.mark.slow
@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_without_a_gpu_the_table_says_so_and_has_the_cores(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    status, title, rows = run_report(tmp_path, "--on-cores=tiny", "--cores=2")
    assert (status, title[:15]) == (0, "No GPU, 2 cores")
    assert [row["result"] for row in rows[:2]] == ["not run: no GPU was found"] * 2
    rows = {row["contestant"]: row for row in rows[2:]}
    assert list(rows) == ["abreast", "devices=None", "plain", "DDP", "one core"]
    assert_timed(rows)
    assert rows["devices=None"]["result"].endswith("it chose the plain model")


@pytest.mark.slow
def test_each_test_runs_once_though_others_fail_crash_or_hang(tmp_path):
    (path := tmp_path / "test_sample.py").write_text(TESTS)
    (row,) = testing.run_tests([str(path)], ONE_GPU, tmp_path, slot_of(150), seconds_a_test=4)
    assert row.has_failed
    assert row.result.startswith("20 passed, 3 failed, 1 skipped; first ")
    logs = "".join(log.read_text() for log in tmp_path.glob("*.log"))
    assert "ValueError: a | b" in logs
    assert "in test_hangs" in logs


def test_a_file_that_lacks_a_package_fails_alone(tmp_path):
    (good := tmp_path / "test_good.py").write_text("import pytest\n@pytest.mark.gpu\ndef test(): pass\n")
    (bad := tmp_path / "test_bad.py").write_text("import a_missing_package\n")
    (row,) = testing.run_tests([str(bad), str(good)], ONE_GPU._replace(cores=2), tmp_path, slot_of(150))
    assert row.result.startswith("1 passed, 1 failed, 0 skipped; first ")
    assert "No module named 'a_missing_package'" in row.result


def test_tests_that_do_not_fit_into_the_time_are_counted_and_their_process_is_ended(tmp_path):
    (path := tmp_path / "test_sample.py").write_text(
        "import os, time, pytest\n"
        "@pytest.mark.gpu\n"
        "@pytest.mark.parametrize('seconds', [0, 999, 1, 2])\n"
        "def test(seconds): seconds and (os.symlink(str(os.getpid()), __file__ + '.pid'), time.sleep(seconds))\n"
    )

    class OnceTheLongTestRuns:
        def __gt__(self, now):
            return not (tmp_path / "test_sample.py.pid").is_symlink()

    slot = budget.Slot(0, OnceTheLongTestRuns(), math.inf)
    (row,) = testing.run_tests([str(path)], ONE_GPU._replace(cores=2), tmp_path, slot)
    assert row.result == "1 passed, 0 failed, 0 skipped; cut short for lack of time, with 1 stopped and 2 not run"
    assert not row.has_failed
    assert not is_running(int(os.readlink(tmp_path / "test_sample.py.pid")))


@pytest.mark.slow
def test_a_contestant_that_fails_or_hangs_leaves_the_others_their_rounds(tmp_path):
    class Stopping(racing.Racer):
        def turn(self, patience, deadline):
            for pid in self.contestant.processor_times():
                os.kill(pid, signal.SIGSTOP)
            return super().turn(0.1, deadline)

    racers = {
        "abreast": Stopping("plain", "tiny", 1, tmp_path / "stopped.log"),
        "DDP": racing.Racer("DDP", "tiny", 2, tmp_path / "failed.log", rows=3),
        "plain": racing.Racer("plain", "tiny", 1, tmp_path / "plain.log"),
    }
    stopped, failed, plain = racing.rows_of("", "", racers, racing.race(racers, 2, "", slot_of(170)), 2, "")
    assert re.fullmatch(r"it hangs or is slow: a turn .*\(stopped.log\)", stopped.result)
    assert re.fullmatch(r"TypeError: .*'rows' \(failed.log\)", failed.result)
    assert [row.has_failed for row in (stopped, failed, plain)] == [True, True, False]
    assert (plain.result, plain.abreast_against_it) == ("2 rounds", "")


def test_the_jobs_share_the_time_and_the_file_is_complete_at_every_moment(tmp_path, monkeypatch):
    clock, slots, files = [0.0], [], []

    def job(name, weight, uses, fails=False):
        def run(slot):
            slots.append(slot)
            files.append(read((tmp_path / "it.md").read_text())[1])
            clock[0] += uses
            if fails:
                raise OSError("a | b")
            return [Row("stage", name, "done")]

        return report.Job("stage", name, weight, run)

    jobs = [job("quick", 2, 10, fails=True), job("late", 1, 290), job("short", 0.01, 90), job("last", 1, 0)]
    for module in (report, budget):
        monkeypatch.setattr(module, "time", Namespace(monotonic=lambda: clock[0]))
    monkeypatch.setattr(report, "find_machine", lambda *_: ONE_GPU)
    monkeypatch.setattr(report, "headline", lambda *_: "A machine")
    monkeypatch.setattr(report, "plan", lambda *_: jobs)
    report.write_report(Namespace(seconds=406, output=tmp_path / "it.md"))

    assert [[*map(round, slot)] for slot in slots] == [[0, 200, 400], [10, 205, 399], [300, 325, 350]]
    assert [row["result"] for row in files[1][1:]] == ["not finished: the report was stopped"] * 3
    title, rows = read((tmp_path / "it.md").read_text())
    assert title == "A machine, 390 s of 406 s"
    results = [r"**FAILED**: OSError: a \| b (job-0.log)", "done", "done", "not run: the time was used up"]
    assert [row["result"] for row in rows] == results


def test_missing_packages_are_named_with_the_command_that_installs_them():
    command = [sys.executable, "-S", "-E", "-m", "benchmarks.gpu_report"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=60)
    assert result.returncode == 1
    assert re.search(r"-m pip install torch .*tblib .*hypothesis", result.stderr)


@pytest.mark.slow
def test_the_report_looks_wherever_there_are_tests_for_real_gpus():
    command = [sys.executable, "-m", "pytest", "--collect-only", "-q", "-m", "gpu"]
    lines = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout.splitlines()
    tests, paths = [line for line in lines if "::" in line], tuple(testing.paths_of_gpu_tests())
    assert tests
    assert [test for test in tests if not test.startswith(paths)] == []
