import pickle
import tempfile
from pathlib import Path

import pytest

from fastsess.data import read_sessions

hypothesis = pytest.importorskip("hypothesis")
st = pytest.importorskip("hypothesis.strategies")

seeded = hypothesis.settings(derandomize=True, deadline=None, database=None)


def list_examples(*parts):
    return sorted(
        part.item_ids[part.clicks[start : end + 1]].tolist()
        for part in parts
        for start, end in zip(*part.get_example_ranges(), strict=True)
    )


@seeded
@hypothesis.given(st.lists(st.lists(st.integers(0, 5), max_size=5), max_size=30), st.floats(0.01, 0.99))
def test_split_and_hold_out_partition_the_examples(lists, fraction):
    hypothesis.assume(sum(len(session) > 1 for session in lists) > 1)
    sessions = read_sessions(lists)
    train, test = sessions.split(fraction)
    fit, validation = train.hold_out()
    assert fit.n_examples and test.n_examples
    assert list_examples(fit, validation, test) == list_examples(sessions)


@seeded
@hypothesis.given(st.lists(st.lists(st.integers(0, 1), min_size=2, max_size=4), max_size=20))
def test_join_prefixes_preserves_examples(rows):
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "train.txt").write_bytes(pickle.dumps(([row[:-1] for row in rows], [row[-1] for row in rows])))
        assert list_examples(read_sessions(directory)) == sorted(rows)
