"""Arguments may be tensor subclasses that carry metadata, and sparse tensors."""

import pytest
import torch
from torch import nn

from tests.controller.support import ROWS, WIDTH, batch, each, like_plain, net, step, through_both


class Image(torch.Tensor):
    """Every result is an `Image` again, by torch's default."""


class Measured(torch.Tensor):
    """Passes the unit of its first operand on to its results."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        if isinstance(result, cls) and args and isinstance(args[0], cls):
            result.unit = vars(args[0]).get("unit")
        return result


class Boxes(torch.Tensor):
    """Every result is an ordinary tensor, as with torchvision's."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs or {})


class Inert(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl


KINDS = {kind.__name__: kind for kind in (Image, Measured, Boxes, Inert)}


def tagged(tensor, kind):
    tensor = tensor.as_subclass(kind)
    tensor.unit = "metres"
    return tensor


@each("kind", KINDS)
@like_plain(also_on_three=True)
def test_an_argument_of_a_subclass_gives_the_plain_types_and_metadata(parallelize, kind):
    def forward(model, x):
        h = model.a(x)
        model.seen = [(type(tensor), dict(vars(tensor))) for tensor in (x, h, h.mean(0))]
        return model.b(h - h.mean(0)), x

    model, leaf = parallelize(net(forward)), batch().requires_grad_()
    for _ in range(2):
        y, returned = model(x := tagged(leaf, kind))
        assert returned is x
        y.sin().sum().backward()
        yield y, vars(y), model.seen, leaf.grad


@each("kind", KINDS)
@like_plain
def test_forward_may_cast_to_a_subclass_and_back(parallelize, kind):
    def forward(model, x):
        h = tagged(model.a(x), kind)
        return h, model.b(h), model.b(h.as_subclass(torch.Tensor))

    model = parallelize(net(forward))
    outputs = model(batch())
    yield outputs, [vars(output) for output in outputs]
    sum(output.as_subclass(torch.Tensor).sin().sum() for output in outputs).backward()


@like_plain
def test_a_subclasss_own_torch_function_runs_once_for_each_layer(parallelize):
    met = []

    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            if function is nn.functional.linear:
                met.append(len(args[0]))
            return super().__torch_function__(function, types, args, kwargs)

    yield parallelize(net())(batch().as_subclass(Watched)), met


@like_plain
def test_a_parameter_may_be_of_a_subclass(parallelize):
    class Scaled(nn.Parameter):
        factor = 0.5

    model = net(lambda model, x: through_both(model, x) * model.a.weight.factor)
    model.a.weight = Scaled(model.a.weight.detach())
    yield step(parallelize(model), batch()), type(model.a.weight) is Scaled


def thinned(rows, columns):
    return torch.randn(rows, columns) * (torch.rand(rows, columns) < torch.linspace(0.05, 0.5, rows)[:, None])


@pytest.mark.filterwarnings("ignore:Sparse CSR tensor support is in beta")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr], ids=["coo", "csr"])
@like_plain(fraction=0.5, also_on_three=True)
def test_a_sparse_argument_may_mix_the_rows(parallelize, layout):
    def forward(model, x, neighbours):
        return model.b(torch.sparse.mm(neighbours, model.a(x)).tanh())

    model = parallelize(net(forward))
    yield [step(model, batch(), thinned(ROWS, ROWS).to_sparse(layout=layout)) for _ in range(2)]


@like_plain(fraction=0.5)
def test_a_sparse_argument_may_hold_features_of_the_rows_and_gets_its_gradient(parallelize):
    def forward(model, x, counts):
        return through_both(model, x + torch.sparse.mm(counts, model.table) + counts.to_dense().sum(1, keepdim=True))

    model = parallelize(net(forward, table=nn.Parameter(torch.randn(5, WIDTH))))
    counts = thinned(ROWS, 5).to_sparse().requires_grad_()
    yield step(model, batch(), counts), counts.grad


@like_plain
def test_forward_may_make_and_return_a_sparse_tensor(parallelize):
    model = parallelize(net(lambda model, x: through_both(model, x).relu().to_sparse()))
    yield (output := model(batch()))
    output.to_dense().sin().sum().backward()
