"""What other libraries do to a model, each written with torch alone."""

import contextlib
import io
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import fx, nn

import abreast
from tests.controller.support import ROWS, WIDTH, batch, gradients, like_plain, net, step, steps
from tests.support import Function, lopsided, run_script


@like_plain(fraction=0.9)
def test_augmentations_of_a_random_part_of_the_rows_as_in_kornia(parallelize):
    def forward(self, images):
        self.drawn = {"chosen": torch.rand(len(images)) < 0.6}
        chosen = self.drawn["chosen"]
        self.drawn["matrices"] = torch.eye(2, 3) + torch.randn(int(chosen.sum()), 2, 3) / 4
        grid = F.affine_grid(self.drawn["matrices"], images[chosen].shape, align_corners=False)
        return self.layer(images.index_put((chosen,), F.grid_sample(images[chosen], grid, align_corners=False)))

    model = parallelize(Function(forward, layer=nn.Conv2d(3, 16, 3)))
    yield [(step(model, lopsided(ROWS, 3, 8, 8)), model.drawn) for _ in range(2)]


class LazyCovariance:
    def __init__(self, root):
        self.root = root

    def diagonal(self):
        return self.root.square().sum(0)


@like_plain(fraction=0.9)
def test_a_gaussian_process_head_with_a_cache_and_a_lazy_result_as_in_gpytorch(parallelize):
    def forward(self, x):
        if "factor" not in self.cache:
            self.cache["factor"] = torch.linalg.cholesky((-torch.cdist(self.points, self.points)).exp())
        cross = (-torch.cdist(self.points, self.b(self.a(x))[:, :3])).exp()
        return LazyCovariance(torch.linalg.solve_triangular(self.cache["factor"], cross, upper=False))

    model = parallelize(net(forward, points=nn.Parameter(torch.randn(4, 3)), cache={}))
    variance = model(batch()).diagonal()
    (variance.sum() + model.cache["factor"].sum()).backward()
    yield variance, gradients(model)


@like_plain(fraction=0.95, also_on_three=True)
def test_generated_code_with_tensordot_as_in_e3nn(parallelize):
    def linear(x, weight):
        blocks = torch.tensordot(x.reshape(-1, 4, 4), weight[:4, :4], dims=((1,), (0,)))
        return torch.inner(blocks.permute(0, 2, 1).flatten(1), weight)

    yield steps(parallelize(net(lambda self, x: self.code(x, self.a.weight), code=fx.symbolic_trace(linear))))


class WithMetadata(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs or {})
        if (
            isinstance(result, cls)
            and (source := next((it for it in args if hasattr(it, "history")), None)) is not None
        ):
            result.history = [*source.history, func.__name__]
        return result


@like_plain(fraction=0.9)
def test_a_subclass_that_keeps_a_history_as_in_monai(parallelize):
    (x := batch().as_subclass(WithMetadata)).history = []
    (output := parallelize(net())(x)).sum().backward()
    yield output.history, output


@like_plain(fraction=0.9)
def test_attribution_to_a_layer_as_in_captum(parallelize):
    def keep(layer, args, output):
        kept[output.device] = output
        return output.clone()

    model, kept = parallelize(net()), {}
    with model.a.register_forward_hook(keep):
        scores = model(batch().requires_grad_())[:, 1]
    yield torch.autograd.grad(scores.unbind(), [*kept.values()])


@pytest.mark.filterwarnings("ignore:Full backward hook")
@like_plain(fraction=0.9)
def test_each_rows_gradient_from_hooks_as_in_opacus(parallelize):
    def per_row(layer, _, gradients):
        layer.weight.of_rows = torch.einsum("n...i,n...j->nij", gradients[0], layer.inputs.pop())

    model = parallelize(net())
    for layer in (model.a, model.b):
        layer.inputs = []
        layer.register_forward_hook(lambda layer, args, _: layer.inputs.append(args[0].detach()))
        layer.register_full_backward_hook(per_row)
    yield steps(model), model.a.weight.of_rows, model.b.weight.of_rows


@like_plain(fraction=0.9)
def test_a_mode_that_a_context_sets_as_in_tensordict(parallelize):
    def forward(self, x):
        return getattr(torch.distributions.Normal(self.a(x), self.b(x).exp()), modes[-1])

    @contextlib.contextmanager
    def interacting(mode):
        modes.append(mode)
        yield
        modes.pop()

    model, modes = parallelize(net(forward)), ["mean"]
    with interacting("stddev"):
        yield step(model, batch())
    yield step(model, batch())


def test_a_summary_by_hooks_on_every_layer_gives_no_warning_as_in_torchinfo():
    model, shapes = abreast.parallelize(net(), 2).eval(), []
    for layer in model.modules():
        layer.register_forward_hook(lambda layer, args, output: shapes.append((*args[0].size(), output.nelement())))
    with torch.no_grad():
        for rows in (1, ROWS):
            model(batch(rows))
    assert shapes == [(rows, WIDTH, rows * WIDTH) for rows in (1, ROWS) for _ in range(3)]


def test_exporting_to_onnx_gives_no_warning():
    model = abreast.parallelize(net().float(), 2)
    with warnings.catch_warnings(record=True) as caught, contextlib.suppress(torch.onnx.OnnxExporterError):
        warnings.simplefilter("always")  # Without the package onnx, only writing the file fails.
        torch.onnx.export(model, (batch().float(),), io.BytesIO(), dynamo=False)
    assert abreast.status(model).whole_calls == 1
    assert abreast.NotSplitWarning not in [it.category for it in caught]


@pytest.mark.only_on("shared")
@pytest.mark.slow
def test_a_debugger_inside_forward_may_take_longer_than_the_timeout(tmp_path):
    script = """
        import io, sys, abreast, torch

        class Net(torch.nn.Linear):
            def forward(self, x):
                y = super().forward(x)
                breakpoint()
                return y.sum(1)

        sys.stdin = io.StringIO("import time; time.sleep(2)\\np (y == y).sum()\\nn\\nc\\n")
        model = abreast.parallelize(Net(4, 2), 2, timeout=1)
        print("rows", len(model(torch.ones(8, 4))), "split", abreast.status(model).split_calls)
    """
    output = run_script(tmp_path, script)
    assert "tensor(16)" in output
    assert "rows 8 split 1" in output
