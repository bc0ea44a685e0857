import os

import pytest
import torch

import abreast
from abreast._system import limits, threads
from tests.support import mlp, run_script


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text + "\n")


def test_memory_limits_are_read_from_both_cgroup_versions(tmp_path):
    unified = {"a/memory.max": "max", "memory.max": "900", "memory.current": "700", "memory.stat": "inactive_file 50"}
    separate = {"limit_in_bytes": "500", "usage_in_bytes": "400", "stat": "active_file 1\ntotal_active_file 20"}
    write(tmp_path, {"membership": "4:memory:/b\n0::/a"} | unified)
    write(tmp_path, {f"memory/b/memory.{name}": text for name, text in separate.items()})
    assert list(limits.memory_headrooms(tmp_path / "membership", tmp_path)) == [120, 250]


@pytest.mark.parametrize(
    ("membership", "files", "quotas"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "150000 100000"}, [1.5]),
        ("0::/not/mounted/here", {"cpu.max": "200000 100000"}, [2.0]),
        ("3:memory:/\n2:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, [0.5]),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, []),
    ],
)
def test_quotas_are_read_from_both_cgroup_versions(tmp_path, membership, files, quotas):
    write(tmp_path, {"membership": membership, **files})
    assert list(limits.cpu_quotas(tmp_path / "membership", tmp_path)) == quotas


@pytest.mark.parametrize(("allowed", "quotas", "expected"), [({0, 2, 5}, [], 3), (range(64), [8, 1.5], 2)])
def test_by_default_each_usable_core_is_on_offer(monkeypatch, allowed, quotas, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(allowed))
    monkeypatch.setattr(limits, "cpu_quotas", lambda *_: quotas)
    assert len(abreast.status(abreast.parallelize(mlp())).devices) == expected


def test_operations_are_right_while_the_other_threads_sleep_and_after_an_error():
    before, x = torch.get_num_threads(), torch.randn(300, 300)
    expected = (x @ x).sum()
    torch.set_num_threads(4)
    try:
        with pytest.raises(ZeroDivisionError), threads.limited_to(1):  # noqa: PT012
            torch.testing.assert_close((x @ x).sum(), expected)
            assert torch.get_num_threads() == 1
            raise ZeroDivisionError
        assert torch.get_num_threads() == 4
        torch.testing.assert_close((x @ x).sum(), expected)
    finally:
        torch.set_num_threads(before)


@pytest.mark.slow
def test_threads_are_woken_even_if_openmp_grants_fewer_than_asked(tmp_path):
    source = """
        import torch
        from abreast._system import threads
        torch.set_num_threads(4)
        with threads.limited_to(1):
            pass
        print(torch.ones(1_000_000).sum().item())
    """
    assert run_script(tmp_path, source, env=os.environ | {"OMP_THREAD_LIMIT": "2"}) == "1000000.0\n"


@pytest.mark.parametrize(
    ("variables", "tuned"),
    [({}, True), ({"ABREAST_TUNE_MALLOC": "0"}, False), ({"MALLOC_TRIM_THRESHOLD_": "131072"}, False)],
)
@pytest.mark.slow
def test_the_allocator_is_tuned_by_parallelize_alone_and_only_if_the_user_has_no_say(tmp_path, variables, tuned):
    source = """
        import ctypes, torch, abreast
        glibc = ctypes.CDLL(None)
        glibc.malloc.restype = glibc.sbrk.restype = ctypes.c_size_t
        def comes_from_the_heap():
            return glibc.malloc(31 << 20) < glibc.sbrk(ctypes.c_size_t(0))
        print(comes_from_the_heap())
        model = abreast.parallelize(torch.nn.Linear(2, 2), 2)
        print(comes_from_the_heap())
    """
    assert run_script(tmp_path, source, env=os.environ | variables).split() == ["False", str(tuned)]
