"""A real Jupyter kernel."""

import os
import textwrap

import nbclient
import nbformat
import pytest
from jupyter_client import KernelManager

from tests.support import is_running, wait_until

SETUP = """
    import copy, os, time, warnings
    import torch, abreast
    warnings.simplefilter("error", abreast.NotSplitWarning)
    KERNEL, SCALE = os.getpid(), 2.0

    def compare():
        x = torch.randn(12, 4)
        plain = copy.deepcopy(model)
        for net in (plain, model):
            net.zero_grad()
            net(x).square().sum().backward()
        torch.testing.assert_close([p.grad for p in model.parameters()], [p.grad for p in plain.parameters()])
        print(abreast.status(model).last_shares)
"""
LAYER = """
    class Layer(torch.nn.Linear):
        def forward(self, x):
            if x.isnan().any() and os.getpid() != KERNEL:
                print("stuck")
                sum(range(10**15))
            return super().forward(x).{}() * SCALE
"""
PARALLELIZE = "model = abreast.parallelize(torch.nn.Sequential(abreast.rowwise(Layer(4, 4))), 2); compare()"
SPLIT = "(6, 6)\n"


class Notebook:
    def __init__(self, client):
        self.client = client

    def run(self, source):
        """What the cell printed, and the errors that it shows."""
        cells = self.client.nb.cells
        cells.append(nbformat.v4.new_code_cell(textwrap.dedent(source)))
        outputs = self.client.execute_cell(cells[-1], len(cells) - 1).outputs
        return "".join(output.get("text") or f"{output.get('ename')}: {output.get('evalue')}" for output in outputs)


@pytest.fixture
def notebook(tmp_path):
    manager = KernelManager(transport="ipc", ip=str(tmp_path / "k"), connection_file=str(tmp_path / "kernel.json"))
    client = nbclient.NotebookClient(nbformat.v4.new_notebook(), manager, timeout=120, allow_errors=True)
    client.reset_execution_trackers()
    with client.setup_kernel(cwd=tmp_path, env=os.environ | {"IPYTHONDIR": str(tmp_path)}, cleanup_kc=True):
        yield Notebook(client)


@pytest.mark.slow
def test_a_working_day_in_a_notebook(notebook):
    assert notebook.run(SETUP) + notebook.run(LAYER.format("tanh")) == ""
    assert notebook.run(PARALLELIZE) == SPLIT
    assert notebook.run("SCALE = 3.0; compare()") == SPLIT
    # The model now holds two classes of one name.
    assert notebook.run(LAYER.format("sin")) == ""
    assert notebook.run("model.append(abreast.rowwise(Layer(4, 4))); compare()") == SPLIT

    kernel = notebook.client.km
    interrupting = notebook.client.process_message

    def interrupt_when_stuck(message, *args):
        if "stuck" in message["content"].get("text", ""):
            kernel.interrupt_kernel()
        return interrupting(message, *args)

    notebook.client.process_message = interrupt_when_stuck
    assert notebook.run("model(torch.full((12, 4), torch.nan))") == "stuck\nKeyboardInterrupt: "
    assert notebook.run("compare()") == SPLIT

    worker = int(notebook.run("print(*abreast.status(model).worker_pids)"))
    kernel.restart_kernel(now=True)
    wait_until(lambda: not is_running(worker))
    notebook.client.kc.wait_for_ready(60)
    assert notebook.run(SETUP) + notebook.run(LAYER.format("tanh")) + notebook.run(PARALLELIZE) == SPLIT
