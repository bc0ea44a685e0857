"""`check` runs one call whole and split, and reports how the results compare and where rows meet."""

import warnings
from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._api import device_of
from .._batch.arguments import ITEMS, Axis
from .._batch.tree import flatten, leaf_paths, map_tensors
from .._engine import Engine
from .._errors import CannotSplit, NotSplitWarning, nothing_to_split
from .._options import Options
from .._sharding.work import WorkReport
from .._torch.rng import Rewind, restart_cudnn_dropout
from .._workers.local_launcher import LocalLauncher
from .comparing import is_rounding, relative_errors
from .copying import private_copy
from .tables import Report

_LARGEST_GRADIENTS = 3
_MOST_LINES = 8
_BROKEN_PROMISE = (
    "If the model uses abreast.rowwise, make sure that the function treats each row by itself, and draws no random "
    "numbers."
)
_OTHER_DRAWS = (
    "Another thread was running, so the random generators could not be set back between the two runs. Check again "
    "while that thread waits, or after model.eval()."
)


class Finding(NamedTuple):
    """A finding is about one argument, output or gradient."""

    name: str
    how: str
    """How an argument is split, or what kind of value a result is."""
    error: float | None = None
    """How far the split was from the whole, relative to the value's size."""


class Line(NamedTuple):
    """A line of the model's code, with what one torch function has cost there."""

    place: str
    function: str
    amount: int


@dataclass(frozen=True, repr=False)
class Check(Report):
    """What `check` has found. It prints as a table, in a terminal and in a notebook."""

    model: str
    reason: str | None
    """Why such a call runs whole or differs from the plain model, and the way out. `None` if all is well."""
    arguments: tuple[Finding, ...] = ()
    results: tuple[Finding, ...] = ()
    """The outputs, and the buffers that `forward` writes."""
    gradients: tuple[Finding, ...] = ()
    """The largest errors first."""
    split_fraction: float = 0.0
    exchanges: tuple[Line, ...] = ()
    """Where rows meet in the forward pass, with the bytes that the replicas exchange, the most first."""
    repeated: tuple[Line, ...] = ()
    """Where work is not divided, with its operations, the most first."""

    @property
    def ok(self) -> bool:
        """Whether the call was split, and gave the plain model's results."""
        return self.reason is None

    def __bool__(self) -> bool:
        return self.ok

    def _headline(self) -> str:
        if self.ok:
            divided = f"{self.split_fraction:.0%} of its work divided"
            return f"{self.model} can be split: it gave the plain results, with {divided}."
        return f"{self.model} {'is split wrongly' if self.results else 'would run whole'}: {self.reason}"

    def _table(self) -> list[tuple[str, str, str]]:
        findings = [*self.arguments, *self.results, *self.gradients[:_LARGEST_GRADIENTS]]
        rows = [(name, how, "" if error is None else f"{error:.0e}" if error else "0") for name, how, error in findings]
        rows += [(it.place, f"{it.function} exchanges {it.amount:,} bytes", "") for it in self.exchanges[:_MOST_LINES]]
        rows += [
            (it.place, f"{it.function} leaves {it.amount:,} operations undivided", "")
            for it in self.repeated[:_MOST_LINES]
        ]
        return [("what", "how", "relative error"), *rows] if rows else []


def check(model: nn.Module, /, *args: Any, **kwargs: Any) -> Check:
    """Run `model(*args, **kwargs)` whole and split, compare outputs and gradients, and report where rows meet.

    It works on copies, with a worker of its own, and leaves the model, the arguments and the random generators as they
    are. For a parallelized model, it uses its `in_dims` and `out_dims`, and always tracks the call. If the plain model
    raises, so does this.
    """
    model_device = device_of(model, "check")
    name, parallelized = type(model).__name__, Engine.of(model)
    options = parallelized.options._replace(verify=True) if parallelized else Options()
    received: list[Any] = []
    try:
        plain, split = private_copy(model), private_copy(model)
    except CannotSplit as obstacle:
        return Check(name, str(obstacle))
    plain.register_forward_pre_hook(lambda _, *given: received.append(given), with_kwargs=True)
    with (rewind := Rewind(model_device)):
        expected = _step(plain, args, kwargs, model_device)

    with Engine(split, LocalLauncher.of([model_device, model_device]), options) as engine, warnings.catch_warnings():
        warnings.simplefilter("ignore", NotSplitWarning)
        engine.own_dropout = False  # With the plain model's masks, the results can be compared.
        with Rewind(model_device):
            found = _step(split, args, kwargs, model_device)
        if (reason := engine.status().last_reason) is not None:
            is_one_row = reason == str(nothing_to_split())
            return Check(name, "the batch has only one row. Pass two or more." if is_one_row else reason)
        engine.own_dropout = True
        with Rewind(model_device):
            _step(split, args, kwargs, model_device)
    # The model's own hooks may have changed the arguments, so those are named as `forward` got them.
    batch = engine.batch_of(*received[0])
    arguments = tuple(Finding(path, _split(axis)) for path, axis in zip(batch.names(), batch.axes, strict=True))
    return _compared(name, arguments, found, expected, engine.last_report, rewind.has_succeeded)


class _StepResults(NamedTuple):
    """What a forward and a backward pass have given, by name."""

    results: dict[str, Any]
    gradients: dict[str, Tensor | None]


def _step(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], model_device: torch.device) -> _StepResults:
    leaves = map_tensors(lambda x: x.detach().requires_grad_(x.requires_grad), (args, kwargs))
    own_args, own_kwargs = map_tensors(Tensor.clone, leaves)
    before = {path: buffer.clone() for path, buffer in model.named_buffers() if not nn.parameter.is_lazy(buffer)}
    restart_cudnn_dropout(model_device)
    outputs, tree_spec = flatten(model(*own_args, **own_kwargs))
    roots = [leaf for leaf in outputs if isinstance(leaf, Tensor) and leaf.requires_grad]
    generator = torch.Generator().manual_seed(0)
    gradients_of_roots = [torch.randn(it.shape, generator=generator, device="cpu").to(it) for it in roots]
    torch.autograd.backward(roots, gradients_of_roots)

    results = dict(zip(leaf_paths(tree_spec, "output"), outputs, strict=True))
    results |= {
        f"self.{path}": it for path, it in model.named_buffers() if path not in before or not it.equal(before[path])
    }
    inputs, tree_spec = flatten(leaves)
    named = [*zip(leaf_paths(tree_spec, "arguments"), inputs, strict=True)]
    named += [(f"self.{path}", parameter) for path, parameter in model.named_parameters()]
    gradients = {
        f"the gradient of {path}": it.grad for path, it in named if isinstance(it, Tensor) and it.grad is not None
    }
    return _StepResults(*map_tensors(lambda tensor: tensor.detach().clone(), (results, gradients)))


def _compared(
    name: str,
    arguments: tuple[Finding, ...],
    found: _StepResults,
    expected: _StepResults,
    work: WorkReport | None,
    have_drawn_alike: bool,
) -> Check:
    errors = relative_errors(found.results, expected.results), relative_errors(found.gradients, expected.gradients)
    results = tuple(Finding(key, _kind(found.results.get(key)), error) for key, error in errors[0].items())
    gradients = sorted(
        (Finding(key, "sum", error) for key, error in errors[1].items()), key=lambda it: -(it.error or 0)
    )
    values = [*expected.results.values(), *expected.gradients.values()]
    wrong = next((it.name for it in (*results, *gradients) if not is_rounding(it.error or 0, values)), None)
    advice = _BROKEN_PROMISE if have_drawn_alike else _OTHER_DRAWS
    reason = wrong and f"{wrong} differs from the plain model's by more than rounding. {advice}"
    assert work is not None
    lines = [
        tuple(Line(*key, amount) for key, amount in Counter(it).most_common()) for it in (work.exchanged, work.repeated)
    ]
    return Check(name, reason, arguments, results, tuple(gradients), work.split_fraction, *lines)


def _kind(value: Any) -> str:
    return f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__


def _split(axis: Axis | None) -> str:
    return "whole to every replica" if axis is None else "split by item" if axis == ITEMS else f"split on axis {axis}"
