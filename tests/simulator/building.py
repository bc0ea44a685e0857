"""Compiles the simulator's C++ once, and makes the environment in which every process loads it."""

import atexit
import fcntl
import hashlib
import os
import shutil
import subprocess
import tempfile
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).parents[2]
LIBRARY, LEDGERS = "ABREAST_SIMULATOR_LIBRARY", "ABREAST_SIMULATOR_LEDGERS"

_SOURCES = Path(__file__).with_name("native")


def torch_folder():
    return Path(find_spec("torch").origin).parent


def built():
    """Return a folder with the compiled library, and with the entry point by which `import torch` loads it."""
    sources = b"".join(path.read_bytes() for path in sorted(_SOURCES.iterdir()))
    folder = ROOT / "build" / "simulator" / hashlib.sha256(sources + version("torch").encode()).hexdigest()[:16]
    (metadata := folder / "abreast_simulator-0.dist-info").mkdir(parents=True, exist_ok=True)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "simulator.so").exists():
            (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: abreast-simulator\nVersion: 0\n")
            (metadata / "entry_points.txt").write_text("[torch.backends]\nsim = tests.simulator.loading:load\n")
            home = torch_folder()
            options = ["-std=c++20", "-shared", "-fPIC", "-w", f"-I{home}/include", f"-L{home}/lib"]
            files = [_SOURCES / "library.cpp", "-lc10", "-ltorch_cpu", "-o", folder / "unfinished.so"]
            subprocess.run([os.environ.get("CXX", "c++"), *options, *files], check=True, timeout=600)
            (folder / "unfinished.so").rename(folder / "simulator.so")
    return folder


def environment():
    """Return the variables to add to a process's environment, so that it and its children run on the simulator.

    Each call gives those processes a folder of their own for counts and violations, which lasts as long as this one.
    """
    folder, ledgers, owner = built(), tempfile.mkdtemp(prefix="abreast-simulator-"), os.getpid()
    atexit.register(lambda: os.getpid() == owner and shutil.rmtree(ledgers, ignore_errors=True))
    path = [str(folder), str(ROOT), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    return {
        "ABREAST_GPU_TYPE": "sim",
        "CUDA_VISIBLE_DEVICES": "0,1,2,3",
        "PYTHONPATH": os.pathsep.join(filter(None, dict.fromkeys(path))),
        LIBRARY: str(folder / "simulator.so"),
        LEDGERS: ledgers,
    }
