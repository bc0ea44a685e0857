"""This plugin of pytest's installs the simulator for `--simulated`.

abreast learns the type of its GPUs when it is imported, so that has to be done before any `conftest.py` is read.
"""

import sys

from . import install

if "--simulated" in sys.argv:
    install()
