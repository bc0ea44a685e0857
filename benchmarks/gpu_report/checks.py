"""These checks compare split calls on GPUs with the plain model. They need nothing but abreast's own dependencies.

As a program, it takes the GPUs' indices and the number of checks to skip, and prints a line of JSON for each event.
"""

import copy
import json
import os
import signal
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import abreast
from abreast._torch.devices import GPU

from ..reference_models import bert_base, convolution, images, resnet50, sequences

Loss = Callable[[nn.Module], Tensor]


class Holder(nn.Module):
    """A model whose inside is replaced for each check, so that the workers are started only once."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.inner: nn.Module = nn.Linear(1, 1, device=device)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.inner(*args, **kwargs)


class Attention(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        heads = super().forward(x).unflatten(2, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        return F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).reshape(x.shape)


class Checker:
    def __init__(self, gpus: list[int]) -> None:
        self.device = torch.device(GPU, gpus[0])
        self.model = abreast.parallelize(Holder(self.device), gpus, timeout=60)

    def compare(self, inner: nn.Module, loss: Loss, tolerance: float, setting: Any = nullcontext) -> str:
        """Take two steps with both models, and compare the losses, the gradients and the buffers."""
        self.model.inner = inner.to(self.device)
        plain, before, results = copy.deepcopy(self.model), abreast.status(self.model), []
        for model in (self.model, plain):
            for _ in range(2):
                model.zero_grad()
                torch.manual_seed(0)
                with setting():
                    value = loss(model)
                value.backward()
            groups = [value], [it.grad for it in model.parameters() if it.grad is not None], [*model.buffers()]
            results.append([torch.cat([it.detach().double().flatten() for it in group]) for group in groups if group])
        error = max(
            ((ours - its).norm() / its.norm().clamp(min=1e-30)).item() for ours, its in zip(*results, strict=True)
        )
        status = abreast.status(self.model)
        summary = f"relative error {error:.0e}, {status.last_split_fraction:.0%} of the work divided"
        if not error <= tolerance or status.whole_calls > before.whole_calls or status.last_split_fraction < 0.9:
            raise AssertionError(f"{summary}; allowed are {tolerance:.0e} and 90%. {status.last_reason or ''}")
        return summary

    def of_output(self, inner: nn.Module, x: Tensor, tolerance: float, setting: Any = nullcontext) -> str:
        x = x.to(self.device)
        return self.compare(inner, lambda model: model(x).float().sin().mean(), tolerance, setting)

    def batch_norm(self, dtype: torch.dtype, layout: torch.memory_format) -> str:
        inner = nn.Sequential(*convolution(3, 8, 3, 1), nn.GELU(), *convolution(8, 8, 3, 1)).to(dtype)
        inner[-1].bias.data += 1
        x = (images(9, 16)[0] * torch.arange(1, 10).view(9, 1, 1, 1)).to(dtype, memory_format=layout)
        return self.of_output(inner.to(memory_format=layout), x, 1e-5 if dtype is torch.float64 else 0.03)

    def resnet(self) -> str:
        x, labels = (it.to(self.device) for it in images(8, 64, 10))
        return self.compare(resnet50(4, 10).double(), lambda model: F.cross_entropy(model(x.double()), labels), 1e-7)

    def bert(self, autocast: torch.dtype | None = None, backend: str | None = None) -> str:
        inner, batch = bert_base(64, 2, 2, 99, dropout=0.0), [it.to(self.device) for it in sequences(7, 12, 99)]
        setting = partial(torch.autocast, GPU, autocast, autocast is not None)

        def loss(model: nn.Module) -> Tensor:
            return (torch.compile(model, backend=backend) if backend and model is self.model else model)(*batch)

        return self.compare(inner, loss, 0.05 if autocast else 1e-3, setting)

    def flash_attention(self, head: int) -> str:
        setting = partial(sdpa_kernel, SDPBackend.FLASH_ATTENTION) if GPU == "cuda" else nullcontext
        return self.of_output(Attention(2 * head, 6 * head).half(), torch.randn(6, 16, 2 * head).half(), 0.02, setting)

    def grad_scaler(self) -> str:
        self.model.inner = nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.Linear(64, 4)).to(self.device)
        x, runs = torch.randn(16, 8, device=self.device), []
        for model in (copy.deepcopy(self.model), self.model):
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            scaler = torch.GradScaler(GPU, init_scale=2.0**30, backoff_factor=2.0**-28)
            for _ in range(3):
                optimizer.zero_grad()
                with torch.autocast(GPU, torch.float16):
                    loss = model(x).float().square().mean()
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
            runs.append((scaler.get_scale(), [*model.parameters()]))
        torch.testing.assert_close(*runs, rtol=0.01, atol=1e-3)
        return f"the same weights, and the same scale of {runs[0][0]:g} after an overflow"

    def large_output(self) -> str:
        tokens = torch.randint(8, (8, 64), device=self.device)
        inner = nn.Sequential(nn.Embedding(8, 4), nn.Linear(4, 1 << 15))
        return self.compare(inner, lambda model: F.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten()), 1e-3)

    def killed_worker(self) -> str:
        self.model.inner = nn.Linear(8, 8, device=self.device)
        loss = self.model(torch.randn(6, 8, device=self.device)).sum()
        os.kill(abreast.status(self.model).worker_pids[-1], signal.SIGKILL)
        start = time.monotonic()
        try:
            loss.backward()
        except abreast.WorkerError:
            return f"WorkerError after {time.monotonic() - start:.2f} s, and then {self.bert()}"
        raise AssertionError("The backward pass did not raise WorkerError.")

    def architecture(self, name: str) -> str:
        from tests.nested import map_tensors
        from tests.sharding.architectures import build

        inner, batch = build(name)
        arguments = map_tensors(lambda it: it.to(self.device), batch(7))
        return self.compare(inner, lambda model: model(**arguments).loss, 1e-3)


def checks() -> Iterator[tuple[str, Callable[[Checker], str]]]:
    """Yield each check with its title. The slow ones come last."""
    yield "BERT in float32", Checker.bert
    yield "ResNet-50 in float64", Checker.resnet
    for dtype, layout in ((torch.float64, torch.contiguous_format), (torch.float16, torch.channels_last)):
        yield f"BatchNorm's kernels, {dtype}, {layout}", partial(Checker.batch_norm, dtype=dtype, layout=layout)
    for dtype in (torch.float16, torch.bfloat16):
        yield f"autocast to {dtype}", partial(Checker.bert, autocast=dtype)
    yield "GradScaler", Checker.grad_scaler
    for head in (32, 20):
        yield f"flash attention, heads of {head}", partial(Checker.flash_attention, head=head)
    yield "logits of 64 MiB", Checker.large_output
    yield "a killed worker", Checker.killed_worker
    if find_spec("transformers"):
        from tests.sharding.architectures import ARCHITECTURES

        yield from ((f"transformers: {it}", partial(Checker.architecture, name=it)) for it in ARCHITECTURES)
    yield "torch.compile", partial(Checker.bert, backend="inductor" if GPU == "cuda" else "aot_eager")


def main() -> None:
    *gpus, skipped = map(int, sys.argv[1:])
    warnings.simplefilter("ignore", abreast.NotSplitWarning)  # Each check looks at the status.
    torch.backends.cudnn.allow_tf32 = False
    events = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # For what libraries print.
    checker, planned = Checker(gpus), list(checks())
    print(json.dumps([title for title, _ in planned]), file=events)
    for _, check in planned[skipped:]:
        torch.manual_seed(0)
        try:
            outcome = check(checker), False
        except Exception as error:
            traceback.print_exc()
            outcome = f"{type(error).__name__}: {error}", True
        print(json.dumps(outcome), file=events)


if __name__ == "__main__":
    main()
