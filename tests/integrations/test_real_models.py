"""The benchmark's models, a transformers model, and the examples as users run them."""

import re

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

from benchmarks.workloads import WORKLOADS
from tests.support import IGNORE, Twins, output_of


def tiny_gpt2():
    return GPT2LMHeadModel(GPT2Config(vocab_size=20, n_embd=8, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0))


@pytest.mark.parametrize("name", ["mlp", "resnet20", "lstm", "transformer", "gru-loop"])
@pytest.mark.slow
def test_the_benchmarks_models_train_like_the_plain_ones(name):
    model, (inputs, labels) = WORKLOADS[name].model(), WORKLOADS[name].batch()
    twins = Twins(model.train(name != "transformer"))  # Whose dropout would differ.

    def train(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for rows in (slice(7), slice(7, 13)):
            optimizer.zero_grad()
            WORKLOADS[name].loss(model, inputs[rows], labels[rows]).backward()
            optimizer.step()
        with torch.inference_mode():
            return model(inputs[:6])

    twins.compare(train)


def test_gpt2_with_padding_its_own_loss_and_its_cache(replicas):
    twins = Twins(tiny_gpt2().eval(), replicas)
    for padded in (0, 2, 4):
        tokens, mask = torch.randint(20, (7, 6)), torch.ones(7, 6, dtype=torch.long)
        mask[:padded, 1:] = 0
        labels = tokens.masked_fill(mask == 0, IGNORE)
        # transformers computes the loss in float32.
        output = twins.step(
            input_ids=tokens, attention_mask=mask, labels=labels, tolerance={"rtol": 1e-5, "atol": 1e-5}
        )
        assert output.past_key_values.layers[1].keys.shape[0] == 7
        assert output["logits"] is output.logits


@pytest.mark.slow
def test_the_demo_runs_split_and_learns_as_well_as_the_plain_model():
    output = output_of("examples/digits.py", "--epochs=2", "--replicas=2")
    assert "2 replicas: 28 calls split, 0 whole" in output
    plain, parallelized = re.findall(r"accuracy (\S+)%", output)
    assert 75 < float(plain) < float(parallelized) + 5  # The two runs draw different dropout masks.


@pytest.mark.slow
def test_fine_tuning_follows_the_plain_loss_curve(tmp_path):
    words = [f"w{number}" for number in range(20)]
    tokenizer = Tokenizer(models.WordLevel(dict(zip(words, range(20), strict=True)), unk_token="w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path)
    tiny_gpt2().float().save_pretrained(tmp_path)
    (tmp_path / "text.txt").write_text(" ".join(words * 10))

    options = [f"--model={tmp_path}", "--steps=4", "--replicas=2", "--compare", f"--save={tmp_path / 'tuned'}"]
    output = output_of("examples/finetune_gpt2.py", tmp_path / "text.txt", *options)
    curves = [tuple(map(float, pair)) for pair in re.findall(r"plain (\S+)  parallelized (\S+)", output)]
    assert len(curves) == 4
    assert all(ours == pytest.approx(plain, rel=1e-5) for plain, ours in curves)
    assert "4 calls split, 0 whole" in output
    assert (tmp_path / "tuned" / "model.safetensors").exists()


@pytest.mark.slow
def test_the_benchmark_runs():
    code = "from benchmarks.measures import step_times as t; print(*t(['abreast', 'DDP'], 'tiny', 2, 2)['DDP'])"
    assert [float(seconds) > 0 for seconds in output_of("-c", code).split()] == [True, True]
    output = output_of("-m", "benchmarks", "--parts=drop-in", "--workloads=gru-loop", "--rounds=2")
    assert re.search(r"\| gru-loop +\| \d", output)


@pytest.mark.slow
def test_the_benchmark_measures_more_replicas_than_there_are_cores():
    options = "--cores=1", "--replicas=3", "--workloads=tiny", "--rounds=2"
    output = output_of("-m", "benchmarks", *options, "--parts", "replicas", "worker")
    assert len(re.findall(r"\| tiny +\| \d", output)) == 2
    assert "from 2 to 3 replicas" in output
