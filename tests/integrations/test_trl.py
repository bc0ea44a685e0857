"""trl's trainers, unchanged but for the one line, each beside a plain run."""

import datasets
import peft
import pytest
import torch
import transformers
import trl

import abreast
from tests.integrations.test_frameworks import CLOSE, SENTENCES, tokenizer
from tests.support import assert_same

pytestmark = pytest.mark.only_on("shared")


def length_reward(completions, **_):
    return [float(len(it)) for it in completions]


PROMPTS = [it[:3] for it in SENTENCES]
KINDS = {
    "SFT": ({"text": SENTENCES}, {}, {}),
    "DPO": ({"prompt": PROMPTS, "chosen": [f" {it}" for it in SENTENCES], "rejected": [" s r q"] * 8}, {}, {}),
    "GRPO": ({"prompt": PROMPTS}, {"num_generations": 4, "max_completion_length": 6}, {"reward_funcs": length_reward}),
}


def trained(kind, adapters, folder, parallelize):
    """Return the weights and the losses of a short run, and the status after each step."""
    torch.set_default_dtype(torch.float32)
    torch.manual_seed(0)
    (words := tokenizer()).eos_token = "s"
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=2000, **sizes)).save_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    columns, settings, options = KINDS[kind]
    lora = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    model = parallelize(peft.get_peft_model(model, lora) if adapters == "added before" else model)
    quiet = {"use_cpu": True, "bf16": False, "report_to": [], "disable_tqdm": True, "save_strategy": "no"}
    arguments = getattr(trl, f"{kind}Config")(
        folder, max_steps=2, logging_steps=1, optim="sgd", learning_rate=0.1, **quiet, **settings
    )
    trainer = getattr(trl, f"{kind}Trainer")(
        model,
        args=arguments,
        train_dataset=datasets.Dataset.from_dict(columns),
        processing_class=words,
        peft_config=lora if adapters == "added by trl" else None,
        **options,
    )
    trainer.train()
    losses = torch.tensor([it["loss"] for it in trainer.state.log_history if "loss" in it])
    return model, (dict(model.state_dict()), losses)


@pytest.mark.parametrize("adapters", ["none", "added before", "added by trl"])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.sampled(2)
def test_a_trainer_gives_the_plain_run(kind, adapters, tmp_path, monkeypatch):
    fractions, note = [], abreast._engine.Engine._note_split_call

    def noted(engine, *args):
        note(engine, *args)
        fractions.append(engine.status().last_split_fraction)

    monkeypatch.setattr(abreast._engine.Engine, "_note_split_call", noted)
    model, found = trained(kind, adapters, tmp_path, lambda model: abreast.parallelize(model, 2))
    assert_same(found, trained(kind, adapters, tmp_path, lambda model: model)[1], **CLOSE)
    status = abreast.status(model)
    assert (status.split_calls >= 2, status.whole_calls, status.bypassed_fraction) == (True, 0, 0)
    assert min(fractions) >= 0.9, fractions
