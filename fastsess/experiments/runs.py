"""One training run with its evaluations, cached on disk. `compare`, `study` and `tune` consist of such runs."""

import functools
import gc
import shutil
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from fastsess.data.attributes import Attributes
from fastsess.data.ids import Indices
from fastsess.data.sessions import Sessions
from fastsess.errors import DivergenceError
from fastsess.evaluation.evaluator import Evaluation, Metrics
from fastsess.evaluation.metrics import CUTOFFS
from fastsess.experiments import conditions
from fastsess.experiments.code_digest import compute_model_digest, compute_package_digest, get_model_label
from fastsess.experiments.plans import EvaluationCondition, TrainingCondition
from fastsess.experiments.result_cache import compute_digest, read_results, write_results
from fastsess.inference.item_filter import ItemFilter
from fastsess.recommender import Recommender, load
from fastsess.registry import BackboneFactory, get_model_spec
from fastsess.serialization import storage
from fastsess.settings import AttributeSettings, Settings
from fastsess.training.checkpoint import has_checkpoint, read_history

PLAIN_EVALUATION = EvaluationCondition()


@dataclass(frozen=True)
class RunSpec:
    """What to train, and under which conditions to evaluate it."""

    label: str
    model: str | BackboneFactory
    model_digest: str
    recipe: str
    settings: Settings
    seed: int
    training: TrainingCondition
    cases: tuple[EvaluationCondition, ...] = (PLAIN_EVALUATION,)
    keep_model: bool = False  # so that other cases can be evaluated later without training

    @classmethod
    def from_recommender(cls, base: Recommender) -> Self:
        label, digest = get_model_label(base.model), compute_model_digest(base.model, base.settings)
        training = TrainingCondition(base.attributes is not None)
        return cls(label, base.model, digest, base.recipe, base.settings, base.seed, training)

    def resolve_settings(self) -> Settings:
        """Apply the condition's changes. Without attributes, AttrGAU's settings are reset, so that keys agree."""
        defaults = get_model_spec(self.model).get_recipe_settings(self.recipe)
        unused = () if self.training.attributes else AttributeSettings.declarations
        return replace(self.settings, **dict(self.training.changes) | {n: getattr(defaults, n) for n in unused})


class RunResult(NamedTuple):
    metrics: list[Metrics]  # one per case
    ranks: Indices  # [examples] of the targets under `PLAIN_EVALUATION`; 0 beyond max(CUTOFFS)
    training_seconds: float
    process_count: int  # of the runs that were executing at the same time

    @classmethod
    def from_record(cls, record: dict[str, Any], spec: RunSpec) -> Self:
        if "diverged" in record:
            raise DivergenceError(record["diverged"])
        ranks = np.frombuffer(bytes.fromhex(record["ranks"]), np.uint8).astype(np.int64)
        return cls([record[repr(case)] for case in spec.cases], ranks, record["seconds"], record["processes"])


@dataclass
class Experiment:
    """The data that a set of runs shares, and the directory that caches them. None disables the cache."""

    train: Sessions
    test: Sessions
    attributes: Attributes | None
    directory: Path | None
    device_type: str

    def __post_init__(self) -> None:
        self.data_digest = compute_digest(self.train, self.test)
        self.attribute_digest = compute_digest(self.attributes)
        # Computed once and sent to the workers, since the source may change on disk while they start.
        self.code_digest = compute_package_digest("fastsess")

    def compute_key(self, spec: RunSpec) -> str:
        """Return a digest of all that determines the model that `spec` trains."""
        training = spec.training._replace(changes=())
        data = self.data_digest, self.attribute_digest if training.attributes else None, training
        model = spec.model_digest, spec.recipe, spec.resolve_settings(), spec.seed
        return compute_digest(self.code_digest, self.device_type, data, model)

    def read_result(self, spec: RunSpec) -> RunResult | None:
        """Return the cached result, if it has every case. Raises `DivergenceError` for a run that diverged."""
        record = self._read_record(spec)
        is_complete = "diverged" in record or all(repr(case) in record for case in spec.cases)
        return RunResult.from_record(record, spec) if is_complete else None

    def execute(self, spec: RunSpec, device: torch.device, progress: bool, process_count: int = 1) -> RunResult:
        """Train, or resume from a checkpoint, then evaluate the cases that the cache lacks."""
        if device.type == "cuda":  # free the previous run's CUDA graph, whose collection would abort a capture
            gc.collect()
            torch.cuda.empty_cache()
        record, run_directory = self._read_record(spec), self._get_run_directory(spec)
        try:
            model, seconds = self._load_or_fit(spec, run_directory, device, progress)
            record = {"seconds": seconds, "processes": process_count} | record
            record |= self._evaluate(model, spec, [case for case in spec.cases if repr(case) not in record])
        except DivergenceError as error:
            record = {"diverged": str(error)}
        if run_directory is not None:
            write_results(run_directory.with_suffix(".json"), record)
            if not spec.keep_model:
                shutil.rmtree(run_directory, ignore_errors=True)
        return RunResult.from_record(record, spec)

    def _get_run_directory(self, spec: RunSpec) -> Path | None:
        if self.directory is None:
            return None
        (self.directory / "runs").mkdir(exist_ok=True)
        return self.directory / "runs" / self.compute_key(spec)

    def _read_record(self, spec: RunSpec) -> dict[str, Any]:
        run_directory = self._get_run_directory(spec)
        return {} if run_directory is None else read_results(run_directory.with_suffix(".json"))

    def _load_or_fit(
        self, spec: RunSpec, run_directory: Path | None, device: torch.device, progress: bool
    ) -> tuple[Recommender, float]:
        """Return the model and its training time, which includes the epochs that an interrupted call completed."""
        resume, seconds = False, 0.0
        if run_directory is not None:
            resume, seconds = has_checkpoint(run_directory), sum(row["seconds"] for row in read_history(run_directory))
            if (run_directory / storage.METADATA_FILENAME).exists() and not resume:
                backbone = None if isinstance(spec.model, str) else spec.model
                return load(run_directory, device=device, backbone=backbone), seconds
        attributes = self.attributes if spec.training.attributes else None
        model = Recommender(spec.model, attributes, spec.recipe, spec.seed, device)
        model.settings = spec.resolve_settings()
        sessions = conditions.subsample_sessions(self.train, spec.training, spec.seed)
        start_time = time.perf_counter()
        model.fit(sessions, out=run_directory, resume=resume, progress=progress)
        return model, seconds + time.perf_counter() - start_time

    def _evaluate(self, model: Recommender, spec: RunSpec, cases: Sequence[EvaluationCondition]) -> dict[str, Any]:
        fitted_model, train, test = model.fitted_model, self.train, self.test

        @functools.lru_cache(maxsize=2)
        def get_evaluation(noise: float, cold: bool) -> Evaluation:
            sessions = conditions.insert_noise(test, train.item_ids, noise, spec.seed) if noise else test
            return Evaluation(fitted_model, sessions, CUTOFFS, ItemFilter(fitted_model.count_candidates(cold)))

        plain = get_evaluation(PLAIN_EVALUATION.noise, PLAIN_EVALUATION.cold)
        record: dict[str, Any] = {repr(PLAIN_EVALUATION): plain.compute_metrics()}
        record["ranks"] = plain.ranks.astype(np.uint8).tobytes().hex()
        for case in cases:
            if case != PLAIN_EVALUATION:
                rows = conditions.select_examples(case.examples, train, test, spec.training, spec.seed)
                record[repr(case)] = get_evaluation(case.noise, case.cold).compute_subset_metrics(rows)
        return record
