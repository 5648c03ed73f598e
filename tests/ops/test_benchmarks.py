"""The benchmarks compare equivalent computations, and report no time for a wrong result. Nothing here is timed."""

import pytest
import torch

from bench import eager, generated, tables
from bench.benchmark_run import BenchmarkRun
from bench.cases import CASES, Size
from bench.measure import measure
from fastsess import ops
from fastsess.ops import reference
from tests.ops import inputs
from tests.ops.tolerance import compute_value_and_gradients, move_inputs

SMALL = Size(batch=23, item_count=50, width=10)


def test_every_op_has_a_case():
    assert sorted(case.op for case in CASES) == sorted(inputs.OPS)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_eager_baseline_matches_reference(case):
    arguments = move_inputs(case.inputs(SMALL), "cpu", torch.float64)
    results = compute_value_and_gradients(eager.get_baseline(case.op, arguments), arguments)
    torch.testing.assert_close(
        results, compute_value_and_gradients(getattr(reference, case.op), arguments), check_dtype=False
    )


def test_generated_data_has_documented_shape():
    triples = generated.attribute_triples()
    assert len(torch.unique(triples[:, 0] * generated.DRESSIPI_LEAVES + triples[:, 2])) == 471_751
    assert (triples[:, 2].bincount() > generated.DRESSIPI_ITEMS / 2).sum() >= 3
    lengths = generated.session_lengths(100)
    assert (len(lengths), sum(lengths), min(lengths)) == (100, 400, 1)


def test_measure_omits_timing_of_incorrect_result(monkeypatch):
    monkeypatch.setattr(ops, "normalize", lambda x, scale: reference.normalize(x, scale * 1.001))
    (case,) = (case for case in CASES if case.op == "normalize")
    measurement = measure(
        BenchmarkRun(case, "cpu", size=SMALL), ["eager", "torch"], 1e9, seconds_each=0, with_memory=False
    )
    assert list(measurement.seconds) == ["eager"]
    assert "| torch | failed its check | – | – | – |" in tables.format_markdown([measurement], ["eager", "torch"], "")


def test_write_between_markers_preserves_other_text(tmp_path):
    page = tmp_path / "benchmarks.md"
    tables.write_between_markers(page, "old")
    page.write_text(page.read_text() + "after\n")
    tables.write_between_markers(page, "new")
    assert (
        page.read_text() == "# Benchmarks\n\n<!-- op benchmarks: begin -->\nnew\n<!-- op benchmarks: end -->\nafter\n"
    )
