"""Run under torchrun by test_distributed.py: writes each process's results."""

import sys
from pathlib import Path
from unittest import mock

import torch

from fastsess.training.optimizer import Optimizer
from tests.helpers import MODELS, create_recommender, fit_ranker_on_few_examples, get_dataset, get_weights
from tests.training.gradients import copy_gradients

NO_IN_BATCH_LOSS = {"egdltp": {"contrast_weight": 0, "dropout": 0}}


def record_gradients(name):
    """Return the gradients of each step of an epoch, whose last batch is one example: one process then has none."""
    train, step_gradients, step = get_dataset()[0].take(slice(30)), [], Optimizer.step

    def spy(optimizer, scalars, lookups):
        step_gradients.append(copy_gradients(optimizer, lookups))
        step(optimizer, scalars, lookups)

    settings = {"batch_size": train.n_examples - 1, "epochs": 1, "validate": False, "learning_rate": 0}
    with mock.patch.object(Optimizer, "step", spy):
        create_recommender(name, "paper", device="cpu", **settings, **NO_IN_BATCH_LOSS.get(name, {})).fit(
            train, progress=False
        )
    return step_gradients


def main(directory):
    results = {}
    for name in MODELS:
        model = create_recommender(name, attributes=True, negatives=8, device="cpu")
        with fit_ranker_on_few_examples():
            model.fit(get_dataset()[0], out=directory / name, progress=False)
        metrics = model.evaluate(get_dataset()[0].take(slice(101)), allow_overlap=True)
        results[name] = {"gradients": record_gradients(name), "weights": get_weights(model), "metrics": metrics}
    torch.save(results, directory / f"rank{torch.distributed.get_rank()}.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
