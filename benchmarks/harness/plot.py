"""The README's plot, from a run of the speed suite."""

import matplotlib
from matplotlib.figure import Figure

from benchmarks.harness.processors import TITLES, name_of
from benchmarks.harness.report import grouped, mean, over_fastest, over_torch

_BARS = (
    ("over PyTorch", over_torch, "#9ecae1"),
    ("over the fastest peer of each workload", over_fastest, "#08519c"),
)
_BAR_HEIGHT = 0.38


def draw(run, path):
    groups = {
        f"{TITLES[name]}, {kind}": rows
        for name, of_set in grouped(run["rows"], "set").items()
        for kind, rows in grouped(of_set, "type").items()
    }
    figure = Figure(figsize=(7.5, 1.3 + 0.38 * len(groups)), layout="constrained")
    axes = figure.subplots()
    for position, (label, ratio, colour) in enumerate(_BARS):
        means = [mean(rows, ratio) for rows in groups.values()]
        places = [n + (position - 0.5) * _BAR_HEIGHT for n in range(len(groups))]
        widths = [x - 1 for x in means]  # from 1x, so that a loss points the other way
        bars = axes.barh(places, widths, _BAR_HEIGHT, left=1, color=colour, label=label)
        axes.bar_label(bars, [f"{x:.2f}x" for x in means], padding=3, fontsize=8)
    axes.set_xscale("log", base=2)
    left, right = axes.get_xlim()
    axes.set_xlim(left / 1.15 if left < 1 else left, right * 1.2)  # room for the bars' labels
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_yticks(range(len(groups)), groups)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    peers = ", ".join(name for name in run["versions"] if name != "Python")
    axes.set_xlabel(f"{run['machine']}, {run['threads']} threads\nPeers: {peers}", fontsize=8)
    axes.set_title(f"Speed-up of attnc on {name_of(run['model'])}, geometric mean", loc="left")
    axes.legend(frameon=False, fontsize=8, loc="upper right")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "attnc"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
