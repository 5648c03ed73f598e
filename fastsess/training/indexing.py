"""Fits a model that has nothing to train, by storing its sessions."""

from dataclasses import replace
from pathlib import Path

import torch

from fastsess.data.provenance import Provenance
from fastsess.data.sessions import Sessions
from fastsess.inference.fitted_model import FittedModel
from fastsess.models.sknn import SessionKNN
from fastsess.training.checkpoint import CheckpointStore
from fastsess.training.distributed import init_process_group
from fastsess.training.fitting import Run, RunConfig, initialize_model
from fastsess.training.progress import TrainingProgress
from fastsess.training.training_sessions import TrainingSessions


def index_sessions(
    config: RunConfig, sessions: Sessions, device: torch.device, output_directory: Path | None, show_progress: bool
) -> tuple[FittedModel, Run]:
    """A warm start appends the clicks that the base model lacks."""
    base_model, (rank, world_size) = config.base_model, init_process_group(device)
    training_sessions = TrainingSessions.from_sessions(sessions, base_model, config.settings)
    provenance = Provenance.from_sessions(sessions, None if base_model is None else base_model.provenance)
    model = initialize_model(config, training_sessions, replace(provenance, finished=True), device)
    store, new_clicks = model.network.eval().encoder.backbone, training_sessions.new_clicks
    assert isinstance(store, SessionKNN)
    if base_model is not None:
        store.load_state_dict(base_model.network.encoder.backbone.state_dict())
    store.append_sessions(model.catalogue.get_indices(new_clicks.item_ids)[new_clicks.clicks], new_clicks.lengths)
    log_message = TrainingProgress(show_progress and rank == 0).log_message
    log_message(f"{model.name} stores {len(store.offsets) - 1:,} sessions of {len(model.catalogue):,} items")
    if output_directory is not None and rank == 0:
        CheckpointStore(output_directory, {}, model, None).write_outputs(model, [], None)
        log_message(f"saved to {output_directory}")
    if world_size > 1:
        torch.distributed.barrier()
    return model, Run("cpu", "numba", sessions.n_examples, 0, 0.0, True, [])
