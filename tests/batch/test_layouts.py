"""Finding where the rows are."""

import numpy as np
import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pack_sequence, pad_packed_sequence, pad_sequence

from tests.support import Function, Twins, assert_split_like_plain, lopsided, mlp


def time_first(rows, steps, *shape):
    return lopsided(rows, steps, *shape).transpose(0, 1).contiguous()


def assert_rows(twins, rows):
    assert sum(twins.status.last_shares) == rows


@pytest.mark.parametrize("first", [(7, 6), (6, 6), (2, 6), (2, 2), (4, 4), (5, 5)], ids=str)
def test_time_first_input_with_its_state_whatever_sizes_coincide(first, replicas):
    twins = Twins(nn.LSTM(4, 4, num_layers=2), replicas)
    for rows, steps in (first, (9, 3), (3, 3), (2, 5)):
        state = tuple(time_first(rows, 2, 4).requires_grad_() for _ in range(2))
        twins.step(time_first(rows, steps, 4).requires_grad_(), state)
        assert_rows(twins, rows)


@pytest.mark.parametrize("rows_first", [(6, 7), (7, 6)])
def test_a_square_mask_and_positions_as_large_as_the_batch(rows_first, replicas):
    def forward(self, mask, x, positions, padding):
        return self.layer(x + self.places(positions), src_mask=mask, src_key_padding_mask=padding)

    layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0, batch_first=True)
    twins = Twins(Function(forward, layer=layer, places=nn.Embedding(6, 4)), replicas)
    for rows in rows_first:
        padding = torch.arange(6) >= torch.randint(1, 7, (rows, 1))
        twins.step(torch.ones(6, 6).triu(1).bool(), lopsided(rows, 6, 4), torch.arange(6)[None], padding)
        assert_rows(twins, rows)


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
def test_a_time_first_transformer_in_which_every_size_is_the_same():
    twins = Twins(nn.Transformer(6, 2, 1, 1, 6, dropout=0))
    padding, causal = torch.arange(6) >= torch.randint(1, 7, (6, 1)), torch.ones(6, 6).triu(1).bool()
    masks = {f"{name}_key_padding_mask": padding.clone() for name in ("src", "tgt", "memory")}
    twins.step(time_first(6, 6, 6), time_first(6, 6, 6), torch.zeros(6, 6).bool(), causal, **masks)


def test_class_weights_as_many_as_the_rows():
    twins = Twins(Function(lambda self, x, weights: self.net(x) * weights, net=mlp()))
    for rows in (3, 6):
        twins.step(lopsided(rows, 4), torch.tensor([1.0, 2, 3], requires_grad=True))


def test_a_batch_on_the_last_axis():
    assert_split_like_plain(
        Function(lambda self, x: self.net(x.permute(2, 0, 1)).sum(2), net=mlp()), torch.randn(1, 4, 7)[[0, 0]]
    )


def test_a_time_first_output_that_is_flattened(replicas):
    model = Function(lambda self, x: self.rnn(x)[0].flatten(0, 1), rnn=nn.GRU(4, 3))
    assert_split_like_plain(model, time_first(7, 3, 4), devices=replicas)


@pytest.mark.parametrize("first_rows", [1, 4])
def test_a_time_first_batch_of_one_row_runs_whole_without_a_warning(first_rows):
    twins = Twins(nn.GRU(4, 3))
    for rows in (first_rows, 1, 1, 6):
        twins.step(time_first(rows, 5, 4), split=rows > 1)
        assert_rows(twins, rows)


def test_numpy_arrays_as_arguments_and_outputs(replicas):
    def forward(self, x, names, scale):
        y = self.net(torch.from_numpy(x * scale).T)
        return y, y.detach().numpy(), y.detach().numpy().mean(), np.char.upper(names), np.arange(2)

    names = np.array(list("abcdefg"))
    arguments = lopsided(7, 4).numpy().T, names, np.arange(4.0)[:, None]
    assert_split_like_plain(Function(forward, net=mlp()), *arguments, devices=replicas)


def test_lists_with_one_item_a_row(replicas):
    def forward(self, texts, images, targets, lengths):
        rows = [
            self.net(image).mean(0) * len(text) * n / 50 for text, image, n in zip(texts, images, lengths, strict=True)
        ]
        found = [{"boxes": t["boxes"] * row.sum(), "name": t["name"]} for t, row in zip(targets, rows, strict=True)]
        return (
            torch.stack(rows),
            found,
            [text[::-1] for text in texts],
            tuple([row.argmax().item()] * 2 for row in rows),
        )

    twins = Twins(Function(forward, net=mlp()), replicas)
    for rows in (7, 2, 4, 3):
        images = [torch.randn(row + 1, 4, requires_grad=True) for row in range(rows)]
        targets = [{"boxes": torch.randn(row % 3, 2, requires_grad=True), "name": str(row)} for row in range(rows)]
        twins.step([f"row {'x' * row}" for row in range(rows)], images, targets, lengths=tuple(range(1, rows + 1)))


def test_a_list_of_strings_alone():
    model = Function(
        lambda self, texts: self.table(torch.tensor([len(text) for text in texts])), table=nn.Embedding(9, 2)
    )
    assert_split_like_plain(model, ["a", "bb", "ccc", "", "dd"])


def test_a_tensor_that_is_in_several_rows_or_lists_gets_its_gradient_once():
    shared = torch.randn(4, requires_grad=True)
    model = Function(lambda self, a, b: self.net(torch.stack(a) * torch.stack(b)), net=mlp())
    assert_split_like_plain(model, [shared, torch.randn(4)] * 3, [shared] * 6)


@pytest.mark.parametrize("rows", [2, 3])
def test_a_list_of_settings_or_of_batches_as_long_as_the_batch(rows):
    def forward(self, x, scales, skips):
        return [self.net(x) * scale + skip for scale, skip in zip(scales, skips, strict=True)]

    twins = Twins(Function(forward, net=mlp()))
    for count in (rows, 7):
        twins.step(lopsided(count, 4), [1.0, 2.0, 4.0][:rows], [lopsided(count, 3) for _ in range(rows)])
        assert_rows(twins, count)


def test_a_list_of_selected_rows_that_is_empty_at_first():
    twins = Twins(Function(lambda self, x: [self.net(row) for row in x if row[0] > 50], net=mlp()))
    twins.step(x := lopsided(8, 4))
    x[[0, 5, 7], 0] = 99
    twins.step(x)


@pytest.mark.parametrize("lengths", [(2, 5, 1, 5, 3, 2, 2), (5, 5, 3, 2, 2, 1, 1), (3,) * 7], ids=str)
@pytest.mark.parametrize("enforce_sorted", [False, True])
def test_a_packed_sequence_in_and_out(lengths, enforce_sorted, replicas):
    twins = Twins(nn.GRU(4, 3, bidirectional=True), replicas)
    for sizes in (lengths, (1, 4, 2, 4)):
        rows = [torch.randn(size, 4) for size in (sorted(sizes)[::-1] if enforce_sorted else sizes)]
        packed = pack_sequence(rows, enforce_sorted)
        packed.data.requires_grad_()
        twins.step(packed, time_first(len(rows), 2, 3))


def padding_inside(self, x, lengths):
    packed = self.rnn(pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))[0]
    padded = pad_packed_sequence(packed, batch_first=True)[0]
    return packed, self.head(padded), self.head(pad_sequence([row[:n] for row, n in zip(padded, lengths, strict=True)]))


@pytest.mark.parametrize("form", [torch.tensor, list])
@pytest.mark.parametrize("verify", [True, False])
def test_padding_inside_forward_reaches_the_whole_batchs_longest_row(form, verify, replicas):
    model = Function(padding_inside, rnn=nn.GRU(4, 3), head=nn.Linear(3, 2))
    twins = Twins(model, replicas, verify=verify, out_dims=(0, 0, 1))
    for lengths in ([5] * 6, [2, 5, 1, 2, 3, 2], [1, 1, 1, 2, 2, 4]):
        twins.step(lopsided(6, 5, 4), form(lengths))


def test_a_batch_encoding_with_its_records():
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate("_abc")}, unk_token="_"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenize = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="_")

    def forward(self, batch):
        words = [batch.word_ids(row).count(None) for row in range(len(batch.input_ids))]
        return self.table(batch["input_ids"]) * batch.attention_mask[..., None], words

    twins = Twins(Function(forward, table=nn.Embedding(4, 2)))
    for texts in (["a b c", "c", "b b", "a", "c a"], ["a", "b c"]):
        batch = tokenize(texts, padding=True, return_tensors="pt")
        twins.compare(lambda model, batch=batch: model(batch))


def test_a_sequence_length_and_a_batch_size_that_keep_changing():
    twins = Twins(nn.GRU(4, 3))
    for step in range(20):
        twins.step(time_first(rows := 4 + step % 5, 2 + step * 7 % 23, 4))
        assert_rows(twins, rows)


def test_a_loop_over_time_first_steps_shows_where_the_rows_are():
    def forward(self, x):
        state = None
        for step in x:
            state = self.cell(step, state)
        return state

    assert_rows(assert_split_like_plain(Function(forward, cell=nn.GRUCell(4, 3)), time_first(6, 8, 4)), 6)
