"""A profile is drawn with matplotlib, which is imported only then."""

from collections.abc import Sequence
from typing import Any

from .timings import ACCOUNTS, Timing

_COLOURS = dict(zip(ACCOUNTS, ("#2a78b5", "#dcdcdc", "#e69f00", "#b0368c"), strict=True))


def draw(title: str, timings: Sequence[Timing], shown: Timing) -> Any:
    """Return a figure with each count's speed-up, and the timeline of `shown`."""
    try:
        from matplotlib.figure import Figure
        from matplotlib.patches import Patch
    except ImportError as error:
        raise ImportError("plot() needs matplotlib. Install it: pip install matplotlib.") from error

    figure = Figure(figsize=(10, 2.4 + 0.2 * len(shown.lanes)), dpi=110, layout="constrained")
    figure.suptitle(title)
    speeds, timeline = figure.subplots(1, 2, width_ratios=(1, 3))
    names = ["plain" if timing.replicas == 1 else str(timing.replicas) for timing in timings]
    colours = ["#999999" if timing.replicas == 1 else _COLOURS["compute"] for timing in timings]
    speeds.bar_label(speeds.bar(names, [timing.speed_up for timing in timings], color=colours), fmt="%.2fx")
    speeds.set(xlabel="replicas", ylabel="speed-up")
    speeds.margins(y=0.15)

    for rank, lane in enumerate(shown.lanes):
        stretches = [(1e3 * start, 1e3 * (stop - start)) for start, stop, _ in lane]
        timeline.broken_barh(stretches, (rank - 0.4, 0.8), facecolors=[_COLOURS[span.account] for span in lane])
    timeline.set_yticks(range(len(shown.lanes)), [f"replica {rank}" for rank in range(len(shown.lanes))])
    timeline.set(xlabel="ms into one step", xmargin=0)
    timeline.invert_yaxis()
    patches = [Patch(color=_COLOURS[name], label=f"{name} {part:.0%}") for name, part in shown.where.items()]
    timeline.legend(handles=patches, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=len(patches), frameon=False)
    for axes in (speeds, timeline):
        axes.spines[["top", "right"]].set_visible(False)
    return figure
