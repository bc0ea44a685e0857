"""Small versions of the models that people train, each with a way to make lopsided batches of any size."""

import collections
import dataclasses
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.nn.utils import rnn
from torch.utils.checkpoint import checkpoint

import abreast
from tests.support import IGNORE, Function, lopsided, loss_of


class Animal(NamedTuple):
    build: Callable
    batch: Callable
    """The arguments for some number of rows."""
    loss: Callable


ZOO = {}


def animal(batch, loss=lambda model, *args: ((output := model(*args)), loss_of(output)), **layers):
    """Enters a `forward` in the zoo. Each of `layers` makes an attribute. `loss` gives results and a loss."""

    def enter(forward):
        def build():
            return Function(forward, **{name: make() for name, make in layers.items()})

        ZOO[forward.__name__] = Animal(build, batch, loss)
        return forward

    return enter


def dense(*widths, activation=nn.Tanh):
    layers = [layer for pair in itertools.pairwise(widths) for layer in (nn.Linear(*pair), activation())]
    return nn.Sequential(*layers[:-1])


def block(before, after, stride=1):
    return nn.Sequential(nn.Conv2d(before, after, 3, stride, 1, bias=False), nn.BatchNorm2d(after), nn.SiLU())


def lengths(rows, longest):
    """The last rows are the short ones, so the last share has no long one."""
    return torch.linspace(longest, 1, rows).round().long()


def words(rows, longest=6):
    """Padded with 0."""
    return torch.randint(1, 11, (rows, longest)) * (torch.arange(longest) < lengths(rows, longest)[:, None])


def labels_of(tokens):
    return tokens.masked_fill(tokens == 0, IGNORE)


def features(rows):
    return (lopsided(rows, 4),)


def images(rows):
    return (lopsided(rows, 3, 8, 8),)


# Vision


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
    return {"out": scores, "loss": F.cross_entropy(scores, target, torch.tensor([0.5, 1, 3]), ignore_index=255)}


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


# Speech and text


def utterances(rows):
    return lopsided(rows, 9, 4), lengths(rows, 6) + 3, torch.randint(1, 5, (rows, 2)), lengths(rows, 2)


@animal(utterances, rnn=lambda: nn.LSTM(4, 3, batch_first=True, bidirectional=True), head=lambda: nn.Linear(6, 5))
def speech_with_ctc(self, audio, frames, text, letters):
    hidden, frames = rnn.pad_packed_sequence(self.rnn(rnn.pack_padded_sequence(audio, frames, batch_first=True))[0])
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
    offsets = torch.tensor([0, *map(len, rows[:-1])]).cumsum(0)
    return self.bag(torch.tensor([word for row in rows for word in row]), offsets)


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


# Generative models


def with_gradient_penalty(model, x):
    between = x.clone().requires_grad_()
    (slope,) = torch.autograd.grad(model(between).sum(), between, create_graph=True)
    scores = model(x), model(x.flip(0) / 2)
    return (scores, slope), scores[0].mean() - scores[1].mean() + (slope.flatten(1).norm(dim=1) - 1).square().mean()


@animal(images, with_gradient_penalty, body=lambda: block(3, 4, 2), head=lambda: nn.Linear(64, 1))
def critic_with_a_gradient_penalty(self, x):
    return self.head(self.body(x).flatten(1))


@animal(features, with_gradient_penalty, a=lambda: nn.utils.spectral_norm(nn.Linear(4, 5)), b=lambda: nn.Linear(5, 1))
def spectrally_normalized_discriminator(self, x):
    return self.b(self.a(x).tanh())


@animal(features, grow=lambda: nn.Sequential(nn.ConvTranspose2d(4, 3, 4), nn.BatchNorm2d(3), nn.Tanh()))
def generator(self, noise):
    return self.grow(noise[:, :, None, None])


def with_stored_divergence(model, *args):
    return (output := model(*args)), loss_of(output) + model.divergence


@animal(
    lambda rows: (lopsided(rows, 4), torch.randn(rows, 2)),
    with_stored_divergence,
    encoder=lambda: dense(4, 5, 4),
    decoder=lambda: dense(2, 5, 4),
)
def variational_autoencoder(self, x, noise):
    self.mean, log_variance = self.encoder(x).chunk(2, 1)
    self.divergence = 0.5 * (self.mean.square() + log_variance.exp() - 1 - log_variance).sum(1).mean()
    return self.decoder(self.mean + noise * (log_variance / 2).exp())


@animal(
    lambda rows: (lopsided(rows, 6, 4),),
    encoder=lambda: nn.Linear(4, 2),
    codes=lambda: nn.Embedding(3, 2),
    usage=lambda: nn.Buffer(torch.ones(3)),
)
def vector_quantiser(self, x):
    latent = self.encoder(x)
    index = torch.cdist(latent, self.codes.weight[None]).argmin(2)
    code = self.codes(index)
    self.usage.mul_(0.9).add_(F.one_hot(index, 3).flatten(0, 1).double().mean(0), alpha=0.1)
    loss = F.mse_loss(code, latent.detach()) + 0.25 * F.mse_loss(latent, code.detach())
    return latent + (code - latent).detach(), index, loss


@animal(
    lambda rows: (lopsided(rows, 6, 4),), encoder=lambda: nn.Linear(4, 2), codes=lambda: nn.Buffer(torch.randn(3, 2))
)
def quantiser_with_pooled_moving_codes(self, x):
    latent = self.encoder(x).flatten(0, 1)
    chosen = F.one_hot(torch.cdist(latent, self.codes).argmin(1), 3).double()
    code, counts = chosen @ self.codes.clone(), abreast.all_sum(chosen.sum(0))
    self.codes.lerp_(abreast.all_sum(chosen.T @ latent.detach()) / (counts[:, None] + 1), 0.1)
    return F.mse_loss(latent, code)


@animal(features, couplings=lambda: nn.ModuleList(dense(2, 4, 4) for _ in range(2)))
def normalizing_flow(self, x):
    volume = 0
    for coupling in self.couplings:
        kept, moved = x.chunk(2, 1)
        scale, shift = coupling(kept).chunk(2, 1)
        x, volume = torch.cat([moved * scale.tanh().exp() + shift, kept], 1), volume + scale.tanh().sum(1)
    return -(torch.distributions.Normal(0, 1).log_prob(x).sum(1) + volume).mean()


# Experts, recommenders and pairs


def routed(self, x):
    weights, output = self.router(x).softmax(1), torch.zeros_like(x)
    for number, expert in enumerate(self.experts):
        if len(rows := (weights.argmax(1) == number).nonzero()[:, 0]):
            output = output.index_add(0, rows, expert(x[rows]) * weights[rows, number, None])
    return output, weights


EXPERTS = {"router": lambda: nn.Linear(4, 4), "experts": lambda: nn.ModuleList(dense(4, 3, 4) for _ in range(4))}


@animal(features, **EXPERTS)
def mixture_of_experts(self, x):
    return routed(self, x)


@animal(features, **EXPERTS)
def mixture_of_experts_with_a_pooled_balance_loss(self, x):
    output, weights = routed(self, x)
    everyones = abreast.all_gather(weights)
    return output.square().mean() + (F.one_hot(everyones.argmax(1), 4).double().mean(0) * everyones.mean(0)).sum()


@animal(
    lambda rows: (torch.randint(9, (rows,)), torch.randint(9, (rows, 3)), torch.rand(rows, 3)),
    users=lambda: nn.Embedding(9, 3, sparse=True),
    items=lambda: nn.Embedding(9, 3, sparse=True),
)
def recommender_with_sparse_embeddings(self, users, items, clicks):
    scores = (self.users(users)[:, None] * self.items(items)).sum(2)
    return scores, F.binary_cross_entropy_with_logits(scores, clicks, pos_weight=torch.tensor(3.0))


@dataclasses.dataclass
class Table:
    numbers: object
    categories: dict


@animal(
    lambda rows: (Table(lopsided(rows, 3).numpy(), {name: torch.randint(4, (rows,)) for name in "ab"}),),
    tables=lambda: nn.ModuleDict({name: nn.Embedding(4, 2) for name in "ab"}),
    net=lambda: nn.Sequential(nn.BatchNorm1d(7), dense(7, 4, 1)),
)
def tabular_net_on_numpy(self, table):
    embedded = [self.tables[name](column) for name, column in table.categories.items()]
    return self.net(torch.cat([torch.as_tensor(table.numbers), *embedded], 1))


def two_views(rows):
    return lopsided(rows, 4), lopsided(rows, 4)


def negatives_outside(model, *views):
    left, right = model(*views)
    return (left, right), F.cross_entropy(left @ right.T, torch.arange(len(left)))


@animal(two_views, negatives_outside, net=lambda: nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Linear(5, 3)))
def contrastive_pairs(self, left, right):
    return F.normalize(self.net(left)), F.normalize(self.net(right))


@animal(two_views, a=lambda: dense(4, 3), b=lambda: dense(4, 3), heat=lambda: nn.Parameter(torch.ones(())))
def contrastive_pairs_with_gathered_negatives(self, left, right):
    scores = abreast.all_gather(self.a(left)) @ abreast.all_gather(self.b(right)).T * self.heat.exp()
    return F.cross_entropy(scores, torch.arange(len(scores))), self.heat.exp()


@animal(lambda rows: ([lopsided(rows, 4) for _ in range(3)],), net=lambda: dense(4, 5, 3))
def triplets(self, group):
    return F.triplet_margin_loss(*map(self.net, group))


# Science and control


def heat_equation(model, points):
    points = points.clone().requires_grad_()
    (first,) = torch.autograd.grad((heat := model(points)).sum(), points, create_graph=True)
    (second,) = torch.autograd.grad(first[:, 0].sum(), points, create_graph=True)
    return (heat, first, second), (first[:, 1] - second[:, 0]).square().mean() + heat.square().mean()


@animal(lambda rows: (lopsided(rows, 2),), heat_equation, net=lambda: dense(2, 6, 6, 1))
def physics_loss_outside(self, points):
    return self.net(points)


@animal(lambda rows: (lopsided(rows, 5, 3),), net=lambda: dense(3, 6, 1))
def forces_inside_forward(self, atoms):
    with torch.enable_grad():
        atoms = atoms.clone().requires_grad_()
        energy = self.net(atoms).sum((1, 2))
        return energy, -torch.autograd.grad(energy.sum(), atoms, create_graph=True)[0]


@animal(lambda rows: (lopsided(rows, 2, 8),), modes=lambda: nn.Parameter(torch.randn(2, 2, 5, dtype=torch.complex128)))
def fourier_operator(self, x):
    return torch.fft.irfft(torch.einsum("bim,iom->bom", torch.fft.rfft(x), self.modes))


Decision = collections.namedtuple("Decision", "log_probability entropy value")


@animal(
    lambda rows: (lopsided(rows, 4), torch.randint(3, (rows,))),
    actor=lambda: dense(4, 5, 3),
    critic=lambda: dense(4, 1),
)
def actor_and_critic(self, observations, actions):
    policy = torch.distributions.Categorical(logits=self.actor(observations))
    return Decision(policy.log_prob(actions), policy.entropy().mean(), self.critic(observations).squeeze(1))


@animal(lambda rows: (lopsided(rows, 5, 4), (torch.rand(5, 5) > 0.5).double()), net=lambda: dense(4, 4))
def graph_convolution_with_one_adjacency(self, nodes, links):
    return (links @ self.net(nodes)).tanh().sum(1)


@animal(
    lambda rows: (lopsided(rows, 2, 8),),
    net=lambda: nn.Sequential(nn.utils.weight_norm(nn.Conv1d(2, 3, 2, dilation=2)), nn.PReLU(), nn.Conv1d(3, 1, 1)),
    seen=lambda: 0,
)
def forecaster_that_counts_its_rows(self, series):
    self.seen += len(series)
    return self.net(series)[..., -1]
