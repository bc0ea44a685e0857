"""The manual's code runs. A page's blocks share their names, as a reader would type them."""

import re
from pathlib import Path

import pytest
import torch

import abreast

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"(?<!<!-- not run -->\n)^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [page for page in sorted(ROOT.glob("docs/*.md")) if BLOCK.search(page.read_text())]


@pytest.fixture
def run(monkeypatch, tmp_path):
    """Runs a page as on a machine with two cores, and returns its names. A call that runs whole raises."""
    monkeypatch.setattr("abreast._torch.devices.usable_cores", lambda: 2)
    monkeypatch.chdir(tmp_path)
    torch.set_default_dtype(torch.float32)
    names = {"__name__": "__main__"}

    def run_page(page):
        for block in BLOCK.findall(page.read_text()):
            exec(block, names)
        return names

    yield run_page
    names.clear()


def test_the_readmes_example_is_split_in_every_step(run):
    status = abreast.status(run(ROOT / "README.md")["model"])
    assert (status.split_calls, status.whole_calls, status.last_shares) == (10, 0, (16, 16))
    assert status.last_split_fraction > 0.99


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_runs_without_a_call_running_whole(page, run):
    assert isinstance(run(page)["model"], torch.nn.Module)


@pytest.mark.parametrize("page", [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")], ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    for target in re.findall(r"\]\((?!http)([^)]+)\)", page.read_text()):
        name, _, anchor = target.partition("#")
        file = page.parent / name if name else page
        assert file.exists(), target
        headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", it.lower()).replace(" ", "-") for it in headings], target
