"""Seeded random programs, as source: a `forward`, and a training loop that calls it several times.

They return, store, alias and edit arguments, parameters, buffers, state and outputs. To print the program of a seed:

    python -m tests.controller.programs SEED
"""

import random
import sys
import textwrap
import warnings

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.controller.support import gradients, record
from tests.support import Function, lopsided, loss_of

ROWS, WIDTH = 7, 4

# A value's kind is its shape: `rows` is (ROWS, WIDTH), `row` is (WIDTH,), and a `part` has any other.
COMPUTED = [
    ("rows", "model.a({rows})"),
    ("rows", "model.b({rows}).tanh()"),
    ("rows", "model.norm({rows} + x.sin())"),
    ("rows", "{rows} + {rows}"),
    ("rows", "{rows} * {row}.cos()"),
    ("rows", "{rows} - {rows}.mean(0)"),
    ("rows", "{rows}.flip(0)"),
    ("rows", "{rows}.clone()"),
    ("rows", "Sine.apply({rows})"),
    ("rows", "Reverse.apply({rows})"),
    ("rows", "checkpoint(model.a, {rows}, use_reentrant=False)"),
    ("rows", "checkpoint(model.b, {rows}, use_reentrant=True)"),
    ("row", "{rows}.mean(0)"),
    ("row", "{row} + {row}.tanh()"),
    ("row", "Sine.apply({row})"),
    ("part", "{any}.sum()"),
    ("part", "{any} * 0.5"),
]
ALIASED = [
    ("rows", "{rows}.view(ROWS, WIDTH)"),
    ("rows", "{rows}.detach()"),
    ("rows", "{rows}.data"),
    ("rows", "{rows}.T.T"),
    ("rows", "{row}.expand(ROWS, WIDTH)"),
    ("row", "{rows}[0]"),
    ("row", "{rows}[-1]"),
    ("row", "{row}.detach()"),
    ("row", "{row}.data"),
    ("row", "model.a.weight[1]"),
    ("part", "{rows}[:, 1:3]"),
    ("part", "{rows}[2:6]"),
    ("part", "{rows}.T"),
    ("part", "{rows}.flatten()"),
    ("part", "{rows}.chunk(2, 1)[1]"),
    ("part", "{rows}.chunk(2)[1]"),
    ("part", "model.b.weight.T"),
    ("part", "{any}.detach()"),
]
EDITS = [
    "{any}.mul_(0.5)",
    "{any}.add_({any}.mean())",
    "{any}.data.add_(0.25)",
    "{any}.detach().mul_(-1)",
    "{rows}.add_({rows}.cos())",
    "{rows}.copy_({rows} * 0.5)",
    "{rows}[:, 0] = 0.5",
    "{rows}[-2] = {row} * 2",
    "{rows}[1:5] *= 1.5",
    "{row}.sub_({rows}.mean(0))",
]
STORES = [
    "model.rows = {rows}",
    "model.rows = {rows}.detach()",
    "model.row = {row}.view(WIDTH)",
    "model.kept.append({any})",
]
HOOKS = ["hook({any})"]
STATE = ["model.rows", "model.row", "model.buffer", "model.kept"]


class Writer:
    """Writes the lines of one function, and keeps the names of its values by kind."""

    def __init__(self, chance, **names):
        self.chance, self.names, self.lines = chance, names, []

    def __getitem__(self, kind):
        """Pick a name, for `format_map`. The latest are the likeliest, so that chains form."""
        names = self.names[self.chance.choice(["rows", "rows", "row", "part"]) if kind == "any" else kind]
        return self.chance.choice(names + names[-2:] * 2)

    def write(self, template, without_grad=0.0):
        line = template.format_map(self)
        self.lines.append(f"with torch.no_grad():\n    {line}" if self.chance.random() < without_grad else line)

    def define(self, expressions):
        kind, expression = self.chance.choice(expressions)
        self.write(f"{(name := f'v{len(self.lines)}')} = {expression}", without_grad=0.1)
        self.names[kind].append(name)

    def source(self, heading):
        return heading + "\n" + textwrap.indent("\n".join(self.lines), "    ") + "\n"


def write_forward(chance):
    """Return the source of a `forward`, and the kinds of its outputs."""
    rows, row = ["model.rows", "y", "x"], ["model.row", "model.buffer", "model.scale", "model.a.bias"]
    writer = Writer(chance, rows=rows, row=row, part=["model.b.weight"])
    layer_at = chance.randrange(3)
    for number in range(chance.randint(3, 10)):
        if number == layer_at:
            writer.define([("rows", "model.a(x + 1)")])
        group = chance.choices([COMPUTED, ALIASED, EDITS, STORES, HOOKS], [6, 5, 4, 3, 1])[0]
        if group in (COMPUTED, ALIASED):
            writer.define(group)
        else:
            writer.write(chance.choice(group), without_grad=0.4 * (group is EDITS))
    kind_of = {name: kind for kind, names in writer.names.items() for name in names}
    made = [name for name in kind_of if name.startswith("v")]
    outputs = [rows[-1], *chance.sample(made, min(len(made), chance.randint(1, 3))), chance.choice([*kind_of])]
    writer.write("return " + ", ".join(outputs))
    return writer.source("def forward(model, x, y):"), [kind_of[name] for name in outputs]


def write_loop(chance, kinds):
    writer = Writer(chance, rows=["model.rows"], row=["model.row", "model.buffer"], part=["model.b.weight"])
    for _ in range(2):
        writer.names["rows"][1:], writer.names["row"][2:], writer.names["part"][1:] = [], [], []
        held = []
        for _ in range(chance.choice([1, 1, 2])):
            number = len(writer.lines)
            x, outputs = f"x{number}", [f"out{number}{letter}" for letter in "abcde"[: len(kinds)]]
            writer.write(f"{x} = " + chance.choice(["batch()", "batch()", "leaf(model)", "leaf(model) * 2"]))
            y = chance.choice(["batch()", "leaf(model) * 2", x, f"{x}.detach()", "{rows}"])
            writer.write(f"{', '.join(outputs)} = model({x}, {y})", without_grad=0.2)
            for kind, name in zip(["rows", *kinds], [x, *outputs], strict=True):
                writer.names[kind].append(name)
            held += [x, *outputs]
            writer.write(look := f"yield {', '.join(held)}")
        if chance.random() < 0.4:
            writer.write(chance.choice(EDITS), without_grad=0.2)
        losses = [*chance.sample(held, chance.randint(1, len(held))), *chance.sample(STATE, chance.randint(0, 3))]
        writer.write(f"backward({', '.join(losses)})")
        writer.write(look)
        writer.write(f"yield from nudge_each({', '.join(held)})")
        writer.write("forget_history(model)")
    return writer.source("def loop(model):")


def write_program(chance):
    forward, kinds = write_forward(chance)
    return f"{forward}\n\n{write_loop(chance, kinds)}"


class Sine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h):
        ctx.save_for_backward(h)
        return h.sin()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0].cos()


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h):
        return h.view_as(h)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient.flip(0)


def batch():
    return lopsided(ROWS, WIDTH)


def leaf(model):
    model.leaves.append(batch().requires_grad_())
    return model.leaves[-1]


def hook(tensor):
    """Bend the tensor's gradient, in such a way that parts of it would not add up."""
    # Reading `grad_fn` renews that of a view whose base was edited. Otherwise torch 2.13's `register_hook` crashes.
    if tensor.grad_fn is not None or tensor.requires_grad:
        tensor.register_hook(lambda gradient: None if gradient is None else gradient.tanh())


def backward(*tensors):
    if torch.is_tensor(loss := loss_of(tensors)):
        loss.backward()


def nudge_each(*tensors):
    """Edit each tensor by an amount of its own, so that the values show which share memory."""
    for number, tensor in enumerate(tensors, 1):
        tensor.data[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())] += 0.1 / number
    yield tensors


def forget_history(model):
    model.rows, model.row, model.buffer = model.rows.detach(), model.row.detach(), model.buffer.detach()
    model.kept = [tensor.detach() for tensor in model.kept[-2:]]


def furnish(model):
    """Give the model new layers and state, so that one set of workers serves many programs."""
    model.a, model.b, model.norm = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH)
    model.scale, model.buffer = nn.Parameter(torch.randn(WIDTH)), nn.Buffer(torch.randn(WIDTH))
    model.rows, model.row, model.kept, model.leaves = batch(), torch.randn(WIDTH), [], []
    return model


def empty_model():
    return Function(None)


def start(source, model, **replacements):
    """Return the program's loop, ready to run."""
    names = globals() | replacements
    exec(compile(source, "<program>", "exec"), names)
    torch.manual_seed(0)
    furnish(model).function = names["forward"]
    return names["loop"](model)


def run(source, model):
    """Return records of all that the program sees, and the exception that ended it, if any."""

    def look(tensors):
        stored = [model.rows, model.row, model.buffer, *model.kept]
        everything = [*tensors, *stored, *model.parameters()]
        seen = {"yielded": tensors, "stored": stored, "state": model.state_dict(), "gradients": gradients(model)}
        seen["leaves' gradients"] = [leaf.grad for leaf in model.leaves]
        seen["identities"] = [[*map(id, everything)].index(id(tensor)) for tensor in everything]
        return record(seen)

    records, error = [], None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # These models are tiny, so that most of a call's work may well be repeated.
        try:
            records.extend(map(look, start(source, model)))
        except Exception as raised:
            error = raised
        return {"steps": records, "end": look([]), "raised": error and type(error)}, error


class Ambiguous(Exception):
    """The program edits what its backward pass needs, so the contract allows several outcomes."""


def watch(*tensors):
    """Return a function that raises if any of the tensors has been edited since now."""
    before = [(tensor._version, tensor.detach().clone()) for tensor in tensors]

    def check(*_):
        for tensor, (version, values) in zip(tensors, before, strict=True):
            if tensor._version != version or not torch.equal(tensor, values):
                raise Ambiguous

    return check


def outcome_of(source):
    """Say whether the plain model "finishes", "raises" outside its backward passes, or is "ambiguous"."""
    checks = []

    def watched_checkpoint(layer, h, use_reentrant):
        checks.append(watch(h, *layer.parameters()))
        return checkpoint(layer, h, use_reentrant=use_reentrant)

    def watched_backward(*tensors):
        try:
            for check in checks:
                check()
            backward(*tensors)
        except RuntimeError as error:
            raise Ambiguous from error
        checks.clear()

    def pack(tensor):
        return tensor.detach(), watch(tensor.detach())

    def unpack(packed):
        packed[1]()
        return packed[0]

    model = empty_model()
    model.register_forward_hook(lambda *_: checks.append(watch(*model.parameters())))
    with warnings.catch_warnings(), torch.autograd.graph.saved_tensors_hooks(pack, unpack):
        warnings.simplefilter("ignore")
        try:
            list(start(source, model, checkpoint=watched_checkpoint, backward=watched_backward))
        except Ambiguous:
            return "ambiguous"
        except RuntimeError:
            return "raises"
    return "finishes"


def program(seed):
    """The source of a program that has only one right outcome. Few of them raise, since that ends a program early."""
    chance = random.Random(seed)
    while True:
        outcome = outcome_of(source := write_program(chance))
        if outcome == "finishes" or (outcome == "raises" and chance.random() < 0.2):
            return source


if __name__ == "__main__":
    torch.set_default_dtype(torch.float64)
    print(program(int(sys.argv[1])))
