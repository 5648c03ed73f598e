"""Hyperparameter search on validation sessions. Requires the tune extra."""

import importlib.util
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fastsess.data import read_sessions
from fastsess.errors import DivergenceError, InputError
from fastsess.experiments.result_cache import create_results_directory
from fastsess.experiments.runs import Experiment, RunSpec
from fastsess.recommender import PathLike, Recommender
from fastsess.registry import BackboneFactory
from fastsess.training.progress import TrainingProgress
from fastsess.utils.arguments import validate_integer

OBJECTIVE = "ndcg@20"


@dataclass(frozen=True)
class Tuning:
    """The result of `tune`.

    Attributes:
        settings: The best trial's settings and the fixed ones, as keywords for `Recommender`.
        metrics: The best trial's validation metrics.
        trials: The "settings" and "metrics" of each trial that did not diverge. The first uses the recipe's defaults.
    """

    settings: dict[str, Any]
    metrics: dict[str, float]
    trials: list[dict[str, Any]]


def _has_effect(base: Recommender, setting_name: str) -> bool:
    """A setting has no effect without attributes, for another model, or while a setting that it requires is off."""
    changes = {setting_name: getattr(base.settings, setting_name)}
    try:
        base.spec.update_settings(base.settings, changes, base.attributes is not None)
    except InputError:
        return False
    return True


def tune(
    train: Any,
    *,
    model: str | BackboneFactory | None = None,
    attributes: Any = None,
    recipe: str = "fast",
    trials: int = 20,
    seed: int = 0,
    out: PathLike | None = None,
    device: str | None = None,
    progress: bool = True,
    **fixed: Any,
) -> Tuning:
    """Search for the settings that maximize NDCG@20 on the newest sessions of `train`, training on the rest.

    Args:
        train: The training sessions, in any form that `read_sessions` accepts.
        model: A model's name or a `Backbone` class. By default that of `Recommender`.
        attributes: Item attributes, in any form that `read_attributes` accepts.
        recipe: "fast" or "paper".
        trials: The total number of trials, those cached in `out` included.
        seed: The seed of the sampler and of each model.
        out: A directory that caches the trials, so that a later call resumes.
        device: "cpu", "cuda" or "cuda:N". By default a GPU if there is one.
        progress: Whether to log each trial to standard error.
        **fixed: Settings that are fixed, and so excluded from the search.

    Returns:
        The best settings, their validation metrics, and all trials.

    Raises:
        InputError: Optuna is not installed, an argument is invalid, or `train` is too small to split.
        DivergenceError: Every trial's loss became NaN or infinite.

    Example:
        >>> sessions = [[n % 7, (n + 1) % 7, (n + 2) % 7] for n in range(50)]
        >>> result = tune(sessions, trials=2, epochs=1, progress=False)
        >>> len(result.trials), result.settings["epochs"]
        (2, 1)
    """
    if importlib.util.find_spec("optuna") is None:
        raise InputError('tuning needs Optuna: pip install "fastsess[tune]"')
    import optuna

    base = Recommender(model, attributes, recipe, seed, device, **fixed)
    trial_count = validate_integer("trials", trials, 1)
    fit_sessions, validation_sessions = read_sessions(train).prepared().hold_out()
    if not validation_sessions.n_examples:
        raise InputError("tuning needs at least two sessions of two clicks or more")
    space: dict[str, optuna.distributions.BaseDistribution] = {}
    for name, declaration in base.settings.declarations.items():
        value, search_space = getattr(base.settings, name), declaration.search
        if name in fixed or not _has_effect(base, name):
            continue
        if isinstance(search_space, tuple):
            space[name] = optuna.distributions.CategoricalDistribution(sorted({*search_space, value}))
        elif search_space and value:
            space[name] = optuna.distributions.FloatDistribution(value / search_space, value * search_space, log=True)
    directory = None if out is None else create_results_directory(Path(out))
    experiment = Experiment(fit_sessions, validation_sessions, base.attributes, directory, base.device.type)
    base_spec = RunSpec.from_recommender(base)
    finished: list[dict[str, Any]] = []
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    # The sampler is seeded, so a repeated search proposes the same trials, and finds their results in the cache.
    sampler = optuna.samplers.TPESampler(seed=seed % 2**32, n_startup_trials=6)
    search = optuna.create_study(direction="maximize", sampler=sampler)
    search.enqueue_trial({name: getattr(base.settings, name) for name in space})
    for trial_index in range(trial_count):
        trial = search.ask(space)
        spec = replace(base_spec, settings=replace(base.settings, **trial.params))
        try:
            metrics = (experiment.read_result(spec) or experiment.execute(spec, base.device, progress=False)).metrics[0]
        except DivergenceError:
            search.tell(trial, state=optuna.trial.TrialState.FAIL)
            outcome = "diverged"
        else:
            search.tell(trial, metrics[OBJECTIVE])
            finished.append({"settings": fixed | trial.params, "metrics": metrics})
            outcome = f"validation NDCG@20 {metrics[OBJECTIVE]:.2%}"
        TrainingProgress(progress).log_message(f"trial {trial_index + 1} of {trial_count}: {outcome}")
    if not finished:
        raise DivergenceError("every trial's loss became NaN or infinite; fix a lower learning_rate")
    best = max(finished, key=lambda trial: trial["metrics"][OBJECTIVE])
    return Tuning(best["settings"], best["metrics"], finished)
