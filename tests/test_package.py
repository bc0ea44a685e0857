"""abreast as a user gets it."""

import ast
import os
import re
import shutil
import sys
import sysconfig
import tomllib
import venv
from collections import Counter
from importlib.metadata import distribution
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from torch.utils._device import _device_constructors

from tests.support import ROOT, output_of, run_script
from tests.test_docs import BLOCK

IMPORT = """
    import atexit, ctypes, gc, logging, multiprocessing, os, random, signal, sys, threading, warnings
    import numpy, psutil, torch

    def state():
        process, spaces = psutil.Process(), (torch, torch.Tensor, torch.nn, torch.nn.Module, torch.nn.DataParallel)
        return {
            "processes, threads and files": (process.children(), process.num_threads(), process.num_fds()),
            "environment": dict(os.environ),
            "handlers": [*map(signal.getsignal, signal.valid_signals()), sys.excepthook, threading.excepthook],
            "hooks": (atexit._ncallbacks(), list(sys.meta_path), list(sys.path), list(gc.callbacks), list(calls)),
            "output": (sys.stdout, sys.stderr, [*warnings.filters], warnings.showwarning, [*logging.root.handlers]),
            "generators": (torch.get_rng_state().tolist(), numpy.random.get_state()[1].tolist(), random.getstate()),
            "torch": (torch.get_num_threads(), torch.cuda.is_initialized(), [dict(vars(it)) for it in spaces]),
            "multiprocessing": multiprocessing.get_start_method(allow_none=True),
            "optional": {"ray", "transformers", "accelerate", "matplotlib", "torch._dynamo"} & set(sys.modules),
        }

    calls = []
    os.register_at_fork = lambda **_: calls.append("fork hook")
    sys.addaudithook(lambda event, args: event == "ctypes.dlsym" and calls.append(args[1]))  # Such as mallopt.
    before = state()
    import abreast
    print([name for name, value in state().items() if value != before[name]])
    model = abreast.parallelize(torch.nn.ReLU(), 2)
    print([name for name, value in state().items() if value != before[name]])
"""


def test_importing_starts_nothing_and_changes_nothing(tmp_path):
    after_import, after_use = run_script(tmp_path, IMPORT).splitlines()
    assert after_import == "[]"
    assert after_use == "['processes, threads and files', 'hooks']"


def test_imports_point_down_the_layers_without_a_circle_and_only_launchers_name_a_transport():
    report = output_of("--no-cache", program=Path(sys.executable).with_name("lint-imports"))
    assert "3 kept, 0 broken" in report


def test_every_module_and_class_has_a_docstring_and_no_two_classes_share_a_name():
    trees = [ast.parse(file.read_text()) for file in (ROOT / "src").rglob("*.py")]
    classes = [node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.ClassDef)]
    assert all(map(ast.get_docstring, trees))
    assert [it.name for it in classes if not ast.get_docstring(it)] == []
    assert [name for name, count in Counter(it.name for it in classes).items() if count > 1] == []


def test_every_new_tensor_names_its_device_since_the_user_may_have_set_a_default():
    factories = {f"torch.{it.__name__}" for it in _device_constructors()}
    lacking = [
        f"{file.relative_to(ROOT)}:{node.lineno}"
        for file in (ROOT / "src").rglob("*.py")
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.Call)
        and ast.unparse(node.func) in factories
        and "device" not in {keyword.arg for keyword in node.keywords}
    ]
    assert lacking == []


def test_no_private_name_of_torchs_is_read_on_import():
    def on_import(node):
        for child in ast.iter_child_nodes(node):
            is_body = isinstance(node, ast.FunctionDef) and child in node.body
            if not (is_body or isinstance(child, ast.Lambda)):
                yield from [child, *on_import(child)]

    nodes = [it for file in (ROOT / "src").rglob("*.py") for it in on_import(ast.parse(file.read_text()))]
    lines = [ast.unparse(it) for it in nodes if isinstance(it, ast.Attribute | ast.Import | ast.ImportFrom)]
    of_torch = [it for it in lines if re.match(r"(from |import )?(torch|nn|Tensor|F)\b", it)]
    assert len(of_torch) > 500
    assert [it for it in of_torch if re.search(r"[ .]_(?!_\w+__)", it)] == []


def as_a_wheel(source):
    output_of("-m", "pip", "wheel", "--no-deps", "--wheel-dir=dist", ".", cwd=source)
    return next(source.glob("dist/*.whl"))


def as_a_git_url(source):
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], [*author, "commit", "--message=All"]):
        output_of(*command, program="git", cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("packaged", [as_a_wheel, pytest.param(as_a_git_url, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_installed_in_a_fresh_environment_the_readmes_example_runs_split(tmp_path, packaged, monkeypatch):
    source, environment = tmp_path / "source", tmp_path / "environment"
    shutil.copytree(ROOT / "src", source / "src", ignore=shutil.ignore_patterns("*.egg-info", "__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    venv.create(environment)
    python = environment / "bin" / "python"
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": environment}))
    link_what_the_project_requires(packages)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    output_of("-m", "pip", "--python", python, "install", packaged(source), cwd=tmp_path)
    shutil.rmtree(source)

    example = BLOCK.findall((ROOT / "README.md").read_text())[0].replace("parallelize(model)", "parallelize(model, 2)")
    report = "status = abreast.status(model); print(status.split_calls, status.whole_calls, abreast.__file__)"
    output = output_of("-c", example + report, program=python, cwd=tmp_path)
    assert output == f"10 0 {packages / 'abreast' / '__init__.py'}\n"
    assert (packages / "abreast" / "py.typed").exists()


def link_what_the_project_requires(packages):
    """And nothing else, so that an import which it does not declare fails. It spares a download of torch."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted, linked = list(map(Requirement, project["dependencies"])), set()
    while wanted:
        name, marker = (requirement := wanted.pop()).name, requirement.marker
        if name not in linked and (marker is None or marker.evaluate({"extra": ""})):
            linked.add(name)
            found = distribution(name)
            wanted += map(Requirement, found.requires or ())
            for entry in {file.parts[0] for file in found.files} - {"..", "__pycache__", *os.listdir(packages)}:
                (packages / entry).symlink_to(found.locate_file(entry))
