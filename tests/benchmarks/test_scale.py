"""The generated log of the scale benchmark, and the measurement of a child process."""

import subprocess
import sys

import numpy as np
import pytest

from bench.processes import measure_process
from bench.scale import generate_clicks


def test_generate_clicks_has_the_documented_shape():
    columns = generate_clicks(100_000, 5_000)
    assert {len(column) for column in columns.values()} == {100_000}
    assert (np.diff(columns["timestamp"]) >= 0).all()
    lengths, item_counts = np.bincount(columns["session_id"]), np.sort(np.bincount(columns["item_id"]))
    assert lengths.mean() == pytest.approx(5, abs=0.2) and lengths.min() == 1 and lengths.max() > 50
    assert 4_900 < np.count_nonzero(item_counts) <= len(item_counts) <= 5_000
    assert item_counts[-500:].sum() > 0.4 * item_counts.sum()


def test_measure_process_returns_output_and_peak_memory():
    output, usage = measure_process([sys.executable, "-c", "print(len(b'x' * 50_000_000))"])
    assert output == "50000000\n" and usage.peak_bytes > 50_000_000


def test_measure_process_raises_on_failure():
    with pytest.raises(subprocess.CalledProcessError, match="exit status 3"):
        measure_process([sys.executable, "-c", "raise SystemExit(3)"])
