"""Trains a small net on handwritten digits with Lightning."""

import lightning
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import abreast


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, 512), nn.BatchNorm1d(512), nn.ReLU(), nn.Linear(512, 10))

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        self.log("loss", loss := F.cross_entropy(self.net(batch[0]), batch[1]), prog_bar=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters())


pixels, digits = map(torch.tensor, load_digits(return_X_y=True))
model = Classifier()
abreast.parallelize(model, devices=2)  # The one line.
trainer = lightning.Trainer(accelerator="cpu", max_epochs=5, logger=False, enable_checkpointing=False)
trainer.fit(model, DataLoader(TensorDataset(pixels.float(), digits), 256, shuffle=True))
print(abreast.status(model))
