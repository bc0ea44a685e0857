"""Says which packages the report lacks. It imports none of them, so that it works without them."""

import re
import sys
import tomllib
from importlib.util import find_spec

from . import ROOT

_PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
FOR_ABREAST = [re.split(r"\W", requirement)[0] for requirement in _PROJECT["dependencies"]]
FOR_TESTS = ["pytest", "hypothesis"]
"""No test runs without these. A file that lacks another package fails alone, and its row names the package."""


def how_to_install(packages: list[str]) -> str | None:
    """Return the command that installs those of the packages that are missing, or `None` if all are there."""
    missing = [name for name in packages if find_spec(name) is None]
    return f"{sys.executable} -m pip install {' '.join(missing)}" if missing else None
