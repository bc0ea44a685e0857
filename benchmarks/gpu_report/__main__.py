"""Runs the GPU checks and tests, then the benchmark on the GPUs and cores that it finds, and writes one Markdown table.

The exit status is 1 if anything failed or hung. What merely did not fit into the time is said in its row.
"""

import argparse
import os
import sys
from pathlib import Path

from . import ROOT
from .packages import FOR_ABREAST, FOR_TESTS, how_to_install


def parse_options() -> argparse.Namespace:
    from ..parts import replicas, speed
    from .testing import paths_of_gpu_tests

    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_report", description=__doc__)
    option = parser.add_argument
    option("--seconds", type=float, default=570, help="the time for everything (default: 570)")
    option("--output", type=Path, default=ROOT / "build" / "gpu-report.md", help="(default: build/gpu-report.md)")
    option("--gpus", type=int, nargs="+", metavar="INDEX", help="the GPUs for the benchmark (default: all)")
    option("--cores", type=int, help="(default: all that this process may use)")
    option("--rows", type=int, help="rows of the batch for each GPU replica (default: up to 64, by the GPU's memory)")
    option("--rounds", type=int, default=11, help="turns for each contestant, if time allows (default: 11)")
    option("--checks", action=argparse.BooleanOptionalAction, default=True, help="compare with the plain model")
    for name, what, default in (
        ("--tests", "PATH", paths_of_gpu_tests()),
        ("--on-gpus", "WORKLOAD", speed.FOR_GPUS),
        ("--on-cores", "WORKLOAD", replicas.WORKLOADS),
    ):
        option(name, nargs="*", metavar=what, default=default, help=f"none to skip (default: {' '.join(default)})")
    options = parser.parse_args()
    for name, least in ("seconds", 1), ("cores", 1), ("rows", 2), ("rounds", 2):
        if (value := getattr(options, name)) is not None and value < least:
            parser.error(f"--{name} must be at least {least}")
    return options


def main() -> None:
    if how_to_install(FOR_ABREAST):
        sys.exit(f"abreast needs packages that are missing. Run: {how_to_install(FOR_ABREAST + FOR_TESTS)}")
    from .report import write_report

    options = parse_options()
    if options.tests and (command := how_to_install(FOR_TESTS)):
        print(
            f"The tests cannot run, but the checks and the benchmark will. For the tests, run: {command}",
            file=sys.stderr,
        )
    if options.cores:
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: options.cores])
    # Every process then imports the abreast of this checkout, whether or not one is installed.
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")]))
    sys.exit(int(any(row.has_failed for row in write_report(options))))


if __name__ == "__main__":
    main()
