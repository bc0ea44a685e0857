"""Files that the first release saved still load, and give the plain model's results.

The files in `stored/` were written by `_write_files` below, with the code of commit 6cc59fe and torch 2.13:

    git archive 6cc59fe | tar -x -C DIR
    PYTHONPATH=DIR/src python tests/data_parallel/test_stored_files.py

They stand for the files that users have, so never write them again. If a test here fails, mend the library.
"""

import copy
from pathlib import Path

import torch
from torch import nn
from torch.testing import assert_close

import abreast

STORED = Path(__file__).with_name("stored")
WRAPPER, STATE_DICT = STORED / "data_parallel.pt", STORED / "parallelized_state_dict.pt"

# No number here is random, since a seed need not give the same ones in another release of torch.
X = torch.arange(72, dtype=torch.float64).sin().view(4, 3, 6) + torch.arange(24).view(4, 1, 6) / 8


def untrained():
    model = nn.Sequential(nn.Conv1d(3, 4, 1), nn.BatchNorm1d(4), nn.Tanh(), nn.Conv1d(4, 2, 1)).double()
    start = 0
    for parameter in model.parameters():
        parameter.detach().copy_(torch.arange(start, start + parameter.numel()).double().cos().view_as(parameter))
        start += parameter.numel()
    return model


def train_step(model, forward):
    model.zero_grad()
    forward(X).square().mean().backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    return model


def train_step_by_shares(model):
    """Train a plain model as `DataParallel` with `dim=2` does: only the first share updates the running statistics."""

    def forward(x):
        first, second = x.chunk(2, dim=2)
        buffers = copy.deepcopy(dict(model.named_buffers()))
        return torch.cat([model(first), torch.func.functional_call(model, buffers, second)], dim=2)

    return train_step(model, forward)


def test_a_wrapper_that_the_first_release_saved_loads_whole():
    wrapper = torch.load(WRAPPER, weights_only=False)
    assert type(wrapper) is abreast.DataParallel
    cpu = torch.device("cpu")
    assert (wrapper.device_ids, wrapper.output_device, wrapper.dim) == ([cpu, cpu], cpu, 2)
    assert_close(wrapper.module.state_dict(), train_step_by_shares(untrained()).state_dict())


def test_that_wrapper_trains_on_and_predicts_like_the_plain_model():
    wrapper = torch.load(WRAPPER, weights_only=False)
    train_step(wrapper, wrapper)
    plain = train_step_by_shares(train_step_by_shares(untrained()))
    assert_close(wrapper.module.state_dict(), plain.state_dict())
    assert_close(wrapper.eval()(X), plain.eval()(X))


def test_the_state_dict_of_a_model_that_the_first_release_parallelized_loads():
    plain, model = untrained(), abreast.parallelize(untrained(), ["cpu", "cpu"])
    train_step(plain, plain)
    try:
        model.load_state_dict(torch.load(STATE_DICT, weights_only=True))
        assert_close(model.state_dict(), plain.state_dict())
        assert_close(model.eval()(X), plain.eval()(X))
        assert abreast.status(model).split_calls == 1
    finally:
        abreast.release(model)


def _write_files():
    wrapper = abreast.DataParallel(untrained(), ["cpu", "cpu"], dim=2)
    model = abreast.parallelize(untrained(), ["cpu", "cpu"])
    with WRAPPER.open("xb") as file:
        torch.save(train_step(wrapper, wrapper), file)
    with STATE_DICT.open("xb") as file:
        torch.save(train_step(model, model).state_dict(), file)
    print(abreast.__file__, abreast.status(model))


if __name__ == "__main__":
    _write_files()
