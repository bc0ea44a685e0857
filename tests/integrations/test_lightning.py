"""A Lightning module's steps are split, with no change but the one line."""

import copy

import lightning
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from lightning.pytorch.utilities.model_summary import ModelSummary
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import abreast
from tests.support import Twins, assert_same, lopsided

pytestmark = pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning")


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.save_hyperparameters()
        self.net, self.head = nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.Tanh()), nn.Linear(64, 3)
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)
        self.area = torchmetrics.AUROC("multiclass", num_classes=3)

    def training_step(self, batch, batch_idx):
        logits = self.head(self.net(batch[0])) * (1 + self.current_epoch)
        self.accuracy(logits, batch[1])
        self.log_dict({"loss": (loss := F.cross_entropy(logits, batch[1])), "accuracy": self.accuracy}, on_epoch=True)
        return loss

    def validation_step(self, batch):
        self.area.update(self.head(self.net(batch[0])), batch[1])
        self.log("area", self.area)

    def test_step(self, batch):
        self.log("test", F.cross_entropy(self.head(self.net(batch[0])), batch[1]))

    def predict_step(self, batch):
        return self.head(self.net(batch[0])).softmax(1)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1, 0.9)


class Adversaries(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.generator, self.critic = nn.Linear(64, 64), nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1))
        self.automatic_optimization = False

    def training_step(self, batch):
        fake = self.generator(torch.randn_like(real := batch[0]))
        losses = lambda: -self.critic(fake).mean(), lambda: (self.critic(fake.detach()) - self.critic(real)).mean()
        for optimizer, loss in zip(self.optimizers(), losses, strict=True):
            with self.toggled_optimizer(optimizer):
                optimizer.zero_grad()
                self.manual_backward(loss())
                self.clip_gradients(optimizer, 0.5, "norm")
                optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.SGD(part.parameters(), 0.1) for part in (self.generator, self.critic)]


class Fetching(Classifier):
    validation_step = lightning.LightningModule.validation_step

    def forward(self, x):
        return self.head(self.net(x))

    def training_step(self, dataloader_iter):
        (x, labels), *_ = next(dataloader_iter)
        return F.cross_entropy(self(x), labels)


def trainer_in(folder, epochs=2):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return lightning.Trainer(accelerator="cpu", max_epochs=epochs, default_root_dir=folder, **quiet)


@pytest.fixture
def loader():
    return DataLoader(TensorDataset(lopsided(96, 64), torch.randint(3, (96,))), 32)


@pytest.mark.filterwarnings("ignore:.*dataloader_iter")
@pytest.mark.parametrize("module", [Classifier, Adversaries, Fetching])
def test_fit(module, loader, tmp_path):
    def fit(model):
        torch.manual_seed(0)
        (trainer := trainer_in(tmp_path / str(id(model)))).fit(model, loader, loader if module is Classifier else None)
        return dict(trainer.callback_metrics)

    twins = Twins(module())
    twins.compare(fit, rtol=1e-6, atol=1e-9)
    assert twins.status.split_calls == (14 if module is Classifier else 6)
    assert twins.status.last_split_fraction > 0.9


@pytest.mark.parametrize("stage", ["validate", "test", "predict"])
def test_the_other_stages(stage, loader, tmp_path):
    options = {} if stage == "predict" else {"verbose": False}
    twins = Twins(Classifier())
    twins.compare(lambda model: getattr(trainer_in(tmp_path), stage)(model, loader, **options))
    assert (twins.status.split_calls, twins.status.last_split_fraction > 0.9) == (3, True)


def test_the_summary_of_a_module_with_an_example_input_gives_no_warning():
    (module := Fetching()).example_input_array = lopsided(4, 64)
    summaries = [str(ModelSummary(it)) for it in Twins(module)]
    assert summaries[0] == summaries[1]
    assert "[4, 3]" in summaries[0]


@pytest.mark.parametrize("part", ["the module", "its child"])
def test_saving_and_resuming(tmp_path, loader, part):
    plain = copy.deepcopy(model := Classifier())
    split = abreast.parallelize(model if part == "the module" else model.net, 2)
    (first := trainer_in(tmp_path / "split", epochs=1)).fit(model, loader, loader)
    checkpoint = first.checkpoint_callback.best_model_path
    assert_same(dict(Classifier.load_from_checkpoint(checkpoint).state_dict()), dict(model.state_dict()))
    trainer_in(tmp_path / "split").fit(model, loader, loader, ckpt_path=checkpoint)
    trainer_in(tmp_path / "plain").fit(plain, loader, loader)
    assert_same(dict(model.state_dict()), dict(plain.state_dict()))
    assert (abreast.status(split).split_calls >= 12, abreast.status(split).whole_calls) == (True, 0)
