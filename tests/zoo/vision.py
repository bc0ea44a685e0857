"""Vision."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.support import lopsided
from tests.zoo.parts import animal, block, dense, images


@animal(images, stem=lambda: block(3, 4), body=lambda: block(4, 4), head=lambda: nn.Linear(4, 5))
def residual_net(self, x):
    x = self.stem(x)
    return self.head((x + self.body(x)).mean((2, 3)))


def pixels(rows):
    target = torch.randint(3, (rows, 8, 8))
    target[rows // 2 :, 1:] = 255
    target[-1] = 255
    return *images(rows), target


@animal(pixels, down=lambda: block(3, 4, 2), up=lambda: nn.ConvTranspose2d(4, 4, 2, 2), head=lambda: nn.Conv2d(7, 3, 1))
def segmentation_with_ignored_pixels(self, x, target):
    scores = self.head(torch.cat([self.up(self.down(x)), x], 1))
    return {"out": scores, "loss": F.cross_entropy(scores, target, x.new_tensor([0.5, 1, 3]), ignore_index=255)}


def scenes(rows):
    pictures = [torch.randn(3, 6 + row % 3, 8 - row % 2) + row / 3 for row in range(rows)]
    return pictures, [
        {"boxes": torch.rand(1 + row % 3, 4), "labels": torch.randint(3, (1 + row % 3,))} for row in range(rows)
    ]


@animal(scenes, body=lambda: block(3, 4, 2), head=lambda: nn.Conv2d(4, 7, 1))
def detection_with_lists(self, pictures, targets):
    padded = torch.stack([F.pad(picture, (0, 8 - picture.shape[2], 0, 8 - picture.shape[1])) for picture in pictures])
    losses, found = [], []
    for cells, target in zip(self.head(self.body(padded)).flatten(2).mT, targets, strict=True):
        boxes, scores = cells.split([4, 3], 1)
        match = torch.cdist(target["boxes"], boxes).argmin(1)
        losses.append(F.l1_loss(boxes[match], target["boxes"]) + F.cross_entropy(scores[match], target["labels"]))
        keep = scores.amax(1) > scores.amax(1).median()
        found.append({"boxes": boxes[keep], "labels": scores[keep].argmax(1)})
    return {"loss": torch.stack(losses).mean()}, found


@animal(
    images,
    patches=lambda: nn.Conv2d(3, 8, 4, 4),
    token=lambda: nn.Parameter(torch.zeros(1, 1, 8)),
    layer=lambda: nn.TransformerEncoderLayer(8, 2, 8, 0, batch_first=True, norm_first=True),
)
def vision_transformer(self, x):
    return self.layer(torch.cat([self.token.expand(len(x), -1, -1), self.patches(x).flatten(2).mT], 1))[:, 0]


@animal(
    lambda rows: (*images(rows), torch.randint(100, (rows,))),
    clock=lambda: dense(2, 4, 4),
    body=lambda: nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.GroupNorm(2, 4)),
    out=lambda: nn.Conv2d(4, 3, 1),
    betas=lambda: nn.Buffer(torch.linspace(0.1, 1, 100)),
)
def diffusion_denoiser(self, x, steps):
    time = self.clock(torch.stack([steps.sin(), self.betas[steps]], 1).to(x.dtype))
    return F.mse_loss(self.out(F.silu(self.body(x) + time[:, :, None, None])), x)


@animal(
    lambda rows: (lopsided(rows, 3, 9),),
    net=lambda: nn.Sequential(nn.Conv1d(3, 4, 1), nn.BatchNorm1d(4, momentum=None)),
)
def point_cloud(self, points):
    return self.net(points).max(2)


@animal(images, first=lambda: block(3, 4), second=lambda: block(4, 4))
def checkpointed_convolutions(self, x):
    x = checkpoint(self.first, x, use_reentrant=False)
    return checkpoint(self.second, x, use_reentrant=True).mean((2, 3))
