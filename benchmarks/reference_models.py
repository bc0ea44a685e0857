"""Defines ResNet-50 and BERT-base in plain torch, with random weights, and batches for them.

By default each has the parameters and buffers of the published model. The options make a model narrower, which keeps
the number of its layers and tensors, so that a test can count what a step does without paying for the arithmetic.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

CLASSES = 1000
WORDS = 30_522
POSITIONS = 512
IGNORE = -100


def convolution(before: int, after: int, size: int, stride: int) -> list[nn.Module]:
    return [nn.Conv2d(before, after, size, stride, size // 2, bias=False), nn.BatchNorm2d(after)]


class Bottleneck(nn.Module):
    """This residual block narrows its input to `width` channels, convolves it, and widens it to four times that."""

    def __init__(self, before: int, width: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            *convolution(before, width, 1, 1),
            nn.ReLU(inplace=True),
            *convolution(width, width, 3, stride),
            nn.ReLU(inplace=True),
            *convolution(width, 4 * width, 1, 1),
        )
        keeps_shape = stride == 1 and before == 4 * width
        self.shortcut = nn.Identity() if keeps_shape else nn.Sequential(*convolution(before, 4 * width, 1, stride))

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.body(x) + self.shortcut(x), inplace=True)


def resnet50(width: int = 64, classes: int = CLASSES) -> nn.Module:
    """Return a ResNet-50, which takes images of any size. It has 161 parameters and 53 BatchNorm layers."""
    layers, channels = [*convolution(3, width, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)], width
    for stage, blocks in enumerate((3, 4, 6, 3)):
        for block in range(blocks):
            layers.append(Bottleneck(channels, width << stage, stride=2 if stage and not block else 1))
            channels = 4 * width << stage
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, classes))


def images(rows: int, size: int = 224, classes: int = CLASSES) -> tuple[Tensor, Tensor]:
    """Return random square images and their labels."""
    return torch.randn(rows, 3, size, size), torch.randint(classes, (rows,))


class BertLayer(nn.Module):
    """This encoder layer has a separate matrix for queries, keys and values, and normalizes after each residual sum."""

    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.query, self.key, self.value, self.merge = (nn.Linear(width, width) for _ in range(4))
        self.attention_norm = nn.LayerNorm(width, eps=1e-12)
        self.feed_forward = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
        self.output_norm = nn.LayerNorm(width, eps=1e-12)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        parts = [
            layer(x).unflatten(2, (self.heads, -1)).transpose(1, 2) for layer in (self.query, self.key, self.value)
        ]
        attended = F.scaled_dot_product_attention(*parts, mask, self.dropout.p if self.training else 0.0)
        x = self.attention_norm(x + self.dropout(self.merge(attended.transpose(1, 2).flatten(2))))
        return self.output_norm(x + self.dropout(self.feed_forward(x)))


class Bert(nn.Module):
    """This BERT classifies sequences. It returns the scores, or their mean loss if it is given labels."""

    def __init__(self, width: int, layers: int, heads: int, words: int, classes: int, dropout: float) -> None:
        super().__init__()
        self.words = nn.Embedding(words, width, padding_idx=0)
        self.positions = nn.Embedding(POSITIONS, width)
        self.token_types = nn.Embedding(2, width)
        self.register_buffer("position_ids", torch.arange(POSITIONS)[None], persistent=False)
        self.norm = nn.Sequential(nn.LayerNorm(width, eps=1e-12), nn.Dropout(dropout))
        self.layers = nn.ModuleList(BertLayer(width, heads, dropout) for _ in range(layers))
        self.head = nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Dropout(dropout), nn.Linear(width, classes))

    def forward(self, tokens: Tensor, attention_mask: Tensor | None = None, labels: Tensor | None = None) -> Tensor:
        x = self.words(tokens) + self.token_types(torch.zeros_like(tokens))
        x = self.norm(x + self.positions(self.position_ids[:, : tokens.shape[1]]))
        mask = None if attention_mask is None else attention_mask[:, None, None, :].bool()
        for layer in self.layers:
            x = layer(x, mask)
        scores = self.head(x[:, 0])
        return scores if labels is None else F.cross_entropy(scores, labels, ignore_index=IGNORE)


def bert_base(
    width: int = 768, layers: int = 12, heads: int = 12, words: int = WORDS, classes: int = 2, dropout: float = 0.1
) -> Bert:
    """Return a BERT-base with a classification head. It has 201 parameters. `heads` must divide `width`."""
    return Bert(width, layers, heads, words, classes, dropout)


def sequences(rows: int, length: int = 128, words: int = WORDS, classes: int = 2) -> tuple[Tensor, Tensor, Tensor]:
    """Return random tokens, their attention mask and a label for each row. Up to half of a row is padding."""
    mask = torch.arange(length) < torch.randint(-(-length // 2), length + 1, (rows, 1))
    return torch.randint(1, words, (rows, length)) * mask, mask.long(), torch.randint(classes, (rows,))
