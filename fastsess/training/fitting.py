"""From sessions to a trained model: a new one, or a warm start from a base model."""

import hashlib
import importlib.util
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fastsess.data.attributes import Attributes
from fastsess.data.catalogue import Catalogue, IdMap
from fastsess.data.click_counts import ClickCounts
from fastsess.data.content import list_content_arrays
from fastsess.data.cooccurrence import backfill_rows, cooccurring_items
from fastsess.data.ids import Indices
from fastsess.data.prefixes import Prefixes
from fastsess.data.provenance import Provenance
from fastsess.data.sessions import Sessions
from fastsess.inference.device_counts import select_pair_counter
from fastsess.inference.factory import build_network
from fastsess.inference.fitted_model import FittedModel
from fastsess.ops.runtime import backends, verification
from fastsess.registry import BackboneFactory, get_model_name, get_model_spec
from fastsess.settings import Settings
from fastsess.settings.step_options import StepOptions
from fastsess.training.callbacks import EpochCallback
from fastsess.training.checkpoint import CheckpointStore, read_history
from fastsess.training.distributed import init_process_group
from fastsess.training.progress import TrainingProgress
from fastsess.training.trainer import Trainer, TrainingData
from fastsess.training.training_sessions import TrainingSessions
from fastsess.training.warm_start import compute_reset_fractions, copy_base_weights


@dataclass(frozen=True)
class Run:
    """The summary of a call of `Recommender.fit`, available as `model.run`.

    Attributes:
        device: The device that it trained on, such as "cpu" or "cuda:0".
        backend: The backend of the ops, such as "cpp" or "torch".
        examples: The number of training examples, those for validation included.
        steps: The global step at which it ended.
        examples_per_second: The throughput of the steps after the first five, or 0 if there were none.
        finished: False if `max_steps` interrupted it.
        history: One row per epoch, as in history.jsonl.
    """

    device: str
    backend: str
    examples: int
    steps: int
    examples_per_second: float
    finished: bool
    history: list[dict[str, Any]]


@dataclass(frozen=True)
class RunConfig:
    """All that determines a run's result, except its sessions."""

    model: str | BackboneFactory
    recipe: str
    seed: int
    settings: Settings
    attributes: Attributes | None
    base_model: FittedModel | None  # of a warm start

    @property
    def backbone(self) -> BackboneFactory | None:
        return None if isinstance(self.model, str) else self.model

    @property
    def name(self) -> str:
        return get_model_name(self.model)


def initialize_model(
    config: RunConfig,
    sessions: TrainingSessions,
    provenance: Provenance,
    device: torch.device,
    totals_only: bool = False,
) -> FittedModel:
    """`totals_only` is passed to `Catalogue.from_sessions`."""
    base_model, attributes = config.base_model, config.attributes
    base_catalogue = None if base_model is None else base_model.catalogue
    count_pairs = select_pair_counter(device)
    catalogue = Catalogue.from_sessions(
        sessions.new_clicks, base_catalogue, count_pairs, config.settings.uses_ranker, totals_only
    )
    clicked_attributes = attributes and attributes.for_items(catalogue.ids)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(config.seed)
        network = build_network(config.model, config.settings, len(catalogue), clicked_attributes).float()
    if base_model is not None and get_model_spec(config.model).is_trainable:
        fractions = (
            compute_reset_fractions(sessions.sessions, catalogue, config.settings) if sessions.relearns else None
        )
        copy_base_weights(base_model.network, network, fractions)
    run_fields = (config.model, config.recipe, config.seed, config.settings)
    return FittedModel(*run_fields, catalogue, attributes, network.to(device), provenance, sessions.hashes)


def train(
    config: RunConfig,
    prepared_sessions: Sessions,
    device: torch.device,
    output_directory: Path | None,
    resume: bool,
    max_steps: int | None,
    show_progress: bool,
    step_options: StepOptions,
    callbacks: list[EpochCallback],
) -> tuple[FittedModel, Run]:
    """The first process holds the lock on `output_directory`."""
    base_model, (rank, world_size) = config.base_model, init_process_group(device)
    step_options = step_options.resolve(device, config.backbone is None, world_size)
    sessions = TrainingSessions.from_sessions(prepared_sessions, base_model, config.settings)
    provenance = Provenance.from_sessions(prepared_sessions, None if base_model is None else base_model.provenance)
    # The count tables take over 400 bytes per item, and validation has its own, so the model's are built last.
    model = initialize_model(config, sessions, provenance, device, totals_only=True)
    device, data = model.device, _build_training_data(model, base_model, sessions)
    prefix_click_count = int((data.examples.ends - data.examples.get_truncated_starts(model.settings.max_clicks)).sum())
    new_click_fraction, coverage = (
        min(1, len(part.clicks) / int(model.catalogue.clicks.sum()))
        for part in (sessions.new_clicks, sessions.sessions)
    )
    settings = model.settings.resolve_automatic_values(
        len(data.examples),
        prefix_click_count,
        new_click_fraction,
        coverage if sessions.relearns else new_click_fraction,
    )
    store = None
    if output_directory is not None:
        fingerprint = {"model": model.name, "seed": model.seed, "data": _hash_training_data(model, data)}
        store = CheckpointStore(output_directory, fingerprint | asdict(settings), model, base_model)
    with (
        TrainingProgress(show_progress and rank == 0, callbacks) as progress,
        torch.autocast(device.type, enabled=False),  # a caller's autocast would cache casts of the first step's weights
        backends.allow_backend_fallback(),
        torch.random.fork_rng([device] if device.type == "cuda" else []),
        torch.enable_grad(),
        verification.report_checks(progress.report_compilation),
    ):
        backend = _get_backend(device)
        summary = _format_run_summary(model, len(data.examples), backend, world_size)
        progress.log_message(summary + step_options.describe())
        if sessions.recognized_count:
            progress.log_message(
                f"the base model already trained on {sessions.recognized_count:,} of the {len(prepared_sessions):,} "
                "sessions; only the others validate and calibrate"
            )
        trainer = Trainer(model.network, settings, data, model.seed, progress, step_options, store)
        if resume and trainer.resume():
            progress.log_message(f"resuming after step {trainer.schedule.steps:,}")
        elif resume:
            progress.log_message("there is no checkpoint, so training starts anew")
        trainer.run(max_steps)
    model.network.eval()
    if len(sessions.new_clicks.clicks):  # otherwise the catalog is the base model's
        model = replace(model, catalogue=replace(model.catalogue, counts=data.get_counts(False)))
    schedule = trainer.schedule
    model = replace(model, provenance=replace(provenance, finished=schedule.finished))
    if store is not None and rank == 0:
        if store.write_outputs(model, trainer.history, _render_curves(trainer.history)):
            progress.log_message(
                f"saved to {store.path}" + ("" if schedule.finished else ", unfinished: --resume continues")
            )
        else:
            progress.log_message(f"the run is unfinished, so {store.path} keeps its finished model; --resume continues")
    if world_size > 1:
        torch.distributed.barrier()  # every process may then load the model
    return model, Run(
        str(device),
        backend.partition(":")[0],
        len(data.examples),
        schedule.steps,
        trainer.throughput.examples_per_second,
        schedule.finished,
        trainer.history,
    )


def describe_finished_run(model: FittedModel, sessions: Sessions, directory: Path, show_progress: bool) -> Run:
    TrainingProgress(show_progress).log_message(f"the run in {directory} is finished, so there is nothing to resume")
    backend = _get_backend(model.device)
    history = read_history(directory)
    steps = history[-1]["steps"] if history else 0
    return Run(str(model.device), backend.partition(":")[0], sessions.n_examples, steps, 0.0, True, history)


def _get_backend(device: torch.device) -> str:
    with backends.allow_backend_fallback():
        return backends.resolve_backend(backends.get_requested_backend(), device.type, torch.float32)


def _format_run_summary(model: FittedModel, examples: int, backend: str, world_size: int) -> str:
    name = model.name if model.attributes is None else f"{model.name} with attributes"
    detail = (
        f"{torch.get_num_threads()} threads" if model.device.type == "cpu" else torch.cuda.get_device_name(model.device)
    )
    processes = f", {world_size} processes" if world_size > 1 else ""
    return (
        f"training {name}, recipe {model.recipe}, on {examples:,} examples and {len(model.catalogue):,} items; "
        f"device {model.device} ({detail}), backend {backend}{processes}"
    )


def _build_training_data(
    model: FittedModel, base_model: FittedModel | None, training_sessions: TrainingSessions
) -> TrainingData:
    sessions, new_clicks = training_sessions.sessions, training_sessions.new_clicks
    fit_count, count_pairs = training_sessions.fit_count, select_pair_counter(model.device)
    # Not `catalogue.get_indices`, whose cached dict would take 120 bytes per item for the whole run.
    item_indices = IdMap(model.catalogue.ids).get_indices(sessions.item_ids)
    examples = model.adapt_times(Prefixes.from_sessions(sessions, item_indices, *sessions.get_example_ranges()))
    # A warm start keeps the neighbors that the base model trained with; new sessions fill the unused slots.
    neighbour_mean = model.network.encoder.table.neighbour_mean
    neighbours = None if neighbour_mean is None else neighbour_mean.neighbours.long().cpu().numpy()

    def get_cooccurrence(held_out: bool, k: int) -> Indices:
        offsets = sessions.offsets[: fit_count + 1] if held_out else sessions.offsets
        cooccurring = cooccurring_items(examples.clicks, offsets, len(model.catalogue), k, count_pairs)
        return cooccurring if neighbours is None else backfill_rows(neighbours, cooccurring, k)

    def get_counts(held_out: bool) -> ClickCounts:
        base_counts = None if base_model is None else base_model.catalogue.counts
        clicks = examples.clicks if new_clicks is sessions else item_indices[new_clicks.clicks]
        offsets = new_clicks.offsets[: fit_count + 1] if held_out else new_clicks.offsets
        return ClickCounts.from_sessions(
            clicks, offsets, len(model.catalogue), base_counts, count_pairs, model.settings.uses_ranker
        )

    return TrainingData(examples, int(sessions.example_counts[:fit_count].sum()), get_cooccurrence, get_counts)


def _hash_training_data(model: FittedModel, data: TrainingData) -> str:
    """Hash all data that the run depends on. Checkpoints store the result, so it must not change."""
    examples, attributes = data.examples, model.attributes
    digest = hashlib.sha256(repr((model.catalogue.ids.tolist(), data.held_out_from)).encode())
    arrays = (
        examples.clicks,
        examples.starts,
        examples.ends,
        examples.times,
        model.catalogue.clicks,
        attributes and attributes.triples,
        *list_content_arrays({} if attributes is None else attributes.content),
    )
    for array in arrays:
        digest.update(b"" if array is None else np.ascontiguousarray(array).data)
    return digest.hexdigest()


def _render_curves(history: list[dict[str, Any]]) -> bytes | None:
    if not history or importlib.util.find_spec("matplotlib") is None:
        return None
    from fastsess.training.curves import render_learning_curves

    return render_learning_curves(history)
