"""The examples run, and their calls are split. Some download a model from huggingface.co."""

import re

import nbclient
import nbformat
import pytest

from tests.support import ROOT, output_of

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "command", ["trainer_lora.py --steps=2", "trl_sft.py --steps=2", "sentence_embeddings.py", "lightning_digits.py"]
)
def test_a_framework(command):
    output = output_of(*f"examples/{command}".split())
    split, whole = re.search(r"split_calls=(\d+), whole_calls=(\d+)", output).groups()
    assert (int(split) > 1, whole) == (True, "0")


def test_generate():
    output = output_of("examples/generate.py", "--replicas=2", "--tokens=6")
    assert "The same tokens as the plain model's: True" in output
    assert "split_calls=1, whole_calls=0" in output


def test_the_notebook():
    notebook = nbformat.read(ROOT / "examples" / "tour.ipynb", as_version=4)
    nbclient.NotebookClient(notebook, timeout=120).execute()
    shown = [output.data for cell in notebook.cells for output in cell.get("outputs", ()) if "data" in output]
    assert "can be split" in shown[0]["text/html"]
    assert "speed-up" in shown[1]["text/html"]
    assert re.search(r"^2 +[\d,.]+ ms", shown[1]["text/plain"], re.MULTILINE)  # Only a split call gets that row.
    assert "image/png" in shown[2]


def test_the_demo():
    assert "2 replicas: 14 calls split, 0 whole" in output_of("examples/digits.py", "--epochs=1", "--replicas=2")
