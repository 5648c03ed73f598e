"""The public `Sessions` class: packed storage plus the splitting operations."""

from datetime import timedelta
from typing import Self

from fastsess.data import splitting
from fastsess.data.packed_sessions import PackedSessions


class Sessions(PackedSessions):
    """Click sequences in a packed layout, as `read_sessions` returns them.

    Session `s` is `item_ids[clicks[offsets[s]:offsets[s + 1]]]`. Instances are immutable.

    Attributes:
        clicks: [clicks] int64 indices into `item_ids`.
        offsets: [sessions + 1] int64 session boundaries.
        item_ids: [items] original ids, int or str.
        times: [clicks] float64 epoch seconds, or None.
        session_ids: [sessions] original ids, or None.
        removals: The numbers of events, sessions and items that each filter removed.

    Example:
        >>> sessions = read_sessions([["a", "b"], ["b", "c", "a"]])
        >>> sessions.clicks.tolist(), sessions.offsets.tolist(), sessions.n_examples
        ([0, 1, 1, 2, 0], [0, 2, 5], 3)
    """

    test: "Sessions | None"

    def prepared(self, *, min_item_count: int = 1) -> Self:
        """Filter for training, without holding out a test set.

        Sorts by end time, drops one-click sessions, and truncates sessions of outlying length to their latest clicks.

        Args:
            min_item_count: Items with fewer clicks are dropped.

        Raises:
            InputError: If no session with two clicks remains.

        Example:
            >>> read_sessions([["a", "b"], ["c"]]).prepared().to_lists()
            [['a', 'b']]
        """
        return splitting.filter_for_training(self, min_item_count)

    def split(self, test: str | float | timedelta | None = None, *, min_item_count: int = 1) -> tuple[Self, Self]:
        """Split chronologically at a session boundary.

        Args:
            test: A duration ("7d": the sessions that end in the last seven days) or a fraction (0.1: the newest tenth
                of the sessions). None selects a split directory's test set, or else 0.1.
            min_item_count: Items with fewer training clicks are dropped from the training set.

        Returns:
            (train, test). `train` is filtered as by `prepared`; `test` keeps the items that `train` lacks.

        Raises:
            InputError: If `test` is invalid, is a duration without click times, or leaves a part with no example.

        Example:
            >>> train, test = read_sessions([[1, 2], [2, 3], [3, 4], [4, 5]]).split(0.25)
            >>> len(train), test.to_lists()
            (3, [[4, 5]])
        """
        return splitting.split_train_test(self, test, min_item_count)

    def hold_out(self) -> tuple[Self, Self]:
        """Split off a validation set by the same duration or fraction as the test set.

        Returns:
            (train, validation). Both keep this object's `item_ids` and item indices.

        Example:
            >>> [len(part) for part in read_sessions([[1, 2]] * 10).hold_out()]
            [9, 1]
        """
        return splitting.split_validation(self)
