"""The result of `compare`, as CSV, Markdown, LaTeX and a plot."""

import importlib.util
import io
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fastsess.evaluation.uncertainty import MIN_BOOTSTRAP_SESSIONS
from fastsess.experiments.table import TABLES_DIRECTORY, compute_std, format_csv
from fastsess.serialization import storage
from fastsess.utils.escaping import escape_formula, escape_latex, escape_markdown
from fastsess.utils.formatting import format_percent

FILE_STEM = "compare"


class MetricSummary(NamedTuple):
    """One row's results on one metric, as fractions."""

    seed_values: list[float]
    interval: tuple[float, float]  # 95%, over test sessions
    new_targets: float | None  # the mean over the known targets that are not in their prefix
    reference: str  # the label of the best other row
    difference: float  # this row's mean minus the reference's
    p_value: float | None  # of that difference; None with too few test sessions

    @property
    def mean(self) -> float:
        return float(np.mean(self.seed_values))

    @property
    def std(self) -> float | None:
        return compute_std(self.seed_values)


class ComparisonRow(NamedTuple):
    label: str
    seed_count: int
    training_seconds: float | None  # the median over the seeds; None for a baseline
    metrics: dict[str, MetricSummary]


@dataclass(frozen=True)
class Comparison:
    """The result of `compare`.

    Attributes:
        rows: The baselines, then the models. `row.metrics["hr@20"]` has `mean`, `std`, `interval` and `p_value`.
        data: The name of the data.
        recipe: The recipe of the rows that name none.
        settings: The overrides of its settings.
        example_count: The number of test examples.
        session_count: The number of test sessions that the bootstrap resamples.
        device_type: "cpu" or "cuda".
        process_count: The largest number of runs that trained at the same time.
        id: A digest of the data, models and settings.
    """

    rows: list[ComparisonRow]
    data: str
    recipe: str
    settings: str
    example_count: int
    session_count: int
    device_type: str
    process_count: int
    id: str

    def records(self) -> list[dict[str, object]]:
        """Return the CSV rows. Each metric has a column such as "hr@20", and others with a suffix such as "_std"."""
        shared = {"data": self.data, "recipe": self.recipe, "settings": self.settings, "id": self.id}
        shared_counts = {"examples": self.example_count, "sessions": self.session_count}
        records = []
        for row in self.rows:
            record: dict[str, object] = {"model": row.label, "seeds": row.seed_count}
            for name, metric in row.metrics.items():
                columns = {"std": metric.std, "low": metric.interval[0], "high": metric.interval[1]}
                columns |= {"new": metric.new_targets, "difference": metric.difference, "p": metric.p_value}
                record |= {name: metric.mean} | {f"{name}_{suffix}": value for suffix, value in columns.items()}
                record[f"{name}_reference"] = metric.reference
            records.append(record | {"training_seconds": row.training_seconds} | shared_counts | shared)
        return records

    def format_caption(self) -> str:
        """Return the text that explains the table's columns."""
        seed_count, settings = self.rows[-1].seed_count, f" with {self.settings}" if self.settings else ""
        spread = f"mean ± standard deviation over {seed_count} seeds" if seed_count > 1 else "one seed"
        test = "two-sided paired bootstrap over test sessions, against the best other row"
        if self.session_count < MIN_BOOTSTRAP_SESSIONS:
            test = f"not computed for fewer than {MIN_BOOTSTRAP_SESSIONS} test sessions"
        return (
            f"{self.data}, recipe {self.recipe}{settings}; {self.example_count:,} test examples in "
            f"{self.session_count:,} sessions. Percent, {spread}. p: {test}. New: targets that are not in their "
            f"prefix. Training: median seconds on {self.device_type}, {self.process_count} at a time."
        )

    def format_cells(self, escape: Callable[[str], str] = str, bold: str = "{}") -> list[list[str]]:
        """Return the header and the rows as text. `bold` is the format string of each metric's best value."""
        names = list(self.rows[0].metrics)
        header = ["model", *(cell for name in names for cell in (name.upper(), "p"))]
        table = [[*map(escape, [*header, f"new {names[0].upper()}", "training"])]]
        for row in self.rows:
            cells = [escape(row.label)]
            for metric in row.metrics.values():
                value = escape(format_percent(metric.mean, metric.std))
                cells += [bold.format(value) if metric.difference >= 0 else value, escape(_format_p(metric.p_value))]
            new_targets, seconds = row.metrics[names[0]].new_targets, row.training_seconds
            cells.append("" if new_targets is None else format_percent(new_targets))
            table.append([*cells, "" if seconds is None else f"{seconds:,.1f}"])
        return table

    def to_markdown(self) -> str:
        """Return the table and its caption."""
        header, *rows = self.format_cells(escape_markdown, "**{}**")
        lines = [f"| {' | '.join(cells)} |" for cells in (header, ["---", *["---:"] * (len(header) - 1)], *rows)]
        return "\n".join([*lines, "", escape_markdown(self.format_caption()), ""])

    def to_latex(self) -> str:
        """Return a `table` environment, which needs the booktabs package."""
        cells = self.format_cells(escape_latex, r"\textbf{{{}}}")
        header, *rows = (" & ".join(row) + r" \\" for row in cells)
        baseline_count = sum(row.training_seconds is None for row in self.rows)
        body = [header, r"\midrule", *rows[:baseline_count], r"\midrule", *rows[baseline_count:]]
        tabular = [rf"\begin{{tabular}}{{l{'r' * (len(cells[0]) - 1)}}}", r"\toprule", *body, r"\bottomrule"]
        caption = rf"\caption{{{escape_latex(self.format_caption())}}}"
        return "\n".join([r"\begin{table}", r"\centering", caption, *tabular, r"\end{tabular}", r"\end{table}", ""])

    def write(self, directory: Path) -> None:
        """Write compare.csv, .md, .tex and, with the plot extra, .png, and a copy of each under tables/compare/."""
        records = [
            {column: escape_formula(value) if isinstance(value, str) else value for column, value in record.items()}
            for record in self.records()
        ]
        files = {"csv": format_csv(records), "md": self.to_markdown().encode(), "tex": self.to_latex().encode()}
        if importlib.util.find_spec("matplotlib"):
            files["png"] = self._render_plot()
        archive = directory / TABLES_DIRECTORY / FILE_STEM
        archive.mkdir(parents=True, exist_ok=True)
        for suffix, content in files.items():
            storage.write_file(archive / f"{self.id}.{suffix}", content)
            storage.write_file(directory / f"{FILE_STEM}.{suffix}", content)

    def _render_plot(self) -> bytes:
        from matplotlib.figure import Figure

        names, labels = list(self.rows[0].metrics), [row.label for row in self.rows]
        size = 3.5 + 3 * len(names) + 0.07 * max(map(len, labels)), 1.6 + 0.32 * len(labels)
        figure = Figure(figsize=size, layout="constrained")
        *metric_axes, time_axes = figure.subplots(1, len(names) + 1, sharey=True)
        colors = ["0.6" if row.training_seconds is None else "C0" for row in self.rows]
        for axes, name in zip(metric_axes, names, strict=True):
            metrics = [row.metrics[name] for row in self.rows]
            axes.barh(range(len(labels)), [100 * metric.mean for metric in metrics], color=colors, alpha=0.5)
            for index, metric in enumerate(metrics):
                axes.plot(100 * np.array(metric.interval), [index] * 2, "k|-", linewidth=1)
                axes.plot(100 * np.array(metric.seed_values), [index] * len(metric.seed_values), "C3.", markersize=3)
            axes.set_xlabel(f"{name.upper()}, percent")
        time_axes.barh(range(len(labels)), [row.training_seconds or 0 for row in self.rows], color="C1", alpha=0.5)
        time_axes.set_xlabel("training seconds")
        metric_axes[0].set_yticks(range(len(labels)), labels, parse_math=False)
        metric_axes[0].invert_yaxis()
        legend = "lines: 95% intervals over test sessions; dots: seeds"
        figure.suptitle(f"{self.data}, recipe {self.recipe}\n{legend}", parse_math=False)
        buffer = io.BytesIO()
        figure.savefig(buffer, format="png", dpi=110)
        return buffer.getvalue()


def _format_p(p_value: float | None) -> str:
    return "" if p_value is None else "<0.001" if p_value < 0.001 else f"{p_value:.3f}"
