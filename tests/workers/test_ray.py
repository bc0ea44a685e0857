"""What is special to Ray. That results are right there is tested by the other suites, with --replicas-on ray."""

import os
import signal
import sys
import types

import psutil
import pytest
import torch
from torch import nn

import abreast
from abreast._transport.distributed import backends
from abreast._workers import ray_launcher as cluster_module
from benchmarks.loopback_ray import NODE
from tests.support import Function, Twins, is_running, lopsided, mlp, run_script, wait_until

pytestmark = pytest.mark.only_on("ray")


@pytest.fixture
def ray(cluster):
    return sys.modules["ray"]


def test_the_callers_traffic_does_not_grow_with_the_replicas(monkeypatch):
    sizes = []

    def counted(transfer):
        return lambda *args: (sizes.extend(tensor.nbytes for tensor, _ in args[1]), transfer(*args))

    for name in ("send", "receive"):
        monkeypatch.setattr(backends.GlooGroup, name, counted(getattr(backends.GlooGroup, name)))
    monkeypatch.delattr(backends.GlooGroup, "broadcast")
    for replicas, rows in ((2, 6), (3, 6), (3, 2)):
        twins = Twins(nn.Sequential(nn.Linear(4, 500), nn.Linear(500, 500), nn.Linear(500, 2)), replicas)
        for _ in range(2):
            sizes.clear()
            twins.step(lopsided(rows, 4))
        assert sum(sizes) == pytest.approx(2 * sum(p.nbytes for p in twins.model.parameters()), rel=0.01)


@pytest.mark.own_workers
def test_one_replica_runs_remotely_and_release_frees_it(ray):
    def forward(self, x):
        return self.net(x), abreast.rowwise(lambda own: own.new_full((len(own),), os.getpid()))(x)

    model = abreast.parallelize(Function(forward, net=mlp()), abreast.RayCluster(1, cpus_per_replica=2))
    output, pids = model(x := lopsided(6, 4))
    (pid,) = set(pids.long().tolist())
    torch.testing.assert_close(output, model.net(x))
    assert abreast.status(model).worker_pids == (pid,) != (os.getpid(),)
    (group,) = [it for it in ray.util.placement_group_table().values() if it["bundles"] == {0: {"CPU": 2.0}}]
    abreast.release(model)
    wait_until(lambda: ray.util.placement_group_table()[group["placement_group_id"]]["state"] == "REMOVED")
    wait_until(lambda: not is_running(pid))


def test_the_nodes_need_none_of_the_models_modules(monkeypatch):
    monkeypatch.setitem(sys.modules, "only_here", module := types.ModuleType("only_here"))
    module.Net = type("Net", (nn.Linear,), {"__module__": "only_here"})
    Twins(module.Net(4, 2)).step(lopsided(6, 4))


@pytest.mark.own_workers
@pytest.mark.slow
def test_another_torch_version_names_the_node(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.11.0+cu128")
    with pytest.raises(RuntimeError, match=r"has torch 2.11.0, but replica 0 on node .* has 2.1[23]"):
        abreast.parallelize(mlp(), abreast.RayCluster(1))


@pytest.mark.own_workers
def test_too_few_resources_name_the_need(ray, monkeypatch):
    gpus = int(ray.cluster_resources().get("GPU", 0))
    need = rf"{gpus + 2} times 1 CPU and 1 GPU, but .* room for {gpus} \(16 CPU and {gpus} GPU"
    with pytest.raises(abreast.WorkerError, match=need):
        abreast.parallelize(model := mlp(), abreast.RayCluster(gpus + 2, gpus_per_replica=1))
    assert "forward" not in vars(model)
    monkeypatch.setattr(cluster_module, "_PLACEMENT_SECONDS", 1)
    ray.get((holder := ray.util.placement_group([{"CPU": 1}])).ready(), timeout=60)
    with pytest.raises(abreast.WorkerError, match=r"2 times 8 CPU, but after 1 seconds only \d+ CPU are free"):
        abreast.parallelize(model, abreast.RayCluster(2, cpus_per_replica=8))
    ray.util.remove_placement_group(holder)
    assert all(group["state"] != "PENDING" for group in ray.util.placement_group_table().values())


@pytest.mark.slow
def test_a_script_connects_by_address_and_its_own_class_works(tmp_path, cluster):
    source = f"""
        import copy, warnings, torch, abreast
        warnings.simplefilter("error", abreast.NotSplitWarning)
        SCALE = 2
        class Net(torch.nn.Linear):
            def forward(self, x):
                return super().forward(x) * SCALE
        plain = Net(4, 2)
        model = abreast.parallelize(copy.deepcopy(plain), abreast.RayCluster(2, address="{cluster.address}"))
        for SCALE in (2, 3):
            for net in (plain, model):
                net(torch.arange(24.0).view(6, 4)).square().sum().backward()
            assert torch.allclose(model.weight.grad, plain.weight.grad)
        print(*abreast.status(model).worker_pids)
    """
    pids = run_script(tmp_path, source).split()
    assert len(pids) == 2
    wait_until(lambda: not any(is_running(int(pid)) for pid in pids))


@pytest.mark.slow
def test_without_a_cluster_none_is_started(tmp_path):
    source = """
        import psutil, torch, abreast
        try:
            abreast.parallelize(torch.nn.Linear(4, 2), abreast.RayCluster(2))
        except ConnectionError as error:
            print(str(error)[:24], psutil.Process().children())
    """
    # Ray would find the tests' own cluster among the running processes.
    hiding = "import functools, ray; ray._private.services.find_gcs_addresses = functools.cache(set)\n"
    environment = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
    output = run_script(tmp_path, " " * 8 + hiding + source, env=environment | {"RAY_TMPDIR": str(tmp_path)})
    assert output == "No Ray cluster was found []\n"


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"replicas": 0}, ValueError),
        ({"replicas": 2.0}, TypeError),
        ({"cpus_per_replica": 0}, ValueError),
        ({"gpus_per_replica": 2}, ValueError),
        ({"address": "ray://localhost:10001"}, ValueError),
        ({"address": "local"}, ValueError),
    ],
)
def test_bad_arguments(options, error):
    with pytest.raises(error, match=f"RayCluster got {next(iter(options))}="):
        abreast.RayCluster(**{"replicas": 2} | options)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_caller_without_a_gpu_passes_lengths_and_a_packed_sequence_to_replicas_with_one():
    def forward(self, x, lengths, packed):
        own = nn.utils.rnn.pack_padded_sequence(x, lengths, enforce_sorted=False)
        return self.rnn(own)[1] + self.rnn(packed)[1]

    x, lengths = lopsided(6, 7, 4), torch.tensor([6, 2, 3, 5, 1, 1, 4])
    twins = Twins(Function(forward, rnn=nn.GRU(4, 3)), abreast.RayCluster(2, gpus_per_replica=0.25))
    twins.step(x, lengths, nn.utils.rnn.pack_padded_sequence(x, lengths, enforce_sorted=False))


@pytest.mark.own_workers
@pytest.mark.slow
def test_a_lost_actor_and_then_a_lost_node(cluster):
    """Only the nodes that it adds are large enough. It comes last, since Ray goes on listing the lost one."""
    nodes = [cluster.add_node(num_cpus=9, **NODE) for _ in range(3)]
    twins = Twins(nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3, track_running_stats=False)), 1)
    abreast.parallelize(twins.model, abreast.RayCluster(2, cpus_per_replica=9))

    def lose_the_node(pid):
        raylets = {parent.pid for parent in psutil.Process(pid).parents()}
        (node,) = [it for it in nodes if it.all_processes["raylet"][0].process.pid in raylets]
        nodes.remove(node)
        cluster.remove_node(node, allow_graceful=False)
        wait_until(lambda: not is_running(pid))

    try:
        for lose in (lambda pid: os.kill(pid, signal.SIGKILL), lose_the_node):
            twins.step(lopsided(6, 4))
            twins.model.zero_grad()
            loss = twins.model(lopsided(6, 4)).sum()
            lose(twins.status.worker_pids[1])
            with pytest.raises(abreast.WorkerError, match=r"replica 1 on node .* at 127.0.0.1"):
                loss.backward()
            assert twins.model[0].weight.grad is None
        twins.step(lopsided(6, 4))
    finally:
        abreast.release(twins.model)
        for node in nodes:
            cluster.remove_node(node)
