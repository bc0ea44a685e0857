"""transformers' `Trainer` on a machine with several GPUs needs only the one line."""

import accelerate
import pytest
import torch
import transformers
from torch import nn

import abreast
from abreast._torch import devices
from tests.gpus.support import counting_everywhere
from tests.support import Twins, assert_same

pytestmark = pytest.mark.simulated


@pytest.fixture(autouse=True)
def trainer_finds_the_simulated_gpus(monkeypatch):
    monkeypatch.setenv("ACCELERATE_TORCH_DEVICE", f"{devices.GPU}:0")
    monkeypatch.setattr(torch.cuda, "device_count", devices.gpus.device_count)
    monkeypatch.setattr("abreast._choice.costs.LEAST_GPU_GAIN", 0)
    yield
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def gpt2():
    no_dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    return transformers.GPT2LMHeadModel(
        transformers.GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2, **no_dropout)
    )


def trainer_of(model, folder):
    """The plain model's is told to use one GPU, as users have had to."""
    tokens = torch.randint(50, (32, 6), generator=torch.Generator().manual_seed(0))
    rows = [
        {"input_ids": it, "labels": it.masked_fill(torch.arange(6) > at % 5 + 1, -100)} for at, it in enumerate(tokens)
    ]
    sizes = {"per_device_train_batch_size": 8, "per_device_eval_batch_size": 16, "gradient_accumulation_steps": 2}
    quiet = {"report_to": [], "disable_tqdm": True, "logging_strategy": "no", "dataloader_pin_memory": False}
    arguments = transformers.TrainingArguments(folder, max_steps=2, optim="sgd", learning_rate=0.1, **sizes, **quiet)
    assert (arguments.n_gpu, arguments.device) == (4, torch.device(devices.GPU, 0))
    if abreast._engine.Engine.of(model) is None:
        arguments._n_gpu = 1
    return transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows)


@pytest.mark.parametrize(("home", "given"), [("cpu", None), (0, None), (0, [0, 1, 2])], ids=str)
@pytest.mark.parametrize("first", ["train", "evaluate"])
@pytest.mark.sampled(2)
def test_trainer_trains_evaluates_and_saves_on_all_gpus(tmp_path, home, given, first):
    def run(model):
        trainer = trainer_of(model, tmp_path)
        losses = [trainer.evaluate()["eval_loss"]] if first == "evaluate" else []
        losses += trainer.train().training_loss, trainer.evaluate()["eval_loss"]
        assert not isinstance(trainer.model_wrapped, nn.DataParallel)
        trainer.save_model(tmp_path / str(model is twins.model))
        return torch.tensor(losses, dtype=torch.float32)

    twins = Twins(gpt2().to(home), given)
    twins.compare(run, rtol=1e-5, atol=1e-6)
    assert (twins.status.whole_calls, twins.status.last_split_fraction > 0.9) == (0, True)
    assert [it.index for it in twins.status.devices] == (given or [0, 1, 2, 3])
    saved = (transformers.GPT2LMHeadModel.from_pretrained(tmp_path / it).state_dict() for it in ("True", "False"))
    assert_same(*map(dict, saved), rtol=1e-5, atol=1e-6)
    with counting_everywhere(twins) as counts:
        trainer_of(twins.model, tmp_path).evaluate()
    assert all(any("mm" in kernel.name for kernel in it.kernels) for it in counts)
