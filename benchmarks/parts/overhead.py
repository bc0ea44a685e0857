"""These parts measure what abreast adds to a call, apart from the model's arithmetic."""

from argparse import Namespace
from operator import sub
from statistics import median

from ..measures import Ratio, report_of, started, step_times, times_of
from ..tables import print_table, summary

NARROW = [
    "narrow-bert",
    "narrow-llama",
    "narrow-resnet50",
    "new-lengths",
    "eight-lengths",
    "checkpoints",
    "one-row-each",
]
_FEW_STEPS = 3
"""So that new lengths stay short, and their kernels too."""


def outside_kernels(options: Namespace) -> None:
    names, rows = ["abreast", "abreast, backend eager", "DDP", "plain"], []
    for workload in options.workloads or NARROW:
        with started(names, workload, options.cores) as contestants:
            for contestant in contestants.values() if workload == "eight-lengths" else ():
                contestant.time(24)  # Until each length has been compiled.
            times = times_of(contestants, options.rounds, workload, _FEW_STEPS)
        speeds = [str(Ratio.of(times["DDP"], times[it])) for it in names[:2]]
        rows.append([workload, *(f"{median(times[it]) * 1e3:.0f}" for it in ("plain", "DDP", "abreast")), *speeds])
    header = ["workload", "plain, ms", "DDP, ms", "abreast, ms", "speed against DDP", "the same, compiled"]
    print_table('Outside kernels: a training step of narrow models, eager and with backend="eager"', header, rows)


def fixed_cost(options: Namespace) -> None:
    names = ["abreast", "drop-in", "DDP", "plain"]
    times = [
        step_times(names, workload, options.cores, options.rounds, is_inference)
        for workload in ("tiny", "tiny-deep")
        for is_inference in (False, True)
    ]
    rows = [[name, *(f"{median(column[name]) * 1e3:.2f}" for column in times)] for name in names]
    rows.append(["abreast's time against DDP's", *(str(Ratio.of(it["abreast"], it["DDP"])) for it in times)])
    header = ["contestant", "step, 2 layers", "call, 2 layers", "step, 50 layers", "call, 50 layers"]
    print_table("Fixed cost in ms: a training step, and a call without gradients, of tiny models", header, rows)


def tracking(options: Namespace) -> None:
    rows = [
        [name, f"{median(times['plain']) * 1e6:.1f}", f"{median(map(sub, times['abreast'], times['plain'])) * 1e6:.1f}"]
        for name, times in report_of("tracked_calls", options.rounds).items()
    ]
    print_table("Tracking: a call on tiny tensors, in µs", ["function", "plain", "added by tracking"], rows)


def ballast(options: Namespace) -> None:
    rows, ratios = [], []
    for name, run in report_of("ballast", options.cores, options.rounds).items():
        laden, bare = run["times"]["with"], run["times"]["without"]
        ratios.append(ratio := Ratio.of(laden, bare))
        added = f"{median(map(sub, laden, bare)) * 1e3:+.1f}"
        rows.append([name, f"{median(bare) * 1e3:.0f}", str(ratio), added, f"{run['bytes'] / 1e6:+,.0f}"])
    rows += summary([None, [ratio.median for ratio in ratios], None, None], worst=max)
    header = ["with", "ms without", "time against without", "ms added", "MB added, its own included"]
    print_table("A training step of the MLP with something large that it hardly uses", header, rows)


def callers_cost(options: Namespace) -> None:
    rows = []
    for name, runs in report_of("caller").items():
        two, four, eight = (run["seconds"] * 1e3 for run in runs)
        traffic = ", ".join(f"{run['bytes'] / run['formula']:.2f}" for run in runs)
        rows.append([name, *(f"{ms:.1f}" for ms in (two, four, eight, four + 2 * (four - two))), traffic])
    header = ["model", "2 replicas", "4", "8", "8, by a line through 2 and 4", "traffic against the formula"]
    print_table("The caller's processor time for a step on Ray, in ms", header, rows)
