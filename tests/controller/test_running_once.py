"""The user's Python runs once, in the user's process, and sees the whole batch in ordinary tensors."""

import copy
import inspect
import io
import os
import pdb
import pickle
import queue
import random
import signal
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

import abreast
from tests.controller.support import (
    ROWS,
    WIDTH,
    SavesItsInput,
    assert_alike,
    assert_split,
    batch,
    each,
    like_plain,
    load_module,
    net,
    raised_by,
    seed,
    step,
    steps,
    through_both,
)


@like_plain(also_on_three=True)
def test_forward_hooks_and_a_custom_backward_run_once_in_order_in_the_users_process(parallelize, tmp_path):
    log = tmp_path / "log"
    log.write_text("")

    def note(name, tensor):
        with log.open("a") as file:  # A file would show a worker's runs too.
            print(name, os.getpid(), threading.get_ident(), len(tensor), file=file)

    class Noted(torch.autograd.Function):
        @staticmethod
        def forward(ctx, h):
            note("custom forward", h)
            return h * 2

        @staticmethod
        def backward(ctx, gradient):
            note("custom backward", gradient)
            return gradient * 2

    def forward(model, x):
        note("forward", x)
        h = model.a(x)
        h.register_hook(lambda gradient: note("tensor hook", gradient))
        return model.b(Noted.apply(h))

    model = net(forward)
    for name, module in ("model", model), ("layer", model.a):
        module.register_forward_pre_hook(lambda _, args, name=name: note(f"{name} pre-hook", args[0]))
        module.register_forward_hook(lambda _, args, output, name=name: note(f"{name} hook", output))
    yield steps(parallelize(model))
    yield log.read_text().splitlines()


@pytest.mark.parametrize("rows", [ROWS, 2000])
def test_choosing_the_number_of_replicas_never_runs_forward_again(rows):
    runs = []

    def forward(model, x):
        runs.append(len(x))
        return model.b(model.a(x) @ torch.randn(256, 256))

    def run(parallelize):
        seed()
        model = parallelize(net(forward, a=nn.Linear(WIDTH, 256), b=nn.Linear(256, 2)))
        return [step(model, batch(rows)) for _ in range(2)], torch.rand(())

    found = run(abreast.parallelize)
    assert runs == [rows, rows]
    assert_alike(found, run(lambda model: model))


class Trainer:
    """Holds its model, as the model holds it, and cannot be copied."""

    def __init__(self, model):
        self.model, self.losses = model, []

    def __reduce_ex__(self, protocol):
        raise AssertionError("The trainer was pickled or copied.")


@like_plain
def test_a_model_may_hold_a_lock_a_file_a_queue_and_a_trainer(parallelize, tmp_path):
    def forward(model, x):
        with model.lock:
            y = through_both(model, x)
        model.file.write(f"{y.mean():.6f}\n")
        model.queue.put(y.detach())
        model.trainer.losses.append(y.square().mean())
        return y

    with open(tmp_path / "means", "w+") as file:
        model = net(forward, lock=threading.Lock(), file=file, queue=queue.Queue())
        model.trainer = Trainer(model)
        yield steps(parallelize(model))
    yield (tmp_path / "means").read_text(), model.queue.queue, model.trainer.losses


LIBRARY = f"""
import os
import torch

with open(__file__ + ".importers", "a") as file:
    print(os.getpid(), file=file)

class Marked(torch.Tensor):
    pass

{inspect.getsource(SavesItsInput)}
def halve(gradient):
    return gradient / 2

class Model(torch.nn.Linear):
    def forward(self, x):
        h = torch.utils.checkpoint.checkpoint(super().forward, x, use_reentrant=False)
        h.register_hook(halve)
        return SavesItsInput.apply(h)
"""


@like_plain
def test_no_worker_imports_the_models_library(parallelize, tmp_path, monkeypatch):
    (tmp_path / "models_library.py").write_text(LIBRARY)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "models_library", library := load_module(tmp_path / "models_library.py"))
    model = parallelize(library.Model(WIDTH, WIDTH))
    yield step(model, batch().as_subclass(library.Marked)), steps(model)
    assert set((tmp_path / "models_library.py.importers").read_text().split()) == {str(os.getpid())}


@like_plain
def test_print_shows_the_whole_batch_once(parallelize, capfd):
    def forward(model, x):
        h = model.a(x)
        print("hidden", h.shape, h.detach()[:, :2], h.argmax(1))
        return model.b(h)

    yield steps(parallelize(net(forward)), 2), capfd.readouterr().out


@like_plain
def test_a_debugger_reads_and_edits_the_whole_batch(parallelize):
    typed = ["p h.shape, type(h)", "p h.detach()[-1]", "!h[-2:] *= 3", "next", "p (y == y).sum()", "continue"]
    shown = io.StringIO()

    def forward(model, x):
        h = model.a(x)
        pdb.Pdb(stdin=io.StringIO("\n".join(typed)), stdout=shown, nosigint=True, readrc=False).set_trace()
        h = h.tanh()
        y = model.b(h)
        return y + 1

    typed[3:3] = ["next"] * (1 + (sys.version_info >= (3, 13)))  # Since then, it stops a line earlier.
    tracer = sys.gettrace()
    try:
        result = step(parallelize(net(forward)), batch())
    finally:
        sys.settrace(tracer)
    assert f"tensor({ROWS * WIDTH})" in shown.getvalue()
    yield result, shown.getvalue()


def saved_and_loaded(h):
    torch.save({"h": h}, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


LOOKS = {
    "type": lambda h: (type(h) is torch.Tensor, h.__class__ is torch.Tensor, isinstance(h, nn.Parameter)),
    "sizes": lambda h: (len(h), h.shape, h.size(0), h.numel(), h.nbytes, h.stride(), h.T.is_contiguous()),
    "place": lambda h: (h.device, h.dtype, h.layout, h.is_leaf, h.requires_grad, h.grad_fn is None),
    "attributes": lambda h: (dict(vars(h)), hasattr(h, "scale")),
    "repr": lambda h: (repr(h.detach()), str(h.argmax(1)), repr([h.detach()[-1]])),
    "repr_with_history": repr,
    "format": lambda h: (f"{h.mean():.5f}", f"{h[-1, 0]:+.3e}", f"{h.argmax(1)}"),
    "numbers": lambda h: (h.sum().item(), float(h.detach()[-1, -1]), int(h.argmax()), bool((h > 0).any())),
    "tolist": lambda h: h.tolist(),
    "numpy": lambda h: (h.detach().numpy(), np.asarray(h.detach()), h.numpy(force=True)),
    "dlpack": lambda h: np.from_dlpack(h.detach()),
    "iteration": lambda h: [row.sum() for row in h],
    "identity": lambda h: ({h: 1}[h], h.contiguous() is h, h.to(h.dtype) is h, h.add_(0) is h, h.detach() is h),
    "pickle": lambda h: pickle.loads(pickle.dumps(h.detach())),
    "pickle_names_no_abreast": lambda h: b"abreast" in pickle.dumps(h.detach()),
    "copy": lambda h: copy.copy(h.detach()),
    "deepcopy": lambda h: copy.deepcopy({"h": h.detach()}),
    "deepcopy_with_history": lambda h: raised_by(copy.deepcopy, h),
    "torch_save": saved_and_loaded,
}


@each("look", LOOKS)
@like_plain
def test_inside_forward_a_tensor_looks_like_the_plain_models(parallelize, look):
    def forward(model, x):
        h = model.a(x)
        model.seen = look(h)
        return model.b(h.tanh())

    model = parallelize(net(forward))
    for _ in range(2):
        yield step(model, batch()), model.seen


@like_plain
def test_forward_may_copy_and_save_its_own_model(parallelize):
    def forward(model, x):
        model.saved = saved_and_loaded(model.state_dict())
        teacher = copy.deepcopy(model.a).requires_grad_(False)
        return through_both(model, x) - teacher(x)

    yield steps(model := parallelize(net(forward))), model.saved


def in_a_thread(action, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(action, *args).result(60)


THREADS_WORK = {
    "reads": lambda h: h * sum(h.detach()[:, 0].tolist()),
    "computes": lambda h: (h - h.mean(0)).tanh(),
    "edits": lambda h: h.mul_(2),
}


@each("work", THREADS_WORK)
@like_plain(fraction=0.5, also_on_three=True)
def test_forward_may_hand_a_tensor_to_another_thread(parallelize, work):
    def forward(model, x):
        h = model.a(x)
        return model.b(in_a_thread(work, h)), h

    yield steps(parallelize(net(forward)), 2)


@like_plain
def test_a_thread_may_read_a_tensor_while_the_call_goes_on_and_ends(parallelize):
    def forward(model, x):
        h = model.a(x)
        means.extend(pool.submit(lambda h: h.mean(0).tolist(), h.detach()) for _ in range(3))
        return model.b(h.tanh())

    means = []
    with ThreadPoolExecutor(1) as pool:
        yield steps(parallelize(net(forward)), 5)
    yield [mean.result() for mean in means]


@like_plain
def test_another_threads_writes_during_a_call_stay(parallelize):
    settings = {"scale": 1.0, "done": []}

    def write():
        settings["scale"] += 1
        settings["done"].append(torch.ones(ROWS).cumsum(0))

    def forward(model, x):
        h = model.a(x) * settings["scale"]
        in_a_thread(write)
        return model.b(h) * settings["scale"]

    yield steps(parallelize(net(forward))), settings


def test_another_threads_draws_during_a_call_with_dropout_are_never_repeated():
    drawn = []

    def draw():
        drawn.extend([random.random(), np.random.random(), torch.rand(()).item()])

    def forward(model, x):
        in_a_thread(draw)
        h = nn.functional.dropout(model.a(x))
        in_a_thread(draw)
        return model.b(h)

    model, x = abreast.parallelize(net(forward), 2), batch()
    for _ in range(3):
        step(model, x)
        draw()
    assert len(set(drawn)) == len(drawn) == 27
    assert_split(model)


class Stop(Exception):
    pass


@pytest.mark.parametrize("kind", [Stop, ValueError, KeyboardInterrupt, SystemExit])
@like_plain
def test_writes_before_an_exception_stay_and_the_exception_is_the_users_own(parallelize, kind):
    error, kept = kind("enough"), []

    def forward(model, x, stops):
        h = model.norm(model.a(x))
        kept.append(h)
        model.count += 1
        if stops:
            x.mul_(2)
            raise error
        return model.b(h)

    model, x = parallelize(net(forward, norm=nn.BatchNorm1d(WIDTH), count=0)), batch()
    with pytest.raises(kind) as caught:
        model(x, stops=True)
    assert caught.value is error
    assert traceback.extract_tb(error.__traceback__)[-1].line == "raise error"
    yield kept, x, model.count, model.state_dict(), caught.traceback[-1].locals["h"]
    yield torch.autograd.grad(kept[0].sin().sum(), model.norm.weight)
    yield step(model, batch(), stops=False)


@like_plain(also_on_three=True)
def test_a_hook_may_collect_a_layers_inputs_and_stop_the_call(parallelize):
    def collect(layer, args):
        inputs.append(args[0].detach())
        raise Stop(args[0])

    inputs, model = [], parallelize(net())
    with model.b.register_forward_pre_hook(collect):
        for _ in range(3):
            with pytest.raises(Stop) as caught:
                model(batch())
            yield caught.value.args
    yield inputs, steps(model, 1)


def cholesky_failing_in_the_last_row(h):
    signs = torch.ones(len(h), 1)
    signs[-1] = -1
    return torch.linalg.cholesky(torch.diag_embed((h[:, :2].square() + 1) * signs))


def inverse_failing_in_the_last_row(h):
    return torch.linalg.inv(h[:, :4].reshape(-1, 2, 2) * (torch.arange(len(h)) < len(h) - 1)[:, None, None])


FAILURES = {
    "product_of_wrong_shapes": lambda h: h @ torch.ones(3, 3),
    "sum_with_one_shares_rows": lambda h: h + torch.ones(len(h) // 2, WIDTH),
    "view_of_a_wrong_size": lambda h: h.view(5, -1),
    "view_of_a_transpose": lambda h: h.T.view(-1),
    "missing_axis": lambda h: h.sum(2),
    "missing_row": lambda h: h[len(h)],
    "wrong_dtype": lambda h: h @ torch.ones(WIDTH, 2, dtype=torch.float32),
    "wrong_keyword": lambda h: h.sum(dimension=1),
    "item_of_many": lambda h: h.item(),
    "numpy_with_history": lambda h: h.numpy(),
    "edit_of_a_leaf": lambda h: h.detach().requires_grad_().add_(1),
    "cholesky_in_a_workers_row": cholesky_failing_in_the_last_row,
    "inverse_in_a_workers_row": inverse_failing_in_the_last_row,
}


@each("fail", FAILURES)
@like_plain
def test_forward_may_catch_a_failing_torch_call_and_go_on(parallelize, fail):
    def forward(model, x):
        h = model.a(x)
        return model.b(h - h.mean(0)), raised_by(fail, h).__name__, model.b(h)

    yield steps(parallelize(net(forward)), 2)


@like_plain(also_on_three=True)
def test_cholesky_is_retried_with_more_jitter_until_every_row_passes(parallelize):
    def forward(model, x, offsets):
        matrices = torch.diag_embed(model.a(x)[:, :2].sigmoid() + offsets)
        for tries, jitter in enumerate([0, 1, 10, 100]):
            try:
                return model.b(x), torch.linalg.cholesky(matrices + jitter * torch.eye(2)), tries
            except torch.linalg.LinAlgError:
                continue
        raise AssertionError("No jitter was enough.")

    model = parallelize(net(forward))
    for row in 0, ROWS // 2, ROWS - 1:
        offsets = torch.zeros(ROWS, 1)
        offsets[row] = -5
        yield step(model, batch(), offsets)


@pytest.mark.parametrize("moment", ["forward", "backward"])
@like_plain
def test_a_signal_handlers_exception_is_raised_and_the_next_call_works(parallelize, moment):
    error = TimeoutError("The deadline has passed.")

    def handle(*_):
        raise error

    def forward(model, x, signals_in=None):
        h = model.a(x)
        if signals_in == "forward":
            signal.raise_signal(signal.SIGUSR1)
        if signals_in == "backward":
            h.register_hook(lambda _: signal.raise_signal(signal.SIGUSR1))
        return model.b(h)

    model, earlier = parallelize(net(forward)), signal.signal(signal.SIGUSR1, handle)
    try:
        with pytest.raises(TimeoutError) as caught:
            step(model, batch(), moment)
    finally:
        signal.signal(signal.SIGUSR1, earlier)
    assert caught.value is error
    yield steps(model, 2)
