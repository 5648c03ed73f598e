"""Small generated data and quickly trained models, shared by the tests."""

import contextlib
import csv
import functools
import io
import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

import fastsess
from fastsess.cli import main
from fastsess.data.synthetic import generate_shop
from fastsess.registry import get_model_spec, list_models

MODELS = ["egdltp", "gcsan", "srgnn", "tagnn"]  # between them, these use every shared code path
TRAINABLE_MODELS = [name for name in list_models() if get_model_spec(name).is_trainable]
ROOT = Path(__file__).parents[1]
SHARED = ROOT.parent / "shared"
TINY = {"width": 20, "epochs": 2, "batch_size": 128}
TINY_ARGUMENTS = [argument for name, value in TINY.items() for argument in ("--set", f"{name}={value}")]

every_model = pytest.mark.parametrize("name", MODELS)
every_registered_model = pytest.mark.parametrize("name", TRAINABLE_MODELS)
every_recipe = pytest.mark.parametrize("recipe", ["fast", "paper"])


@functools.cache
def get_dataset():
    """Return (train, test, attributes)."""
    sessions, attributes = generate_shop(400, 60, seed=1)
    return *sessions.split(0.2), attributes


def create_recommender(name="srgnn", recipe="fast", attributes=False, **settings):
    if attributes and recipe == "paper":  # so that the tests cover all of AttrGAU's losses
        settings = {"layer_contrast_weight": 5e-4} | settings
    return fastsess.Recommender(name, get_dataset()[2] if attributes else None, recipe, **(TINY | settings))


@functools.cache
def get_fitted_model(name="srgnn", recipe="fast", attributes=False):
    """Cached across tests, which must not modify it."""
    with fit_ranker_on_few_examples():
        return create_recommender(name, recipe, attributes).fit(get_dataset()[0], progress=False)


def fit_ranker_on_few_examples():
    """A context in which `get_dataset` is large enough for a ranker, so that tests of inference cover it."""
    return mock.patch.multiple("fastsess.training.ranker_fit", MIN_EXAMPLES=8, BATCH_SIZE=8)


def write_log(path, sessions):
    """Write `sessions`, which must have ids and times, as a CSV log."""
    columns = sessions.session_ids.repeat(sessions.lengths), sessions.item_ids[sessions.clicks], sessions.times
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("session", "item", "time"), *zip(*columns, strict=True)])
    return path


def get_scores_by_item(recommendations, row=0):
    return dict(zip(recommendations.items[row], recommendations.scores[row], strict=True))


def get_weights(model):
    return model.fitted_model.network.state_dict()


def have_equal_weights(one, other):
    a, b = get_weights(one), get_weights(other)
    return a.keys() == b.keys() and all(torch.equal(a[name], b[name]) for name in a)


def run_python(*arguments, cwd=None, **environment):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True, timeout=600)


def run_cli(*arguments):
    """Runs the command line in this process: (exit status, standard output, standard error)."""
    out, err = io.StringIO(), io.StringIO()
    with (
        mock.patch("sys.argv", ["fastsess", *map(str, arguments)]),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        pytest.raises(SystemExit) as exit_,
    ):
        main()
    return exit_.value.code, out.getvalue(), err.getvalue()


def run_cli_json(*arguments):
    status, out, err = run_cli(*arguments, "--json")
    assert status == 0, err
    return json.loads(out)
