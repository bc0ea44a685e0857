"""torch_geometric's graphs and tensordict's collections are split, and give the plain model's results."""

import copy

import pytest
import torch
import torch_geometric.nn as gnn
from tensordict import TensorDict, lazy_stack, tensorclass
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_geometric.data import Batch, Data, HeteroData

from abreast._engine import Engine
from tests.support import Function, Twins, lopsided, run_script

WIDTH = 16


def assert_divided_and_plain(model, *batches):
    twins = model if isinstance(model, Twins) else Twins(model, 3)
    for seed, arguments in enumerate(batches):
        twins.step(*arguments, seed=seed)
        assert twins.status.last_split_fraction >= 0.9
    return twins


def graph(nodes, edges):
    return Data(x=(lopsided(nodes, WIDTH) + nodes / 5) / 10, edge_index=torch.randint(nodes, (2, edges)), name="graph")


def graphs():
    """Of uneven sizes, and with nodes that have no edges."""
    return [graph(*sizes) for sizes in [(3, 6), (17, 30), (1, 0), (9, 4), (30, 70), (6, 12), (12, 9)]]


def batch():
    return Batch.from_data_list(graphs())


def local_layer():
    class Difference(gnn.MessagePassing):
        def __init__(self):
            super().__init__(aggr="max")
            self.linear = nn.Linear(WIDTH, WIDTH)

        def forward(self, x, edge_index):
            return self.propagate(edge_index, x=x)

        def message(self, x_i, x_j):
            return self.linear(x_j - x_i)

    return Difference()


LAYERS = {
    "gcn": lambda: gnn.GCNConv(WIDTH, WIDTH),
    "sage": lambda: gnn.SAGEConv(WIDTH, WIDTH),
    "gat": lambda: gnn.GATConv(WIDTH, WIDTH // 4, heads=4),
    "gin": lambda: gnn.GINConv(nn.Linear(WIDTH, WIDTH), train_eps=True),
    "local": local_layer,
    "sequential": lambda: gnn.Sequential("x, edges", [(gnn.GraphConv(WIDTH, WIDTH), "x, edges -> x"), nn.Tanh()]),
}


class Classifier(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.first, self.norm, self.second = layer(), gnn.BatchNorm(WIDTH), layer()
        self.head = nn.Linear(3 * WIDTH, 3)

    def forward(self, data):
        data = Batch.from_data_list(data) if isinstance(data, list) else data
        h = self.second(self.norm(self.first(data.x, data.edge_index)).relu(), data.edge_index)
        pools = gnn.global_mean_pool, gnn.global_max_pool, gnn.global_add_pool
        return self.head(torch.cat([pool(h, data.batch) for pool in pools], 1) / 30)


@pytest.mark.parametrize("name", LAYERS)
def test_a_batch_a_list_and_a_single_graph_are_split(name):
    assert_divided_and_plain(Classifier(LAYERS[name]), [batch()], [graphs()], [graph(50, 200)])


@pytest.mark.parametrize("name", ["gcn", "sage", "gat"])
def test_the_graphs_of_a_batch_exchange_no_messages(name):
    model = Function(lambda self, data: self.layer(data.x, data.edge_index), layer=LAYERS[name]())
    twins = assert_divided_and_plain(model, [batch()])
    assert twins.status.last_shares == (2, 2, 3)
    assert not Engine.of(twins.model).last_report.exchanged


def test_a_loop_over_graphs_of_equal_size_is_split():
    def forward(self, items):
        return torch.stack([self.layer(item.x, item.edge_index).mean(0) for item in items])

    twins = assert_divided_and_plain(Function(forward, layer=LAYERS["gcn"]()), [[graph(6, 9) for _ in range(4)]])
    assert sum(twins.status.last_shares) == 4


def test_lazy_graph_layers_are_split_from_the_first_call():
    assert_divided_and_plain(Twins.built_by(lambda: Classifier(lambda: gnn.SAGEConv(-1, WIDTH)), 3), [batch()])


def test_a_graph_keeps_its_identity_and_what_forward_sets_on_it():
    def forward(self, data):
        data = Batch.from_data_list(data) if isinstance(data, list) else data
        data.x, data._depth = self.layer(data.x, data.edge_index), 1
        del data.name
        return data, copy.copy(data), Data(x=data.x.tanh())

    given = batch()
    given.x.requires_grad_()
    twins = assert_divided_and_plain(Function(forward, layer=LAYERS["gcn"]()), [given], [graphs()])
    same, duplicate, _ = twins.model(given)
    assert same is given
    assert (given._depth, "name" in given, given.x.grad_fn is None) == (1, False, False)
    assert duplicate._store._parent() is duplicate


def test_a_checkpointed_layer_sees_what_forward_has_set_on_its_argument():
    def forward(self, data):
        data.x = self.linear(data.x)
        return checkpoint(lambda it: self.layer(it.x, it.edge_index).tanh(), data, use_reentrant=False)

    assert_divided_and_plain(Function(forward, linear=nn.Linear(WIDTH, WIDTH), layer=LAYERS["sage"]()), [batch()])


def test_graphs_with_several_types_of_node_are_split():
    def typed(nodes):
        data = HeteroData()
        data["user"].x, data["item"].x = lopsided(nodes, WIDTH) / 10, lopsided(nodes + 2, WIDTH) / 10
        data["user", "buys", "item"].edge_index = torch.randint(nodes, (2, 2 * nodes))
        return data

    def forward(self, data):
        data["result"].x = self.layer(data.x_dict, data.edge_index_dict)["item"]
        return data

    model = Function(forward, layer=gnn.HeteroConv({("user", "buys", "item"): gnn.SAGEConv((WIDTH, WIDTH), WIDTH)}))
    assert_divided_and_plain(model, [Batch.from_data_list(list(map(typed, (3, 9, 20, 5))))], [typed(30)])


def steps(*size):
    entries = {"observation": lopsided(*size, WIDTH) / 10, "next": {"reward": lopsided(*size)}, "task": "walk"}
    return TensorDict(entries, size)


@tensorclass
class Sample:
    observation: torch.Tensor
    value: torch.Tensor | None = None


def test_a_tensordict_keeps_its_identity_and_the_keys_that_forward_sets():
    def forward(self, given):
        given["value"] = self.linear(given["observation"])
        given["next", "value"] = given["value"] * given.pop(("next", "reward")).unsqueeze(-1)
        return given, given.select("value", "task").flatten()

    batches = steps(7), steps(5, 3), lazy_stack([steps(3) for _ in range(4)])
    twins = assert_divided_and_plain(Function(forward, linear=nn.Linear(WIDTH, WIDTH)), *zip(batches))
    given = steps(6)
    same, selected = twins.model(given)
    assert same is given
    assert set(given["next"].keys()) == {"value"}
    assert (selected.batch_size, selected["task"]) == ((6,), "walk")


def test_a_locked_tensordict_shows_the_keys_that_were_set_while_it_was_unlocked():
    def forward(self, given):
        with given.unlock_():
            given["value"] = self.linear(given["observation"])
        return given

    twins = assert_divided_and_plain(Function(forward, linear=nn.Linear(WIDTH, WIDTH)), [steps(7).lock_()])
    given = steps(7).lock_()
    assert "value" not in given.sorted_keys
    assert "value" in twins.model(given).sorted_keys
    assert given.is_locked


def test_a_tensor_class_is_split():
    def forward(self, sample):
        sample.value = self.linear(sample.observation)
        return sample, Sample(sample.value.tanh(), batch_size=sample.batch_size)

    sample = Sample(lopsided(7, WIDTH), batch_size=[7])
    assert_divided_and_plain(Function(forward, linear=nn.Linear(WIDTH, WIDTH)), [sample])


def test_tensordict_modules_are_split():
    model = TensorDictSequential(
        TensorDictModule(nn.Linear(WIDTH, WIDTH), ["observation"], [("next", "hidden")]),
        TensorDictModule(nn.BatchNorm1d(WIDTH), [("next", "hidden")], ["normal"]),
        TensorDictModule(lambda h, reward: h * reward[:, None], ["normal", ("next", "reward")], ["value"]),
    )
    assert_divided_and_plain(model, [steps(7)], [steps(10)])


def test_without_tracking_these_batches_are_tracked_after_all():
    Twins(Classifier(LAYERS["gcn"]), 3, verify=False).step(batch())
    module = TensorDictModule(nn.Linear(WIDTH, 2), ["observation"], ["value"])
    Twins(module, 3, verify=False).step(steps(7))


@pytest.mark.own_workers
@pytest.mark.slow
def test_layers_whose_code_is_generated_in_a_script(tmp_path):
    source = """
        import copy, torch, abreast
        from torch import Tensor
        from torch_geometric.nn import MessagePassing, Sequential

        class Layer(MessagePassing):
            def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
                return self.propagate(edge_index, x=x)

            def message(self, x_j: Tensor) -> Tensor:
                return x_j.sin()

        if __name__ == "__main__":  # `Sequential` imports the file that has called it.
            plain = Sequential("x, edges", [(torch.nn.Linear(4, 4), "x -> x"), (Layer(), "x, edges -> x")])
            model = abreast.parallelize(copy.deepcopy(plain), 2)
            x, edges = torch.randn(9, 4), torch.randint(9, (2, 20))
            torch.testing.assert_close(model(x, edges), plain(x, edges))
            print(Layer.propagate.__module__, abreast.status(model).last_shares)
    """
    assert run_script(tmp_path, source).strip() == "__main___Layer_propagate (4, 5)"
