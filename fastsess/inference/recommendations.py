"""The result type of `recommend`."""

import os
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastsess.data.ids import Id, Ids, Indices

SCORE_TERMS = ("network", "repeat", "cooccurrence", "popularity")


@dataclass(frozen=True, eq=False, repr=False)
class Recommendations:
    """The result of `Recommender.recommend`: one row per session, in descending order of score.

    A row is shorter than k only if the filters leave fewer items.

    Attributes:
        session_ids: [sessions] ids from the log or the Series index; otherwise 0, 1, …
        fallback: [sessions] true where a session has no known click, and therefore got the most clicked items.

    Example:
        >>> result = model.recommend([["shirt"], ["boots"]], k=1)
        >>> len(result), result.items
        (2, [['tie'], ['socks']])
    """

    _item_ids: Ids
    _indices: Indices  # [sessions, k], padded with -1
    _scores: NDArray[np.float32]
    session_ids: NDArray[np.generic]
    fallback: NDArray[np.bool_]
    _terms: NDArray[np.float32] | None = None  # [sessions, k, SCORE_TERMS]

    def __len__(self) -> int:
        return len(self._indices)

    def __repr__(self) -> str:
        first = self._item_ids[self._indices[:1][self._indices[:1] >= 0][:5]].tolist()
        return f"Recommendations({len(self):,} sessions, the first starting {first})"

    @cached_property
    def items(self) -> list[list[Id]]:
        """One list of item ids per session."""
        return self._to_lists(self._item_ids[self._indices])

    @cached_property
    def scores(self) -> list[list[float]]:
        """One list of scores per session, in the order of `items`."""
        return self._to_lists(self._scores)

    @cached_property
    def explanations(self) -> dict[str, list[list[float]]] | None:
        """With `explain=True`, each of `SCORE_TERMS` in the shape of `scores`. The terms sum to the score."""
        if self._terms is None:
            return None
        return {name: self._to_lists(self._terms[:, :, index]) for index, name in enumerate(SCORE_TERMS)}

    def columns(self) -> dict[str, NDArray[Any]]:
        """Return a long table with one row per recommendation.

        Returns:
            The arrays session, rank (from 1), item, score and fallback; with `explain=True` also the score terms.

        Example:
            >>> model.recommend([["shirt"], ["boots"]], k=2).columns()["rank"].tolist()
            [1, 2, 1, 2]
        """
        row, column = np.nonzero(self._indices >= 0)
        terms = {} if self._terms is None else dict(zip(SCORE_TERMS, self._terms[row, column].T, strict=True))
        return {
            "session": self.session_ids[row],
            "rank": column + 1,
            "item": self._item_ids[self._indices[row, column]],
            "score": self._scores[row, column],
            "fallback": self.fallback[row],
            **terms,
        }

    def to_pandas(self) -> Any:
        """Return `columns` as a pandas DataFrame.

        Example:
            >>> list(model.recommend([["shirt"]]).to_pandas())
            ['session', 'rank', 'item', 'score', 'fallback']
        """
        import pandas as pd

        return pd.DataFrame(self.columns())

    def write(self, path: str | os.PathLike[str]) -> None:
        """Write `columns` to a file, atomically.

        Args:
            path: A name that ends in .csv, .csv.gz, .tsv or .parquet.

        Raises:
            InputError: The suffix is unknown, or the file cannot be written.

        Example:
            >>> model.recommend([["shirt"]]).write("next.csv")
            >>> Path("next.csv").read_text().splitlines()[0]
            'session,rank,item,score,fallback'
        """
        from fastsess.data.writing import write_table

        write_table(self.columns(), path)

    def _to_lists(self, table: NDArray[Any]) -> list[list[Any]]:
        if -1 not in self._indices[:, -1:].ravel().tolist():
            return table.tolist()
        return [row[:length] for row, length in zip(table.tolist(), (self._indices >= 0).sum(1).tolist(), strict=True)]
