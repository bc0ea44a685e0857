"""A container's limits, and systems that lack what Linux has."""

import os
import subprocess
import sys
import textwrap

import pytest
import torch
from torch import nn

import abreast
from abreast._system import limits as memory_limits
from abreast._transport.shared_memory import segment
from tests.support import Twins, lopsided, mlp, run_script

PRELUDE = """
import copy, os, warnings
import torch, abreast
from torch import nn
warnings.simplefilter("error", abreast.NotSplitWarning)

def train(plain, x, devices=2):
    model = abreast.parallelize(copy.deepcopy(plain), devices)
    for _ in range(2):
        for net in (plain, model):
            net(x).square().mean().backward()
    for ours, theirs in zip(model.parameters(), plain.parameters()):
        assert torch.allclose(ours.grad, theirs.grad, 1e-4, 1e-6)
    print(abreast.status(model).last_shares)

def refused(model, error=MemoryError):
    try:
        abreast.parallelize(model, 2)(torch.ones(6, 4))
    except error as refusal:
        print(refusal)
"""

OWN_MOUNTS = ["unshare", "--mount", *["--map-root-user"] * (os.geteuid() != 0)]


def run_in_container(folder, setup, source):
    """`setup` is shell code, which runs in a mount namespace of the test's own."""
    if subprocess.run([*OWN_MOUNTS, "true"], capture_output=True).returncode:
        pytest.skip("This machine allows no mount namespaces.")
    (folder / "script.py").write_text(PRELUDE + textwrap.dedent(source))
    command = [*OWN_MOUNTS, "sh", "-ec", f'{setup}\nexec "$0" script.py', sys.executable]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=170)
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()


def limits(cores, megabytes):
    """Control groups of both versions, as files that only the test sees."""
    return f"""
        mount -t tmpfs none /sys/fs/cgroup; (cd /sys/fs/cgroup; mkdir cpu memory
        echo {cores}00000 100000 > cpu.max; echo {cores}00000 > cpu/cpu.cfs_quota_us
        echo 100000 > cpu/cpu.cfs_period_us
        echo {megabytes}000000 | tee memory.max > memory/memory.limit_in_bytes
        echo 0 | tee memory.current > memory/memory.usage_in_bytes)
    """


@pytest.mark.slow
def test_a_small_dev_shm_few_descriptors_and_a_read_only_directory(tmp_path):
    setup = """
        mount -t tmpfs -o size=64m none /dev/shm
        mount --bind . .; mount -o remount,bind,ro "$PWD"; cd "$PWD"
        ulimit -n 256
    """
    source = """
        assert not os.access(".", os.W_OK)
        train(nn.Linear(4200, 4200), torch.randn(6, 4200))  # 70 MB
        class Wide(nn.Module):
            def forward(self, x):
                return x @ torch.stack([*self.rows]).T
        (wide := Wide()).rows = nn.ParameterList(torch.randn(4) for _ in range(2000))
        train(wide, torch.randn(6, 4))
        print(os.listdir("/dev/shm"))
    """
    assert run_in_container(tmp_path, setup, source) == ["(3, 3)", "(3, 3)", "[]"]


@pytest.mark.slow
def test_a_cpu_quota_and_a_memory_limit(tmp_path):
    source = """
        print(len(abreast.status(abreast.parallelize(nn.Linear(4, 2))).devices))
        huge = nn.Linear(4, 2)
        huge.table = nn.Parameter(torch.empty(250_000_000))
        address = huge.table.data_ptr()
        refused(huge)
        assert huge.table.data_ptr() == address and "forward" not in vars(huge)
        def table():
            return nn.Embedding.from_pretrained(torch.empty(75_000_000, 1), freeze=False)
        class Tables(nn.ModuleList):
            def forward(self, ids):
                return sum(table(ids) for table in self)
        huge, ids = abreast.parallelize(Tables([table()]), 2), torch.arange(6)
        try:
            huge.append(table())(ids).sum().backward()
        except MemoryError as refusal:
            print(refusal)
        with torch.no_grad():
            huge(ids)
        print(abreast.status(huge).last_shares)
    """
    cores, to_share, to_train, shares = run_in_container(tmp_path, limits(cores=1, megabytes=500), source)
    assert (cores, shares) == ("1", "(3, 3)")
    assert "needs 1,000 MB more of shared memory, but only 500 MB are available" in to_share
    assert "needs 600 MB more of shared memory" in to_train


@pytest.mark.slow
def test_without_memory_files_temporary_files_serve_and_a_full_disk_is_no_bus_error(tmp_path):
    source = """
        abreast._transport.shared_memory.segment._has_memory_files = bool
        train(nn.Linear(4, 2), torch.randn(6, 4))
        refused(nn.Linear(4, 2_000_000))
        print([name for name in os.listdir("small") if not name.startswith("torchinductor")])
    """
    setup = 'mkdir small; mount -t tmpfs -o size=8m none small; export TMPDIR="$PWD/small"'
    shares, refusal, files = run_in_container(tmp_path, setup, source)
    assert (shares, files) == ("(3, 3)", "[]")
    assert "small has only 8 MB free. Point TMPDIR" in refusal


def test_a_sandbox_that_forbids_memory_files(monkeypatch):
    def forbidden():
        raise PermissionError

    monkeypatch.setattr(segment, "_memory_file", forbidden)
    monkeypatch.setattr(segment, "_has_memory_files", segment._has_memory_files.__wrapped__)
    kept = segment.SharedSegment()
    assert "memfd" not in os.readlink(f"/proc/self/fd/{kept.descriptor}")
    Twins(mlp()).step(lopsided(6, 4))


@pytest.mark.own_workers
def test_more_replicas_than_there_is_memory_for(monkeypatch):
    monkeypatch.setattr(memory_limits, "available_memory", lambda: 10**9)
    with pytest.raises(MemoryError, match=r"for 99 workers.*Use fewer replicas"):
        abreast.parallelize(model := mlp(), 100)
    assert "forward" not in vars(model)


@pytest.mark.own_workers
@pytest.mark.only_on("shared")
def test_a_batch_too_large_for_memory_leaves_the_model_working(monkeypatch):
    twins = Twins(nn.Linear(4, 2))
    twins.step(lopsided(6, 4))
    with monkeypatch.context() as patch:
        patch.setattr(memory_limits, "available_memory", lambda: 10**6)
        with pytest.raises(MemoryError, match="a smaller batch"):
            twins.model(torch.zeros(10**5, 4))
    twins.step(lopsided(6, 4))


def test_more_replicas_than_descriptors(tmp_path):
    source = """
import resource
resource.setrlimit(resource.RLIMIT_NOFILE, (12, 12))
try:
    abreast.parallelize(nn.Linear(4, 2), 5)
except abreast.WorkerError as error:
    print(error)
"""
    assert "raise the limits on open files" in run_script(tmp_path, PRELUDE + source)


def test_on_windows_parallelize_says_no_and_the_drop_in_works(tmp_path):
    source = """
        import ctypes, multiprocessing.reduction, mmap, os, select, signal, socket, sys
        import psutil, torch
        lacking = {
            os: "fork register_at_fork killpg sched_getaffinity sched_yield fstatvfs",
            socket: "send_fds recv_fds CMSG_SPACE AF_UNIX", select: "poll", signal: "SIGKILL pthread_kill",
            mmap: "MAP_PRIVATE PROT_READ", multiprocessing.reduction: "DupFd", ctypes: "CDLL.__init__",
        }
        for module, names in lacking.items():
            for name in names.split():
                delattr(ctypes.CDLL, "__init__") if module is ctypes else delattr(module, name)
        sys.platform = "win32"
        import abreast
        model = torch.nn.Linear(4, 2)
        abreast.DataParallel(model, ["cpu", "cpu"])(torch.ones(6, 4)).sum().backward()
        print(model.bias.grad.tolist())
        for function in (abreast.parallelize, abreast.share):
            try:
                function(model)
            except NotImplementedError as error:
                print(str(error)[:12], "use WSL" in str(error))
    """
    assert run_script(tmp_path, source).splitlines() == ["[6.0, 6.0]", "parallelize( True", "share() does True"]
