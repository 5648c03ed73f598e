"""Trains several models on one split, and compares them with each other and with the baselines."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastsess.data import read_attributes, read_sessions
from fastsess.data.catalogue import Catalogue
from fastsess.data.ids import Indices
from fastsess.data.prefixes import Prefixes
from fastsess.data.sessions import Sessions
from fastsess.errors import InputError
from fastsess.evaluation.baselines import rank_baselines
from fastsess.evaluation.evaluator import find_repeated_targets
from fastsess.evaluation.metrics import CUTOFFS, compute_gains, compute_target_ranks, list_metrics
from fastsess.evaluation.uncertainty import compute_interval, compute_p_values, find_session_indices
from fastsess.experiments.comparison import Comparison, ComparisonRow, MetricSummary
from fastsess.experiments.entries import Models, build_run_specs, parse_entries
from fastsess.experiments.inputs import describe_source, prepare_split
from fastsess.experiments.result_cache import compute_digest, create_results_directory
from fastsess.experiments.runs import Experiment
from fastsess.experiments.scheduler import execute_runs, list_devices
from fastsess.inference.item_filter import ItemFilter
from fastsess.recommender import PathLike
from fastsess.utils.arguments import validate_integer


def compare(
    train: Any,
    test: Any = None,
    *,
    models: Models,
    out: PathLike | None = None,
    attributes: Any = None,
    recipe: str = "fast",
    seeds: int = 3,
    metrics: str | Sequence[str] = ("hr@20", "mrr@20"),
    jobs: int | None = None,
    device: str | None = None,
    progress: bool = True,
    data_name: str | None = None,
    **settings: Any,
) -> Comparison:
    """Train and evaluate several models on one split, and test each against the best other row.

    Args:
        train: The training sessions, in any form that `read_sessions` accepts.
        test: The test sessions. If None, `train` is split as by `Sessions.split()`.
        models: A list or a comma-separated string of `NAME[+attrgau][:KEY=VALUE]...`, where KEY is a setting or
            "recipe", and "all" stands for every built-in model. A list may hold `Backbone` classes. A mapping gives
            each model a label.
        out: The directory of the tables, the plot and the cached runs. If None, nothing is written.
        attributes: Item attributes, in any form that `read_attributes` accepts. If no model has `+attrgau`, each gets
            a row without attributes and a row with them.
        recipe: "fast" or "paper".
        seeds: The number of runs of each model, with seeds 0 to `seeds` − 1.
        metrics: The metrics of the table: "hr", "mrr" or "ndcg", at 5, 10 or 20.
        jobs: The number of runs at a time, each in its own process. By default it suits the devices and the data.
        device: "cpu", "cuda" or "cuda:N". By default every GPU, or else the CPU.
        progress: Whether to log to standard error.
        data_name: The data's name in the table. By default the path given as `train`, or its number of sessions.
        **settings: Overrides of the recipe's settings, each for the models that have it.

    Returns:
        The comparison, with one row per baseline and one per model.

    Raises:
        InputError: An argument is invalid, `test` overlaps `train`, or `out` is a non-empty directory of other files.
        FastsessError: A run failed. The other runs are finished and cached first.

    Example:
        >>> sessions = [[n % 7, (n + 1) % 7, (n + 2) % 7] for n in range(50)]
        >>> comparison = compare(sessions, models="srgnn,narm", seeds=1, epochs=1, progress=False)
        >>> [row.label for row in comparison.rows]
        ['popularity', 'transitions', 'recency', 'srgnn', 'narm']
    """
    entries, seed_count = parse_entries(models, attributes is not None), validate_integer("seeds", seeds, 1)
    metrics, devices = _parse_metrics(metrics), list_devices(device)
    attributes = None if attributes is None else read_attributes(attributes)
    base_specs = build_run_specs(entries, attributes, recipe, settings, devices[0])
    sessions = read_sessions(train)
    data_name = data_name or describe_source(train, sessions)
    train, test = prepare_split(sessions, test)
    directory = None if out is None else create_results_directory(Path(out))
    experiment = Experiment(train, test, attributes, directory, devices[0].type)
    specs = [replace(spec, seed=seed) for seed in range(seed_count) for spec in base_specs]
    results = execute_runs(experiment, specs, devices, jobs, progress)

    ranks, is_new = _evaluate_baselines(train, test)
    seconds: dict[str, float] = {}
    for index, spec in enumerate(base_specs):
        model_results = results[index :: len(base_specs)]
        ranks[spec.label] = np.stack([result.ranks for result in model_results])
        # The median, since a process's first run also compiles kernels.
        seconds[spec.label] = float(np.median([result.training_seconds for result in model_results]))
    session_indices = find_session_indices(test)
    summaries = _summarize_metrics(ranks, metrics, is_new, session_indices)
    table_id = compute_digest(
        experiment.data_digest,
        experiment.attribute_digest,
        [(spec.label, spec.model_digest, spec.recipe, spec.settings) for spec in base_specs],
    )
    comparison = Comparison(
        [ComparisonRow(label, len(ranks[label]), seconds.get(label), summaries[label]) for label in ranks],
        data=data_name,
        recipe=recipe,
        settings=" ".join(f"{name}={value}" for name, value in settings.items()),
        example_count=test.n_examples,
        session_count=int(session_indices.max()) + 1,
        device_type=experiment.device_type,
        process_count=max(result.process_count for result in results),
        id=table_id,
    )
    if directory is not None:
        comparison.write(directory)
    return comparison


def _parse_metrics(metrics: str | Sequence[str]) -> list[str]:
    names = [str(name).strip().lower() for name in (metrics.split(",") if isinstance(metrics, str) else metrics)]
    if not names or not set(names) <= set(list_metrics()):
        raise InputError(f"metrics must be among {', '.join(list_metrics())}, not {metrics!r}")
    return list(dict.fromkeys(names))


def _evaluate_baselines(train: Sessions, test: Sessions) -> tuple[dict[str, Indices], NDArray[np.bool_]]:
    """Return each baseline's target ranks [1, examples], and the mask [examples] of new targets."""
    catalogue = Catalogue.from_sessions(train)
    examples = Prefixes.from_sessions(test, catalogue.get_indices(test.item_ids), *test.get_example_ranges())
    rankings = rank_baselines(catalogue, examples, max(CUTOFFS), ItemFilter(len(catalogue)))
    ranks = {name: compute_target_ranks(items, examples.targets)[None] for name, items in rankings.items()}
    return ranks, (examples.targets >= 0) & ~find_repeated_targets(examples)


def _summarize_metrics(
    ranks: dict[str, Indices], metrics: Sequence[str], is_new: NDArray[np.bool_], session_indices: Indices
) -> dict[str, dict[str, MetricSummary]]:
    """`ranks` holds [seeds, examples] per row. The interval and the test use each example's mean over the seeds."""
    summaries: dict[str, dict[str, MetricSummary]] = {label: {} for label in ranks}
    differences = {}
    for metric in metrics:
        gains = {label: compute_gains(row_ranks, metric) for label, row_ranks in ranks.items()}
        example_means = {label: row_gains.mean(0) for label, row_gains in gains.items()}
        best_first = sorted(ranks, key=lambda label: -example_means[label].mean())
        for label, values in example_means.items():
            reference = best_first[label == best_first[0]]
            differences[label, metric] = values - example_means[reference]
            summaries[label][metric] = MetricSummary(
                seed_values=gains[label].mean(1).tolist(),
                interval=compute_interval(values, session_indices),
                new_targets=float(values[is_new].mean()) if is_new.any() else None,
                reference=reference,
                difference=float(differences[label, metric].mean()),
                p_value=None,
            )
    p_values = compute_p_values(np.stack([*differences.values()]), session_indices)  # one set of resamples for all
    for (label, metric), p_value in zip(differences, p_values, strict=True):
        summaries[label][metric] = summaries[label][metric]._replace(p_value=p_value)
    return summaries
