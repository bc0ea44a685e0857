"""The benchmark prints its figures as Markdown tables."""

from statistics import geometric_mean, median

from .measures import Ratio, Rounds


def markdown(header: list[str], rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * width for width in widths], *rows]
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)


def print_table(title: str, header: list[str], rows: list[list[str]]) -> None:
    print(f"\n{title}\n\n{markdown(header, rows)}", flush=True)


def summary(columns: list[list[float] | None], worst=min) -> list[list[str]]:
    """Return rows with each column's geometric mean and worst case. A column that is `None` stays blank."""
    return [
        [name, *(f"{combine(column):.2f}" if column else "" for column in columns)]
        for name, combine in (("geometric mean", geometric_mean), ("worst", worst))
    ]


def print_speeds(title: str, results: dict[str, Rounds], ours: str, peers: list[str]) -> None:
    """Print the step time of `ours` on each workload, and its speed against each peer."""
    columns = [[Ratio.of(times[peer], times[ours]) for times in results.values()] for peer in peers]
    rows = [
        [workload, f"{median(times[ours]) * 1e3:.1f}", *map(str, ratios)]
        for (workload, times), *ratios in zip(results.items(), *columns, strict=True)
    ]
    if len(rows) > 1:
        rows += summary([None, *([ratio.median for ratio in column] for column in columns)])
    print_table(f"{title}: {ours} against each peer, speed, median (quartiles)", ["workload", "ms", *peers], rows)
