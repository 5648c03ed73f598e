"""Speed-ups as a bar chart."""

from matplotlib.figure import Figure

BARS = {"eager": (-0.2, "#1f6fb2"), "compiled": (0.2, "#e08a1e")}


def save_plot(measurements, hardware, path):
    figure = Figure(figsize=(8, 1.4 + 0.42 * len(measurements)), layout="constrained")
    axes = figure.subplots()
    for baseline, (shift, color) in BARS.items():
        ratios = {
            row + shift: ratio
            for row, measurement in enumerate(measurements)
            if (ratio := measurement.get_speedup(baseline))
        }
        if ratios:
            bars = axes.barh(list(ratios), list(ratios.values()), 0.38, color=color, label=f"against {baseline}")
            axes.bar_label(bars, fmt="%.1f×", padding=3, fontsize=8)
    axes.axvline(1, color="0.3", linewidth=0.8)
    axes.set_yticks(range(len(measurements)), [str(measurement.case) for measurement in measurements])
    axes.invert_yaxis()
    axes.margins(x=0.08, y=0.02)
    axes.set_xlabel("times as fast as plain PyTorch")
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(hardware, fontsize=10)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(path, dpi=130)
