"""A study's metrics over its seeds, as a table and as a plot."""

import csv
import importlib.util
import io
import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fastsess.serialization import storage

TABLES_DIRECTORY = "tables"
METRICS = ("hr@5", "mrr@5", "hr@20", "mrr@20")  # AttrGAU reports at 5, and EGDLTP-CCL at 20


def compute_std(values: list[float]) -> float | None:
    """The sample standard deviation; None for one value."""
    return float(np.std(values, ddof=1)) if len(values) > 1 else None


class ResultRow(NamedTuple):
    condition: str
    variant: str
    seed_metrics: list[dict[str, float]]

    def compute_mean(self, metric: str) -> float:
        return float(np.mean([seed[metric] for seed in self.seed_metrics]))

    def compute_std(self, metric: str) -> float | None:
        return compute_std([seed[metric] for seed in self.seed_metrics])


class TableMetadata(NamedTuple):
    """What a table was measured on. Each field is a column."""

    model: str
    recipe: str
    data: str
    settings: str  # those that differ from the recipe's
    id: str  # a digest of the model, settings and data, which distinguishes tables whose other fields are equal


@dataclass(frozen=True)
class Table:
    """The result of `study`.

    Attributes:
        name: The study's name.
        title: Its description.
        axis: The label of its conditions.
        rows: One per condition and variant, with each seed's metrics.
        metadata: The model, recipe, data and settings.
        metrics: The names of the reported metrics.
    """

    name: str
    title: str
    axis: str
    rows: list[ResultRow]
    metadata: TableMetadata
    metrics: tuple[str, ...] = METRICS

    def records(self) -> list[dict[str, object]]:
        """Return the CSV rows, with each metric's mean ("hr@20") and standard deviation ("hr@20_std")."""
        return [
            {"condition": row.condition, "variant": row.variant, "seeds": len(row.seed_metrics)}
            | {"examples": round(row.compute_mean("examples"))}
            | {k: v for m in self.metrics for k, v in ((m, row.compute_mean(m)), (f"{m}_std", row.compute_std(m)))}
            | self.metadata._asdict()
            for row in self.rows
        ]

    def write(self, directory: Path) -> list[Path]:
        """Write this table under tables/, then NAME.csv with the rows of every table of this study.

        With the plot extra, each table also has a plot, and NAME.png is this one's.
        """
        tables = directory / TABLES_DIRECTORY / self.name
        tables.mkdir(parents=True, exist_ok=True)
        combined_path = directory / f"{self.name}.csv"
        if combined_path.exists() and not any(tables.glob("*.csv")):  # from a release that kept one table
            storage.write_file(tables / "earlier.csv", combined_path.read_bytes())
        stem = "-".join(re.sub(r"\W", "", part) for part in (self.metadata.model, self.metadata.id) if part)
        files = {tables / f"{stem}.csv": format_csv(self.records())}
        if importlib.util.find_spec("matplotlib"):
            files[tables / f"{stem}.png"] = files[directory / f"{self.name}.png"] = self._render_plot()
        for path, content in files.items():
            storage.write_file(path, content)
        records = [record for path in sorted(tables.glob("*.csv")) for record in _read_csv(path)]
        storage.write_file(combined_path, format_csv(records))
        return [combined_path, *files]

    def _render_plot(self) -> bytes:
        from matplotlib.figure import Figure

        conditions = list(dict.fromkeys(row.condition for row in self.rows))
        variants = list(dict.fromkeys(row.variant for row in self.rows))
        figure = Figure(figsize=(1.5 + 3 * len(self.metrics), 3.8), layout="constrained")
        for axes, metric in zip(figure.subplots(1, len(self.metrics), squeeze=False)[0], self.metrics, strict=True):
            for index, variant in enumerate(variants):
                rows = [row for row in self.rows if row.variant == variant]
                axes.errorbar(
                    [conditions.index(row.condition) + 0.12 * (index - (len(variants) - 1) / 2) for row in rows],
                    [100 * row.compute_mean(metric) for row in rows],
                    [100 * (row.compute_std(metric) or 0) for row in rows],
                    fmt="o",
                    capsize=3,
                    label=variant,
                )
            label_options = {"rotation": 30, "ha": "right"} if max(map(len, conditions)) > 6 else {}
            axes.set_xticks(range(len(conditions)), conditions, **label_options)
            axes.set(title=f"{metric.upper()}, percent", xlabel=self.axis, xlim=(-0.5, len(conditions) - 0.5))
            axes.grid(alpha=0.3)
        figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=len(variants))
        figure.suptitle(f"{self.title}\n{', '.join(filter(None, self.metadata[:3]))}", parse_math=False)
        buffer = io.BytesIO()
        figure.savefig(buffer, format="png", dpi=110)
        return buffer.getvalue()


def _read_csv(path: Path) -> list[dict[str, object]]:
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        return [dict(record) for record in csv.DictReader(file)]


def format_csv(records: list[dict[str, object]]) -> bytes:
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(column for record in records for column in record)))
    writer.writeheader()
    writer.writerows(records)
    return text.getvalue().encode(errors="replace")
