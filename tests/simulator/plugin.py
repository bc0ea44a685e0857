"""This plugin of pytest's installs the simulator for `--simulated`.

abreast learns the type of its GPUs when it is imported, which pytest's filter of warnings does before any `conftest.py`.
"""

import sys

from . import install

if "--simulated" in sys.argv:
    install()
