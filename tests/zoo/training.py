"""Each model of the zoo is trained beside its plain twin, on whatever devices."""

from functools import partial

import torch

from tests.nested import map_tensors
from tests.support import Twins, copy_of_arguments
from tests.zoo import ZOO


def assert_trains_like_plain(name, devices, home="cpu", sizes=(6, 7, 4, 41)):
    """6 rows are as many as most of the sequences are long, and 4 as most of the layers are wide."""
    build, batch, loss = ZOO[name]
    twins = Twins.built_by(lambda: build().to(home), devices)
    optimizers = {model: torch.optim.SGD(model.parameters(), lr=0.003, momentum=0.5) for model in twins}

    def train(model, arguments):
        optimizers[model].zero_grad()
        results, total = loss(model, *copy_of_arguments(arguments)[0])
        total.backward()
        optimizers[model].step()
        return results

    def evaluate(model, arguments):
        return loss(model.eval(), *copy_of_arguments(arguments)[0])[0]

    for action, rows in (*((train, size) for size in sizes), (evaluate, 5)):
        arguments = map_tensors(lambda tensor: tensor.to(home), batch(rows))
        twins.compare(partial(action, arguments=arguments))
        assert sum(twins.status.last_shares) == rows
        # With few rows, the work on the weights alone counts for more, as in spectral normalization.
        assert twins.status.last_split_fraction >= (0.9 if rows > 40 else 0.5)
