"""These tests use `share` between real processes, from real scripts."""

import subprocess
import sys
import textwrap
from pathlib import Path

import psutil
import pytest
import torch

from abreast._sharing import keeper
from tests.support import run_script, wait_until

METHODS = pytest.mark.parametrize("method", ["spawn", "fork", "forkserver"])

PRELUDE = """
import multiprocessing, os, resource, signal, sys
import torch, abreast
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(2, 2), nn.Linear(2, 2)
        self.second.weight = self.first.weight
        self.many = nn.ParameterList(torch.zeros(3) for _ in range(2000))

def finish(process, code=0):
    process.join(60)
    assert process.exitcode == code, process.exitcode

resource.setrlimit(resource.RLIMIT_NOFILE, ({files}, {files}))
torch.set_num_threads(1)
context = multiprocessing.get_context({method!r})
"""


def run(folder, method, source, files=128):
    return run_script(folder, PRELUDE.format(method=method, files=files) + textwrap.dedent(source))


@METHODS
@pytest.mark.sampled(1)
def test_data_and_existing_grads_are_shared_by_argument_and_by_queue(tmp_path, method):
    script = """
        def train(parcel, same_parcel, queue):
            for net in (parcel.open(), queue.get(timeout=60).open()):
                assert type(net) is Net and net.second.weight is net.first.weight
                assert net.first.bias.grad is None
                (net.first.weight.sum() + net.first.bias.sum()).backward()
                with torch.no_grad():
                    for parameter in net.many:
                        parameter += 1

        if __name__ == "__main__":
            queue, net, other = context.Queue(), Net(), Net()
            net.first.weight.sum().backward()
            child = context.Process(target=train, args=(abreast.share(net), abreast.share(net), queue))
            child.start()
            other.first.weight.sum().backward()
            queue.put(abreast.share(other))
            finish(child)
            for net in (net, other):
                print(sum(net.many).tolist(), net.first.weight.grad.unique().tolist(), net.first.bias.grad)
    """
    assert run(tmp_path, method, script) == "[2000.0, 2000.0, 2000.0] [2.0] None\n" * 2


@METHODS
@pytest.mark.slow
def test_the_receiver_may_come_after_the_sender_has_exited_or_was_killed(tmp_path, method):
    script = """
        def send(queue, is_killed):
            net = Net()
            parcel = abreast.share(net)
            nn.init.constant_(net.many[-1], 7)
            queue.put(parcel)
            if is_killed:
                os.kill(os.getpid(), signal.SIGKILL)

        if __name__ == "__main__":
            for queue, code in ((context.Queue(), 0), (context.SimpleQueue(), -signal.SIGKILL)):
                sender = context.Process(target=send, args=(queue, bool(code)))
                sender.start()
                finish(sender, code)
                net = queue.get().open()
                print(type(net) is Net, net.many[-1].tolist())
    """
    assert run(tmp_path, method, script) == "True [7.0, 7.0, 7.0]\n" * 2


@pytest.mark.slow
def test_through_a_pool_a_manager_and_back(tmp_path):
    script = """
        def mark(parcel, index):
            parcel.open()[index] = 1
            return abreast.share(parcel.open()[index:])

        if __name__ == "__main__":
            tensor = torch.zeros(4)
            with context.Pool(2) as pool, context.Manager() as manager:
                store = manager.dict(parcel=abreast.share(tensor))
                tails = pool.starmap(mark, [(store["parcel"], index) for index in range(4)])
            tails[3].open().add_(1)
            print(tensor.tolist())
    """
    assert run(tmp_path, "fork", script) == "[1.0, 1.0, 1.0, 2.0]\n"


@METHODS
@pytest.mark.slow
def test_parcels_travel_with_more_than_1024_files_open(tmp_path, method):
    script = """
        def receive(parcels, there, back):
            files = [os.open(os.devnull, os.O_RDONLY) for _ in range(1100)]
            for parcel in (*parcels, there.get(timeout=60)):
                parcel.open().add_(1)
            back.put(abreast.share(torch.tensor(len(files))))

        if __name__ == "__main__":
            there, back, tensors = context.Queue(), context.Queue(), [torch.zeros(()) for _ in range(151)]
            files = [os.open(os.devnull, os.O_RDONLY) for _ in range(1100)]
            *parcels, last = map(abreast.share, tensors)  # They have more descriptors than a fork server passes on.
            child = context.Process(target=receive, args=(parcels, there, back))
            child.start()
            there.put(last)
            finish(child)
            print(int(sum(tensors)), int(back.get(timeout=60).open()))
    """
    assert run(tmp_path, method, script, files=4096) == "151 1100\n"


@pytest.mark.slow
def test_more_parcels_may_be_under_way_than_a_process_may_open_files(tmp_path):
    script = """
        import pickle
        tensor = torch.zeros(())
        parcel = abreast.share(tensor)
        for pickled in [pickle.dumps(parcel) for _ in range(150)]:
            pickle.loads(pickled).open().add_(1)
        print(int(tensor))
    """
    assert run(tmp_path, "spawn", script) == "150\n"


@pytest.mark.slow
def test_a_receiver_that_may_open_no_more_files_is_told_so(tmp_path):
    script = """
        import contextlib, pickle
        pickled, files = pickle.dumps(abreast.share(torch.ones(1))), []
        with contextlib.suppress(OSError):
            while True:
                files.append(os.open(os.devnull, os.O_RDONLY))
        os.close(files.pop())
        try:
            pickle.loads(pickled).open()
        except RuntimeError as error:
            print(error)
    """
    assert "ulimit -n" in run(tmp_path, "spawn", script)


def test_a_parcel_that_nobody_takes_leaves_nothing_behind(tmp_path):
    script = """
        import pickle
        pickle.dumps(abreast.share(torch.ones(1)))
    """
    before = set(Path("/dev/shm").iterdir())
    run(tmp_path, "spawn", script)
    wait_until(lambda: all(keeper.__file__ not in (p.info["cmdline"] or ()) for p in psutil.process_iter(["cmdline"])))
    assert set(Path("/dev/shm").iterdir()) <= before


@pytest.mark.slow
def test_a_class_that_the_child_lacks_is_explained(tmp_path):
    script = """
        def receive(parcel):
            try:
                parcel.open()
            except RuntimeError as error:
                print(error)

        if __name__ == "__main__":
            class Hidden(nn.Linear):
                pass

            child = context.Process(target=receive, args=(abreast.share(Hidden(1, 1)),))
            child.start()
            finish(child)
    """
    assert "outside the __main__ guard" in run(tmp_path, "spawn", script)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_memory_is_shared(tmp_path):
    script = """
        def fill(parcel):
            parcel.open().fill_(7)
            torch.cuda.synchronize()

        if __name__ == "__main__":
            tensor = torch.zeros(2, device="cuda")
            child = context.Process(target=fill, args=(abreast.share(tensor[1:]),))
            child.start()
            finish(child)
            print(tensor.tolist())
    """
    assert run(tmp_path, "spawn", script) == "[0.0, 7.0]\n"


@pytest.mark.slow
def test_the_hogwild_example_learns():
    example = Path(__file__).parents[2] / "examples" / "hogwild.py"
    output = subprocess.run([sys.executable, example], capture_output=True, text=True, timeout=150, check=True).stdout
    before, after = (float(line.split()[-1].rstrip("%")) for line in output.splitlines() if "accuracy" in line)
    assert before < 30
    assert after > 90
