"""This runs a Python command on the simulator, and fails if the command does or if there has been a violation.

python -m tests.simulator -m benchmarks.gpu_report
"""

import os
import subprocess
import sys

from . import environment, take_violations

os.environ.update(environment())
code = subprocess.call([sys.executable, *sys.argv[1:]])
sys.exit("\n".join(take_violations()) or code)
