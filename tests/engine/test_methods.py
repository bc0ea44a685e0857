"""Methods other than `forward`, `generate`, and the warning for work that bypasses abreast."""

import peft
import pytest
import torch
from torch import nn

import abreast
from tests.sharding.architectures import build, tokens
from tests.support import Twins, lopsided, loss_of, mlp

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = nn.Sequential(mlp(), nn.BatchNorm1d(3)), nn.Linear(3, 4)

    def encode(self, x, scale=1.0):
        return self._codes(x) * scale

    def _codes(self, x):
        return self.encoder(x)

    def decode(self, codes):
        return self.decoder(codes)

    def forward(self, x):
        return self.decode(self.encode(x))


@pytest.mark.parametrize("verify", [True, False])
@pytest.mark.sampled(1)
def test_named_methods_are_split_and_share_one_graph(verify, replicas):
    def train(model):
        loss_of(output := (model.decode(model.encode(x, scale=2.0).sin()), model(x))).backward()
        return output

    twins, x = Twins(Autoencoder(), replicas, methods=("encode", "decode"), verify=verify), lopsided(7, 4)
    twins.compare(train)
    assert twins.status.split_calls == 3
    abreast.release(twins.model)
    assert type(vars(twins.model)) is dict
    assert vars(twins.model).keys() == vars(twins.plain).keys()


@pytest.mark.parametrize(
    ("methods", "error", "text"),
    [
        ("encode", TypeError, "not a list of names"),
        (["encoder"], ValueError, "is a submodule"),
        (["encde"], ValueError, "Check its spelling"),
        (["train"], ValueError, "not a method of the model's own"),
    ],
)
def test_bad_names(methods, error, text):
    with pytest.raises(error, match=text):
        abreast.parallelize(Autoencoder(), 2, methods=methods)


def test_a_method_that_calls_the_model_runs_the_models_own_hook():
    class Net(nn.Linear):
        def predict(self, x):
            return self(x).softmax(1)

    twins, x = Twins(Net(4, 3), methods=["predict"]), lopsided(6, 4)
    for model in twins:
        model.register_forward_hook(lambda module, args, output: 2 * output)
    twins.compare(lambda model: model.predict(x))
    assert twins.status.split_calls == 1


SEARCHES = {
    "greedy": {},
    "beams": {"num_beams": 3, "num_return_sequences": 2},
    "sampling": {"do_sample": True, "top_k": 20, "top_p": 0.9, "temperature": 0.7, "repetition_penalty": 1.2},
    "with scores": {"return_dict_in_generate": True, "output_scores": True, "no_repeat_ngram_size": 2},
}


def generated(model, batch, **options):
    torch.manual_seed(0)
    return model.generate(**batch, max_new_tokens=6, **options), torch.rand(())


@pytest.mark.parametrize("search", SEARCHES)
@pytest.mark.parametrize("name", ["GPT2LMHeadModel", "LlamaForCausalLM", "T5ForConditionalGeneration"])
@pytest.mark.sampled(3)
def test_generate_is_one_split_call_with_the_plain_models_tokens(name, search):
    twins, batch = Twins(build(name)[0]), {key: value.flip(1) for key, value in tokens(5).items()}
    twins.compare(lambda model: generated(model, batch, **SEARCHES[search]))
    assert (twins.status.split_calls, twins.status.whole_calls) == (1, 0)
    assert twins.status.last_split_fraction >= 0.9


@pytest.mark.parametrize("search", ["greedy", "beams", "sampling"])
def test_rows_that_end_at_different_steps(search, replicas):
    twins, batch = Twins(build("GPT2LMHeadModel")[0], replicas), {"input_ids": torch.randint(3, 90, (5, 4))}
    free = generated(twins.plain, batch, **SEARCHES[search])[0]
    ends = [int(free[0, 4]), int(free[1, 6])]
    found, _ = twins.compare(lambda model: generated(model, batch, eos_token_id=ends, **SEARCHES[search]))
    assert not found.equal(free)


def test_generate_of_a_model_with_adapters():
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"], init_lora_weights=False)
    twins, batch = Twins(peft.get_peft_model(build("LlamaForCausalLM")[0], config).eval()), tokens(4)
    twins.compare(lambda model: generated(model, batch))
