"""What can be shown of CUDA graph capture with no GPU: when it happens, and how many launches it records."""

import contextlib
import itertools
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import fastsess
from fastsess.nn.dropout import Dropout
from fastsess.settings.step_options import StepOptions
from fastsess.training.static_step import StaticStepper
from tests.helpers import create_recommender, get_dataset

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="test_static_step.py checks the real capture")
MIN_TRITON_LAUNCHES = {"pospool": 10, "srgnn": 20}
MAX_LAUNCHES = 80
# A step's inputs are one copy, and a replay fills the generator's seed and offset.
LAUNCHES_OUTSIDE_THE_GRAPH = 3
BFLOAT16_CASTS = 2  # of the GRU's state, and of its gradient
ALLOCATIONS = ("empty", "new_empty", "_unsafe_view")


def record_step_events(fallback_call_counts, max_steps):
    """Train with a mock of `torch.cuda`'s graphs and streams, and return one letter for each event."""
    events, graph = [], mock.create_autospec(torch.cuda.CUDAGraph, instance=True)
    for method, letter in [("capture_begin", "("), ("capture_end", ")"), ("replay", "r")]:
        getattr(graph, method).side_effect = lambda *_, letter=letter, **__: events.append(letter)
    kernel = mock.Mock()
    type(kernel).fallback_call_count = mock.PropertyMock(side_effect=fallback_call_counts)
    with (
        mock.patch.multiple(torch.cuda, Stream=mock.Mock(), current_stream=mock.Mock(), stream=contextlib.nullcontext),
        mock.patch.object(torch.cuda, "CUDAGraph", return_value=graph),
        mock.patch("fastsess.training.static_step.Kernel", kernel),
        mock.patch.object(StaticStepper, "_take_static_step", lambda *_: events.append("s")),
        mock.patch.object(StepOptions, "resolve", return_value=StepOptions("graph", "float32")),
    ):
        model = create_recommender(recipe="paper", batch_size=3, validate=False)
        model.fit([list("abcdefghijkl")], max_steps=max_steps, progress=False)  # 11 examples
    return "".join(events)


def test_each_epoch_captures_its_second_step_and_runs_its_partial_batch_directly():
    assert record_step_events(itertools.repeat(0), max_steps=8) == "s(s)rrs" * 2


def test_a_step_that_calls_a_fallback_is_never_captured():
    assert record_step_events(itertools.count(), max_steps=4) == "ssss"


class LaunchCounter(TorchDispatchMode):
    """Counts the tensor operations that compute or copy, also within the package's own operators."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, _types, arguments=(), options=None):
        if function.namespace == "fastsess":
            with self:
                return function._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *arguments, **options or {})
        if not function.is_view and not function.__name__.startswith(ALLOCATIONS):
            self.names.append(function.__name__)
        return function(*arguments, **options or {})


@pytest.mark.parametrize("name", ["pospool", "srgnn"])
def test_fast_step_stays_within_its_launch_budget(name):
    interpreter = pytest.importorskip("triton.runtime.interpreter")
    counter, take_step = LaunchCounter(), StaticStepper._take_static_step

    def count_step(*arguments):
        with (
            fastsess.backend("triton"),
            mock.patch.object(interpreter.InterpretedFunction, "run", lambda f, *_, **__: counter.names.append(f)),
            mock.patch.object(Dropout, "_uses_levels", return_value=False),
            mock.patch.object(Dropout, "forward", lambda layer, x: torch.native_dropout(x, layer.p, True)[0]),
            counter,
        ):
            take_step(*arguments)
        raise KeyboardInterrupt  # no kernel ran, so the weights are unusable

    with mock.patch.object(StaticStepper, "_take_static_step", count_step), pytest.raises(KeyboardInterrupt):
        create_recommender(name, width=100, negatives=8).fit(get_dataset()[0], step_mode="static", progress=False)
    triton_count = sum(not isinstance(name, str) for name in counter.names)
    assert (
        MIN_TRITON_LAUNCHES[name]
        < triton_count
        < len(counter.names)
        <= MAX_LAUNCHES - LAUNCHES_OUTSIDE_THE_GRAPH - BFLOAT16_CASTS
    )
