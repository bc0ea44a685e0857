"""The drop-in scatters arguments and gathers outputs of many shapes."""

import collections
import dataclasses
import types

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils.rnn import pack_sequence

import abreast
from tests.data_parallel.support import assert_like_plain, on_cpu
from tests.support import Function, assert_same, lopsided, mlp

Pair = collections.namedtuple("Pair", "left right")
TWO = ["cpu"] * 2


@dataclasses.dataclass(frozen=True, slots=True)
class Sample:
    """A batch may come as a frozen dataclass with `__slots__`, like this one."""

    x: object
    tag: str = "train"


def returning(*outputs):
    """Return a module that returns `outputs[rank]`, given `torch.arange(replicas)`."""
    return Function(lambda self, rank: outputs[int(rank)])


@pytest.mark.parametrize(("rows", "sizes"), [(8, [2] * 4), (7, [2, 2, 2, 1]), (5, [2, 2, 1]), (1, [1]), (0, [0] * 4)])
def test_rows_are_dealt_out_as_by_torch(rows, sizes):
    shares = abreast.scatter(torch.arange(rows), ["cpu"] * 4)
    assert isinstance(shares, tuple)
    assert list(map(len, shares)) == sizes


def nestings(leaves):
    def branches(inner):
        return st.one_of(
            st.lists(inner, max_size=3),
            st.lists(inner, max_size=3).map(tuple),
            st.dictionaries(st.sampled_from("abc"), inner),
            st.builds(Pair, inner, inner),
            st.builds(Sample, inner),
        )

    return st.recursive(leaves, branches, max_leaves=8)


@given(st.data(), st.integers(0, 9), st.integers(1, 4), st.sampled_from([0, 1, -1]))
def test_gather_undoes_scatter(data, rows, replicas, dim):
    tensors = st.integers(1, 3).map(lambda width: torch.randn(rows, width).movedim(0, dim))
    value = data.draw(nestings(tensors | st.sampled_from([None, 3, 0.5, True, "text"])))
    found = abreast.gather(abreast.scatter(value, ["cpu"] * replicas, dim), "cpu", dim)
    assert repr(found) == repr(value)


def test_fewer_rows_than_devices_with_keyword_arguments(wrap, devices):
    module = Function(lambda self, x, *, scale, shift=0: self.net(x) * scale + shift, net=mlp())
    rows = len(devices) - 1
    assert_like_plain(wrap, module, devices, lopsided(rows, 4), scale=2, shares=rows)
    assert_like_plain(wrap, module.cpu(), devices, x=lopsided(1, 4), scale=2, shift=lopsided(1, 3), shares=1)


def test_no_arguments(wrap, devices):
    assert_like_plain(wrap, Function(lambda self: self.net.weight * 2, net=nn.Linear(2, 2)), devices, shares=1)
    assert abreast.scatter_kwargs((), None, devices) == ((), ())


def test_without_tensors_every_device_runs(wrap, devices):
    module = Function(lambda self, rows: self.net.weight[:rows], net=nn.Linear(2, 2)).to(devices[0])
    assert wrap(module, devices)(1).shape == (len(devices), 2)


def test_empty_containers(wrap, devices):
    module = Function(lambda self, x, extras, more: (self.net(x["data"]), x["unused"], extras, more), net=mlp())
    assert_like_plain(wrap, module, devices, {"data": lopsided(6, 4), "unused": []}, (), more={})


def test_a_tensor_without_axes_or_with_one_row_reaches_every_replica(wrap, devices):
    module = Function(lambda self, scale, x, shift: self.net(x * scale + shift), net=mlp())
    scale, shift = torch.tensor(0.5, requires_grad=True), torch.randn(1, 4, requires_grad=True)
    assert_like_plain(wrap, module, devices, scale, lopsided(6, 4), shift)


def test_dataclasses_and_named_tuples_keep_their_types(wrap, devices):
    def forward(self, sample):
        return Pair(Sample(self.net(sample.x.left), sample.tag), collections.OrderedDict(max=sample.x.right.max(1)))

    assert_like_plain(wrap, Function(forward, net=mlp()), devices, Sample(Pair(lopsided(6, 4), lopsided(6, 2)), "test"))


def test_other_objects_reach_every_replica_as_they_are():
    objects = [types.SimpleNamespace(table=torch.ones(4)), Sample(3), np.ones(4), {}, "text"]
    for share in abreast.scatter([torch.ones(4), *objects], TWO):
        assert list(map(id, share[1:])) == list(map(id, objects))


@pytest.mark.parametrize("family", ["gpt2", "t5"])
def test_batch_encoding_and_model_output(wrap, devices, family):
    words = torch.randint(20, (6, 5))
    batch = transformers.BatchEncoding({"input_ids": words, "attention_mask": (words != 3).long()})
    if family == "gpt2":
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=20, n_embd=8, n_layer=2, n_head=2))
    else:
        sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 2, "num_heads": 2}
        model = transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=20, **sizes))
        batch["decoder_input_ids"] = words.flip(1)

    def forward(self, batch):
        assert type(batch) is transformers.BatchEncoding
        return self.model(**batch, output_hidden_states=True)

    module = Function(forward, model=model).eval().to(devices[0])
    parallel = wrap(module, devices)
    found, again, expected = parallel(batch), parallel(batch), module(batch.to(devices[0]))
    assert type(found) is type(expected)
    assert found.logits is found["logits"]
    assert type(found.past_key_values) is type(expected.past_key_values)
    for output in (found, again):
        for key, value in expected.items():
            listed = list if key == "past_key_values" else lambda value: value
            assert_same(listed(output[key]), listed(value))


def test_none_and_numbers_as_outputs(wrap, devices):
    module = Function(lambda self, x: (self.net(x), None, 3, 0.5, True, "done"), net=mlp())
    assert_like_plain(wrap, module, devices, lopsided(6, 4))
    assert wrap(Function(lambda self, x: None), devices)(lopsided(6, 4)) is None


def test_numbers_that_differ_become_a_vector(wrap):
    torch.set_default_dtype(torch.float32)
    counts, means = wrap(returning((1, 0), (2, 0.1)), TWO)(torch.arange(2))
    assert (counts.tolist(), means.tolist()) == ([1, 2], [0, 0.1])


def test_scalars_are_gathered_into_a_vector(wrap, devices):
    x = lopsided(6, 4).requires_grad_()
    with pytest.warns(UserWarning, match="gather along dimension 0.*scalars for output") as caught:
        sums = wrap(Function(lambda self, x: x.sum()), devices)(x)
    assert not caught[0].filename.startswith(abreast.__path__[0])
    assert_same(sums.cpu(), x.view(len(devices), -1).sum(1))
    sums.sum().backward()
    assert x.grad.eq(1).all()


def test_outputs_of_different_dtypes_are_not_rounded(wrap):
    assert wrap(returning(torch.tensor([0]), torch.tensor([0.5])), TWO)(torch.arange(2)).tolist() == [0, 0.5]


def test_keys_may_come_in_any_order(wrap):
    a, b = torch.zeros(1), torch.ones(1)
    output = wrap(returning({"a": a, "b": b}, {"b": b, "a": a}), TWO)(torch.arange(2))
    assert {key: value.tolist() for key, value in output.items()} == {"a": [0, 0], "b": [1, 1]}


@pytest.mark.parametrize("dim", [1, -2])
def test_a_batch_on_another_axis(wrap, devices, dim):
    module, x = mlp(), torch.randn(5, 6, 4)
    expected, lengths = module(x), []
    module.register_forward_pre_hook(lambda _, args: lengths.append(args[0].shape[:2]))
    assert_same(on_cpu(wrap(module.to(devices[0]), devices, dim=dim)(x)), expected)
    assert lengths == [(5, 6 // len(devices))] * len(devices)


ONE = torch.ones(1, 2)


@pytest.mark.parametrize(
    ("first", "second", "error", "message"),
    [
        ({"a": ONE}, {"a": ONE, "b": ONE}, ValueError, r"Replica 1 returned output\['b'\], but replica 0 did not"),
        ({"a": ONE}, {"b": ONE}, ValueError, r"Replica 0 returned output\['a'\], but replica 1 did not"),
        ([[ONE, ONE]], [[ONE]], ValueError, r"Replica 0 returned output\[0\]\[1\]"),
        (Pair(1, None), Pair(1, ONE), TypeError, "output.right is of type NoneType in replica 0, but Tensor in"),
        (Sample(ONE), Sample(ONE.T), RuntimeError, r"output.x has shape \(1, 2\) in replica 0, but \(2, 1\) in"),
        (ONE.sum(), ONE[0], RuntimeError, r"output has shape \(\) in replica 0"),
        (["cat"], ["dog"], TypeError, r"output\[0\] is of type str and differs"),
        (np.ones(1), np.ones(1), TypeError, "output is of type ndarray"),
        (pack_sequence([ONE]), pack_sequence([ONE]), TypeError, "PackedSequence.*Pad it"),
    ],
)
def test_mismatched_outputs_name_the_culprit(wrap, first, second, error, message):
    with pytest.raises(error, match=message):
        wrap(returning(first, second), TWO)(torch.arange(2))


@pytest.mark.parametrize(
    ("mask", "dim", "error", "message"),
    [
        (torch.ones(4), 0, ValueError, r"args\[0\] has 6 rows on dim 0 and makes 3 shares, but kwargs\['mask'\] has 4"),
        (torch.ones(6), 1, IndexError, r"kwargs\['mask'\] has shape \(6,\), so it cannot be cut along dim 1"),
        (torch.eye(6).to_sparse(), 0, RuntimeError, r"kwargs\['mask'\] is of layout torch.sparse_coo"),
        (pack_sequence([ONE] * 6), 0, TypeError, r"kwargs\['mask'\] is a PackedSequence"),
    ],
)
def test_arguments_that_cannot_be_dealt_out_name_the_culprit(wrap, mask, dim, error, message):
    with pytest.raises(error, match=message):
        wrap(mlp(), ["cpu"] * 3, dim=dim)(torch.ones(6, 6), mask=mask)
