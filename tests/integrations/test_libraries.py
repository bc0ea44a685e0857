"""Well-known architectures, and what other libraries add to a model."""

import copy
from functools import partial

import accelerate
import peft
import pytest
import torch
import transformers
from torch import nn

import abreast
from tests.support import IGNORE, Twins, assert_same, lopsided, mlp, run_script


def text(rows):
    tokens, mask = torch.randint(3, 50, (rows, 9)), torch.arange(9) < torch.linspace(9, 2, rows)[:, None]
    return {"input_ids": tokens * mask, "attention_mask": mask.long(), "labels": tokens.masked_fill(~mask, IGNORE)}


def resnet50():
    return transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=5))


def bert():
    sizes = {"hidden_size": 32, "num_hidden_layers": 12, "num_attention_heads": 4, "intermediate_size": 64}
    return transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=50, **sizes))


def gpt2(layers=12):
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=50, n_embd=32, n_layer=layers, n_head=4))


def t5():
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 6, "num_heads": 4}
    return transformers.T5ForConditionalGeneration(
        transformers.T5Config(vocab_size=50, **sizes, decoder_start_token_id=0)
    )


def pictures(rows):
    return {"pixel_values": lopsided(rows, 3, 48, 48), "labels": torch.randint(5, (rows,))}


@pytest.mark.parametrize("autocast", [False, True], ids=["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("build", "batch"),
    [pytest.param(resnet50, pictures, marks=pytest.mark.slow), (bert, text), (gpt2, text), (t5, text)],
)
@pytest.mark.sampled(2)
def test_in_low_precision_and_with_dropout(build, batch, autocast):
    torch.set_default_dtype(torch.float32)
    twins, arguments = Twins(build()), batch(8)
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        loss = twins.model(**arguments).loss  # In training, with dropout, so there is nothing to compare it with.
    loss.backward()
    assert all(p.grad.isfinite().all() for p in twins.model.parameters() if p.grad is not None)
    twins.plain.load_state_dict(twins.model.state_dict())
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        found, expected = (model.eval()(**arguments).logits.float() for model in twins)
    assert (twins.status.split_calls, twins.status.whole_calls) == (2, 0)
    assert (found - expected).norm() < (0.03 if autocast else 1e-5) * expected.norm()


@pytest.mark.parametrize("asked_before", [False, True])
def test_hidden_states_attentions_and_the_cache(asked_before):
    model, arguments = gpt2(2).eval(), text(7)
    model.set_attn_implementation("eager")
    del arguments["labels"]
    if asked_before:
        model(**arguments, output_hidden_states=True)
    twins = Twins(model)
    twins.step(**arguments)
    output = twins.step(**arguments, output_hidden_states=True, output_attentions=True)
    assert (len(output.hidden_states), len(output.attentions)) == (3, 2)


@pytest.mark.slow
def test_hidden_states_in_a_fresh_worker(tmp_path):
    script = """
        import torch, transformers, abreast

        config = transformers.GPT2Config(vocab_size=9, n_embd=4, n_layer=2, n_head=2, output_hidden_states=True)
        model = abreast.parallelize(transformers.GPT2Model(config), 2)
        states = model(torch.randint(9, (6, 3))).hidden_states
        print(list(map(len, states)), abreast.status(model).split_calls)
    """
    assert run_script(tmp_path, script) == "[6, 6, 6] 1\n"


def test_a_loss_that_is_a_sum_with_num_items_in_batch_and_a_mean_without():
    def train(model, arguments):
        model.zero_grad()
        (loss := model(**arguments).loss).backward()
        return loss

    twins = Twins(gpt2(1).eval())
    for extra in ({}, {"num_items_in_batch": torch.tensor(50)}, {"num_items_in_batch": 31}, {}):
        # transformers computes the loss in float32.
        twins.compare(partial(train, arguments=text(7) | extra), rtol=1e-5, atol=1e-6)


@pytest.mark.filterwarnings("ignore:fan_in_fan_out", "ignore::FutureWarning")
def test_lora_with_the_hooks_of_checkpointing():
    model = gpt2(2)
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
    model.gradient_checkpointing_enable()
    model.enable_input_require_grads()
    twins = Twins(peft.get_peft_model(model, peft.LoraConfig(r=2, task_type="CAUSAL_LM")).train())
    arguments = {key: value for key, value in text(7).items() if key != "labels"}
    for _ in range(3):
        twins.step(**arguments)


@pytest.fixture
def fresh_accelerate():
    """It keeps one state for the whole process, which a Trainer may have set."""
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    yield
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.usefixtures("fresh_accelerate")
@pytest.mark.parametrize("order", ["prepared first", "parallelized first"])
def test_accelerates_mixed_precision_wrapper(order):
    torch.set_default_dtype(torch.float32)
    accelerator, model, x = accelerate.Accelerator(mixed_precision="bf16", cpu=True), mlp(), lopsided(8, 4)
    plain = accelerator.prepare(copy.deepcopy(model))
    steps = [accelerator.prepare, lambda model: abreast.parallelize(model, 2)]
    for step in steps if order == "prepared first" else reversed(steps):
        model = step(model)
    for _ in range(2):
        assert_same(output := model(x), plain(x))
    output.sum().backward()
    assert (output.dtype, model[0].weight.grad.dtype) == (torch.float32, torch.float32)
    assert output.bfloat16().float().equal(output)
    assert (abreast.status(model).split_calls, abreast.status(model).whole_calls) == (2, 0)
