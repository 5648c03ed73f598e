"""The fixed-shape step against the eager one, and its capture as a CUDA graph."""

import itertools
import sys
from dataclasses import fields
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import fastsess
from fastsess.batching.device import Capacity
from fastsess.data.prefixes import Prefixes
from fastsess.models import Batch
from fastsess.registry import get_model_spec
from fastsess.settings import AttributeSettings, Settings
from fastsess.training.loader import BatchLoader
from fastsess.training.optimizer import Optimizer
from fastsess.training.schedule import Schedule
from fastsess.training.static_step import StaticStepper
from fastsess.training.step_inputs import StepInputs
from tests.helpers import (
    MODELS,
    create_recommender,
    every_recipe,
    every_registered_model,
    get_dataset,
    get_weights,
    have_equal_weights,
    run_cli_json,
)
from tests.training.gradients import copy_gradients

with_and_without_attributes = pytest.mark.parametrize("attributes", [False, True])
requires_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
SYNCHRONIZING_OPS = ("_local_scalar_dense", "nonzero", "unique", "masked_select", "is_nonzero", "equal", "lift_fresh")


def make_recommender(name="srgnn", recipe="fast", attributes=False, **settings):
    if name not in MODELS:  # a baseline's loops and length buckets run up to `max_clicks`, whatever the data
        settings = {"max_clicks": 8} | settings
    return create_recommender(name, recipe, attributes, **{"negatives": 8 * (recipe == "fast")} | settings)


def fit(model, step_mode, **options):
    return model.fit(get_dataset()[0], step_mode=step_mode, progress=False, **options)


def record_steps(model, step_mode, max_steps):
    """The running loss and every gradient at each step."""
    steps, take_step = [], Optimizer.step

    def record(optimizer, scalars, lookups=()):
        steps.append(copy_gradients(optimizer, lookups))
        take_step(optimizer, scalars, lookups)

    with mock.patch.object(Optimizer, "step", record):
        fit(model, step_mode, max_steps=max_steps)
    return steps, [row["loss"] for row in model.run.history]


@pytest.mark.parametrize("seed", range(12))
def test_assembled_batches_equal_the_host_batches(seed):
    rng = np.random.default_rng(seed)
    item_count, max_clicks, batch_size = (int(rng.choice(c)) for c in ([2, 9, 500], [1, 2, 7, 200], [1, 5, 33, 99]))
    ends = rng.integers(1, 300, 80)
    clicks, times = rng.integers(item_count, size=300), np.sort(rng.random(300)) * 1e5
    examples = Prefixes(clicks, times, np.maximum(ends - rng.geometric(0.2, 80), 0), ends, clicks[ends], 0)
    settings = Settings(max_clicks=max_clicks, batch_size=batch_size, negatives=seed % 2)
    loader, schedule = BatchLoader(examples, item_count, settings, DEVICE), Schedule.start(settings, False)
    layer = torch.nn.Linear(1, 1)
    inputs = StepInputs(loader, Optimizer(layer, layer.weight, settings), seed)
    steps = zip(inputs.load_steps(loader.shuffle(seed, 0), schedule), loader.iter_epoch(seed, 0), strict=True)
    for (size, fits), (expected, _, expected_size) in steps:
        actual = inputs.get_batch(size)
        assert (size, fits) == (expected_size, True)
        for field in fields(Batch):
            # The edges of a row may come in any order.
            if isinstance(tensor := getattr(expected.batch, field.name), torch.Tensor) and field.name != "edge_rows":
                torch.testing.assert_close(getattr(actual.batch, field.name)[: len(tensor)], tensor)
        for name in ("graph", "directed_graph"):
            graph, expected_dense = getattr(actual.batch, name), getattr(expected.batch, name).to_dense()
            dense, (rows, columns) = graph.to_dense(), expected_dense.shape
            assert torch.equal(dense, torch.block_diag(expected_dense, dense[rows:, columns:]))
            transposed = graph._replace(matrix=graph.transposed, shape=graph.shape[::-1])
            assert torch.equal(transposed.to_dense(), dense.T)
        for batch in (actual.batch, expected.batch):
            assert (batch.lengths.sort(descending=True).values.cpu().numpy() <= batch.length_bounds).all()
        assert torch.equal(actual.items.unique(), expected.items)
        assert torch.equal(actual.items[actual.node_row], actual.batch.node_item)
        assert 1 <= actual.batch.lengths.min() <= actual.batch.lengths.max() <= max_clicks


@every_registered_model
@every_recipe
@with_and_without_attributes
def test_static_steps_match_eager_loss_and_gradients(name, recipe, attributes):
    """Over a whole epoch, whose last batch is smaller. Zero learning rates keep the two runs' weights equal."""
    settings = {"dropout": 0, "learning_rate": 0, "item_learning_rate": 0, "batch_size": 500}
    rates = [key for key in get_model_spec(name).settings.declarations if key.endswith("_dropout")]
    settings |= {key: 0 for key in rates if attributes or key not in AttributeSettings.declarations}
    expected, actual = (
        record_steps(make_recommender(name, recipe, attributes, **settings), mode, 3) for mode in ("eager", "static")
    )
    assert expected[1]
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("session_negatives", [False, True])
def test_sampled_layer_contrast_ignores_duplicate_candidates(session_negatives):
    settings = {"dropout": 0, "session_negatives": session_negatives, "layer_contrast_weight": 0.1, "batch_size": 8}
    expected, actual = (record_steps(make_recommender(attributes=True, **settings), m, 1) for m in ("eager", "static"))
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


@every_recipe
def test_static_steps_match_eager_updates(recipe):
    expected, actual = (fit(make_recommender("srgnn", recipe, dropout=0), m, max_steps=5) for m in ("eager", "static"))
    torch.testing.assert_close(get_weights(actual), get_weights(expected), rtol=1e-3, atol=1e-4)


class Trace(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, _types, arguments=(), options=None):
        described = tree_map_only(torch.Tensor, lambda x: (x.shape, x.dtype), (arguments, options))
        self.calls.append((str(function), str(described)))
        return function(*arguments, **options or {})


@every_registered_model
@every_recipe
@with_and_without_attributes
def test_static_steps_dispatch_identical_ops_without_synchronizing(name, recipe, attributes):
    """Python scalars are part of the trace, so a learning rate or a progress that is not a tensor would show."""
    traces, take_step = [], StaticStepper._take_static_step

    def trace_step(*arguments):
        with Trace() as trace:
            take_step(*arguments)
        traces.append(trace.calls)

    with mock.patch.object(StaticStepper, "_take_static_step", trace_step):
        fit(make_recommender(name, recipe, attributes, device="cpu"), "static", max_steps=4)
    assert len(traces) == 4 and all(trace == traces[0] for trace in traces)
    # On a CPU alone, cross-entropy tests whether its scalar gradient is 1, to skip a multiplication.
    cpu_shortcut = ("aten.eq.Scalar", str((((torch.Size(), torch.float32), 1), {})))
    names = [name for previous, (name, _) in itertools.pairwise(traces[0]) if previous != cpu_shortcut]
    assert [name for name in names if name.split(".")[1].startswith(SYNCHRONIZING_OPS)] == []


@every_registered_model
@every_recipe
def test_resumed_static_run_equals_uninterrupted_run(name, recipe, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)  # plotting the learning curves takes longer than training
    runs = [make_recommender(name, recipe, True, batch_size=256, device="cpu") for _ in range(3)]
    fit(runs[0], "static")
    fit(runs[1], "static", out=tmp_path, max_steps=runs[0].run.history[0]["steps"] + 2)
    with mock.patch("fastsess.training.step_inputs.CHUNK_SIZE", 1):
        fit(runs[2], "static", out=tmp_path, resume=True)
    assert have_equal_weights(runs[0], runs[2])


def test_batch_over_capacity_uses_eager_step():
    expected, estimate = fit(make_recommender(dropout=0), "eager", max_steps=8), Capacity.estimate
    with (
        mock.patch("fastsess.batching.device.CAPACITY_DEVIATIONS", 0),
        mock.patch.object(Capacity, "estimate", lambda *given: estimate(*given)._replace(session_count=144)),
        mock.patch.object(
            BatchLoader, "_build_batch", autospec=True, side_effect=BatchLoader._build_batch
        ) as eager_batches,
    ):
        actual = fit(make_recommender(dropout=0), "static", max_steps=8)
    assert 0 < eager_batches.call_count < 8
    torch.testing.assert_close(get_weights(actual), get_weights(expected), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"step_mode": "fast"}, "step_mode must be one of auto, eager, static, graph"),
        ({"precision": "half"}, "precision must be one of float32, bfloat16"),
        ({"step_mode": "graph"}, "needs a CUDA device"),
        ({"precision": "bfloat16"}, "needs a CUDA device"),
    ],
)
def test_invalid_step_options_raise(options, message):
    with pytest.raises(fastsess.InputError, match=message):
        create_recommender(device="cpu").fit(get_dataset()[0], **options)


def test_cli_passes_step_mode(tmp_path):
    (tmp_path / "log.csv").write_text("session_id,item_id\n" + "".join(f"{n // 3},{n % 7}\n" for n in range(150)))
    with mock.patch.object(StepInputs, "get_batch", autospec=True, side_effect=StepInputs.get_batch) as spy:
        run_cli_json("train", tmp_path / "log.csv", "--out", tmp_path / "model", "--step-mode", "static")
    assert spy.called


@requires_gpu
@every_registered_model
@every_recipe
@with_and_without_attributes
def test_graph_replays_equal_static_steps(name, recipe, attributes):
    """Dropout included. Atomic additions vary in their last bits, so the losses are compared and not the weights."""
    with mock.patch.object(
        torch.cuda.CUDAGraph, "replay", autospec=True, side_effect=torch.cuda.CUDAGraph.replay
    ) as spy:
        runs = [fit(make_recommender(name, recipe, attributes), mode).run for mode in ("static", "auto")]
    assert spy.call_count >= runs[1].steps - 2 * len(runs[1].history)
    torch.testing.assert_close(*([row["loss"] for row in run.history] for run in runs), rtol=1e-4, atol=0)


@requires_gpu
@every_registered_model
@with_and_without_attributes
def test_bfloat16_follows_float32(name, attributes):
    runs = [fit(make_recommender(name, "fast", attributes), "auto", precision=p).run for p in ("float32", "bfloat16")]
    losses = [[row["loss"] for row in run.history] for run in runs]
    assert losses[0] != losses[1]
    torch.testing.assert_close(*losses, rtol=2 * torch.finfo(torch.bfloat16).eps, atol=0)


@requires_gpu
def test_default_step_launches_at_most_80_kernels():
    def count_launches(max_steps):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            fit(make_recommender(width=100, batch_size=32), "auto", precision="bfloat16", max_steps=max_steps)
        return sum(event.device_type == torch.autograd.DeviceType.CUDA for event in profile.events())

    _, short, long = map(count_launches, (4, 4, 14))
    assert 10 < (long - short) / 10 <= 80


@requires_gpu
def test_step_with_fallbacks_is_not_captured():
    """A fallback may read values back, which capture does not allow."""
    with fastsess.backend("torch"), mock.patch.object(torch.cuda.CUDAGraph, "capture_begin") as capture:
        history = fit(make_recommender("tagnn"), "auto").run.history
    assert not capture.called and all(a["steps"] < b["steps"] for a, b in itertools.pairwise(history))
