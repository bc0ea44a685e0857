"""The manual's code runs. A page's blocks share their names, as a reader would type them."""

import re
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"(?<!<!-- not run -->\n)^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if BLOCK.search(page.read_text())]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_runs_without_a_call_running_whole(page, monkeypatch, tmp_path):
    monkeypatch.setattr("abreast._torch.devices.usable_cores", lambda: 2)
    monkeypatch.chdir(tmp_path)
    torch.set_default_dtype(torch.float32)
    names = {"__name__": "__main__"}
    for block in BLOCK.findall(page.read_text()):
        exec(block, names)
    names.clear()
