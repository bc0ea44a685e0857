"""One test for each private name of torch's. If an upgrade breaks one, it shows here and says which."""

import contextlib
import datetime
import weakref

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.autograd.graph import get_gradient_edge
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import abreast
from abreast._torch.autograd import (
    after_backward,
    backward_keeps_graph,
    backward_task,
    differentiated_nodes,
    gradient_hooks,
    has_node_hooks,
    is_complete_pass,
    is_in_backward,
    is_nested_output,
    is_saved_plainly,
    nodes_of_running_pass,
    output_shape,
    run_backward,
    saved,
    saved_tensor_hooks,
    sequence_number,
    set_sequence_number,
    sparse_bag_gradient,
    will_run,
    with_saved_tensor_hooks_allowed,
    without_saved_tensor_hooks,
)
from abreast._torch.distributed import all_gather_into, gloo_backend, nccl_backend
from abreast._torch.modes import (
    active_functorch_transform,
    active_transform,
    are_function_subclasses_on,
    dispatch_modes,
    function_modes,
    is_profiling,
    is_tracing,
    is_vmapped,
    overloaded_arguments,
    with_function_subclasses,
    without_dispatch_modes,
    without_function_modes,
    without_top_function_mode,
)
from abreast._torch.modules import (
    BATCH_SHAPE,
    BUFFER_TABLE,
    CALL_IMPLEMENTATION,
    COMPILED_CALL,
    DATA_PARALLEL_COPY,
    FORMER_PARAMETERS,
    HIDDEN_EVENT_DIMS,
    HOOK_TABLES,
    MEMBER_TABLES,
    PARAMETER_TABLE,
    REPLICA_FLAG,
    RNN_WEIGHTS,
    TRANSFORM_CACHE,
    compiled_from,
    is_compiled,
    is_compiled_wrapper,
    transform_state,
)
from abreast._torch.operators import (
    PACK_PADDED,
    PAD_PACKED,
    PAD_SEQUENCE,
    SILU,
    add_each,
    batch_norm_backward,
    copy_each,
    is_operator,
    may_alias_or_write,
    written_arguments,
)
from abreast._torch.swapping import can_swap_memory, swap_contents, swap_memory, swap_tensors
from abreast._torch.tensors import (
    base_of,
    forbid_data_pointer,
    has_owners,
    is_view,
    make_wrapper,
    sparse_parts,
    tensors_using,
    versions,
)


def test_the_tables_of_a_module():
    module = nn.Sequential(nn.BatchNorm1d(1))
    for kind in ("forward_pre", "forward", "full_backward_pre", "full_backward"):
        getattr(module, f"register_{kind}_hook")(print)
    assert all(vars(module)[table] for table in HOOK_TABLES)
    assert all(vars(module)[table] or vars(module[0])[table] for table in MEMBER_TABLES)
    assert "running_mean" in vars(nn.BatchNorm1d(1))[BUFFER_TABLE]


def test_data_parallel_copies_by_the_method_that_a_parallelized_model_refuses():
    assert DATA_PARALLEL_COPY in nn.parallel.replicate.__code__.co_names
    with pytest.raises(RuntimeError, match="Remove the DataParallel wrapper"):
        getattr(abreast.parallelize(nn.Linear(1, 1), 1), DATA_PARALLEL_COPY)()


def test_the_replica_flag_makes_zero_grad_warn():
    setattr(module := nn.Module(), REPLICA_FLAG, True)
    with pytest.warns(UserWarning, match="has no effect"):
        module.zero_grad()


def test_where_a_module_and_torchs_replica_list_their_weights():
    assert list(vars(nn.Linear(1, 1))[PARAMETER_TABLE]) == ["weight", "bias"]
    assert FORMER_PARAMETERS in nn.parallel.replicate.__code__.co_names


def test_what_distributions_keep_to_themselves():
    full = torch.distributions.MultivariateNormal(torch.zeros(5, 3), torch.eye(3))
    low_rank = torch.distributions.LowRankMultivariateNormal(torch.zeros(5, 3), torch.ones(3, 2), torch.ones(3))
    state = vars(full) | vars(low_rank)
    assert state[BATCH_SHAPE] == (5,)
    assert {name: state[name].ndim for name in HIDDEN_EVENT_DIMS} == HIDDEN_EVENT_DIMS


def test_what_a_transform_keeps_to_itself():
    transform, x = torch.distributions.TanhTransform(cache_size=1), torch.ones(1)
    state, y = dict(vars(transform)), transform(x)
    inverse = transform.inv
    assert transform_state(transform) == state | {TRANSFORM_CACHE: (x, y)}
    assert transform_state(inverse) == vars(inverse)


def test_an_rnn_lists_its_weights():
    rnn = nn.GRU(1, 1)
    assert getattr(rnn, RNN_WEIGHTS)[0] is rnn.weight_ih_l0


def test_is_in_backward():
    x, seen = torch.ones((), requires_grad=True), []
    x.register_hook(lambda _: seen.append(is_in_backward()))
    x.sin().backward()
    assert [*seen, is_in_backward()] == [True, False]


def test_sparse_parts():
    tensor = torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], (2,), check_invariants=True)
    indices, values = sparse_parts(tensor)
    values += 1
    assert (indices.tolist(), tensor.to_dense().tolist()) == ([[1, 1]], [0, 7])


def test_versions():
    with torch.inference_mode():
        uncounted = torch.ones(1)
    assert versions([torch.ones(1), torch.ones(1).add_(1), uncounted]) == [0, 1, 0]


def test_run_backward():
    x = torch.tensor(3.0, requires_grad=True)
    (slope,) = run_backward([get_gradient_edge(x**3)], [torch.tensor(1.0)], True, [x], create_graph=True)
    run_backward([get_gradient_edge(slope)], [torch.tensor(1.0)], False)
    assert (slope, x.grad) == (27, 18)


@pytest.mark.parametrize("keep", [True, False])
def test_backward_keeps_graph_and_gradient_hooks(keep):
    x, seen = torch.ones((), requires_grad=True), []
    handle = x.register_hook(print)
    gradient_hooks(x)[handle.id] = lambda _: seen.append(backward_keeps_graph())
    x.sin().backward(retain_graph=keep)
    assert seen == [keep]


def test_differentiated_nodes():
    x, seen = torch.ones((), requires_grad=True).clone(), []
    (y := x.sin()).register_hook(lambda _: seen.append(differentiated_nodes()))
    torch.autograd.grad(y, x, retain_graph=True)
    y.backward()
    assert seen == [[x.grad_fn], []]


def test_nodes_of_running_pass():
    x, seen = torch.ones((), requires_grad=True), []
    x.register_hook(lambda _: seen.extend(it.name() for it in nodes_of_running_pass()))
    x.sin().cos().backward()
    assert seen == ["CosBackward0", "SinBackward0", "torch::autograd::AccumulateGrad"]


def test_is_vmapped():
    x, seen = torch.ones(2, requires_grad=True), []
    (y := x * 2).register_hook(lambda gradient: seen.append(is_vmapped(gradient)))
    torch.autograd.grad(y, x, torch.eye(2), is_grads_batched=True)
    torch.vmap(lambda row: seen.append(is_vmapped(row)) or row)(x)
    assert [*seen, is_vmapped(x)] == [True, True, False]


def test_is_compiled_wrapper():
    module = nn.Linear(1, 1)
    assert is_compiled_wrapper(torch.compile(module, backend="eager"))
    assert not is_compiled(module)
    module.compile(backend="eager")
    assert is_compiled(module)
    assert not is_compiled_wrapper(module)


def test_a_module_is_called_through_its_call_implementation():
    vars(module := nn.Identity())[CALL_IMPLEMENTATION] = str
    assert module(1) == "1"


def test_padding_is_seen_by_a_function_mode():
    seen = []

    class Recording(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **kwargs or {})

    rows = [torch.ones(2), torch.ones(1)]
    with Recording():
        nn.utils.rnn.pad_packed_sequence(nn.utils.rnn.pack_sequence(rows))
    assert {PAD_SEQUENCE, PACK_PADDED, PAD_PACKED} <= set(seen)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_is_tracing():
    seen = []
    torch.jit.trace(lambda x: seen.append(is_tracing()) or x.sin(), torch.ones(1), check_trace=False)
    assert [*seen, is_tracing()] == [True, False]


@pytest.mark.parametrize(
    ("context", "name"),
    [
        (contextlib.nullcontext, "None"),
        (lambda: torch.device("cpu"), "None"),
        (lambda: torch.device("cuda"), "None"),
        (lambda: torch.device("meta"), "DeviceContext"),
        (forward_ad.dual_level, "forward-mode"),
        (TorchDispatchMode, "TorchDispatchMode"),
        (TorchFunctionMode, "TorchFunctionMode"),
        (torch.autograd.graph.save_on_cpu, "saved-tensor hooks"),
    ],
)
def test_active_transform(context, name):
    with context():
        found = active_transform()
    assert name in str(found)


def test_without_saved_tensor_hooks():
    with torch.autograd.graph.save_on_cpu(), torch.autograd.graph.save_on_cpu():
        with without_saved_tensor_hooks():
            assert active_transform() is None
        assert active_transform() is not None
        assert active_transform(count_hooks=False) is None


def test_without_function_modes():
    with torch.device("meta"), without_function_modes():
        assert torch.ones(1).is_cpu


def test_function_modes():
    with TorchFunctionMode() as outer, TorchFunctionMode() as inner:
        with without_top_function_mode():
            assert function_modes() == [outer]
        assert function_modes() == [outer, inner]


def test_written_arguments():
    assert [*map(is_operator, (torch.ops.aten.add, torch.ops.aten.add.out, torch.add))] == [True, True, False]
    assert written_arguments(torch.ops.aten.add_.Tensor) == [(0, "self")]
    assert written_arguments(torch.ops.aten.add) == written_arguments(torch.ops.aten.view) == []


def test_a_wrapper_has_a_shape_and_refuses_its_data_pointer():
    class Wrapper(torch.Tensor):
        __torch_dispatch__ = classmethod(print)

    wrapper = make_wrapper(Wrapper, (2, 3), (1, 2), None, None, torch.int8, torch.strided, torch.device("cpu"))
    assert (wrapper.shape, wrapper.stride(), wrapper.dtype) == ((2, 3), (1, 2), torch.int8)
    forbid_data_pointer(wrapper)
    with pytest.raises(RuntimeError, match="data pointer"):
        wrapper.data_ptr()


def test_sequence_numbers():
    x = torch.ones(1, requires_grad=True)
    first, second = x.sin().grad_fn, x.cos().grad_fn
    assert sequence_number(second) == sequence_number(first) + 1


def test_the_node_with_the_highest_sequence_number_runs_first():
    class Custom(torch.autograd.Function):
        forward = backward = staticmethod(lambda ctx, x: x.clone())

    x, order = torch.ones(1, requires_grad=True), []
    results = [x.sin(), Custom.apply(x), x.cos()]
    latest = sequence_number(results[-1].grad_fn)
    for index, result in enumerate(results):
        set_sequence_number(result.grad_fn, latest + 9 - index)
        result.register_hook(lambda _, index=index: order.append(index))
    torch.autograd.backward(results)
    assert order == [0, 1, 2]


def test_saved_tensor_hooks():
    assert saved_tensor_hooks() is None
    with torch.autograd.graph.saved_tensors_hooks(print, repr), torch.autograd.graph.saved_tensors_hooks(print, str):
        assert saved_tensor_hooks() == (print, str)


def test_with_saved_tensor_hooks_allowed():
    with torch.autograd.graph.disable_saved_tensors_hooks("Not here."):
        with with_saved_tensor_hooks_allowed(), torch.autograd.graph.saved_tensors_hooks(print, repr):
            assert saved_tensor_hooks() == (print, repr)
        with pytest.raises(RuntimeError, match="Not here"), torch.autograd.graph.save_on_cpu():
            pass


def test_owners_of_a_tensor():
    tensor, hooked = torch.ones(2), torch.ones(2, requires_grad=True)
    assert has_owners(tensor, 1)
    view, _ = tensor[1:], hooked.register_hook(print)
    assert [*map(is_view, (tensor, view, view.detach()))] == [False, True, False]
    assert base_of(view[1:]) is tensor
    assert [has_owners(it, 1) for it in (tensor, view, hooked)] == [False, True, False]


def test_swap_contents():
    first, second = torch.zeros(1), nn.Parameter(torch.ones(2))
    first.label = "first"
    swap_contents(first, second)
    assert (type(first), first.label, first.tolist(), first.requires_grad) == (torch.Tensor, "first", [1, 1], True)
    assert (type(second), second.tolist()) == (nn.Parameter, [0])


def test_will_run_and_is_complete_pass():
    x, weight, seen = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True), []
    (y := x * weight).register_hook(lambda _: seen.append((will_run(node), is_complete_pass())))
    node = get_gradient_edge(weight).node
    for inputs in ([x], [x, weight]):
        torch.autograd.grad(y.sum(), inputs, retain_graph=True)
        y.sum().backward(inputs=inputs, retain_graph=True)
    y.sum().backward()
    assert seen == [(False, False), (False, False), (True, False), (True, False), (True, True)]


def test_each_backward_pass_has_its_own_task():
    x, seen = torch.ones((), requires_grad=True), []
    (y := x.sin()).register_hook(lambda _: seen.append(backward_task()))
    x.register_hook(lambda _: seen.append(backward_task()))
    for _ in range(2):
        y.backward(retain_graph=True)
    assert seen[0] == seen[1] != seen[2] == seen[3]


def test_function_subclasses():
    class Tagged(torch.Tensor):
        pass

    tagged = torch.ones(1).as_subclass(Tagged)
    assert overloaded_arguments([1, tagged, tagged])[0] is tagged
    with without_function_modes():
        assert (are_function_subclasses_on(), type(tagged + 1)) == (False, torch.Tensor)
        with with_function_subclasses():
            assert (are_function_subclasses_on(), type(tagged + 1)) == (True, Tagged)


def test_dispatch_modes():
    with TorchDispatchMode() as mode:
        with without_dispatch_modes():
            assert dispatch_modes() == []
        assert dispatch_modes() == [mode]


def test_active_functorch_transform():
    seen = []
    torch.vmap(lambda row: seen.append(active_functorch_transform()) or row)(torch.ones(2))
    assert [*seen, active_functorch_transform()] == [True, False]


def test_may_alias_or_write():
    aten = torch.ops.aten
    assert [*map(may_alias_or_write, (aten.view.default, aten.add_.Tensor, aten.add.Tensor))] == [1, 1, 0]


def test_where_a_module_keeps_its_compiled_call():
    (module := nn.Identity()).compile(backend="eager")
    assert callable(vars(module)[COMPILED_CALL])


def test_swap_tensors():
    first, second = torch.zeros(1), nn.Parameter(torch.ones(2))
    reference = weakref.ref(first)
    swap_tensors(first, second)
    assert (type(reference()), first.tolist(), type(second), second.tolist()) == (
        nn.Parameter,
        [1, 1],
        torch.Tensor,
        [0],
    )


def test_swap_memory():
    assert can_swap_memory() == (torch.__version__ >= "2.12")
    if can_swap_memory():
        zeros, ones = torch.zeros(2), torch.ones(2)
        swap_memory(zeros.untyped_storage(), ones.untyped_storage())
        assert (zeros.sum(), ones.sum()) == (2, 0)


def test_tensors_using():
    tensor = torch.ones(2)
    assert tensors_using(tensor.untyped_storage()) == 1
    array = tensor.numpy()
    assert tensors_using(tensor.untyped_storage()) == 2, array


def test_copy_each_and_add_each():
    targets = [torch.zeros(2), torch.zeros(3)]
    copy_each(targets, [torch.ones(2), torch.ones(3)])
    add_each([targets[0]] * 2, [torch.ones(2)] * 2)
    assert [target.sum() for target in targets] == [6, 3]


def test_is_profiling():
    with torch.profiler.profile():
        assert is_profiling()
    assert not is_profiling()


def test_after_backward():
    events, x = [], torch.ones(1, requires_grad=True)
    (y := x * 2).register_hook(lambda _: after_backward(lambda: events.append(x.grad.item())))
    y.backward()
    assert events == [2]


def test_gloo_backend():
    group = gloo_backend(torch.distributed.HashStore(), 0, 1, "127.0.0.1", None, datetime.timedelta(seconds=9))
    assert (group.rank(), group.size(), group.options._timeout.seconds) == (0, 1, 9)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_nccl_backend():
    group = nccl_backend(torch.distributed.HashStore(), 0, 1, datetime.timedelta(seconds=99))
    group.eager_connect_single_device(torch.device("cuda", 0))
    group.reduce([total := torch.ones(2, device="cuda:0")]).wait()
    all_gather_into(group, gathered := torch.zeros_like(total), total).wait()
    assert gathered.tolist() == [1, 1]
    group.abort()


def test_what_a_node_has_saved_and_its_hooks():
    x, weight = torch.randn(3, 2), torch.ones(2, 4, requires_grad=True)
    node = (x @ weight).grad_fn
    assert saved(node, "self").equal(x)
    assert is_saved_plainly(node, "self")
    assert (list(output_shape(node)), is_nested_output(node)) == ([3, 4], False)
    for register in (node.register_hook, node.register_prehook):
        assert not has_node_hooks(node)
        with register(print):
            assert has_node_hooks(node)
    with torch.autograd.graph.save_on_cpu():
        assert not is_saved_plainly((x @ weight).grad_fn, "self")


def test_sparse_bag_gradient():
    bags, gradient = nn.EmbeddingBag(5, 2), torch.randn(2, 2)
    output = bags(torch.tensor([[1, 1, 4], [0, 1, 2]]))
    found = sparse_bag_gradient(output.grad_fn, gradient).to_dense()
    torch.testing.assert_close(found, *torch.autograd.grad(output, bags.weight, gradient))


def test_compiled_from():
    layer = nn.Linear(1, 1)
    assert (compiled_from(torch.compile(layer)), compiled_from(layer)) == (layer, None)


def test_the_builtins_behind_silu_and_batch_norm():
    x, gradient = torch.randn(4, 2, requires_grad=True), torch.randn(4, 2)
    assert SILU(x).equal(nn.functional.silu(x))
    y, mean, inverse = torch.native_batch_norm(x, None, None, None, None, True, 0.1, 1e-5)
    found, *_ = batch_norm_backward(gradient, x, None, None, None, mean, inverse, True, 1e-5, [True, False, False])
    torch.testing.assert_close(found, *torch.autograd.grad(y, x, gradient))
