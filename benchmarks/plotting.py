"""Draws the plot with which the performance page opens."""

from pathlib import Path

from .measures import Ratio, Rounds

_PEERS = {"DDP": "against DDP", "plain": "against the plain model"}


def plot_speeds(results: dict[str, Rounds], title: str, path: Path) -> None:
    """Save a bar for abreast's speed against each peer on each workload, with the quartiles as whiskers."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3), dpi=110, layout="constrained")
    axes = figure.subplots()
    for shift, (peer, label) in zip((-0.2, 0.2), _PEERS.items(), strict=True):
        ratios = [Ratio.of(times[peer], times["abreast"]) for times in results.values()]
        whiskers = [[it.median - it.low for it in ratios], [it.high - it.median for it in ratios]]
        places = [at + shift for at in range(len(ratios))]
        axes.bar(places, [it.median for it in ratios], 0.38, yerr=whiskers, label=label)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_xticks(range(len(results)), results)
    axes.set(title=title, ylabel="abreast's speed, above 1 is faster")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(path)
