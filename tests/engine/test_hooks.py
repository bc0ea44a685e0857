"""A user's forward hook on an inner layer sees the whole batch, and what it stores arrives once."""

import collections

import pytest
import torch.nn.functional as F
from torch import nn

from tests.support import Function, Twins, lopsided, loss_of, mlp, run_script

SEEN = []
LATEST = None


def in_a_list():
    seen = []
    return (lambda module, args, output: seen.append(output)), lambda: [seen.pop() for _ in list(seen)]


def in_a_dict():
    seen = {}
    return (lambda module, args, output: seen.update(input=args[0].detach(), output=output)), seen.copy


def by_module():
    seen = {}
    return (lambda module, args, output: seen.__setitem__(module, output)), lambda: list(seen.values())


def in_growing_lists():
    seen = collections.defaultdict(list)
    return (lambda module, args, output: seen["mean"].append(output.detach().mean(0).numpy())), lambda: dict(seen)


def in_a_nonlocal():
    calls, latest = 0, None

    def hook(module, args, output):
        nonlocal calls, latest
        calls, latest = calls + 1, output

    return hook, lambda: (calls, latest)


class Recorder:
    def __init__(self):
        self.rows, self.latest = 0, None

    def __call__(self, module, args, output):
        self.rows, self.latest = self.rows + len(output), output


def in_an_attribute():
    return (recorder := Recorder()), lambda: (recorder.rows, recorder.latest)


def store_globally(module, args, output):
    global LATEST
    SEEN.append(len(output))
    LATEST = output


def in_globals():
    return store_globally, lambda: ([SEEN.pop() for _ in list(SEEN)], LATEST)


@pytest.mark.parametrize(
    "store", [in_a_list, in_a_dict, by_module, in_growing_lists, in_a_nonlocal, in_an_attribute, in_globals]
)
def test_what_it_stores_arrives_once_and_carries_gradients(store, replicas):
    def train(model, x):
        model.zero_grad()
        loss_of(results := (model(x), readers[model]())).backward()
        return results

    twins, readers = Twins(mlp(), replicas), {}
    for model in twins:
        hook, readers[model] = store()
        model[1].register_forward_hook(hook)
    for rows in (7, 7, 4, 8):
        twins.compare(lambda model, x=lopsided(rows, 4): train(model, x))  # noqa: B008


def test_it_may_replace_the_input_and_the_output_until_it_is_removed():
    twins = Twins(mlp())
    twins.step(lopsided(7, 4))
    handles = [model[1].register_forward_hook(lambda module, args, y: y - y.mean(0)) for model in twins]
    handles += [model[2].register_forward_pre_hook(lambda module, args: args[0].flip(0)) for model in twins]
    twins.step(lopsided(7, 4))
    for handle in handles:
        handle.remove()
    twins.step(lopsided(7, 4))


def test_distillation_through_a_layer_outside_the_model():
    def train(student):
        features, adapter = {}, nn.Linear(8, 8)
        adapter.load_state_dict(start)
        with student[1].register_forward_hook(lambda module, args, output: features.update(student=output)):
            loss = student(x).square().mean() + F.mse_loss(adapter(features["student"]), target)
        loss.backward()
        return adapter.weight.grad

    x, target, start = lopsided(7, 4), lopsided(7, 8), nn.Linear(8, 8).state_dict()
    Twins(mlp()).compare(train)


@pytest.mark.parametrize("where", ["inside", "afterwards"])
def test_grad_cam(where):
    def explain(model):
        maps, gradients = [], []

        def hook(module, args, output):
            maps.append(output)
            if where == "inside":
                output.register_hook(gradients.append)

        with model[1].register_forward_hook(hook):
            scores = model(x)
        if where == "afterwards":
            maps[0].register_hook(gradients.append)
        scores[:, 1].sum().backward()
        (gradient,) = gradients
        return (gradient.mean((2, 3), keepdim=True) * maps[0]).sum(1).relu()

    layers = [nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Conv2d(4, 2, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    x = lopsided(5, 3, 8, 8)
    Twins(nn.Sequential(*layers)).compare(explain)


def test_forward_may_read_what_a_hook_has_stored():
    class Perceptual(nn.Module):
        def __init__(self):
            super().__init__()
            self.net, self.features = mlp(), {}
            self.net[1].register_forward_hook(self.keep)

        def keep(self, module, args, output):
            self.features["hidden"] = output

        def forward(self, x):
            return self.net(x), self.features["hidden"].square().mean()

    twins = Twins(Perceptual())
    for rows in (7, 6):
        twins.step(lopsided(rows, 4))


def test_a_hook_and_forward_may_close_over_one_variable():
    def build():
        latest = None

        def hook(module, args, output):
            nonlocal latest
            latest = output.detach()

        model = Function(lambda self, x: (self.net(x), latest), net=mlp())
        model.net[1].register_forward_hook(hook)
        return model

    Twins.built_by(build).step(lopsided(7, 4))


@pytest.mark.only_on("shared")
@pytest.mark.slow
def test_a_scripts_globals(tmp_path):
    source = """
        import torch, warnings, abreast
        warnings.simplefilter("error", abreast.NotSplitWarning)
        model, calls = abreast.parallelize(torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.Tanh()), 2), 0

        def hook(module, args, output):
            global calls, latest
            calls, latest = calls + 1, output

        model[0].register_forward_hook(hook)
        for rows in (6, 7, 8):
            print(model(torch.randn(rows, 4)).equal(latest.tanh()), calls, latest.requires_grad)
    """
    assert run_script(tmp_path, source) == "True 1 True\nTrue 2 True\nTrue 3 True\n"
