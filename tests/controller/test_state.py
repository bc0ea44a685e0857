"""State may live anywhere, hold anything, and change at any time."""

import collections
import contextvars
import dataclasses
import functools
import itertools
import random
import sys
import threading
import types
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize

from tests.controller.support import (
    ROWS,
    WIDTH,
    batch,
    each,
    gradients,
    like_plain,
    load_module,
    net,
    step,
    steps,
    through_both,
)

NUMBERS = itertools.count()
LIBRARY = """
import numpy as np
import torch
from torch import nn

calls = 0
generator = np.random.default_rng(0)
scale = torch.ones(16)
penalties = []
sites = {}

def warm_up(model, x):
    global calls
    calls += 1
    return model.b(model.a(x)) * min(1, calls / 10)

def add_noise(model, x):
    return model.b(model.a(x) + torch.from_numpy(generator.normal(size=x.shape)))

def rescale(model, x):
    return model.b(model.a(x) * scale)

def route(model, x):
    h = model.a(x)
    penalties.append(h.softmax(1).mean(0).square().sum())
    return model.b(h)

def sample(model, x):
    if "z" in sites:
        raise RuntimeError("The site z was met twice.")
    sites["z"] = model.a(x)
    return model.b(sites["z"])

class Neuron(nn.Module):
    instances = []

    def __init__(self):
        super().__init__()
        self.charge = torch.zeros(())
        Neuron.instances.append(self)

    def forward(self, x):
        self.charge = 0.9 * self.charge + x
        return self.charge.tanh()

def spike(model, x):
    for neuron in Neuron.instances:
        neuron.charge = torch.zeros(())
    return sum(model.neuron(model.a(x)) for _ in range(3))

class Reverse(torch.autograd.Function):
    strength = 1.0

    @staticmethod
    def forward(ctx, h):
        return h.view_as(h)

    @staticmethod
    def backward(ctx, gradient):
        return -Reverse.strength * gradient

def confuse(model, x):
    return model.b(Reverse.apply(model.a(x)))
"""


@pytest.fixture
def import_afresh(tmp_path, monkeypatch):
    """Imports a third party's module, with its state as it is at the start of a program."""
    monkeypatch.syspath_prepend(tmp_path)

    def load():
        path = tmp_path / f"stateful_library_{next(NUMBERS)}.py"  # Dynamo remembers a module by its name.
        path.write_text(LIBRARY)
        monkeypatch.setitem(sys.modules, path.stem, library := load_module(path))
        return library

    return load


@like_plain
def test_a_counter_in_an_imported_module_counts_each_call_once(parallelize, import_afresh):
    library = import_afresh()
    yield steps(parallelize(net(library.warm_up))), library.calls


@like_plain
def test_a_generator_in_an_imported_module_advances_once(parallelize, import_afresh):
    library = import_afresh()
    yield steps(parallelize(net(library.add_noise))), library.generator.random()


@pytest.mark.parametrize("compiled", [False, True])
@like_plain
def test_a_tensor_in_an_imported_module_may_be_edited_or_replaced(parallelize, import_afresh, compiled):
    library = import_afresh()
    model = net(library.rescale)
    if compiled:
        torch.compiler.reset()
        model.compile(backend="eager")
    yield steps(parallelize(model), 2)
    library.scale.fill_(3)
    yield steps(model, 1)
    library.scale = torch.randn(WIDTH, requires_grad=True)
    yield steps(model, 1), library.scale.grad


@like_plain(also_on_three=True)
def test_losses_collected_in_an_imported_module_have_their_gradients(parallelize, import_afresh):
    library = import_afresh()
    model = parallelize(net(library.route))
    for _ in range(2):
        (model(batch()).square().mean() + 10 * library.penalties.pop()).backward()
        yield gradients(model), library.penalties


@like_plain
def test_a_tracer_meets_each_site_once(parallelize, import_afresh):
    library = import_afresh()
    model = parallelize(net(library.sample))
    for _ in range(2):
        yield step(model, batch()), library.sites.pop("z")


@like_plain
def test_layers_are_reset_through_a_registry_on_their_class(parallelize, import_afresh):
    library = import_afresh()
    model = parallelize(net(library.spike, neuron=library.Neuron()))
    yield steps(model), model.neuron.charge, len(library.Neuron.instances)


@like_plain
def test_a_custom_backward_reads_its_class_as_it_is_then(parallelize, import_afresh):
    library = import_afresh()
    model = parallelize(net(library.confuse))
    for strength in 1.0, 0.1, 0.5:
        y = model(batch())
        library.Reverse.strength = strength
        y.sin().sum().backward()
        yield gradients(model)


def attribute_of(holder):
    return functools.partial(setattr, holder, "kept"), lambda: holder.kept


def last_of(container):
    return container.append, lambda: container[-1]


def item_of(mapping, key):
    return functools.partial(mapping.__setitem__, key), lambda: mapping[key]


def context_variable():
    variable = contextvars.ContextVar("kept")
    return variable.set, variable.get


def suspended_generator():
    def hold():
        kept = None
        while True:
            kept = kept if (sent := (yield kept)) is None else sent

    next(generator := hold())
    return generator.send, generator.__next__


def member_of_a_set():
    members = set()
    return lambda tensor: (members.clear(), members.add(tensor)), lambda: next(iter(members))


class Slotted:
    __slots__ = ("kept",)


PLACES = {
    "module": lambda model: attribute_of(model.a),
    "class": lambda model: attribute_of(type("Registry", (), {})),
    "function": lambda model: attribute_of(lambda: None),
    "python_module": lambda model: attribute_of(types.ModuleType("settings")),
    "parameter": lambda model: attribute_of(model.a.weight),
    "tensor": lambda model: attribute_of(torch.zeros(())),
    "slot": lambda model: attribute_of(Slotted()),
    "thread_local": lambda model: attribute_of(threading.local()),
    "deque": lambda model: last_of(collections.deque(maxlen=2)),
    "weak_dictionary": lambda model: item_of(weakref.WeakKeyDictionary(), model.a),
    "set": lambda model: member_of_a_set(),
    "context_variable": lambda model: context_variable(),
    "suspended_generator": lambda model: suspended_generator(),
}


@each("place", PLACES)
@like_plain
def test_a_tensor_kept_anywhere_carries_its_history_into_the_next_call(parallelize, place):
    def forward(model, x):
        store((model.a(x) + fetch()).tanh())
        return model.b(fetch())

    model = parallelize(net(forward))
    store, fetch = place(model)
    store(torch.zeros(()))
    outputs = [model(batch()) for _ in range(3)]
    yield outputs, fetch()
    (outputs[1].sum() + fetch().square().sum()).backward()


@like_plain
def test_a_stored_tensor_keeps_its_identity_its_attributes_and_its_weak_references(parallelize):
    def forward(model, x):
        h = model.a(x)
        h.label, h.squares = "hidden", h.square()
        model.h, model.reference, model.address, model.names = h, weakref.ref(h), id(h), {h: "hidden"}
        return model.b(h), h

    model = parallelize(net(forward))
    _, h = model(batch())
    assert h is model.h is model.reference()
    assert id(h) == model.address
    yield h, vars(h), model.names[h]
    h.squares.sum().backward()


@like_plain
def test_a_tensor_in_a_cycle_or_a_closure_is_usable_after_the_call(parallelize):
    def forward(model, x):
        h, g = model.a(x), model.b(x)
        g.itself = g
        return lambda: h.sin(), (row for row in [g])

    closure, generator = parallelize(net(forward))(batch())
    yield (total := closure() * next(generator).itself)
    total.sum().backward()


@like_plain
def test_a_deque_of_numbers_forgets_its_oldest(parallelize):
    def forward(model, x):
        model.recent.append(x.mean().item())
        return model.a(x) - sum(model.recent)

    model = parallelize(net(forward, recent=collections.deque(maxlen=2)))
    yield steps(model, 4), model.recent


@like_plain
def test_a_cached_function_draws_once_and_keeps_what_it_made(parallelize):
    projection = functools.lru_cache(lambda width: torch.randn(width, width))
    positions = functools.lru_cache(lambda rows: torch.arange(rows)[:, None] / rows)
    model = parallelize(net(lambda model, x: model.a(x + positions(len(x))) @ projection(WIDTH)))
    yield [step(model, batch(rows)) for rows in (ROWS, 8, ROWS)]
    yield projection(WIDTH), positions(ROWS), projection.cache_info(), positions.cache_info()


@like_plain
def test_iterators_advance_once_in_each_call(parallelize):
    def forward(model, x):
        return model.a(x + next(model.noise)) * next(model.schedule)

    yield steps(parallelize(net(forward, schedule=itertools.count(1), noise=(batch() for _ in range(9)))))


@like_plain(also_on_three=True)
def test_every_generator_draws_what_it_does_in_the_plain_model(parallelize):
    def forward(model, x, ours, numpys, pythons):
        h = model.a(x) + torch.randn(x.shape, generator=ours) + torch.rand_like(x)
        return model.b(h) * (numpys.normal() + pythons.random() + np.random.random() + random.random())

    model = parallelize(net(forward))
    generators = torch.Generator().manual_seed(1), np.random.default_rng(1), random.Random(1)
    yield [step(model, batch(), *generators) for _ in range(3)]
    yield torch.rand(1, generator=generators[0]), generators[1].random(), generators[2].random()


@like_plain
def test_modules_and_parameters_keep_their_identities(parallelize):
    def forward(model, x):
        return model.b(model.a(x) * by_id[id(model.a)]) * by_parameter[model.b.weight]

    model = net(forward)
    by_id, by_parameter = {id(model.a): torch.arange(WIDTH) % 2}, {model.b.weight: 0.5}
    yield steps(parallelize(model), 2)


@like_plain
def test_classes_and_function_attributes_may_change_between_calls(parallelize, monkeypatch):
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    def hook(layer, args, output):
        return output * hook.strength

    model, hook.strength = parallelize(net()), 1.0
    model.b.register_forward_hook(hook)
    yield steps(model, 1)
    model.a.__class__ = Doubled
    yield steps(model, 1)
    hook.strength = 3.0
    yield steps(model, 1)
    with monkeypatch.context() as patch:
        patch.setattr(nn.functional, "linear", lambda x, weight, bias: x @ weight - bias)
        yield steps(model, 1)


@like_plain(fraction=0.5)
def test_a_parametrization_is_cached_over_two_calls(parallelize):
    model = net()
    parametrizations.spectral_norm(model.a)
    parallelize(model)
    with parametrize.cached():
        (model(batch()).sum() + model(batch()).sin().sum()).backward()
    yield gradients(model)
    yield steps(model, 1)


@like_plain
def test_forward_may_add_layers_parameters_and_buffers(parallelize):
    def forward(model, x):
        model.grown.append(nn.Linear(WIDTH, WIDTH))
        model.register_parameter(f"offset{len(model.grown)}", nn.Parameter(x.mean(0)))
        model.register_buffer(f"rows{len(model.grown)}", x.sum(1))
        return model.grown(x) + model.offset1

    yield steps(parallelize(net(forward, grown=nn.Sequential())))


@like_plain
def test_a_module_given_as_an_argument_keeps_its_statistics_and_gradients(parallelize):
    model, teacher = parallelize(net(lambda model, x, teacher: teacher(model.a(x)).sin())), nn.BatchNorm1d(WIDTH)
    yield [step(model, batch(), teacher) for _ in range(2)], teacher.state_dict(), gradients(teacher)


class Degree(tuple):
    """A tuple that has no length, as in libraries for equivariant networks."""

    def __len__(self):
        raise NotImplementedError


class Hostile:
    """Cannot be compared, hashed, printed, copied or iterated."""

    def refuse(self, *args):
        raise AssertionError("abreast has no business with this object.")

    __eq__ = __hash__ = __repr__ = __reduce_ex__ = __iter__ = __len__ = __bool__ = refuse


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    table: torch.Tensor


def cycle():
    items = [torch.ones(ROWS)]
    items.append(items)
    return items


OBJECTS = {
    "tuple_without_len": lambda: Degree((1, -1)),
    "hostile": Hostile,
    "lock": threading.RLock,
    "generator": lambda: (number for number in range(3)),
    "python_module": lambda: sys,
    "memoryview": lambda: memoryview(bytes(ROWS)),
    "frozen_dataclass": lambda: Frozen(torch.ones(ROWS)),
    "list_that_holds_itself": cycle,
    "list_with_an_item_for_each_row": lambda: [object() for _ in range(ROWS)],
    "meta_tensor": lambda: torch.empty(ROWS, device="meta"),
}


@each("make", OBJECTS)
@like_plain
def test_any_object_is_passed_stored_and_returned_as_itself(parallelize, make):
    def forward(model, x, given):
        assert given is original is model.held
        model.stored = given
        return through_both(model, x), given

    original = make()
    model = parallelize(net(forward, held=original))
    for _ in range(2):
        y, returned = model(batch(), given=original)
        assert returned is original is model.stored
        y.sin().sum().backward()
        yield y


@like_plain
def test_forward_edits_the_containers_that_it_is_given(parallelize):
    def forward(model, sample, cache):
        sample["logits"] = through_both(model, sample.pop("x"))
        sample["names"].reverse()
        cache.keys.append(sample["logits"].detach())
        return {**sample, "so far": torch.stack(cache.keys, 1)}

    model, cache = parallelize(net(forward)), types.SimpleNamespace(keys=[])
    for _ in range(2):
        sample = {"x": batch(), "labels": torch.arange(ROWS), "names": [str(row) for row in range(ROWS)]}
        output = model(sample, cache)
        assert all(output[key] is sample[key] for key in sample)
        yield output, sample, cache.keys
