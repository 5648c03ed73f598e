"""Reproducibility, learning rate schedules, early stopping and the optimizer."""

import itertools
from unittest import mock

import pytest
import torch
from torch._subclasses.fake_tensor import DataDependentOutputException, FakeTensorMode

import fastsess
from fastsess.errors import DivergenceError
from fastsess.settings import Settings
from fastsess.training.loader import BatchLoader
from fastsess.training.optimizer import Optimizer
from fastsess.training.schedule import Schedule
from fastsess.training.validation import Validation
from tests.helpers import (
    create_recommender,
    every_model,
    every_recipe,
    get_dataset,
    get_fitted_model,
    have_equal_weights,
)

ON_CPU = {"device": "cpu"}


def record_batches(model, sessions):
    """The (start, end) of each example, by batch."""
    with mock.patch.object(BatchLoader, "_build_batch", autospec=True, side_effect=BatchLoader._build_batch) as spy:
        model.fit(sessions, progress=False)
    return [list(zip(call.args[1].starts, call.args[1].ends, strict=True)) for call in spy.call_args_list]


@every_model
def test_seed_determines_weights_and_preserves_global_rng(name):
    state = torch.get_rng_state()
    runs = [
        create_recommender(name, seed=seed, negatives=8, **ON_CPU).fit(get_dataset()[0], progress=False)
        for seed in (3, 3, 4)
    ]
    assert have_equal_weights(runs[0], runs[1])
    assert not have_equal_weights(runs[0], runs[2])
    assert torch.equal(state, torch.get_rng_state())


def test_batches_are_independent_of_model():
    batch_records = [
        record_batches(create_recommender(name), get_dataset()[0]) for name in ("srgnn", "gcsan", "tagnn", "egdltp")
    ]
    assert all(batches == batch_records[0] for batches in batch_records)


@every_model
def test_fast_recipe_holds_out_latest_sessions_then_trains_on_all(name):
    train, model = get_dataset()[0], create_recommender(name)
    batch_records = record_batches(model, train)
    bounds = [0, *(row["steps"] for row in model.run.history)]
    first, last, newest = (
        sorted(itertools.chain(*batch_records[start:stop])) for start, stop in itertools.pairwise(bounds)
    )
    all_examples = list(zip(*train.get_example_ranges(), strict=True))
    assert last == all_examples
    assert first + newest == all_examples and newest
    assert first[-1][1] + 1 in train.offsets[1:-1]


def test_resume_rejects_changed_settings_or_data(tmp_path):
    train, test, _ = get_dataset()
    create_recommender().fit(train, out=tmp_path, max_steps=2, progress=False)
    with pytest.raises(fastsess.InputError, match=r"dropout was 0\.\d+, and is now 0\.7"):
        create_recommender(dropout=0.7).fit(train, out=tmp_path, resume=True, progress=False)
    with pytest.raises(fastsess.InputError, match="the data differs"):
        create_recommender().fit(test, out=tmp_path, resume=True, progress=False)


@every_recipe
def test_early_stopping_restores_best_epoch(recipe):
    scores, states = iter([0.1, 0.3, 0.2]), []

    def validate(network, *_):
        states.append(network.encoder.table.weight.detach().clone())
        return Validation(next(scores), {}, torch.full_like(network.calibration, len(states)))

    model = create_recommender("srgnn", recipe, epochs=9, patience=1)
    with (
        mock.patch("fastsess.training.trainer.validate", validate),
        mock.patch.object(Schedule, "get_lr_scale", lambda schedule, _: float(schedule.holds_out)),
    ):
        model.fit(get_dataset()[0], progress=False)
    stages = [row["stage"] for row in model.run.history]
    assert stages == (["steady"] * 3 + ["anneal", "newest"] if recipe == "fast" else ["steps"] * 3)
    assert (model.fitted_model.network.calibration == 3).all()
    assert torch.equal(model.fitted_model.network.encoder.table.weight, states[1])


def test_learning_rate_scale_follows_schedule():
    steps = Schedule.start(Settings(), True)
    assert [Schedule(**vars(steps) | {"epoch": epoch}).get_lr_scale(10) for epoch in (2, 3, 6)] == pytest.approx(
        [1, 0.1, 0.01]
    )
    anneal = Schedule.start(Settings(schedule="anneal", epochs=3), True)
    states = [{"epoch": 1, "step": 5}, {"epoch": 2, "step": 0}, {"epoch": 2, "step": 9}]
    assert [Schedule(**vars(anneal) | state | {"steps": 99}).get_lr_scale(10) for state in states] == pytest.approx(
        [1, 1, 0.1]
    )


@every_model
@every_recipe
def test_step_does_not_synchronize(name, recipe):
    """Fake tensors have no values, and raise on any attempt to read one."""
    model = create_recommender(name, recipe, True, negatives=8 * (recipe == "fast"), **ON_CPU)
    trained, train = model.fit(get_dataset()[0], max_steps=1, progress=False).fitted_model, get_dataset()[0]
    loader = BatchLoader(
        trained.build_prefixes(train, *train.get_example_ranges()),
        len(trained.catalogue),
        trained.settings,
        trained.device,
    )
    training_batch, network = next(loader.iter_epoch(0, 0))[0], trained.network.train()
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        fakes = {key: mode.from_tensor(weights) for key, weights in network.named_parameters()}
        loss = torch.func.functional_call(network, fakes, (training_batch,))
        gradients = torch.autograd.grad(loss, list(fakes.values()))
        with pytest.raises(DataDependentOutputException):
            loss.item()
    assert [gradient.shape for gradient in gradients] == [weights.shape for weights in network.parameters()]


def test_optimizer_matches_torch_adam():
    actual, expected = torch.nn.Linear(4, 3), torch.nn.Linear(4, 3)
    expected.load_state_dict(actual.state_dict())
    optimizer = Optimizer(actual, actual.weight, Settings(weight_decay=0.1))
    adam = torch.optim.Adam(expected.parameters(), weight_decay=0.1)
    for step, x in enumerate(torch.randn(5, 2, 4), 1):
        adam.zero_grad()
        (actual(x).square().sum() + expected(x).square().sum()).backward()
        optimizer.step(optimizer.get_scalars(step, 1.0))
        adam.step()
    torch.testing.assert_close(actual.state_dict(), expected.state_dict())


def test_rmsprop_is_equal_for_sparse_and_dense_gradients():
    start, tables = torch.randn(6, 3), []
    for sparse in (False, True):
        table = torch.nn.Embedding.from_pretrained(start.clone(), freeze=False, sparse=sparse)
        optimizer = Optimizer(table, table.weight, Settings(item_learning_rate=0.1))
        for step, rows in enumerate([[0, 2], [3, 1, 3], [2], [0, 3]], 1):
            table(torch.tensor(rows)).sin().sum().backward()
            optimizer.step(optimizer.get_scalars(step, 1.0))
        tables.append(table.weight)
    torch.testing.assert_close(*tables)
    assert (tables[0] != start).all(1).tolist() == [True] * 4 + [False] * 2


@every_model
def test_nan_loss_raises_and_preserves_saved_model(name, tmp_path):
    get_fitted_model().save(tmp_path)
    model = create_recommender(name, "paper", learning_rate=1e30)
    with pytest.raises(DivergenceError, match=r"NaN or infinite by step \d+.*learning_rate"):
        model.fit(get_dataset()[0], out=tmp_path, progress=False)
    assert "not fitted" in repr(model)
    assert have_equal_weights(fastsess.load(tmp_path), get_fitted_model())


@every_model
@pytest.mark.parametrize("sessions", [[["a", "b"]], [["a", "a"]], [["a", "b"], ["c"], [], ["b", "a", "b"]]])
def test_fit_accepts_minimal_data(name, sessions):
    model = fastsess.Recommender(name).fit(sessions, progress=False)
    assert set(model.recommend([["a"]]).items[0]) == {item for s in sessions if len(s) > 1 for item in s}


@every_model
def test_fit_logs_device_and_backend(name, capsys):
    model = create_recommender(name).fit(get_dataset()[0], max_steps=1)
    captured = capsys.readouterr()
    assert model.run.device in captured.err and f"backend {model.run.backend}" in captured.err
    assert captured.out == ""


def test_fit_uses_and_reports_forced_backend():
    with fastsess.backend("torch"), mock.patch("fastsess.ops.runtime.native.load_module", side_effect=AssertionError):
        assert create_recommender().fit(get_dataset()[0], max_steps=2, progress=False).run.backend == "torch"
