"""Models whose rows meet inside `forward` are split, and give the plain model's results."""

import math
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.ao import quantization

from tests.support import Function, Twins, lopsided

ROWS = 16


def model_of(forward, **members):
    layers = {"encoder": nn.Sequential(nn.Linear(8, 16), nn.Tanh()), "head": nn.Linear(16, 4)}
    return Function(forward, **layers | members)


def assert_divided_and_plain(model, *batches, replicas=2, least=0.7):
    """Train on each batch from the same seeds, which must also leave the generators as the plain model does."""
    twins = Twins(model, replicas)
    for seed, arguments in enumerate(batches):
        twins.step(*arguments, seed=seed)
        assert twins.status.last_split_fraction >= least
    return twins


def rows(*shape, count=ROWS):
    return lopsided(count, *shape or (8,))


def contrastive(h, labels):
    h = F.normalize(h, dim=1)
    similarity = (h @ h.T / 0.5).masked_fill(torch.eye(len(h), dtype=torch.bool), -1e9)
    positives = (labels[:, None] == labels[None]).fill_diagonal_(False)
    return -((similarity.log_softmax(1) * positives).sum(1) / positives.sum(1).clamp(min=1)).mean()


def hardest_triplets(h, labels):
    distances, same = torch.cdist(h, h + 0.1), labels[:, None] == labels
    return F.relu((distances * same).amax(1) - distances.masked_fill(same, 99).amin(1) + 1).mean()


def decorrelation(h):
    z = (h - h.mean(0)) / (h.std(0) + 1e-4)
    return (z.T @ z / len(z) - torch.eye(z.shape[1])).square().sum()


def prototypes(h, labels):
    centres = torch.stack([h[labels == label].mean(0) for label in labels.unique()])
    return -torch.cdist(h, centres)


def sinkhorn(h):
    with torch.no_grad():
        q = h.exp().T
        for _ in range(3):
            q /= q.sum(1, keepdim=True)
            q /= q.sum(0, keepdim=True)
    return (q.T * h).sum(1).mean()


def cox(h, labels):
    risk = h[torch.argsort(labels + torch.arange(len(h)) / 99, descending=True), 0]
    return -(risk - risk.logcumsumexp(0)).mean()


MEETINGS = {
    "centring": lambda h, y: h - h.mean(0),
    "advantages": lambda h, y: (h[:, 0] - h[:, 0].mean()) / (h[:, 0].std() + 1e-8),
    "a softmax over the rows": lambda h, y: h.softmax(0),
    "a cumulative sum": lambda h, y: h.cumsum(0),
    "differences of neighbours": lambda h, y: h[1:] - h[:-1],
    "the first row as a reference": lambda h, y: h - h[0],
    "two halves as two views": lambda h, y: F.mse_loss(*h.chunk(2)) if len(h) % 2 == 0 else h,
    "the row's number": lambda h, y: h + torch.arange(len(h))[:, None],
    "a sum divided by len": lambda h, y: F.cross_entropy(h, y, reduction="sum") / len(h),
    "a floor under a mean": lambda h, y: h.square().sum(1).mean().clamp(min=7),
    "a function of a mean": lambda h, y: h.square().mean().sqrt(),
    "scaling by the maximum": lambda h, y: h / h.abs().max(),
    "a quantile": lambda h, y: h.clamp(max=h.detach().quantile(0.8)),
    "a masked mean for each column": lambda h, y: ((h * (h > 0)).sum(0) / (h > 0).sum(0).clamp(min=1)).mean(),
    "a count in Python": lambda h, y: h.sum() / int((y > 0).sum()),
    "a selection": lambda h, y: h[y > 0].mean(),
    "a selection that one share lacks": lambda h, y: (own := h[torch.arange(len(h)) < 2]).view(len(own), -1),
    "numbers of rows": lambda h, y: (h, (y > 0).nonzero(), h.argmax(0), h[:, 0].argsort()),
    "class weights from the batch": lambda h, y: F.cross_entropy(h, y, 1 / (1.0 + y.bincount(minlength=16))),
    "a loss with the old arguments": lambda h, y: F.cross_entropy(h, y, size_average=True, ignore_index=0),
    "a loss with byte labels": lambda h, y: F.cross_entropy(h.repeat(1, 10), (y + 154).to(torch.uint8)),
    "batchmean": lambda h, y: F.kl_div(h.log_softmax(1), h.flip(1).softmax(1), reduction="batchmean"),
    "dice": lambda h, y: 2 * (h.sigmoid() * F.one_hot(y, 16)).sum() / (h.sigmoid().sum() + len(y)),
    "the hardest rows": lambda h, y: h.square().sum(1).topk(min(8, len(h))).values.mean(),
    "in-batch negatives": lambda h, y: F.cross_entropy(h @ h.flip(1).T, torch.arange(len(h))),
    "a contrastive loss": contrastive,
    "the hardest triplets": hardest_triplets,
    "decorrelation": lambda h, y: decorrelation(h),
    "prototypes": prototypes,
    "Sinkhorn": lambda h, y: sinkhorn(h),
    "a partial likelihood": cox,
    "a balance loss": lambda h, y: (F.one_hot(h.argmax(1), 16).double().mean(0) * h.softmax(1).mean(0)).sum(),
    "a dict with a key for each row": lambda h, y: dict(enumerate(h)),
    "a shape that depends on the data": lambda h, y: h[:, : 2 + y[-1]],
    "a loop until all rows are small": lambda h, y: next(h / 2**k for k in range(99) if (h / 2**k).abs().max() < 0.1),
    "squeeze": lambda h, y: h[:, :1].squeeze(),
}


@pytest.mark.filterwarnings("ignore:size_average")
@pytest.mark.parametrize("way", MEETINGS)
def test_rows_that_meet_in(way, replicas):
    model = model_of(lambda self, x, y: MEETINGS[way](self.encoder(x), y))
    batches = [(rows(count=count), torch.arange(count) * 3 // count) for count in (ROWS, 3, 7)]
    assert_divided_and_plain(model, *batches, replicas=replicas, least=0.5)


DRAWS = {
    "torch": lambda self: torch.rand(()),
    "a distribution": lambda self: torch.distributions.Beta(2.0, 2.0).sample(),
    "NumPy": lambda self: np.random.beta(2, 2),
    "random": lambda self: random.random(),
    "a generator that forward seeds": lambda self: torch.rand((), generator=torch.Generator().manual_seed(7)),
    "the model's torch generator": lambda self: torch.rand((), generator=self.of_torch),
    "the model's NumPy generator": lambda self: self.of_numpy.random(),
    "the model's Random": lambda self: self.of_python.random(),
}


@pytest.mark.parametrize("source", DRAWS)
def test_mixup_and_noise_draw_what_the_plain_model_draws_from(source):
    def forward(self, x):
        weight, partners = DRAWS[source](self), torch.randperm(len(x))
        h = self.encoder(weight * x + (1 - weight) * x[partners] + torch.from_numpy(np.random.randn(*x.shape)))
        return h + torch.randn_like(h), torch.multinomial(h.softmax(1), 1), weight, partners

    own = {"of_torch": torch.Generator(), "of_numpy": np.random.default_rng(0), "of_python": random.Random(0)}
    assert_divided_and_plain(model_of(forward, **own), (rows(),), (rows(),), (rows(count=5),))


def test_a_count_is_of_the_rows_that_the_dropout_masks_gave():
    def forward(self, x, y):
        logits = self.head(F.dropout(self.encoder(x), 0.5))
        return logits, (logits.argmax(1) == y).float().sum()

    twins, y = Twins(model_of(forward)), torch.randint(4, (ROWS,))
    logits, right = twins.model(rows(), y)
    assert (right, twins.status.last_shares) == ((logits.argmax(1) == y).sum(), (8, 8))


def test_division_by_a_count_of_a_lists_items():
    def forward(self, x, targets):
        errors = sum((out - boxes).abs().sum() for out, boxes in zip(self.head(self.encoder(x)), targets, strict=True))
        return errors / sum(map(len, targets))

    assert_divided_and_plain(model_of(forward), (rows(), [torch.rand(1 + row // 5, 4) for row in range(ROWS)]))


def test_ghost_batch_norm(replicas):
    def forward(self, x):
        return torch.cat([self.norm(chunk) for chunk in self.encoder(x).chunk(math.ceil(len(x) / 6))])

    assert_divided_and_plain(model_of(forward, norm=nn.BatchNorm1d(16)), (rows(),), (rows(),), replicas=replicas)


def test_batch_norm_on_a_view_with_a_share_of_one_row():
    layers = {"conv": nn.Conv1d(2, 8, 3), "norm": nn.BatchNorm1d(4)}
    model = Function(lambda self, x: self.norm(self.conv(x).chunk(2, 1)[0]), **layers)
    assert_divided_and_plain(model, (rows(2, 9, count=3),))


def test_layers_and_losses_that_only_some_shares_have_rows_for(replicas):
    def forward(self, x, y, source):
        h, loss = self.encoder(x), 0
        for number, head in enumerate(self.heads):
            if (mine := source == number).any():
                loss = loss + F.cross_entropy(head(h[mine]), y[mine])
        return loss

    heads = nn.ModuleList(nn.Sequential(nn.Linear(16, 4, bias=False), nn.BatchNorm1d(4)) for _ in range(3))
    batches = [(rows(), torch.randint(4, (ROWS,)), torch.arange(ROWS) // run % 2) for run in (4, 8)]
    twins = assert_divided_and_plain(model_of(forward, heads=heads), *batches, replicas=replicas)
    assert twins.model.heads[2][0].weight.grad is None


@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize("first", [0, ROWS - 3], ids=["all rows", "none of the caller's"])
def test_a_learnt_attention_bias_gets_its_gradient_for(first, is_frozen):
    """Given no rows, attention leaves its mask out of the graph. On Ray, the caller never has any."""

    def forward(self, x):
        heads = self.encoder(x)[first:].view(-1, 1, 4, 4)
        return F.scaled_dot_product_attention(heads, heads, heads, self.bias.tanh())

    model = model_of(forward, bias=nn.Parameter(torch.randn(4, 4)))
    model.encoder.requires_grad_(not is_frozen)
    assert_divided_and_plain(model, [rows()], [rows()], least=0.5)


def test_a_branch_that_only_a_later_batch_takes():
    later = torch.rand(ROWS, 8)
    later[-1] *= 255
    model = model_of(lambda self, x: self.encoder(x / 255 if x.max() > 1 else x))
    assert_divided_and_plain(model, (torch.rand(ROWS, 8),), (later,))


def test_a_term_that_starts_after_some_steps():
    def forward(self, x):
        self.steps += 1
        return self.encoder(x).square().mean() + (self.encoder(x).var(0).mean() if self.steps > 8 else 0)

    assert_divided_and_plain(model_of(forward, steps=0), *((rows(),) for _ in range(10)))


@pytest.mark.parametrize("kind", [torch.tensor, list, np.array])
def test_trimming_to_the_longest_row(kind):
    model = model_of(lambda self, x, lengths: self.head(self.encoder(x[:, : max(lengths)]).mean(1)))
    assert_divided_and_plain(model, *((rows(10, 8), kind([2] * (ROWS - 1) + [most])) for most in (10, 7)))


def test_a_first_argument_with_one_row():
    model = model_of(lambda self, positions, x: self.encoder(x + positions - x.mean(0)))
    assert_divided_and_plain(model, (torch.randn(1, 8), rows()))


def test_a_buffer_with_a_value_for_each_row():
    model = model_of(lambda self, x: self.encoder(x) + self.state, state=nn.Buffer(rows(16)))
    assert_divided_and_plain(model, (rows(),))


def test_messages_along_edges_between_the_shares(replicas):
    def forward(self, nodes, edges):
        return self.head(torch.zeros(len(nodes), 16).index_add(0, edges[1], self.encoder(nodes)[edges[0]]))

    assert_divided_and_plain(model_of(forward), (rows(), torch.randint(ROWS, (2, 23))), replicas=replicas)


def test_experts_with_a_capacity(replicas):
    def forward(self, x):
        h = self.encoder(x).flatten(0, 1)
        weights, choices = self.head(h).softmax(1).max(1)
        output = torch.zeros_like(h)
        for number, expert in enumerate(self.experts):
            chosen = (choices == number).nonzero()[: len(h) // 4, 0]
            output[chosen] += expert(h[chosen]) * weights[chosen, None]
        return output

    model = model_of(forward, experts=nn.ModuleList(nn.Linear(16, 16) for _ in range(4)))
    assert_divided_and_plain(model, (rows(3, 8),), (rows(3, 8, count=5),), replicas=replicas, least=0.9)


def test_a_queue_of_earlier_rows():
    def forward(self, x):
        h = self.encoder(x)
        scores, start = h @ self.queue.clone(), int(self.pointer)
        self.queue[:, start : start + len(h)] = h.detach().T
        self.pointer[0] = (start + len(h)) % self.queue.shape[1]
        return scores

    buffers = {"queue": nn.Buffer(torch.randn(16, 2 * ROWS)), "pointer": nn.Buffer(torch.zeros(1, dtype=torch.long))}
    assert_divided_and_plain(model_of(forward, **buffers), *((rows(),) for _ in range(3)))


def test_a_codebook_that_follows_a_moving_average():
    def forward(self, x):
        h = self.encoder(x)
        chosen = F.one_hot(torch.cdist(h, self.codes).argmin(1), 5).to(h.dtype)
        nearest = chosen @ self.codes
        self.counts = 0.9 * self.counts + 0.1 * chosen.sum(0)
        self.codes = self.codes.lerp(chosen.T @ h.detach() / self.counts[:, None], 0.1)
        return h + (nearest - h).detach()

    buffers = {"codes": nn.Buffer(torch.randn(5, 16) / 2), "counts": nn.Buffer(torch.ones(5))}
    assert_divided_and_plain(model_of(forward, **buffers), *((rows(),) for _ in range(3)))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:Please use quant_min", "ignore:_aminmax")
@pytest.mark.parametrize("version", [0, 1], ids=["with observers", "fused"])
def test_quantisation_aware_training(version):
    torch.set_default_dtype(torch.float32)
    model = nn.Sequential(quantization.QuantStub(), nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4))
    model.qconfig = quantization.get_default_qat_qconfig("x86", version)
    assert_divided_and_plain(quantization.prepare_qat(model), *((rows(count=64),) for _ in range(3)))


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_bags_of_words_that_lie_end_to_end(mode, replicas):
    layers = {"bags": nn.EmbeddingBag(30, 8, mode=mode)}
    model = model_of(lambda self, words, offsets: self.encoder(self.bags(words, offsets)), **layers)
    batch = torch.randint(30, (19,)), torch.tensor([0, 1, 1, 7, 9, 18])
    assert_divided_and_plain(model, batch, batch, replicas=replicas)
