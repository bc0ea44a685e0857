"""`forward` may edit its arguments, its parameters and their gradients, and may train, and is still split."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.func import functional_call
from torch.nn import functional as F

from tests.controller.support import (
    ROWS,
    WIDTH,
    batch,
    each,
    gradients,
    like_plain,
    net,
    raised_by,
    step,
    steps,
    through_both,
)
from tests.support import lopsided

ARGUMENT_EDITS = {
    "scaled": lambda x: x.mul_(2),
    "centred": lambda x: x.sub_(x.mean(0)),
    "last_rows": lambda x: x[-2:].zero_(),
    "column": lambda x: x[:, 0].copy_(x[:, 1].cumsum(0)),
    "masked": lambda x: x.__setitem__(x > x.mean(), 0),
    "rows_reversed": lambda x: x.copy_(x.flip(0)),
    "inplace_layer": nn.ReLU(inplace=True),
    "as_out": lambda x: torch.tanh(x, out=x),
    "redrawn": lambda x: x.normal_(),
    "through_data": lambda x: x.data.add_(1),
    "data_assigned": lambda x: setattr(x, "data", x.data.sign()),
    "through_numpy": lambda x: np.negative(x.numpy(), out=x.numpy()),
    "given_an_axis": lambda x: x.unsqueeze_(1),
}


@each("edit", ARGUMENT_EDITS)
@like_plain
def test_an_edit_of_an_argument_is_seen_by_the_rest_of_the_call_and_by_the_caller(parallelize, edit):
    def forward(model, x):
        with torch.no_grad():
            before = model.a(x)
        edit(x)
        return before, model.b(x)

    model, data = parallelize(net(forward)), batch(ROWS + 2)
    x = data[1:-1]
    yield step(model, x), x, data
    yield step(model, data), x, data


@like_plain(also_on_three=True)
def test_an_edited_argument_has_the_edit_in_its_history(parallelize):
    model, leaf = parallelize(net(lambda model, x: model.b(x.add_(model.a(x * 2))))), batch().requires_grad_()
    for x in leaf * 2, batch():
        y = model(x)
        (y.sin().sum() + x.square().sum()).backward()
        yield x, y, leaf.grad, gradients(model)


@like_plain
def test_an_edit_of_one_argument_is_seen_in_another_that_shares_its_memory(parallelize):
    def forward(model, x, other):
        with torch.no_grad():
            before = model.a(other)
        x.mul_(2)
        return before, model.b(other)

    model, data = parallelize(net(forward)), batch(ROWS + 3)
    for x, other in (data, data), (data, data.detach()), (data[:ROWS], data[3:]):
        yield step(model, x, other), data


@like_plain
def test_an_edit_of_a_leaf_that_requires_grad_raises(parallelize):
    model = parallelize(net(lambda model, x: model.a(x.mul_(2))))
    yield raised_by(model, x := batch().requires_grad_()), x
    yield steps(model, 1)


@like_plain
def test_an_argument_keeps_its_attributes_and_gains_new_ones(parallelize):
    def forward(model, x):
        x.encoded = model.a(x) * x.scale
        return model.b(x.encoded)

    x = batch()
    x.scale = 0.25
    yield step(parallelize(net(forward)), x), vars(x)


@like_plain
def test_forward_may_make_its_argument_require_grad(parallelize):
    model, x = parallelize(net(lambda model, x: through_both(model, x.requires_grad_()))), batch()
    yield torch.autograd.grad(model(x).sin().sum(), x), x


ACTIVATION_EDITS = {
    "through_numpy": lambda h: h.detach().numpy()[-3:].fill(0.5),
    "through_data": lambda h: h.data.clamp_(-0.3, 0.3),
    "data_assigned": lambda h: setattr(h, "data", h.data.sign()),
    "through_a_view_of_some_rows": lambda h: h[3:-2].mul_(2),
    "through_a_flat_view": lambda h: h.view(-1)[::5].zero_(),
    "through_each_row": lambda h: [h[row].mul_(row) for row in range(len(h))],
}


@each("edit", ACTIVATION_EDITS)
@like_plain(also_on_three=True)
def test_an_edit_of_an_activation_is_seen_in_its_earlier_views(parallelize, edit):
    def forward(model, x):
        h = model.a(x)
        columns = h[:, :3]
        edit(h)
        return model.b(h), columns * 2

    yield steps(parallelize(net(forward)), 2)


@like_plain
def test_an_array_and_the_tensor_that_it_views_see_each_others_later_edits(parallelize):
    def forward(model, x):
        array = (h := model.a(x)).numpy()
        first = model.b(h)
        array[-1] = 7
        second = model.b(h)
        h.mul_(2)
        return first, second, array.sum(1), h, array

    with torch.no_grad():
        yield (output := parallelize(net(forward))(batch()))
    output[-1][0] = 1
    yield output[-2]


PARAMETER_EDITS = {
    "clipped": torch.no_grad()(lambda weight: weight.clamp_(-0.1, 0.1)),
    "clipped_through_data": lambda weight: weight.data.clamp_(-0.1, 0.1),
    "one_row": torch.no_grad()(lambda weight: weight[0].mul_(2)),
    "initialised": lambda weight: nn.init.normal_(weight, std=0.2),
    "data_assigned": lambda weight: setattr(weight, "data", weight.data.sign() / 4),
    "data_transposed": lambda weight: setattr(weight, "data", weight.data.T),
    "through_numpy": lambda weight: np.negative(array := weight.detach().numpy(), out=array),
    "by_foreach": torch.no_grad()(lambda weight: torch._foreach_mul_([weight], 0.5)),
}


@each("edit", PARAMETER_EDITS)
@like_plain(also_on_three=True)
def test_an_edit_of_a_parameter_is_made_once_and_seen_only_by_later_operations(parallelize, edit):
    def forward(model, x):
        with torch.no_grad():
            before = model.a(x)
        edit(model.a.weight)
        return before, through_both(model, x)

    yield steps(parallelize(net(forward)))


@like_plain(also_on_three=True)
def test_a_parameter_edited_between_many_uses_gives_each_its_own_value(parallelize):
    @torch.no_grad()
    def forward(model, x):
        outputs = []
        for _ in range(30):
            outputs.append(model.a(x))
            model.a.bias.add_(1)
        return outputs

    yield steps(parallelize(net(forward)), 2)


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
@like_plain(also_on_three=True)
def test_max_norm_shortens_the_vectors_that_any_row_uses(parallelize, kind, sparse):
    table = kind(80, WIDTH, max_norm=1.0, sparse=sparse)
    model = parallelize(net(lambda model, tokens: through_both(model, model.table(tokens)), table=table))
    for start in 0, 30:
        yield step(model, start + torch.arange(ROWS * 3).view(ROWS, 3))


@like_plain
def test_max_norm_works_on_bags_with_offsets(parallelize):
    def forward(model, x, tokens, offsets):
        return through_both(model, x + model.table(tokens, offsets))

    model = parallelize(net(forward, table=nn.EmbeddingBag(40, WIDTH, max_norm=1.0)))
    yield step(model, batch(), torch.arange(30), torch.arange(ROWS).square() // 6)


@like_plain(also_on_three=True)
def test_a_layer_initialises_itself_from_the_whole_first_batch(parallelize):
    def forward(model, x):
        h = model.a(x)
        if not model.is_ready:
            with torch.no_grad():
                model.shift.copy_(-h.mean(0))
                model.scale.data = 1 / h.std(0)
                model.is_ready.fill_(True)
        return model.b((h + model.shift) * model.scale)

    model = net(forward, shift=nn.Parameter(torch.zeros(WIDTH)), scale=nn.Parameter(torch.ones(WIDTH)))
    model.register_buffer("is_ready", torch.tensor(False))
    yield steps(parallelize(model))


@like_plain
def test_a_binary_layer_keeps_its_real_weights_on_the_parameter(parallelize):
    def forward(model, x):
        if not hasattr(model.a.weight, "real_values"):
            model.a.weight.real_values = model.a.weight.data.clone()
        model.a.weight.data = model.a.weight.real_values.sign()
        return model.a(x)

    model = parallelize(net(forward))
    for _ in range(3):
        yield steps(model, 1)
        model.a.weight.real_values -= 0.1 * model.a.weight.grad


@like_plain
def test_parameters_may_be_views_of_one_array_that_changes_between_calls(parallelize):
    model = parallelize(net())
    flat = np.random.randn(sum(parameter.numel() for parameter in model.parameters()))
    nn.utils.vector_to_parameters(torch.from_numpy(flat), model.parameters())
    for _ in range(3):
        yield steps(model, 1)
        flat *= 0.5


@like_plain
def test_forward_may_freeze_and_thaw_parameters(parallelize):
    def forward(model, x, frozen):
        model.requires_grad_(True)
        y = model.b(x)
        model.get_submodule(frozen).requires_grad_(False)
        judged = through_both(model, y)
        model.b.requires_grad_(True)
        return judged

    model = parallelize(net(forward))
    for frozen in "aba":
        yield step(model, batch(), frozen), list(model.parameters())


@like_plain
def test_forward_reads_edits_and_replaces_gradients(parallelize):
    def forward(model, x):
        if model.a.weight.grad is not None:
            x = x + model.a.bias.grad.tanh()
            model.a.weight.grad.mul_(0.5)
            model.b.weight.grad = None
            model.b.bias.grad = x.mean(0)
        return through_both(model, x)

    model = parallelize(net(forward))
    for _ in range(3):
        model(batch()).sin().sum().backward()
        yield gradients(model)


@like_plain(also_on_three=True)
def test_backward_inside_the_call_adds_the_whole_batchs_gradients(parallelize):
    def forward(model, x):
        h = model.a(x)
        h.retain_grad()
        model.b(h.tanh()).square().mean().backward()
        return h.grad, x.grad.clone(), model.a.weight.grad.norm().item(), model.b(x + x.grad.sign())

    model, x = parallelize(net(forward)), batch().requires_grad_()
    for _ in range(2):
        yield (output := model(x)), gradients(model)
        output[-1].sin().sum().backward()
        yield x.grad, gradients(model)


@like_plain
def test_backward_inside_the_call_reaches_what_came_before_the_call(parallelize):
    def forward(model, x):
        h = model.a(x)
        h.sin().sum().backward(retain_graph=True)
        return model.b(h)

    encoder = nn.Linear(WIDTH, WIDTH)
    yield step(parallelize(net(forward)), encoder(batch())), gradients(encoder)


@like_plain
def test_backward_inside_the_call_may_name_its_inputs(parallelize):
    def forward(model, x):
        y = through_both(model, x)
        y.backward(x.cos(), inputs=[model.a.weight])
        return y.detach()

    yield steps(parallelize(net(forward)), 2)


@like_plain
def test_an_inner_gradient_follows_the_history_between_two_arguments(parallelize):
    def forward(model, positions, distances):
        energy = model.a(distances).tanh().sum() + model.b(positions).sin().sum()
        return energy, torch.autograd.grad(energy, positions, create_graph=True)

    positions = batch().requires_grad_()
    yield step(parallelize(net(forward)), positions, positions.square()), positions.grad


OPTIMIZERS = {
    "sgd": lambda parameters: torch.optim.SGD(parameters, 0.1, momentum=0.9),
    "adamw": lambda parameters: torch.optim.AdamW(parameters, 0.01, foreach=True),
    "fused_adam": lambda parameters: torch.optim.Adam(parameters, 0.01, fused=True),
}


@each("make", OPTIMIZERS)
@like_plain(fraction=0.5, also_on_three=True)
def test_an_optimizer_may_step_inside_the_call(parallelize, make):
    def forward(model, x):
        for _ in range(2):
            optimizer.zero_grad()
            (loss := F.mse_loss(through_both(model, x), x)).backward()
            norm = nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
        return loss.detach(), norm, through_both(model, x)

    model = parallelize(net(forward))
    optimizer = make(model.parameters())
    yield [step(model, batch(101)) for _ in range(2)], optimizer.state_dict()


@like_plain(fraction=0.5)
def test_two_adversaries_take_turns_inside_one_call(parallelize):
    def forward(model, x):
        fake = model.a(torch.randn_like(x))
        losses = lambda: -model.b(fake).tanh().mean(), lambda: (model.b(fake.detach()) - model.b(x)).tanh().mean()
        for optimizer, loss in zip(optimizers, losses, strict=True):
            optimizer.zero_grad()
            loss().backward()
            optimizer.step()

    model = parallelize(net(forward))
    optimizers = [torch.optim.SGD(layer.parameters(), 0.1) for layer in (model.a, model.b)]
    yield steps(model)


@like_plain(fraction=0.5)
def test_forward_may_optimise_a_tensor_with_a_row_for_each_sample(parallelize):
    def forward(model, x):
        noise = torch.zeros_like(x, requires_grad=True)
        optimizer = torch.optim.SGD([noise], 0.5, momentum=0.5)
        for _ in range(3):
            optimizer.zero_grad()
            through_both(model, x + noise).square().mean().backward()
            optimizer.step()
        return through_both(model, x + noise.detach()), noise, noise.grad.clone()

    yield steps(parallelize(net(forward)), 2)


def adapted_weights(module, loss):
    slopes = torch.autograd.grad(loss, list(module.parameters()), create_graph=True)
    return {name: weight - 0.1 * slope for (name, weight), slope in zip(module.named_parameters(), slopes, strict=True)}


@like_plain(also_on_three=True)
def test_maml_by_functional_call_around_the_model(parallelize):
    model = parallelize(net())
    fast = adapted_weights(model, model(batch()).square().mean())
    functional_call(model, fast, batch()).square().mean().backward()
    yield gradients(model)
    yield steps(model, 1)


@like_plain(fraction=0.5)
def test_maml_by_functional_call_inside_the_model(parallelize):
    def forward(model, support, query):
        fast = adapted_weights(model.a, model.a(support).sin().mean())
        return model.b(functional_call(model.a, fast, query))

    model = parallelize(net(forward))
    yield [step(model, batch(), batch()) for _ in range(2)]


@like_plain
def test_maml_by_attributes_of_the_parameters(parallelize):
    def forward(model, x):
        weight, bias = (getattr(parameter, "fast", parameter) for parameter in model.a.parameters())
        return model.b(F.linear(x, weight, bias).tanh())

    model = parallelize(net(forward))
    for name, fast in adapted_weights(model.a, model(batch()).square().mean()).items():
        model.a.get_parameter(name).fast = fast
    yield steps(model, 1)


@like_plain
def test_functional_call_writes_to_the_buffers_that_it_is_given(parallelize):
    model = parallelize(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH)))
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
    yield functional_call(model, buffers, batch()), buffers


@like_plain(also_on_three=True)
def test_lazy_modules_are_initialised_by_a_split_call(parallelize):
    layers = nn.LazyConv1d(8, 3), nn.LazyBatchNorm1d(), nn.Tanh(), nn.Flatten(), nn.LazyLinear(3)
    model = parallelize(nn.Sequential(*layers))
    yield [step(model, lopsided(ROWS, 8, 12)) for _ in range(2)], [type(layer) for layer in model]
