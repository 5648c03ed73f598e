"""Plots the learning curves. Requires the plot extra."""

import io
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator


def render_learning_curves(history: list[dict[str, Any]]) -> bytes:
    """Return a PNG."""
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    panels = {"Training loss": ["loss"], "Validation": ["hr@20", "ndcg@20", "mrr@20"]}
    for axes, (title, names) in zip(figure.subplots(1, 2, sharex=True), panels.items(), strict=True):
        for name in names:
            rows = [row for row in history if name in row]
            axes.plot([row["epoch"] for row in rows], [row[name] for row in rows], marker="o", label=name)
        axes.set(title=title, xlabel="epoch")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.grid(alpha=0.3)
        axes.legend()
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=110)
    return buffer.getvalue()
