import os
import pickle

import numpy as np
import pytest

from fastsess.data import read_sessions
from fastsess.errors import InputError

SESSIONS = [[1, 2, 3], [1, 2, 5, 300], [70000, 1], [70000, 1], [4, 4, 4]]


def make_pairs(sessions, shortest=1, step=-1):
    rows = [(session[:end], session[end]) for session in sessions for end in range(shortest, len(session))[::step]]
    return [prefix for prefix, _ in rows], [target for _, target in rows]


def list_examples(sessions):
    ids = sessions.item_ids[sessions.clicks].tolist()
    return [(ids[start:end], ids[end]) for start, end in zip(*sessions.get_example_ranges(), strict=True)]


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_split_directory_keeps_test_examples_in_order(write, protocol):
    test = make_pairs([[1, 99, 2], [98, "größe"]])
    write(pickle.dumps(SESSIONS, protocol), "all_train_seq.txt")
    path = write(pickle.dumps(test, protocol), "test.txt")
    train, test_sessions = read_sessions(path.parent).split()
    assert train.to_lists() == SESSIONS
    assert train.item_ids.tolist() == [1, 2, 3, 5, 300, 70000, 4]
    assert test_sessions.labelled and train.test is None
    assert list_examples(test_sessions) == list_examples(read_sessions(path)) == list(zip(*test, strict=True))


@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize("shortest", [1, 2])
def test_join_prefixes_rebuilds_sessions(write, shortest, step):
    train = make_pairs(SESSIONS, shortest, step)
    path = write(pickle.dumps(train), "train.txt")
    for sessions in read_sessions(path.parent), read_sessions(path).prepared():
        assert sessions.to_lists() == [session for session in SESSIONS if len(session) > shortest]
        assert sorted(list_examples(sessions)) == sorted(zip(*train, strict=True))
        assert sessions.test is None and not sessions.labelled


class Command:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("protocol", [0, 2, 4])
def test_unpickler_rejects_globals_by_name(write, tmp_path, protocol):
    write(pickle.dumps([[1, Command(tmp_path / "ran")]], protocol), "train.txt")
    with pytest.raises(InputError, match=r"\.mkdir"):
        read_sessions(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (pickle.dumps([np.arange(3)]), "numpy"),
        (pickle.dumps({"a": 1}), "dict"),
        (pickle.dumps([[1] * 20_000] * 20_000), "shared lists"),
        (pickle.dumps(([[1] * 20_000] * 20_000, [1] * 20_000)), "shared lists"),
        (b"\x80\x02]r\xff\xff\xff\x7f.", "memo index"),
        (pickle.dumps(SESSIONS)[:-9], "not a readable pickle"),
        (b"", "not a readable pickle"),
        (pickle.dumps(([[1], [2]], [3])), "2 prefixes but 1 targets"),
        (pickle.dumps(([[1], []], [3, 4])), "prefix 1"),
        (pickle.dumps(7), "not int"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unpickler_rejects_invalid_pickles(write, content, message):
    with pytest.raises(InputError, match=message):
        read_sessions(write(content, "train.txt").parent)


def test_read_sessions_rejects_other_directories(tmp_path):
    with pytest.raises(InputError, match="not a split directory"):
        read_sessions(tmp_path)
