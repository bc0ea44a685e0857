"""Runs the benchmarks and prints their tables as Markdown."""

import argparse
import os
import platform
from importlib.metadata import version
from operator import sub
from pathlib import Path
from statistics import geometric_mean, median

from .contestants import ENTRIES, Entry
from .measures import Ratio, Rounds, first_step, launch_times, memory, report_of, step_times

WORKLOADS = ["mlp", "resnet20", "lstm", "transformer", "gru-loop"]
PEERS = ["DDP", "plain", "DDP + allocator", "plain + allocator", "limit"]

Target = tuple[str, float, str, float]
"""A measure, its figure, and the bound that it should be "at least" or "at most"."""


def print_table(title: str, header: list[str], rows: list[list[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    print(f"\n{title}\n")
    for row in [header, ["-" * width for width in widths], *rows]:
        print("| " + " | ".join(map(str.ljust, row, widths)) + " |", flush=True)


def print_speeds(title: str, results: dict[str, Rounds]) -> dict[str, list[float]]:
    """Returns, for each peer, abreast's speed against it on each workload."""
    ratios = {peer: [Ratio.of(times[peer], times["abreast"]) for times in results.values()] for peer in PEERS}
    medians = {peer: [ratio.median for ratio in ratios[peer]] for peer in PEERS}
    rows = [
        [workload, f"{median(times['abreast']) * 1e3:.1f}", *(str(ratios[peer][index]) for peer in PEERS)]
        for index, (workload, times) in enumerate(results.items())
    ]
    rows.append(["geometric mean", "", *(f"{geometric_mean(medians[peer]):.2f}" for peer in PEERS)])
    print_table(f"{title}: abreast's speed against each peer, median (quartiles)", ["workload", "ms", *PEERS], rows)
    return medians


def training(options: argparse.Namespace) -> list[Target]:
    results = {name: step_times(["abreast", *PEERS], name, options.cores, options.rounds) for name in options.workloads}
    speeds = print_speeds("Training", results)
    gains = [
        [peer, f"{geometric_mean(Ratio.of(t[peer], t[f'{peer} + allocator']).median for t in results.values()):.2f}"]
        for peer in ("DDP", "plain")
    ]
    print_table("What the allocator settings alone gain, geometric mean", ["peer", "speed-up"], gains)
    return [
        ("speed against DDP, geometric mean", geometric_mean(speeds["DDP"]), "at least", 1.15),
        ("speed against the plain model, geometric mean", geometric_mean(speeds["plain"]), "at least", 1.15),
        ("speed against DDP, worst workload", min(speeds["DDP"]), "at least", 0.95),
        ("speed against DDP + allocator, geometric mean", geometric_mean(speeds["DDP + allocator"]), "at least", 1.05),
    ]


def print_ratios(title: str, results: dict[str, Rounds], pairs: list[tuple[str, str]]) -> list[float]:
    """The speed of the first of each pair against the second. Returns each pair's geometric mean."""
    columns = [[Ratio.of(times[peer], times[ours]) for times in results.values()] for ours, peer in pairs]
    means = [geometric_mean(ratio.median for ratio in column) for column in columns]
    rows = [[workload, *map(str, ratios)] for workload, *ratios in zip(results, *columns, strict=True)]
    rows.append(["geometric mean", *(f"{mean:.2f}" for mean in means)])
    print_table(title, ["workload", *(f"{ours} against {peer}" for ours, peer in pairs)], rows)
    return means


def transports(options: argparse.Namespace) -> list[Target]:
    """An idle Ray is not quiet, so it is there only for its own comparison."""
    means = []
    for pairs in ([("distributed transport", "DDP"), ("distributed transport", "no overlap")], [("Ray", "DDP")]):
        names = list(dict.fromkeys(name for pair in pairs for name in pair))
        results = {name: step_times(names, name, options.cores, options.rounds) for name in options.workloads}
        means.append(print_ratios("Training over gloo: speed, median (quartiles)", results, pairs)[0])
    return [
        ("the distributed transport against DDP, geometric mean", means[0], "at least", 1.0),
        ("Ray against DDP, geometric mean", means[1], "at least", 0.9),
    ]


def parking(options: argparse.Namespace) -> list[Target]:
    pair = "abreast", "no parking"
    results = {name: step_times([*pair], name, options.cores, options.rounds) for name in options.workloads}
    print_ratios("Training: what parking OpenMP's threads gains", results, [pair])
    return []


def callers_cost(options: argparse.Namespace) -> list[Target]:
    rows = []
    for name, runs in report_of("caller").items():
        two, four, eight = (run["seconds"] * 1e3 for run in runs)
        traffic = ", ".join(f"{run['bytes'] / run['formula']:.2f}" for run in runs)
        rows.append([name, *(f"{ms:.1f}" for ms in (two, four, eight, four + 2 * (four - two))), traffic])
    header = ["model", "2 replicas", "4", "8", "8, by a line through 2 and 4", "traffic against the formula"]
    print_table("The caller's processor time for a step on Ray, in ms", header, rows)
    return []


def on_gpus(options: argparse.Namespace) -> list[Target]:
    peers = ["DDP", "DataParallel", "drop-in", "plain", "no overlap"]
    results = {
        name: step_times(["abreast", *peers], name, options.cores, options.rounds, gpus=options.gpus)
        for name in options.workloads
    }
    print_ratios(f"Training on GPUs {options.gpus}: speed", results, [("abreast", peer) for peer in peers])
    return []


def compiled(options: argparse.Namespace) -> list[Target]:
    pairs = [("compiled abreast", peer) for peer in ("compiled DDP", "compiled plain", "abreast")]
    names = [*dict.fromkeys(name for pair in pairs for name in pair)]
    results = {"transformer": step_times(names, "transformer", options.cores, options.rounds)}
    speeds = print_ratios("Training with torch.compile's default backend: speed", results, pairs)
    return [("compiled transformer against compiled DDP", speeds[0], "at least", 1.0)]


def inference(options: argparse.Namespace) -> list[Target]:
    names, rounds = ["abreast", *PEERS], max(2, options.rounds // 2)
    print_speeds(
        "Inference", {name: step_times(names, name, options.cores, rounds, True) for name in options.workloads}
    )
    return []


def pretrained(options: argparse.Namespace) -> list[Target]:
    """Downloads both models from huggingface.co."""
    names = ["abreast", *PEERS]
    results = {
        "distilgpt2 fine-tuning": step_times(names, "distilgpt2", options.cores, max(2, options.rounds // 2)),
        "MiniLM encoding": step_times(names, "minilm", options.cores, options.rounds, inference=True),
    }
    print_speeds("Pretrained models", results)
    return []


def fixed_cost(options: argparse.Namespace) -> list[Target]:
    names = ["abreast", "drop-in", "DDP", "plain"]
    times = [
        step_times(names, workload, options.cores, options.rounds, is_inference)
        for workload in ("tiny", "tiny-deep")
        for is_inference in (False, True)
    ]
    rows = [[name, *(f"{median(column[name]) * 1e3:.2f}" for column in times)] for name in names]
    header = ["contestant", "step, 2 layers", "call, 2 layers", "step, 50 layers", "call, 50 layers"]
    print_table("Fixed cost in ms: a training step, and a call without gradients, of tiny models", header, rows)
    return []


def drop_in(options: argparse.Namespace) -> list[Target]:
    rows = []
    for workload in options.workloads:
        times = step_times(["drop-in", "plain"], workload, options.cores, max(2, options.rounds // 2))
        rows.append([workload, str(Ratio.of(times["plain"], times["drop-in"]))])
    print_table("Training with the drop-in on CPU devices", ["workload", "speed against plain"], rows)
    return []


def tracking(options: argparse.Namespace) -> list[Target]:
    rows, costs = [], []
    for name, times in report_of("tracked_calls", str(options.rounds)).items():
        costs.append(median(map(sub, times["abreast"], times["plain"])) * 1e6)
        rows.append([name, f"{median(times['plain']) * 1e6:.1f}", f"{costs[-1]:.1f}"])
    print_table("Tracking: a call on tiny tensors, in µs", ["function", "plain", "added by tracking"], rows)
    return [("µs that tracking adds to a call, worst function", max(costs), "at most", 10.0)]


def first_steps(options: argparse.Namespace) -> list[Target]:
    names = ["abreast", "plain + allocator"]
    results = {it: [first_step(name, it, options.cores) for name in names] for it in options.workloads}
    rows = [[it, *(f"{ratio:.2f}" for first in firsts for ratio in first)] for it, firsts in results.items()]
    header = ["workload", *(f"{name}: {what}" for name in names for what in ("time", "peak memory"))]
    print_table("The first step against a steady one, once the workers are up", header, rows)
    return [
        ("first step's time, worst workload", max(ours.time for ours, _ in results.values()), "at most", 2.0),
        ("first step's memory, worst workload", max(ours.peak_memory for ours, _ in results.values()), "at most", 1.0),
    ]


def against_another_version(options: argparse.Namespace) -> list[Target]:
    ENTRIES["baseline"], pair = Entry("abreast", checkout=options.baseline.resolve()), ("abreast", "baseline")
    results = {name: step_times([*pair], name, options.cores, options.rounds) for name in options.workloads}
    (mean,) = print_ratios(f"Training: speed against the version in {options.baseline}", results, [pair])
    return [("speed against the baseline, geometric mean", mean, "at least", 0.97)]


def memory_use(options: argparse.Namespace) -> list[Target]:
    results = {name: memory(name, "mlp-25m", options.cores) for name in ("abreast", "DDP", "DDP + allocator", "plain")}
    rows = [[name, *(f"{size / 1e6:.0f}" for size in sizes)] for name, sizes in results.items()]
    print_table("Memory: total PSS in MB, 25M-parameter MLP with Adam", ["contestant", "peak", "between steps"], rows)
    ours, theirs = results["abreast"], results["DDP"]
    return [
        ("memory against DDP, peak", ours.peak / theirs.peak, "at most", 0.85),
        ("memory against DDP, between steps", ours.between_steps / theirs.between_steps, "at most", 0.85),
    ]


def launch(options: argparse.Namespace) -> list[Target]:
    times = launch_times(
        ["abreast", "DDP by torchrun", "DDP", "plain"], "mlp", options.cores, max(2, options.rounds // 3)
    )
    ratios = {name: Ratio.of(times["abreast"], seconds) for name, seconds in times.items()}
    rows = [[name, f"{median(seconds):.2f}", str(ratios[name])] for name, seconds in times.items()]
    print_table(
        "From launch to the end of the MLP's first step", ["contestant", "s", "abreast's time against it"], rows
    )
    return [("launch time against DDP by torchrun", ratios["DDP by torchrun"].median, "at most", 1.0)]


def soak(options: argparse.Namespace) -> list[Target]:
    report = report_of("soak", str(options.cores))
    rows = [[f"{step:,}", f"{size / 1e6:.0f}", str(descriptors)] for step, size, descriptors in report["samples"]]
    print_table("Soak: all processes together", ["step", "PSS, MB", "descriptors"], rows)
    _, sizes, descriptors = zip(*report["samples"], strict=True)
    print(
        f"\n{len(report['notices'])} workers were killed. The slowest WorkerError took {max(report['notices']):.3f} s."
    )
    return [
        ("soak: memory, last sample against first", sizes[-1] / sizes[0], "at most", 1.05),
        ("soak: descriptors, most against first", max(descriptors) / descriptors[0], "at most", 1.0),
        ("soak: seconds to notice a dead worker", max(report["notices"]), "at most", 2.0),
    ]


def scaling(options: argparse.Namespace) -> list[Target]:
    rows, growths = [], []
    for workload in ("usual", "10x-parameters", "10x-tensors", "10x-batch"):
        times = step_times(["abreast", "plain + allocator"], workload, options.cores, max(2, options.rounds // 3))
        ours, plain = (memory(name, workload, options.cores).peak for name in times)
        slowness = Ratio.of(*times.values())
        growths.append((slowness.median, ours / plain))
        rows.append([workload, f"{median(times['abreast']) * 1e3:.0f}", str(slowness), f"{ours / 1e6:.0f}"])
        rows[-1].append(f"{ours / plain:.2f}")
    print_table("Ten times the job", ["job", "ms", "time against plain", "peak, MB", "memory against plain"], rows)
    worst = [max(larger) / usual for usual, *larger in zip(*growths, strict=True)]
    return [
        ("growth of time against the plain model's, worst case", worst[0], "at most", 1.1),
        ("growth of memory against the plain model's, worst case", worst[1], "at most", 1.1),
    ]


PARTS = {
    "training": training,
    "compiled": compiled,
    "pretrained": pretrained,
    "transports": transports,
    "parking": parking,
    "caller": callers_cost,
    "inference": inference,
    "fixed-cost": fixed_cost,
    "drop-in": drop_in,
    "tracking": tracking,
    "first-step": first_steps,
    "memory": memory_use,
    "launch": launch,
    "soak": soak,
    "scaling": scaling,
}


def processor() -> str:
    names = [line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("model name")]
    return names[0].partition(":")[2].strip() if names else platform.machine()


def main() -> None:
    available = sorted(os.sched_getaffinity(0))
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--cores", type=int, default=2, help="cores for every contestant (default: 2)")
    parser.add_argument("--rounds", type=int, default=21, help="turns that each contestant gets (default: 21)")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--gpus", type=int, nargs="+", help="compare training on these GPUs instead, such as 0 1")
    parser.add_argument("--baseline", type=Path, help="compare training with the abreast in this checkout instead")
    options = parser.parse_args()
    if options.baseline and not (options.baseline / "src" / "abreast").is_dir():
        parser.error("--baseline needs a checkout of abreast, such as one from `git worktree add`")
    if not 2 <= options.cores <= len(available):
        parser.error(f"--cores must be at least 2, and at most the {len(available)} that this process may use")
    if options.rounds < 2:
        parser.error("--rounds must be at least 2, to give a spread")
    if options.gpus and len(options.gpus) < 2:
        parser.error("--gpus needs two or more. One may be listed twice.")
    os.sched_setaffinity(0, available if options.gpus else available[: options.cores])

    print(f"{options.cores} cores of {processor()}, torch {version('torch')}, Python {platform.python_version()}")
    parts = (
        [on_gpus] if options.gpus else [against_another_version] if options.baseline else map(PARTS.get, options.parts)
    )
    rows = [
        [
            measure,
            f"{figure:.2f}",
            f"{side} {bound:.2f}",
            "met" if (figure >= bound if side == "at least" else figure <= bound) else "MISSED",
        ]
        for part in parts
        for measure, figure, side, bound in part(options)
    ]
    if rows:
        print_table("Targets, which are set for two cores", ["measure", "ratio", "target", ""], rows)


if __name__ == "__main__":
    main()
