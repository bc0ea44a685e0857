"""These tests use `share` within one process, with the parcel pickled as a queue would pickle it."""

import copy
import gc
import pickle
import threading

import psutil
import pytest
import torch
from torch import nn

import abreast
from abreast._sharing import keeper
from tests.support import Function, Twins, assert_same, lopsided, mlp, wait_until


@pytest.fixture(params=["as it is", "pickled"])
def opened(request):
    def opened(obj):
        parcel = abreast.share(obj)
        return (parcel if request.param == "as it is" else pickle.loads(pickle.dumps(parcel))).open()

    return opened


def assert_shared(first, second):
    with torch.no_grad():
        first.fill_(3)
        second += 1
    assert first.eq(4).all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.complex64, torch.int8])
def test_a_tensor_keeps_its_form_and_its_views(opened, dtype):
    base = torch.arange(24).to(dtype).view(2, 3, 4)
    tensors = {"base": base, "views": (base[1].T, base[0, 1, 2]), "empty": base[:0].clone(), "count": 3, "again": base}
    expected = copy.deepcopy(tensors)
    found = opened(tensors)
    assert_same((found, tensors), (expected, copy.deepcopy(expected)))
    assert found["views"][0].stride() == (1, 4)
    assert_shared(found["views"][0], found["base"][1])
    assert_shared(found["views"][1], base[0, 1, 2])


def test_an_earlier_view_and_an_optimizer_follow_the_move(opened):
    module = nn.Linear(2, 2)
    optimizer, view = torch.optim.SGD(module.parameters(), 1.0), module.bias.detach()
    twin, before = opened(module), view.clone()
    module.bias.sum().backward()
    optimizer.step()
    assert_same(twin.bias.detach(), before - 1)
    assert torch.__version__ < "2.12" or view.equal(twin.bias)


def test_an_existing_grad_is_shared_and_a_missing_one_is_not(opened):
    module = nn.Linear(2, 2)
    module.weight.sum().backward()
    twin = opened(module)
    (twin.weight.sum() + twin.bias.sum()).backward()
    assert module.weight.grad.eq(2).all()
    assert module.bias.grad is None


class Tagged(nn.Parameter):
    """Stands for a user's own subclass, whose type must survive sharing."""


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_module_arrives_whole(opened):
    layers = nn.utils.weight_norm(nn.Linear(4, 4)), nn.utils.parametrizations.orthogonal(nn.Linear(4, 4)), nn.GRU(4, 4)
    module = Function(lambda self, x: self.net(x)[0] * self.gain, net=nn.Sequential(*layers))
    module.gain = Tagged(torch.randn(4), requires_grad=False)
    module.gain.note = "frozen"
    module.register_forward_hook(lambda _, __, output: output + 1)
    twin, x = opened(module), lopsided(3, 4)
    assert (type(twin.gain), twin.gain.requires_grad, twin.gain.note) == (Tagged, False, "frozen")
    with torch.no_grad():
        for parameter in module.parameters():
            parameter *= 2
    assert_same(twin(x), module(x))


def test_a_sparse_tensor_and_a_sparse_grad(opened):
    table, links = nn.Embedding(3, 2, sparse=True), torch.eye(2).to_sparse()
    table(torch.tensor([1, 1])).sum().backward()
    twin, twin_links = opened((table, links))
    assert_same(twin.weight.grad, table.weight.grad)
    assert_shared(twin_links.values(), links.values())


def test_what_torch_has_shared_stays_where_it_is(opened):
    tensor = torch.zeros(3).share_memory_()
    address = tensor.data_ptr()
    assert_shared(opened(tensor[1:]), tensor[1:])
    assert tensor.data_ptr() == address


def test_sharing_again_passes_on_the_same_memory(opened):
    tensor = torch.zeros(3)
    first, second = opened(tensor), opened([tensor, torch.ones(1)])[0]
    for other in (first, second, opened(first)):
        assert_shared(other, tensor)


@pytest.mark.parametrize("share_first", [True, False])
def test_a_parallelized_model_stays_shared_even_after_release(opened, share_first):
    module = mlp()
    twin = opened(module) if share_first else None
    twins = Twins(module)
    twins.step(lopsided(6, 4))
    twin = twin or opened(module)
    twins.step(lopsided(6, 4))
    assert_same(twin.state_dict(), twins.plain.state_dict())
    abreast.release(module)
    assert_shared(twin[0].weight, module[0].weight)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: {"loss": torch.ones(1, requires_grad=True) * 2}, RuntimeError, r"obj\['loss'\] is a non-leaf"),
        (lambda: Function(None, lock=threading.Lock()), TypeError, "lock cannot be sent to another process"),
        (lambda: nn.LazyLinear(2), TypeError, "weight is lazy"),
        (lambda: torch.ones(1, device="meta"), TypeError, "on meta, so it cannot be shared"),
        (lambda: torch.ones(1, dtype=torch.complex64).conj(), TypeError, "lazily conjugated"),
    ],
)
def test_what_cannot_be_shared_is_named_and_nothing_is_moved(make, error, message):
    tensor = torch.ones(2)
    address = tensor.data_ptr()
    with pytest.raises(error, match=message):
        abreast.share(make())
    with pytest.raises(error):
        abreast.share([tensor, make()])
    assert tensor.data_ptr() == address


def test_a_pickle_that_is_loaded_twice_says_so_when_it_is_opened():
    pickled = pickle.dumps(abreast.share(torch.ones(1)))
    first, second = pickle.loads(pickled), pickle.loads(pickled)
    assert first.open() == 1
    with pytest.raises(RuntimeError, match=r"did not reach this process.*Send the parcel again"):
        second.open()


def test_no_descriptor_or_process_is_left():
    def keepers():
        return [p for p in psutil.process_iter(["cmdline"]) if keeper.__file__ in (p.info["cmdline"] or ())]

    gc.collect()
    before = psutil.Process().num_fds()
    for _ in range(20):
        assert pickle.loads(pickle.dumps(abreast.share(mlp()))).open()[0].weight.any()
    gc.collect()
    assert psutil.Process().num_fds() <= before
    wait_until(lambda: not keepers())


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_cuda_tensor_opens_on_its_own_memory():
    tensor = torch.zeros(3, device="cuda")
    assert_shared(abreast.share(tensor[1:]).open(), tensor[1:])
