"""Speech and text."""

import math

import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.nn.utils import rnn

from tests.support import lopsided, loss_of
from tests.zoo.parts import animal, labels_of, lengths, words


def utterances(rows):
    return lopsided(rows, 9, 4), lengths(rows, 6) + 3, torch.randint(1, 5, (rows, 2)), lengths(rows, 2)


@animal(utterances, rnn=lambda: nn.LSTM(4, 3, batch_first=True, bidirectional=True), head=lambda: nn.Linear(6, 5))
def speech_with_ctc(self, audio, frames, text, letters):
    packed = rnn.pack_padded_sequence(audio, frames.cpu(), batch_first=True)
    hidden, frames = rnn.pad_packed_sequence(self.rnn(packed)[0])
    scores = self.head(hidden).log_softmax(2)
    return scores, F.ctc_loss(scores, text, frames, letters)


@animal(
    lambda rows: (words(rows),), table=lambda: nn.Embedding(11, 3, 0), moves=lambda: nn.Parameter(torch.randn(3, 3))
)
def tagger_that_returns_paths(self, tokens):
    paths, scores = [], []
    for emissions, count in zip(self.table(tokens), (tokens != 0).sum(1).tolist(), strict=True):
        best, trail = emissions[0], []
        for emission in emissions[1:count]:
            best, came_from = (best[:, None] + self.moves + emission).max(0)
            trail.append(came_from)
        path = [int(best.argmax())]
        for came_from in reversed(trail):
            path.insert(0, int(came_from[path[0]]))
        paths.append(path)
        scores.append(best.logsumexp(0))
    return torch.stack(scores), paths


def sentence_pairs(rows):
    return words(rows, 6).T, words(rows, 7).T, torch.ones(6, 6).triu(1).bool()


@animal(sentence_pairs, table=lambda: nn.Embedding(11, 4), core=lambda: nn.Transformer(4, 2, 1, 1, 8, 0))
def time_first_translation(self, source, target, causal):
    padding = (source == 0).T
    masks = {"tgt_mask": causal, "src_key_padding_mask": padding, "memory_key_padding_mask": padding}
    scores = self.core(self.table(source), self.table(target[:-1]), **masks) @ self.table.weight.T
    return scores, F.cross_entropy(scores.flatten(0, 1), labels_of(target[1:]).flatten(), label_smoothing=0.1)


@animal(
    lambda rows: (words(rows).T, words(rows, 4).T),
    table=lambda: nn.Embedding(11, 4),
    encoder=lambda: nn.GRU(4, 4),
    decoder=lambda: nn.GRUCell(8, 4),
)
def recurrent_decoder_with_attention(self, source, target):
    memory, state = self.encoder(self.table(source))
    state, steps, weights = state[0], [], []
    for word in self.table(target):
        weights.append((memory * state).sum(2).masked_fill(source == 0, -math.inf).softmax(0))
        steps.append(state := self.decoder(torch.cat([word, (weights[-1][..., None] * memory).sum(0)], 1), state))
    return torch.stack(steps), weights


def in_two_chunks(model, tokens):
    state, outputs = None, []
    for chunk in tokens.chunk(2):
        scores, state = model(chunk, state)
        state = tuple(part.detach() for part in state)
        outputs.append(scores)
    return (outputs, state), loss_of(outputs)


@animal(
    lambda rows: (words(rows, 8).T,), in_two_chunks, table=lambda: nn.Embedding(11, 4), rnn=lambda: nn.LSTM(4, 4, 2)
)
def truncated_backpropagation(self, tokens, state):
    self.rnn.flatten_parameters()
    output, state = self.rnn(self.table(tokens), state)
    return (output @ self.table.weight.T).view(-1, 11).log_softmax(1), state


@animal(
    lambda rows: ([" ".join("abc"[: 1 + row % 3] * (1 + row)) for row in range(rows)],),
    bag=lambda: nn.EmbeddingBag(3, 4),
)
def bag_of_words_from_strings(self, texts):
    rows = [[ord(word) - ord("a") for word in text.split()] for text in texts]
    offsets = torch.tensor([0, *map(len, rows[:-1])], device=self.bag.weight.device).cumsum(0)
    return self.bag(offsets.new_tensor([word for row in rows for word in row]), offsets)


def encoded(rows):
    return ({"input_ids": (tokens := words(rows)), "attention_mask": (tokens != 0).long()},)


def small_bert():
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    still = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    return transformers.BertModel(transformers.BertConfig(vocab_size=11, **sizes, **still))


@animal(encoded, bert=small_bert)
def sentence_encoder_that_fills_its_features(self, batch):
    batch["tokens"], mask = self.bert(**batch).last_hidden_state, batch["attention_mask"][..., None]
    batch["sentence"] = F.normalize((batch["tokens"] * mask).sum(1) / mask.sum(1))
    return batch


@animal(encoded, bert=small_bert, head=lambda: nn.Linear(8, 11))
def masked_language_model(self, batch):
    output = self.bert(**batch, output_hidden_states=True)
    return output, F.cross_entropy(self.head(output.last_hidden_state).mT, labels_of(batch["input_ids"]))
