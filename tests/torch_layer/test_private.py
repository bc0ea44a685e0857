"""One test for each private name of torch's. If an upgrade breaks one, it shows here and says which."""

import contextlib
import datetime
import inspect
import weakref

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.autograd.graph import get_gradient_edge
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import abreast
from abreast._torch import private as private
from tests.support import run_script


def test_the_tables_of_a_module():
    module = nn.Sequential(nn.BatchNorm1d(1))
    for kind in ("forward_pre", "forward", "full_backward_pre", "full_backward"):
        getattr(module, f"register_{kind}_hook")(print)
    assert all(vars(module)[table] for table in private.HOOK_TABLES)
    assert all(vars(module)[table] or vars(module[0])[table] for table in private.MEMBER_TABLES)
    assert "running_mean" in vars(nn.BatchNorm1d(1))[private.BUFFER_TABLE]


def test_data_parallel_copies_by_the_method_that_a_parallelized_model_refuses():
    assert private.DATA_PARALLEL_COPY in nn.parallel.replicate.__code__.co_names
    with pytest.raises(RuntimeError, match="Remove the DataParallel wrapper"):
        getattr(abreast.parallelize(nn.Linear(1, 1), 1), private.DATA_PARALLEL_COPY)()


def test_the_replica_flag_makes_zero_grad_warn():
    setattr(module := nn.Module(), private.REPLICA_FLAG, True)
    with pytest.warns(UserWarning, match="has no effect"):
        module.zero_grad()


def test_where_a_module_and_torchs_replica_list_their_weights():
    assert list(vars(nn.Linear(1, 1))[private.PARAMETER_TABLE]) == ["weight", "bias"]
    assert private.FORMER_PARAMETERS in nn.parallel.replicate.__code__.co_names


def test_what_distributions_keep_to_themselves():
    full = torch.distributions.MultivariateNormal(torch.zeros(5, 3), torch.eye(3))
    low_rank = torch.distributions.LowRankMultivariateNormal(torch.zeros(5, 3), torch.ones(3, 2), torch.ones(3))
    state = vars(full) | vars(low_rank)
    assert state[private.BATCH_SHAPE] == (5,)
    assert {name: state[name].ndim for name in private.HIDDEN_EVENT_DIMS} == private.HIDDEN_EVENT_DIMS


def test_what_a_transform_keeps_to_itself():
    transform, x = torch.distributions.TanhTransform(cache_size=1), torch.ones(1)
    state, y = dict(vars(transform)), transform(x)
    inverse = transform.inv
    assert private.transform_state(transform) == state | {private.TRANSFORM_CACHE: (x, y)}
    assert private.transform_state(inverse) == vars(inverse)


def test_an_rnn_lists_its_weights():
    rnn = nn.GRU(1, 1)
    assert getattr(rnn, private.RNN_WEIGHTS)[0] is rnn.weight_ih_l0


def test_is_in_backward():
    x, seen = torch.ones((), requires_grad=True), []
    x.register_hook(lambda _: seen.append(private.is_in_backward()))
    x.sin().backward()
    assert [*seen, private.is_in_backward()] == [True, False]


def test_sparse_parts():
    tensor = torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], (2,), check_invariants=True)
    indices, values = private.sparse_parts(tensor)
    values += 1
    assert (indices.tolist(), tensor.to_dense().tolist()) == ([[1, 1]], [0, 7])


def test_versions():
    with torch.inference_mode():
        uncounted = torch.ones(1)
    assert private.versions([torch.ones(1), torch.ones(1).add_(1), uncounted]) == [0, 1, 0]


def test_run_backward():
    x = torch.tensor(3.0, requires_grad=True)
    (slope,) = private.run_backward([get_gradient_edge(x**3)], [torch.tensor(1.0)], True, [x], create_graph=True)
    private.run_backward([get_gradient_edge(slope)], [torch.tensor(1.0)], False)
    assert (slope, x.grad) == (27, 18)


@pytest.mark.parametrize("keep", [True, False])
def test_backward_keeps_graph_and_gradient_hooks(keep):
    x, seen = torch.ones((), requires_grad=True), []
    handle = x.register_hook(print)
    private.gradient_hooks(x)[handle.id] = lambda _: seen.append(private.backward_keeps_graph())
    x.sin().backward(retain_graph=keep)
    assert seen == [keep]


def test_differentiated_nodes():
    x, seen = torch.ones((), requires_grad=True).clone(), []
    (y := x.sin()).register_hook(lambda _: seen.append(private.differentiated_nodes()))
    torch.autograd.grad(y, x, retain_graph=True)
    y.backward()
    assert seen == [[x.grad_fn], []]


@pytest.mark.filterwarnings("error")
def test_leave_out_of_pickles(tmp_path):
    (x := torch.ones(1, requires_grad=True)).register_hook(private.leave_out_of_pickles(lambda _: None))
    torch.save(x, tmp_path / "x.pt")
    assert torch.load(tmp_path / "x.pt") == x


def test_is_vmapped():
    x, seen = torch.ones(2, requires_grad=True), []
    (y := x * 2).register_hook(lambda gradient: seen.append(private.is_vmapped(gradient)))
    torch.autograd.grad(y, x, torch.eye(2), is_grads_batched=True)
    torch.vmap(lambda row: seen.append(private.is_vmapped(row)) or row)(x)
    assert [*seen, private.is_vmapped(x)] == [True, True, False]


def test_has_global_module_hooks():
    with nn.modules.module.register_module_forward_pre_hook(print):
        assert private.has_global_module_hooks()
    assert not private.has_global_module_hooks()


def test_is_compiled_wrapper():
    module = nn.Linear(1, 1)
    assert private.is_compiled_wrapper(torch.compile(module, backend="eager"))
    assert not private.is_compiled(module)
    module.compile(backend="eager")
    assert private.is_compiled(module)
    assert not private.is_compiled_wrapper(module)


def test_a_module_is_called_through_its_call_implementation():
    vars(module := nn.Identity())[private.CALL_IMPLEMENTATION] = str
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
    assert {private.PAD_SEQUENCE, private.PACK_PADDED, private.PAD_PACKED} <= set(seen)


def test_materialize():
    layer = nn.LazyLinear(2)
    assert private.is_waiting_for_shapes(layer)
    private.materialize(layer, (torch.ones(1, 3),), {})
    assert not private.is_waiting_for_shapes(layer)
    assert (type(layer), layer.weight.shape) == (nn.Linear, (2, 3))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_is_tracing():
    seen = []
    torch.jit.trace(lambda x: seen.append(private.is_tracing()) or x.sin(), torch.ones(1), check_trace=False)
    assert [*seen, private.is_tracing()] == [True, False]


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
        found = private.active_transform()
    assert name in str(found)


def test_without_saved_tensor_hooks():
    with torch.autograd.graph.save_on_cpu(), torch.autograd.graph.save_on_cpu():
        with private.without_saved_tensor_hooks():
            assert private.active_transform() is None
        assert private.active_transform() is not None
        assert private.active_transform(count_hooks=False) is None


def test_without_function_modes():
    with torch.device("meta"), private.without_function_modes():
        assert torch.ones(1).is_cpu


def test_function_modes():
    with TorchFunctionMode() as outer, TorchFunctionMode() as inner:
        with private.without_top_function_mode():
            assert private.function_modes() == [outer]
        assert private.function_modes() == [outer, inner]


def test_written_arguments():
    assert [*map(private.is_operator, (torch.ops.aten.add, torch.ops.aten.add.out, torch.add))] == [True, True, False]
    assert private.written_arguments(torch.ops.aten.add_.Tensor) == [(0, "self")]
    assert private.written_arguments(torch.ops.aten.add) == private.written_arguments(torch.ops.aten.view) == []


def test_a_wrapper_has_a_shape_and_refuses_its_data_pointer():
    class Wrapper(torch.Tensor):
        __torch_dispatch__ = classmethod(print)

    wrapper = private.make_wrapper(Wrapper, (2, 3), (1, 2), None, None, torch.int8, torch.strided, torch.device("cpu"))
    assert (wrapper.shape, wrapper.stride(), wrapper.dtype) == ((2, 3), (1, 2), torch.int8)
    private.forbid_data_pointer(wrapper)
    with pytest.raises(RuntimeError, match="data pointer"):
        wrapper.data_ptr()


def test_sequence_numbers():
    expected = private.next_sequence_number()
    node = torch.ones(1, requires_grad=True).sin().grad_fn
    assert (private.sequence_number(node), private.next_sequence_number()) == (expected, expected + 1)


def test_the_node_with_the_highest_sequence_number_runs_first():
    class Custom(torch.autograd.Function):
        forward = backward = staticmethod(lambda ctx, x: x.clone())

    x, order = torch.ones(1, requires_grad=True), []
    results = [x.sin(), Custom.apply(x), x.cos()]
    for index, result in enumerate(results):
        private.set_sequence_number(result.grad_fn, private.next_sequence_number() + 9 - index)
        result.register_hook(lambda _, index=index: order.append(index))
    torch.autograd.backward(results)
    assert order == [0, 1, 2]


def test_replacing_saved_tensor_hooks():
    assert private.saved_tensor_hooks() is None
    with torch.autograd.graph.saved_tensors_hooks(print, repr):
        with private.replacing_saved_tensor_hooks(print, str):
            assert private.saved_tensor_hooks() == (print, str)
        assert private.saved_tensor_hooks() == (print, repr)


def test_owners_of_a_tensor():
    tensor = torch.ones(2)
    assert private.has_one_owner(tensor)
    view, reference = tensor[1:], weakref.ref(tensor)
    assert [*map(private.is_view, (tensor, view, view.detach()))] == [False, True, False]
    assert not private.has_one_owner(tensor)
    assert private.is_referenced_from_python(reference)
    del tensor
    assert not private.is_referenced_from_python(reference)


def test_swap_tensors():
    first, second = torch.zeros(1), nn.Parameter(torch.ones(2))
    reference = weakref.ref(first)
    private.swap_tensors(first, second)
    assert (type(reference()), first.tolist(), type(second), second.tolist()) == (
        nn.Parameter,
        [1, 1],
        torch.Tensor,
        [0],
    )


def test_divert_custom_functions(tmp_path):
    source = """
        import torch
        from abreast._torch.private import divert_custom_functions

        class Double(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: 2 * x)

        double = Double.apply
        divert_custom_functions(lambda apply, function, x: print(function.__name__) or apply(x + 1), lambda _: None)
        print(double(torch.tensor(1)).item(), Double.apply(torch.tensor(2)).item())
    """
    assert run_script(tmp_path, source) == "Double\nDouble\n4 6\n"


def test_an_apply_that_was_looked_up_early_keeps_its_gradients(tmp_path):
    """Where `apply` is C++, one that is no global cannot be diverted, and the call runs whole."""
    (tmp_path / "early.py").write_text(
        "import torch\n"
        "class Reverse(torch.autograd.Function):\n"
        "    forward, backward = staticmethod(lambda ctx, x: x + 0), staticmethod(lambda ctx, grad: -grad)\n"
        "reverse, hidden = Reverse.apply, [Reverse.apply]\n"
        "class Net(torch.nn.Linear):\n"
        "    def forward(self, x, hides):\n"
        "        return (hidden[0] if hides else reverse)(super().forward(x))\n"
    )
    source = """
        import warnings, torch, abreast, early

        model = abreast.parallelize(early.Net(1, 1), 2)
        for hides in (False, True):
            model.zero_grad()
            with warnings.catch_warnings(record=True) as caught:
                model(torch.arange(4.0)[:, None], hides).sum().backward()
            is_named = any("early.py:7, Reverse.apply" in str(it.message) for it in caught)
            print(model.weight.grad.item(), abreast.status(model).whole_calls, is_named)
    """
    is_python = torch.__version__ < "2.14"
    assert run_script(tmp_path, source).splitlines() == ["-6.0 0 False", "-6.0 0 False" if is_python else "-6.0 1 True"]


def test_distributions_validate(monkeypatch):
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)
    torch.distributions.Distribution.set_default_validate_args(False)
    assert not private.distributions_validate()


def test_converting_code():
    callers = []

    class Recording(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function == torch.Tensor.grad.__get__:
                callers.append(inspect.currentframe().f_back.f_code)
            return function(*args, **kwargs or {})

    layer = nn.PReLU()
    with Recording():
        layer.to(layer.weight.dtype)
    assert set(callers) == {private.CONVERTING_CODE}


def test_swap_memory():
    assert private.can_swap_memory() == (torch.__version__ >= "2.12")
    if private.can_swap_memory():
        zeros, ones = torch.zeros(2), torch.ones(2)
        private.swap_memory(zeros.untyped_storage(), ones.untyped_storage())
        assert (zeros.sum(), ones.sum()) == (2, 0)


def test_tensors_using():
    tensor = torch.ones(2)
    assert private.tensors_using(tensor.untyped_storage()) == 1
    array = tensor.numpy()
    assert private.tensors_using(tensor.untyped_storage()) == 2, array


def test_copy_each_and_add_each():
    targets = [torch.zeros(2), torch.zeros(3)]
    private.copy_each(targets, [torch.ones(2), torch.ones(3)])
    private.add_each([targets[0]] * 2, [torch.ones(2)] * 2)
    assert [target.sum() for target in targets] == [6, 3]


def test_is_profiling():
    with torch.profiler.profile():
        assert private.is_profiling()
    assert not private.is_profiling()


def test_after_backward():
    events, x = [], torch.ones(1, requires_grad=True)
    (y := x * 2).register_hook(lambda _: private.after_backward(lambda: events.append(x.grad.item())))
    y.backward()
    assert events == [2]


def test_gloo_backend():
    group = private.gloo_backend(torch.distributed.HashStore(), 0, 1, "127.0.0.1", None, datetime.timedelta(seconds=9))
    assert (group.rank(), group.size(), group.options._timeout.seconds) == (0, 1, 9)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_nccl_backend():
    group = private.nccl_backend(torch.distributed.HashStore(), 0, 1, datetime.timedelta(seconds=99))
    group.eager_connect_single_device(torch.device("cuda", 0))
    group.reduce([total := torch.ones(2, device="cuda:0")]).wait()
    private.all_gather_into(group, gathered := torch.zeros_like(total), total).wait()
    assert gathered.tolist() == [1, 1]
    group.abort()


def test_is_differentiating_for_any():
    x, weight, answers = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True), []
    (y := x * weight).register_hook(lambda _: answers.append(private.is_differentiating_for_any([weight])))
    for inputs in ([x], [x, weight]):
        torch.autograd.grad(y.sum(), inputs, retain_graph=True)
        y.sum().backward(inputs=inputs, retain_graph=True)
    y.sum().backward()
    assert answers == [False, False, True, True, True]


def test_what_a_node_has_saved_and_its_hooks():
    x, weight = torch.randn(3, 2), torch.ones(2, 4, requires_grad=True)
    node = (x @ weight).grad_fn
    assert private.saved(node, "self").equal(x)
    assert private.is_saved_plainly(node, "self")
    assert list(private.output_shape(node)) == [3, 4]
    for register in (node.register_hook, node.register_prehook):
        assert not private.has_node_hooks(node)
        with register(print):
            assert private.has_node_hooks(node)
    with torch.autograd.graph.save_on_cpu():
        assert not private.is_saved_plainly((x @ weight).grad_fn, "self")


def test_sparse_bag_gradient():
    bags, gradient = nn.EmbeddingBag(5, 2), torch.randn(2, 2)
    output = bags(torch.tensor([[1, 1, 4], [0, 1, 2]]))
    found = private.sparse_bag_gradient(output.grad_fn, gradient).to_dense()
    torch.testing.assert_close(found, *torch.autograd.grad(output, bags.weight, gradient))
