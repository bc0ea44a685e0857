"""Real scripts, in processes of their own."""

import subprocess
import sys
import textwrap

import pytest

from tests.support import is_running, run_script, wait_until

PRELUDE = """
import copy, dataclasses, os, time, warnings
import torch, abreast
warnings.simplefilter("error", abreast.NotSplitWarning)
"""

UNGUARDED = (
    PRELUDE
    + """
print("started")
SCALE = 2.0

@dataclasses.dataclass
class Output:
    scores: torch.Tensor

@abreast.rowwise
def scaled(x):
    return x * SCALE

class Net(torch.nn.Linear):
    def forward(self, x):
        return Output(scaled(super().forward(x)))

plain = Net(4, 2)
model = abreast.parallelize(copy.deepcopy(plain), 2)
for SCALE in (2.0, 3.0):
    x = torch.randn(6, 4)
    for net in (plain, model):
        output = net(x)
        assert type(output) is Output
        output.scores.square().sum().backward()
    torch.testing.assert_close(model.weight.grad, plain.weight.grad)
assert Net.forward.__globals__ is globals()
print(abreast.status(model).split_calls, "split")
"""
)


def test_a_script_needs_no_main_guard_and_may_define_classes_and_change_globals(tmp_path):
    assert run_script(tmp_path, UNGUARDED) == "started\n2 split\n"


@pytest.mark.slow
def test_python_dash_c():
    result = subprocess.run([sys.executable, "-c", UNGUARDED], capture_output=True, text=True, timeout=120)
    assert (result.stdout, result.stderr) == ("started\n2 split\n", "")


@pytest.mark.slow
def test_a_file_beside_the_script_and_one_found_after_the_workers_started(tmp_path):
    (tmp_path / "later").mkdir()
    for path in ("beside.py", "later/found.py"):
        (tmp_path / path).write_text("import torch\nclass Net(torch.nn.Linear): pass\n")
    source = """
import sys, beside
model = abreast.parallelize(torch.nn.Sequential(abreast.rowwise(beside.Net(4, 4))), 2)
sys.path.append("later")
import found
x = torch.randn(6, 4)
torch.testing.assert_close(model.append(abreast.rowwise(found.Net(4, 2)))(x), model[1](model[0](x)))
print(abreast.status(model).split_calls)
"""
    assert run_script(tmp_path, PRELUDE + source) == "1\n"


@pytest.mark.parametrize("ending", ["pass", "os._exit(0)"])
@pytest.mark.sampled(1)
def test_no_worker_outlives_the_script_even_while_it_is_starting(tmp_path, ending):
    source = f"print(*abreast.status(model := abreast.parallelize(torch.nn.Linear(4, 2), 3)).worker_pids); {ending}"
    pids = run_script(tmp_path, PRELUDE + source).split()
    assert len(pids) == 2
    wait_until(lambda: not any(is_running(int(pid)) for pid in pids))


@pytest.mark.slow
def test_workers_outlive_the_thread_that_started_them(tmp_path):
    source = """
import threading
model = torch.nn.Linear(4, 2)
thread = threading.Thread(target=abreast.parallelize, args=(model, 2))
thread.start(), thread.join()
pids = abreast.status(model).worker_pids
model(torch.randn(6, 4))
print(abreast.status(model).worker_pids == pids)
"""
    assert run_script(tmp_path, PRELUDE + source) == "True\n"


@pytest.mark.slow
def test_a_forked_child_runs_whole_and_leaves_its_parents_workers_and_gradients_alone(tmp_path):
    source = """
import sys
torch.set_num_threads(1)  # torch's own threads do not survive a fork.
model, x = abreast.parallelize(torch.nn.Linear(4, 2), 2), torch.randn(6, 4)
model(x).sum().backward()
pids, gradient = abreast.status(model).worker_pids, model.weight.grad.clone()
if not os.fork():
    warnings.simplefilter("default")
    model.zero_grad(set_to_none=False)
    torch.testing.assert_close(model(x), x @ model.weight.T + model.bias)
    print(abreast.status(model).last_reason.split(" of ")[0])
    sys.exit()
assert os.wait()[1] == 0
assert model.weight.grad.equal(gradient)
model(x)
print(abreast.status(model).worker_pids == pids, abreast.status(model).split_calls)
"""
    assert run_script(tmp_path, PRELUDE + source) == "it was called in a forked child\nTrue 2\n"


def test_a_worker_imports_a_library_only_for_rowwise_and_never_the_compiler_or_sympy(tmp_path):
    (tmp_path / "library.py").write_text("import torch\nclass Net(torch.nn.BatchNorm1d): pass\n")
    (tmp_path / "kernels.py").write_text("def double(x): return 2 * x\n")
    source = """
import sys, kernels, library
NAMES = "kernels", "library", "torch._dynamo", "sympy"

class Net(torch.nn.Sequential):
    def forward(self, x, function=None):
        return abreast.rowwise(function)(x) if function else super().forward(x)

def imported(x):
    return torch.tensor([[name in sys.modules for name in NAMES]] * len(x))

model, x = abreast.parallelize(Net(torch.nn.Linear(4, 4), library.Net(4)), 2), torch.randn(6, 4)
for function in (None, kernels.double):
    model(x).sum().backward()
    model(x, function)
    print([name for name, is_there in zip(NAMES, model(x, imported)[-1]) if is_there])
"""
    assert run_script(tmp_path, PRELUDE + source) == "[]\n['kernels']\n"


@pytest.mark.slow
def test_a_module_that_trains_while_it_is_being_imported(tmp_path):
    source = """
        import torch, abreast

        @abreast.rowwise
        def squash(x):
            return x.tanh()

        class Net(torch.nn.Linear):
            def forward(self, x):
                return squash(super().forward(x))

        model = abreast.parallelize(Net(4, 2), 2)
        model(torch.ones(6, 4)).sum().backward()
        print(abreast.status(model).last_shares)
    """
    (tmp_path / "training.py").write_text(textwrap.dedent(source))
    assert run_script(tmp_path, "import training") == "(3, 3)\n"
