"""Draws the cache benchmark's times."""

from pathlib import Path

from matplotlib.figure import Figure


def plot_times(times: dict[str, tuple[float, float]], path: Path) -> None:
    """Takes llama-server's and Tapster's mean seconds for each trace."""
    figure = Figure(figsize=(7.5, 0.55 * len(times) + 1.1), layout="constrained")
    axes = figure.subplots()
    series = (("llama-server, better setting", "#9aa0a6", -0.2), ("Tapster", "#b5541c", 0.2))
    for index, (label, colour, offset) in enumerate(series):
        rows = [row + offset for row in range(len(times))]
        bars = axes.barh(
            rows, [pair[index] for pair in times.values()], 0.4, label=label, color=colour
        )
        axes.bar_label(bars, fmt="%.1f", padding=3, fontsize=9)
    axes.set_yticks(range(len(times)), times)
    axes.invert_yaxis()
    axes.set_xlabel("mean seconds to first token")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)
