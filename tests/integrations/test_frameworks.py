"""Training frameworks, unchanged but for the one line, each beside a plain run."""

import peft
import pytest
import sentence_transformers
import torch
import torch.nn.functional as F
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import nn

import abreast
from tests.integrations.test_libraries import text
from tests.support import Function, Twins, assert_same, lopsided, mlp

WORDS = ["[PAD]", *"abcdefghijklmnopqrs"]
SENTENCES = [" ".join(WORDS[1 + start : 1 + start + length]) for start, length in enumerate([9, 2, 7, 3, 1, 8, 4, 5])]
CLOSE = {"rtol": 1e-4, "atol": 1e-5}


@pytest.fixture(autouse=True)
def float32():
    torch.set_default_dtype(torch.float32)


def tokenizer():
    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, unk_token="[PAD]"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]")


def gpt2():
    no_dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    config = transformers.GPT2Config(vocab_size=50, n_embd=16, n_layer=2, n_head=2, **no_dropout)
    return transformers.GPT2LMHeadModel(config)


def bert(kind=transformers.BertModel):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    no_dropout = dict.fromkeys(("hidden_dropout_prob", "attention_probs_dropout_prob"), 0.0)
    return kind(transformers.BertConfig(vocab_size=50, initializer_range=0.5, **sizes, **no_dropout))


def trainer_of(model, folder, gpus=0, **options):
    with torch.random.fork_rng([]):
        torch.manual_seed(1)
        rows = [dict(zip(batch, row, strict=True)) for batch in [text(24)] for row in zip(*batch.values(), strict=True)]
    sizes = {"per_device_train_batch_size": 6, "per_device_eval_batch_size": 8, "gradient_accumulation_steps": 2}
    quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "logging_strategy": "no"}
    arguments = transformers.TrainingArguments(
        folder, max_steps=4, save_steps=2, optim="sgd", learning_rate=0.1, **sizes, **quiet, **options
    )
    arguments._n_gpu = gpus  # That is all that Trainer knows of them.
    return transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows)


@pytest.mark.parametrize("options", [{}, {"gradient_checkpointing": True}, {"bf16": True}], ids=str)
@pytest.mark.sampled(1)
def test_trainer_accumulates_evaluates_saves_and_resumes(tmp_path, options):
    twins, tolerance = Twins(gpt2()), {"rtol": 0.02, "atol": 0.002} if options.get("bf16") else CLOSE

    def run(model):
        trainer = trainer_of(model, tmp_path / str(model is twins.model), **options)
        losses = trainer.train().training_loss, trainer.evaluate()["eval_loss"]
        return torch.tensor(losses), torch.tensor(trainer.predict(trainer.eval_dataset).predictions)

    twins.compare(run, **tolerance)
    resumed = abreast.parallelize(gpt2(), 2)
    trainer_of(resumed, tmp_path / "again", **options).train(str(tmp_path / "True" / "checkpoint-2"))
    assert (abreast.status(resumed).split_calls, abreast.status(resumed).whole_calls) == (4, 0)
    twins.model.save_pretrained(tmp_path / "final")
    for model in (resumed, transformers.GPT2LMHeadModel.from_pretrained(tmp_path / "final")):
        assert_same(dict(model.state_dict()), dict(twins.model.state_dict()), **CLOSE)


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("has_adapters", [False, True])
def test_trainer_with_several_gpus_adds_no_data_parallel(tmp_path, has_adapters):
    def run(model):
        torch.manual_seed(0)
        wrapped = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM")) if has_adapters else model
        trainer = trainer_of(wrapped, tmp_path / str(id(model)), gpus=2 if model is twins.model else 1)
        return torch.tensor([trainer.train().training_loss, trainer.evaluate()["eval_loss"]])

    twins = Twins(gpt2())
    twins.compare(run, **CLOSE)
    assert not hasattr(twins.model, "hf_device_map")


def test_a_trainer_that_was_made_first_gets_an_error_with_the_way_out(tmp_path):
    trainer = trainer_of(model := gpt2(), tmp_path, gpus=2)
    assert isinstance(trainer._wrap_model(abreast.parallelize(model, 2)), nn.DataParallel)
    with pytest.raises(RuntimeError, match="before you make the Trainer"):
        model._replicate_for_data_parallel()


def test_a_pipeline_with_batches():
    def classify(model):
        pipeline = transformers.pipeline("text-classification", model, tokenizer=tokenizer(), device="cpu")
        answers = pipeline(SENTENCES, batch_size=4)
        return [answer["label"] for answer in answers], torch.tensor([answer["score"] for answer in answers])

    Twins(bert(transformers.BertForSequenceClassification).eval()).compare(classify, **CLOSE)


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_lora_switched_off_and_merged():
    torch.set_default_dtype(torch.float64)
    config = peft.LoraConfig(r=2, task_type="CAUSAL_LM", init_lora_weights=False)
    twins, tokens = Twins(peft.get_peft_model(gpt2(), config)), text(7)["input_ids"]

    def without_adapters(model):
        with model.disable_adapter():
            return model(tokens).logits

    def train(model):
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        optimizer.zero_grad()
        if (logits := model(tokens).logits).requires_grad:  # Merged adapters take no part.
            F.cross_entropy(logits.transpose(1, 2), tokens.roll(-1, 1)).backward()
        optimizer.step()
        return logits

    adapted = twins.compare(train)
    assert not twins.compare(without_adapters).allclose(adapted, atol=0.01)
    for change in ("merge_adapter", "unmerge_adapter"):
        for model in twins:
            getattr(model, change)()
        twins.compare(train)
    assert_same(*(model.merge_and_unload()(tokens).logits for model in twins))


def test_a_parallelized_part_of_a_parallelized_model_does_not_count_as_bypassed():
    twins = Twins(Function(lambda self, x: self.net(x), net=abreast.parallelize(mlp(), 2)))
    twins.step(lopsided(6, 4), tolerance=CLOSE)


def test_sentence_transformers_encode_and_train_with_in_batch_negatives(tmp_path):
    bert().save_pretrained(tmp_path)
    tokenizer().save_pretrained(tmp_path)
    twins = Twins.built_by(lambda: sentence_transformers.SentenceTransformer(str(tmp_path), device="cpu"))

    def train(model):
        loss = sentence_transformers.sentence_transformer.losses.MultipleNegativesRankingLoss(model.train())
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for _ in range(2):
            optimizer.zero_grad()
            (value := loss([model.preprocess(SENTENCES), model.preprocess(SENTENCES[::-1])], None)).backward()
            optimizer.step()
        return value

    twins.compare(train, rtol=1e-3, atol=1e-4)
    twins.compare(lambda model: model.encode(SENTENCES, batch_size=4, convert_to_tensor=True), rtol=1e-3, atol=1e-4)
