"""What abreast changes in the process is what `docs/process.md` lists, and the last `release` undoes it."""

import json
import re

import pytest

from tests.support import ROOT, run_script

pytestmark = pytest.mark.only_on("shared")

SNAPSHOTS = """
    import concurrent.futures.thread, gc, json, os, queue, signal, sys, threading, warnings
    import abreast, numpy, psutil, torch, torch._dynamo

    def retains_memory():
        numpy.ones(1 << 20, "f")  # So that glibc has raised its threshold by itself, as it does in any program.
        before = psutil.Process().memory_info().rss
        [numpy.ones(1 << 20, "f") for _ in range(60)].clear()
        return psutil.Process().memory_info().rss - before > 100 << 20

    def members():
        found = {}
        for name, module in watched.items():
            for key, value in list(vars(module).items()):
                if callable(value) or key == "_stance":
                    found[f"{name}.{key}"] = value
                if isinstance(value, type) and value.__module__ == name:
                    found.update({f"{name}.{key}.{it}": own for it, own in vars(value).items() if it not in counters})
        return found

    def settings():
        gc.collect()
        process = psutil.Process()
        return {
            "allocator": retains_memory(),
            "processes": len(process.children()),
            "descriptors": process.num_fds(),
            "threads": threading.active_count(),
            "torch's threads": torch.get_num_threads(),
            "signals": [signal.getsignal(it) for it in signal.valid_signals()],
            "environment": dict(os.environ),
            "hooks": (sys.getprofile(), sys.gettrace(), sys.excepthook, sys.unraisablehook, list(warnings.filters)),
        }

    def changes():
        now, later = members(), settings()
        replaced = [it for it in now if now[it] is not before.get(it)] + [it for it in before if it not in now]
        return sorted(replaced + [it for it in later if later[it] != earlier[it]])

    def step(model):
        model(torch.ones(8, 4)).sum().backward()
        return model

    counters = ("__slotnames__", "next_id")  # Python and torch change these themselves.
    prefixes = ("torch", "threading", "queue", "concurrent")
    watched = {name: it for name, it in sys.modules.items() if name.startswith(prefixes) and type(it) is type(sys)}
    step(torch.nn.Linear(4, 4))
    before, earlier, seen = members(), settings(), {}
    model = step(abreast.parallelize(torch.nn.Linear(4, 4)))
    seen["without a worker"] = changes()
    first, second = (step(abreast.parallelize(torch.nn.Linear(4, 4), 2, verify=it)) for it in (True, False))
    abreast.release(first)
    seen["with workers"] = changes()
    for it in (second, model):
        abreast.release(it)
    seen["at the end"] = changes()
    seen["again"] = abreast.status(step(abreast.parallelize(first, 2))).split_calls
    del first, it
    gc.collect()
    seen["dropped"] = changes()
    print(json.dumps(seen))
"""


def test_the_process_before_and_after(tmp_path):
    seen, page = json.loads(run_script(tmp_path, SNAPSHOTS)), (ROOT / "docs" / "process.md").read_text()
    assert seen["without a worker"] == ["descriptors"]  # The parameters are in shared memory.
    assert {"allocator", "processes", "queue.Queue.put"} <= {*seen["with workers"]}
    assert [it for it in seen["with workers"] if it.rpartition(".")[2] not in page] == []
    assert (seen["at the end"], seen["again"], seen["dropped"]) == ([], 1, [])


@pytest.mark.slow
def test_a_private_name_that_torch_lacks_costs_only_what_needs_it(tmp_path):
    sources = "".join(it.read_text() for it in (ROOT / "src").rglob("*.py"))
    names = sorted({it.replace(":", ".") for it in re.findall(r'look_up\("([^"]+)"\)', sources)})
    script = f"""
        import pkgutil, sys, torch

        def without(names):
            for name in [it for it in sys.modules if it.startswith("abreast")]:
                del sys.modules[name]
            places = [(pkgutil.resolve_name(it.rpartition(".")[0]), it.rpartition(".")[2]) for it in names]
            present = [(owner, name, vars(owner)[name]) for owner, name in places if name in vars(owner)]
            for owner, name, _ in present:
                delattr(owner, name)
            import abreast
            for place in present:
                setattr(*place)
            return abreast, len(present)

        print(without({[it for it in names if ".ops." not in it]})[1] > 20)
        abreast, _ = without(["torch._C._nn.silu"])
        print(len(abreast.parallelize(torch.nn.Linear(4, 4), 2)(torch.ones(8, 4))))
        try:
            abreast.parallelize(torch.nn.SiLU(), 2)(torch.ones(8, 4))
        except RuntimeError as error:
            print(str(error).partition(",")[0])
    """
    assert run_script(tmp_path, script) == "True\n8\nThis needs torch._C._nn.silu\n"


@pytest.mark.slow
def test_transforms_can_still_be_compiled_as_one_graph(tmp_path):
    script = """
        import abreast, torch

        def compiled(function):
            return torch.compile(function, backend="eager", fullgraph=True)(torch.zeros(2)).tolist()

        compiled(lambda x: x + 1)
        (model := abreast.parallelize(torch.nn.Linear(2, 2), 2))(torch.ones(4, 2))
        print(compiled(lambda x: torch.vmap(torch.func.grad(torch.sin))(x)))
        print(compiled(lambda x: torch.func.jvp(torch.sin, (x,), (x + 1,))[1]))
    """
    assert run_script(tmp_path, script) == "[1.0, 1.0]\n" * 2
