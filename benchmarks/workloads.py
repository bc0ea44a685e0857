"""The models that are timed, each with its batch. The labels are random."""

import random
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from itertools import count, cycle, pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .reference_models import bert_base, convolution, images, resnet50, sequences

VOCABULARY = 1000


def mlp(*widths: int) -> nn.Module:
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def deep_mlp(width: int, layers: int) -> nn.Module:
    """Initialized so that its gradients do not fade into denormal numbers, which are slow."""
    model = mlp(*[width] * layers, 10)
    for layer in model[::2]:
        nn.init.eye_(layer.weight)
    return model


class Block(nn.Module):
    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        stride = after // before
        self.body = nn.Sequential(*convolution(before, after, 3, stride), nn.ReLU(), *convolution(after, after, 3, 1))
        self.shortcut = nn.Identity() if stride == 1 else nn.Sequential(*convolution(before, after, 1, stride))

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.body(x) + self.shortcut(x))


def resnet20() -> nn.Module:
    widths = [16] * 4 + [32] * 3 + [64] * 3
    blocks = [Block(*pair) for pair in pairwise(widths)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)]
    return nn.Sequential(*convolution(3, 16, 3, 1), nn.ReLU(), *blocks, *head)


class Lstm(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, 256)
        self.lstm = nn.LSTM(256, 256, num_layers=2, batch_first=True)
        self.head = nn.Linear(256, VOCABULARY)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.lstm(self.embedding(tokens))[0])


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, 256)
        self.positions = nn.Parameter(torch.randn(64, 256))
        layer = nn.TransformerEncoderLayer(256, nhead=4, dim_feedforward=1024, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, num_layers=4)
        self.head = nn.Linear(256, VOCABULARY)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.encoder(self.embedding(tokens) + self.positions))


class TextClassifier(nn.Module):
    """This convolutional classifier has nearly all its parameters in the embedding, of which a batch uses little."""

    WORDS = 30_000

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(self.WORDS, 256)
        self.convolutions = nn.ModuleList(nn.Conv1d(256, 128, size) for size in (3, 4, 5))
        self.head = nn.Sequential(nn.Dropout(), nn.Linear(3 * 128, 10))

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embedding(tokens).transpose(1, 2)
        return self.head(torch.cat([F.relu(layer(x)).amax(2) for layer in self.convolutions], 1))


def policy() -> nn.Module:
    return nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 10))


def small_cnn() -> nn.Module:
    body = [nn.Conv2d(1, 16, 3, 2), nn.ReLU(), nn.Conv2d(16, 32, 3, 2), nn.ReLU()]
    return nn.Sequential(*body, nn.Flatten(), nn.Linear(32 * 6 * 6, 10))


class GruLoop(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.cell = nn.GRUCell(64, 64)
        self.head = nn.Linear(64, 10)

    def forward(self, x: Tensor) -> Tensor:
        state = x.new_zeros(len(x), 64)
        for step in x.unbind(1):
            state = self.cell(step, state)
        return self.head(state)


def features(rows: int, *shape: int) -> tuple[Tensor, Tensor]:
    return torch.randn(rows, *shape), torch.randint(10, (rows,))


def tokens(rows: int, length: int) -> tuple[Tensor, Tensor]:
    return torch.randint(VOCABULARY, (rows, length)), torch.randint(VOCABULARY, (rows, length))


def texts(rows: int, length: int) -> tuple[Tensor, Tensor]:
    return torch.randint(TextClassifier.WORDS, (rows, length)), torch.randint(10, (rows,))


def distilgpt2() -> nn.Module:
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")


NARROW = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 64, "num_attention_heads": 2}


def narrow_bert() -> nn.Module:
    from transformers import BertConfig, BertForMaskedLM

    return BertForMaskedLM(BertConfig(num_hidden_layers=12, **NARROW))


def narrow_llama(has_checkpoints: bool = False) -> nn.Module:
    from transformers import LlamaConfig, LlamaForCausalLM

    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=16, num_key_value_heads=1, use_cache=False, **NARROW))
    if has_checkpoints:
        model.activation_checkpointing_enable()
    return model


def narrow_tokens(rows: int = 8, length: int = 12) -> tuple[Tensor, Tensor]:
    return (words := torch.randint(NARROW["vocab_size"], (rows, length))), words


def language_models_loss(model: nn.Module, inputs: Tensor, labels: Tensor) -> Tensor:
    return model(input_ids=inputs, attention_mask=torch.ones_like(inputs), labels=labels).loss


def cut_to(lengths: Iterator[int], model: nn.Module, inputs: Tensor, labels: Tensor) -> Tensor:
    words = inputs[:, : next(lengths)].contiguous()
    return language_models_loss(model, words, words)


def minilm() -> nn.Module:
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")


def sentences(rows: int, words: int) -> tuple[list[str], list[None]]:
    """Of one length, so that no contestant pads less than another."""
    chance, known = random.Random(0), ["the", "small", "boat", "leaves", "before", "every", "storm", "arrives"]
    return [" ".join(chance.choices(known, k=words)) for _ in range(rows)], [None] * rows


def cross_entropy(model: nn.Module, inputs: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(model(inputs).flatten(0, -2), labels.flatten())


def padded_tokens(rows: int, **sizes: int) -> tuple[Tensor, Tensor]:
    """Return BERT's tokens, which are 0 where a row is padded, and its labels."""
    padded, _, labels = sequences(rows, **sizes)
    return padded, labels


def berts_own_loss(model: nn.Module, inputs: Tensor, labels: Tensor) -> Tensor:
    """The mean is for `DataParallel`, which returns one loss for each replica."""
    return model(inputs, inputs != 0, labels).mean()


def adam(model: nn.Module, fused: bool | None = None) -> torch.optim.Optimizer:
    return torch.optim.Adam(model.parameters(), lr=1e-5, fused=fused)


class Workload(NamedTuple):
    model: Callable[[], nn.Module]
    batch: Callable[..., tuple[Any, Any]]
    loss: Callable[[Any, Any, Any], Tensor] = cross_entropy
    infer: Callable[[Any, Any], object] = lambda model, inputs: model(inputs)
    for_gpus: bool = False
    """Whether it trains under bfloat16 autocast with a fused optimizer, and its batch takes a number of `rows`."""
    optimizer: Callable[[nn.Module], torch.optim.Optimizer] | None = None

    def step(self, model: nn.Module, inputs: Any, labels: Any, inference: bool = False) -> Callable[[], object]:
        """Return a function that takes a step of Adam, or with `inference` makes a call without gradients."""
        if inference:
            return torch.inference_mode()(lambda: self.infer(model, inputs))
        optimizer = self.optimizer(model) if self.optimizer else adam(model, self.for_gpus or None)

        def train() -> None:
            optimizer.zero_grad()
            with torch.autocast(inputs.device.type, torch.bfloat16) if self.for_gpus else nullcontext():
                loss = self.loss(model, inputs, labels)
            loss.backward()
            optimizer.step()

        return train


def narrow(model: Callable[[], nn.Module], batch: Any = narrow_tokens, loss: Any = language_models_loss) -> Workload:
    """Return a workload whose kernels take next to no time."""
    return Workload(model, batch, loss, optimizer=lambda it: torch.optim.AdamW(it.parameters(), 1e-5, fused=True))


WORKLOADS = {
    "narrow-bert": narrow(narrow_bert),
    "narrow-llama": narrow(narrow_llama),
    "narrow-resnet50": narrow(partial(resnet50, 4, 10), partial(images, 8, 32, 10), cross_entropy),
    "new-lengths": narrow(narrow_llama, partial(narrow_tokens, length=512), partial(cut_to, count(8))),
    "eight-lengths": narrow(narrow_llama, partial(narrow_tokens, length=16), partial(cut_to, cycle(range(9, 17)))),
    "checkpoints": narrow(partial(narrow_llama, has_checkpoints=True)),
    "one-row-each": narrow(narrow_llama, partial(narrow_tokens, rows=2)),
    "mlp": Workload(lambda: mlp(784, 2048, 2048, 10), lambda: features(256, 784)),
    "resnet20": Workload(resnet20, lambda: features(64, 3, 32, 32)),
    "lstm": Workload(Lstm, lambda: tokens(64, 64)),
    "transformer": Workload(Transformer, lambda: tokens(32, 64)),
    "gru-loop": Workload(GruLoop, lambda: features(256, 100, 64)),
    "text": Workload(TextClassifier, lambda: texts(128, 64)),
    "resnet20-128": Workload(resnet20, lambda: features(128, 3, 32, 32)),
    "wide-mlp": Workload(lambda: mlp(1024, 2048, 2048, 2048, 10), lambda: features(1024, 1024)),
    "transformer-64": Workload(Transformer, lambda: tokens(64, 64)),
    "policy": Workload(policy, lambda: features(4, 8)),
    "policy-256": Workload(policy, lambda: features(256, 8)),
    "small-mlp": Workload(lambda: mlp(784, 256, 256, 10), lambda: features(128, 784)),
    "small-cnn": Workload(small_cnn, lambda: features(64, 1, 28, 28)),
    "distilgpt2": Workload(distilgpt2, lambda: tokens(8, 32), loss=lambda model, x, _: model(x, labels=x).loss),
    "generate": Workload(
        distilgpt2,
        lambda: tokens(32, 8),
        infer=lambda model, x: model.generate(x, do_sample=False, min_new_tokens=16, max_new_tokens=16, pad_token_id=0),
    ),
    "minilm": Workload(minilm, lambda: sentences(64, 30), infer=lambda model, x: model.encode(x, batch_size=64)),
    "tiny": Workload(lambda: mlp(8, 16, 10), lambda: features(64, 8)),
    "tiny-deep": Workload(lambda: mlp(8, *[16] * 49, 10), lambda: features(64, 8)),
    "usual": Workload(lambda: deep_mlp(256, 20), lambda: features(512, 256)),
    "10x-parameters": Workload(lambda: deep_mlp(810, 20), lambda: features(512, 810)),
    "10x-tensors": Workload(lambda: deep_mlp(81, 200), lambda: features(512, 81)),
    "10x-batch": Workload(lambda: deep_mlp(256, 20), lambda: features(5120, 256)),
    "mlp-25m": Workload(lambda: mlp(2048, 4096, 4096, 10), lambda: features(256, 2048)),
    "resnet50": Workload(resnet50, partial(images, rows=128), for_gpus=True),
    "bert-base": Workload(bert_base, partial(padded_tokens, rows=128), berts_own_loss, for_gpus=True),
    "tiny-resnet50": Workload(partial(resnet50, width=2), partial(images, rows=8, size=32), for_gpus=True),
    "narrow-bert-base": Workload(
        partial(bert_base, width=16, heads=2, words=64),
        partial(padded_tokens, rows=8, length=12, words=64),
        berts_own_loss,
        for_gpus=True,
    ),
    "tiny-bert": Workload(
        partial(bert_base, width=24, layers=1, words=50),
        partial(padded_tokens, rows=8, length=8, words=50),
        berts_own_loss,
        for_gpus=True,
    ),
}
