"""Runs a study. Each finished run is cached on disk, so an interrupted study resumes."""

import itertools
from collections import defaultdict
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from fastsess.data import read_attributes, read_sessions
from fastsess.errors import InputError
from fastsess.experiments.attribute_rank import compute_attribute_ranks
from fastsess.experiments.inputs import describe_source, prepare_split
from fastsess.experiments.plans import ATTRIBUTE_RANK, PLANS, STUDY_NAMES, TrainingCondition
from fastsess.experiments.result_cache import compute_digest, create_results_directory
from fastsess.experiments.runs import Experiment, RunSpec
from fastsess.experiments.scheduler import execute_runs, list_devices
from fastsess.experiments.table import ResultRow, Table, TableMetadata
from fastsess.recommender import PathLike, Recommender
from fastsess.registry import BackboneFactory
from fastsess.utils.arguments import validate_integer


def study(
    name: str,
    train: Any,
    test: Any = None,
    *,
    out: PathLike,
    attributes: Any = None,
    model: str | BackboneFactory | None = None,
    recipe: str = "fast",
    seeds: int = 3,
    jobs: int | None = None,
    device: str | None = None,
    progress: bool = True,
    data_name: str | None = None,
    **settings: Any,
) -> Table:
    """Run one of the papers' experiments, and write its table and plot.

    Args:
        name: The study, such as "sparsity" or "noise". docs/studies.md lists them.
        train: The training sessions, in any form that `read_sessions` accepts.
        test: The test sessions. If None, `train` is split as by `Sessions.split()`.
        out: The directory of the tables, plots and cached runs.
        attributes: Item attributes, in any form that `read_attributes` accepts.
        model: A model's name or a `Backbone` class. By default the study's model, or else that of `Recommender`.
        recipe: "fast" or "paper".
        seeds: The number of runs of each variant, with seeds 0 to `seeds` − 1.
        jobs: The number of runs at a time, as in `compare`.
        device: "cpu", "cuda" or "cuda:N". By default every GPU, or else the CPU.
        progress: Whether to log to standard error.
        data_name: The table's `data` column. By default the path given as `train`, or its number of sessions.
        **settings: Overrides of the recipe's settings, for every run.

    Returns:
        The table, with one row per condition and variant.

    Raises:
        InputError: An argument does not apply to the study, required attributes are missing, `test` overlaps
            `train`, or `out` is a non-empty directory of other files.

    Example:
        >>> sessions = [[n % 7, (n + 1) % 7, (n + 2) % 7] for n in range(50)]
        >>> table = study("noise", sessions, out="studies", seeds=1, epochs=1, progress=False)
        >>> [record["condition"] for record in table.records()]
        ['0%', '25%', '50%', '75%']
    """
    if name not in STUDY_NAMES:
        raise InputError(f"unknown study {name!r}: choose from {', '.join(STUDY_NAMES)}")
    source = train
    train, attributes = read_sessions(source), None if attributes is None else read_attributes(attributes)
    data_name = data_name or describe_source(source, train)
    if attributes is None and name not in ("egdltp-ablation", "sparsity", "noise", "long-tail"):
        raise InputError(f"the study {name} needs item attributes: give --items, or attributes=")
    if name == ATTRIBUTE_RANK:
        train = train.prepared()
        ranks = compute_attribute_ranks(train, attributes)
        result_rows = [
            ResultRow(level, "training", [{"mrr": mrr, "examples": train.n_examples}]) for level, mrr in ranks.items()
        ]
        title = "The latest click that shares an attribute with the target"
        metadata = TableMetadata("", "", data_name, "", compute_digest(train, attributes))
        table = Table(name, title, "shared", result_rows, metadata, ("mrr",))
        table.write(create_results_directory(Path(out)))
        return table

    plan, seed_count = PLANS[name], validate_integer("seeds", seeds, 1)
    if plan.model and model not in (None, plan.model):
        raise InputError(f"the study {name} is about {plan.model}; leave out the model")
    rows = [row for row in plan.rows if attributes is not None or not row.training.attributes]
    if attributes is not None and not any(row.training.attributes for row in rows):
        raise InputError(f"the study {name} uses no item attributes; leave them out")
    base = Recommender(model or plan.model, attributes, recipe, device=device)
    recipe_settings = asdict(base.settings)
    base.configure(**{**plan.enabled_settings, **settings})
    if any(row.evaluation.cold for row in rows):
        base.settings.require_cold_items(has_attributes=True)
    train, test = prepare_split(train, test)
    directory, base_spec = create_results_directory(Path(out)), RunSpec.from_recommender(base)
    specs = [
        replace(
            base_spec,
            label=next(f"{row.variant}, {plan.axis} {row.condition}" for row in rows if row.training == training),
            seed=seed,
            training=training,
            cases=tuple(row.evaluation for row in rows if row.training == training),
            keep_model=training == TrainingCondition(training.attributes),  # only these serve several studies
        )
        for seed, training in itertools.product(range(seed_count), dict.fromkeys(row.training for row in rows))
    ]
    experiment = Experiment(train, test, attributes, directory, base.device.type)
    seed_metrics = defaultdict(list)
    for spec, result in zip(specs, execute_runs(experiment, specs, list_devices(device), jobs, progress), strict=True):
        for case, metrics in zip(spec.cases, result.metrics, strict=True):
            seed_metrics[spec.training, case].append(metrics)
    result_rows = [ResultRow(row.condition, row.variant, seed_metrics[row.training, row.evaluation]) for row in rows]
    changes = " ".join(
        f"{key}={value}" for key, value in asdict(base.settings).items() if value != recipe_settings[key]
    )
    model_key = base_spec.model_digest, base.recipe, base.device.type
    table_id = compute_digest(model_key, base.settings, train, test, attributes)
    metadata = TableMetadata(base_spec.label, base.recipe, data_name, changes, table_id)
    table = Table(name, plan.title, plan.axis, result_rows, metadata)
    table.write(directory)
    return table
