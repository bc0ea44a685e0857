"""Each entry point of torch's that is diverted. That lasts for a process's life, so these tests run scripts."""

import json

import torch
from torch.utils.checkpoint import checkpoint

from abreast._torch import entry_points
from abreast._torch.autograd import saved_tensor_hooks
from tests.support import run_script

_SOURCE = """
    import json, queue, threading, torch
    from concurrent.futures import ThreadPoolExecutor
    from torch.utils.checkpoint import checkpoint
    from abreast._torch import entry_points

    def noting(original, *args, **kwargs):
        seen.append(args)
        return original(*args, **kwargs)

    def is_diverted(action):
        seen.clear()
        action()
        return bool(seen)

    def sine(x):
        return x.sin()

    def in_dual_level():
        with torch.autograd.forward_ad.dual_level():
            pass

    def submit():
        pool.submit(int).result()

    class Tagged(torch.Tensor):
        pass

    seen, x, pool = [], torch.ones(2, requires_grad=True), ThreadPoolExecutor(1)
    function, module = torch.jit.script(sine), torch.jit.script(torch.nn.Tanh())
    submit()  # Its thread starts now.
    for kind in entry_points.ENTRY_POINTS:
        entry_points.divert(kind, noting)
    entry_points.divert_checkpoints(noting)
    actions = {
        "a scripted function": lambda: function(x),
        "a scripted module": lambda: module(x),
        "vmap": lambda: torch.vmap(sine)(x),
        "grad": lambda: torch.func.grad(torch.sum)(x),
        "jvp": lambda: torch.func.jvp(sine, (x,), (x,)),
        "dual_level": in_dual_level,
        "as_subclass": lambda: x.as_subclass(Tagged),
        "Parameter": lambda: torch.nn.Parameter(x),
        "Variable": lambda: torch.autograd.Variable(x.detach()),
        "tracing": lambda: torch.jit.trace(sine, x),
        "flattening": torch.nn.GRU(1, 1).flatten_parameters,
        "a queue": lambda: queue.Queue().put(x),
        "a thread": lambda: threading.Thread().start(),
        "an executor": submit,
        "checkpoint": lambda: checkpoint(sine, x, use_reentrant=False),
    }
    results = {name: is_diverted(action) for name, action in actions.items()}
    (given,) = seen
    results["a checkpoint's arguments"] = given[0] is sine and given[1][0] is x and given[2] == {}

    class Wrapper(torch.Tensor):
        __torch_dispatch__ = classmethod(lambda *_: None)

    wrapper = torch.Tensor._make_wrapper_subclass(Wrapper, (2,))
    wrapper.__class__ = torch.Tensor
    entry_points.divert_dispatch(id(wrapper).__eq__, lambda func, *_: torch.tensor(7))
    results["dispatch"] = (wrapper.sum().item(), x.sum().item()) == (7, 2)
    print(json.dumps(results))
"""


def test_each_entry_point_leads_through_its_diversion(tmp_path):
    results = json.loads(run_script(tmp_path, _SOURCE))
    assert (len(results), [name for name, is_diverted in results.items() if not is_diverted]) == (17, [])


def test_a_checkpoints_second_run_is_stopped_by_an_exception():
    def block(x):
        try:
            return x.sin() + 1
        except entry_points.StopRecomputation:
            stops.append(None)
            raise

    stops = []
    checkpoint(block, torch.ones((), requires_grad=True), use_reentrant=False).backward()
    assert len(stops) == 1


def test_divert_custom_functions(tmp_path):
    source = """
        import torch
        from abreast._torch.entry_points import divert_custom_functions

        class Double(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: 2 * x)

        double = Double.apply
        divert_custom_functions(lambda apply, function, x: print(function.__name__) or apply(x + 1), lambda _: None)
        print(double(torch.tensor(1)).item(), Double.apply(torch.tensor(2)).item())
    """
    assert run_script(tmp_path, source) == "Double\nDouble\n4 6\n"


def test_an_apply_that_was_looked_up_early_keeps_its_gradients(tmp_path):
    """Where `apply` is C++, one that is no global cannot be diverted, and the call runs whole."""
    (tmp_path / "early.py").write_text(
        "import torch\n"
        "class Reverse(torch.autograd.Function):\n"
        "    forward, backward = staticmethod(lambda ctx, x: x + 0), staticmethod(lambda ctx, grad: -grad)\n"
        "reverse, hidden = Reverse.apply, [Reverse.apply]\n"
        "class Net(torch.nn.Linear):\n"
        "    def forward(self, x, hides):\n"
        "        return (hidden[0] if hides else reverse)(super().forward(x))\n"
    )
    source = """
        import warnings, torch, abreast, early

        model = abreast.parallelize(early.Net(1, 1), 2)
        for hides in (False, True):
            model.zero_grad()
            with warnings.catch_warnings(record=True) as caught:
                model(torch.arange(4.0)[:, None], hides).sum().backward()
            is_named = any("early.py:7, Reverse.apply" in str(it.message) for it in caught)
            print(model.weight.grad.item(), abreast.status(model).whole_calls, is_named)
    """
    is_python = torch.__version__ < "2.14"
    assert run_script(tmp_path, source).splitlines() == ["-6.0 0 False", "-6.0 0 False" if is_python else "-6.0 1 True"]


def test_the_hooks_of_a_checkpoints_first_run_can_be_told_from_those_of_its_second():
    def note(x):
        are_first.append(saved_tensor_hooks()[0].__qualname__.startswith(entry_points.FIRST_RUNS_HOOKS))
        return x.sin()

    are_first = []
    torch.utils.checkpoint.checkpoint(note, torch.ones((), requires_grad=True), use_reentrant=False).backward()
    assert are_first == [True, False]
