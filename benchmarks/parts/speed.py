"""These parts compare whole steps of realistic models with the peers', on the cores that there are."""

from argparse import Namespace
from operator import sub
from statistics import geometric_mean, median

from ..measures import Ratio, Rounds, report_of, step_times
from ..plotting import plot_speeds
from ..tables import print_speeds, print_table, summary

USUAL = ["mlp", "resnet20", "lstm", "transformer", "gru-loop"]
SMALL = ["policy", "policy-256", "tiny-deep", "small-mlp", "small-cnn"]
FOR_GPUS = ["narrow-bert-base", "tiny-resnet50", "resnet50", "bert-base"]
"""The first two take next to no time in kernels."""
PEERS = ["DDP", "plain", "DDP + allocator", "plain + allocator", "limit"]


def compare(
    title: str, names: list[str], options: Namespace, rounds: int = 0, inference: bool = False
) -> dict[str, Rounds]:
    """Time the contestants on each workload, and print the first one's speed against the others."""
    results = {
        it: step_times(names, it, options.cores, rounds or options.rounds, inference, options.gpus or ())
        for it in options.workloads or USUAL
    }
    print_speeds(title, results, names[0], names[1:])
    return results


def training(options: Namespace) -> None:
    results = compare("Training", ["abreast", *PEERS], options)
    gains = [
        [peer, f"{geometric_mean(Ratio.of(t[peer], t[f'{peer} + allocator']).median for t in results.values()):.2f}"]
        for peer in ("DDP", "plain")
    ]
    print_table("What the allocator settings alone gain, geometric mean", ["peer", "speed-up"], gains)
    if options.plot:
        plot_speeds(results, f"A training step on {options.cores} CPU cores", options.plot)


def inference(options: Namespace) -> None:
    compare("Inference", ["abreast", *PEERS], options, max(2, options.rounds // 2), inference=True)


def automatic(options: Namespace) -> None:
    rows, speeds = [], []
    for name, run in report_of("automatic", options.rounds, *options.workloads or SMALL + USUAL).items():
        plain, ours = run["times"]["plain"], run["times"]["abreast"]
        speeds.append(speed := Ratio.of(plain, ours))
        added = median(map(sub, ours, plain))
        rows.append([name, f"{median(plain) * 1e6:,.0f}", str(speed), f"{added * 1e6:+,.0f}", str(run["replicas"])])
        rows[-1].append(str(Ratio.of(plain, run["times"]["split"])))
    rows += summary([None, [speed.median for speed in speeds], None, None, None])
    header = ["workload", "plain, µs", "speed against plain", "µs added", "replicas chosen", "speed if always split"]
    print_table("devices=None against the plain model in the same process", header, rows)


def pretrained(options: Namespace) -> None:
    """Downloads both models from huggingface.co."""
    names, rounds = ["abreast", *PEERS], max(2, options.rounds // 2)
    results = {
        "distilgpt2 fine-tuning": step_times(names, "distilgpt2", options.cores, rounds),
        "MiniLM encoding": step_times(names, "minilm", options.cores, rounds, inference=True),
    }
    print_speeds("Pretrained models", results, "abreast", PEERS)


def generation(options: Namespace) -> None:
    """Downloads distilgpt2 from huggingface.co."""
    names = ["abreast", "plain", "plain + allocator"]
    times = step_times(names, "generate", options.cores, max(2, options.rounds // 2), inference=True)
    print_speeds("Generating 16 tokens for 32 rows", {"distilgpt2": times}, names[0], names[1:])


def compiled(options: Namespace) -> None:
    names = ["compiled abreast", "compiled DDP", "compiled plain", "abreast"]
    results = {it: step_times(names, it, options.cores, options.rounds) for it in options.workloads or ["transformer"]}
    print_speeds("Training with torch.compile's default backend", results, names[0], names[1:])


def transports(options: Namespace) -> None:
    """An idle Ray is not quiet, so it is there only for its own comparison."""
    compare("Training over gloo", ["distributed transport", "DDP"], options)
    compare("Training on Ray", ["Ray", "DDP"], options)


def parking(options: Namespace) -> None:
    compare("What parking OpenMP's threads gains in training", ["abreast", "no parking"], options)


def drop_in(options: Namespace) -> None:
    compare("Training on CPU devices", ["drop-in", "plain"], options, max(2, options.rounds // 2))


def on_gpus(options: Namespace) -> None:
    names = ["abreast", "DDP", "DataParallel", "drop-in", "plain"]
    compare(f"Training on GPUs {options.gpus}", names, options)
