"""Draws the cache benchmark's times."""

from pathlib import Path

from matplotlib.figure import Figure

_SERIES = (
    ("llama-server, better setting", "#9aa0a6"),
    ("Tapster", "#b5541c"),
    ("Tapster, after a pause", "#2f6f4f"),
)


def plot_times(times: dict[str, tuple[float, ...]], path: Path) -> None:
    """Takes each trace's mean seconds, in the order of the series. The last may be missing."""
    figure = Figure(figsize=(7.5, 0.65 * len(times) + 1.1), layout="constrained")
    axes = figure.subplots()
    for index, (label, colour) in enumerate(_SERIES):
        rows = {row: means[index] for row, means in enumerate(times.values()) if index < len(means)}
        if rows:
            places = [row + 0.28 * (index - 1) for row in rows]
            bars = axes.barh(places, list(rows.values()), 0.28, label=label, color=colour)
            axes.bar_label(bars, fmt="%.2f", padding=3, fontsize=9)
    axes.set_yticks(range(len(times)), times)
    axes.invert_yaxis()
    axes.set_xlabel("mean seconds to first token")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)
