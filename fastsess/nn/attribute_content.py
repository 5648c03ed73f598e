"""A learned linear map from the items' numbers, words and pretrained vectors to the embedding space."""

from collections.abc import Hashable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fastsess import ops
from fastsess.data.content import NUMBERS, VECTORS, Content, select_vocabulary
from fastsess.data.ids import Indices
from fastsess.nn.item_graph import GraphLayer

QUANTILE_COUNT = 9
# Adam's steps do not depend on the gradient's scale, so a gain scales the learning rate of its rows. Words and vectors
# nearly identify an item: with larger gains they replace its embedding and overfit, and cold items rank worse.
NUMBER_GAIN, WORD_GAIN, VECTOR_GAIN = 1.0, 0.15, 0.12
_CHUNK_ROWS = 65_536  # bounds the float32 copy of the vectors

Entries = tuple[Indices, Indices, NDArray[np.float64]]  # (rows, columns, values) of a sparse matrix


class QuantileFeatures:
    """Interpolates each number between the two nearest of `QUANTILE_COUNT` quantiles, so its scale does not matter."""

    def __init__(self, numbers: NDArray[np.float64]) -> None:
        self.values, counts = np.unique(numbers[~np.isnan(numbers)], return_counts=True)
        self.positions = (QUANTILE_COUNT - 1) * (counts.cumsum() - counts / 2) / counts.sum()
        self.names = list(range(QUANTILE_COUNT))

    def compute_entries(self, numbers: NDArray[np.float64]) -> Entries:
        rows = np.flatnonzero(~np.isnan(numbers))
        fractions, lower = np.modf(np.interp(numbers[rows, 0], self.values, self.positions))
        columns = np.concatenate([lower, lower + 1]).astype(np.int64)
        return np.tile(rows, 2), columns, NUMBER_GAIN * np.concatenate([1 - fractions, fractions])


class WordFeatures:
    """Inverse document frequencies with unit norm per item, so a long text does not outweigh other fields."""

    def __init__(self, words: NDArray[np.int32]) -> None:
        self.vocabulary, counts = select_vocabulary(words)
        self.idf = np.log1p(len(words) / counts)
        self.names = self.vocabulary.tolist()

    def compute_entries(self, words: NDArray[np.int32]) -> Entries:
        rows, slots = np.isin(words, self.vocabulary).nonzero()
        columns = np.searchsorted(self.vocabulary, words[rows, slots])
        values = self.idf[columns]
        return rows, columns, WORD_GAIN * values / np.sqrt(np.bincount(rows, values**2))[rows]


class VectorFeatures:
    """Centers the vectors and fixes their variance: those of some text models differ little from their mean."""

    def __init__(self, vectors: NDArray[np.float16]) -> None:
        mean = vectors.sum(axis=0, dtype=np.float64) / np.count_nonzero(vectors.any(axis=1))
        self.mean = torch.from_numpy(mean).float()
        self.scale = VECTOR_GAIN / max(1 - float(mean @ mean), 1e-3) ** 0.5  # the rows have unit norm
        self.names = list(range(len(mean)))

    def standardize(self, vectors: NDArray[np.float16]) -> Tensor:
        result = torch.tensor(vectors)
        for chunk in result.split(_CHUNK_ROWS):
            chunk.copy_((chunk - self.mean) * (self.scale * chunk.any(1, keepdim=True)))
        return result


class ContentProjection(nn.Module):
    """Multiplies the items' features by `weight`, which has one row per quantile, word and vector dimension.

    The features' statistics are recomputed from `content`, so `weight` is the only state.

    Args:
        content: The `Attributes.content` of the network's items, in order.
        width: The embedding dimension D.
    """

    def __init__(self, content: Content, width: int) -> None:
        super().__init__()
        self._sparse_features = {
            key: QuantileFeatures(array) if key.kind == NUMBERS else WordFeatures(array)
            for key, array in sorted(content.items())
            if key.kind != VECTORS
        }
        self._dense_features = {key: VectorFeatures(content[key]) for key in sorted(content) if key.kind == VECTORS}
        all_features = [*self._sparse_features.items(), *self._dense_features.items()]
        self.row_names: list[Hashable] = [(key, name) for key, features in all_features for name in features.names]
        self.weight = nn.Parameter(torch.zeros(len(self.row_names), width))
        self._sparse, self._dense = self._compute_features(content, len(next(iter(content.values()))))

    def forward(self, items: Tensor | None = None) -> Tensor:
        """[len(items), D], or all rows."""
        self._dense = self._dense.to(self.weight.device)  # not a buffer, which `float()` would double in size
        return self._project(self._sparse, self._dense, items)

    def encode_cold_items(self, content: Content, count: int) -> Tensor:
        """[count, D] for items that did not contribute to the statistics. `content` may lack keys."""
        sparse, dense = self._compute_features(content, count)
        return self._project(sparse, dense.to(self.weight.device), None)

    def _compute_features(self, content: Content, count: int) -> tuple[GraphLayer, Tensor]:
        entries: list[Entries] = [(np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros(0))]
        column_count = 0
        for key, features in self._sparse_features.items():
            if key in content:
                rows, columns, values = features.compute_entries(content[key])
                entries.append((rows, column_count + columns, values))
            column_count += len(features.names)
        rows, columns, values = map(np.concatenate, zip(*entries, strict=True))
        graph = ops.SparseGraph.from_coo(rows, columns, values.astype(np.float32), (count, column_count))
        blocks = [
            features.standardize(content.get(key, np.zeros((count, len(features.names)), np.float16)))
            for key, features in self._dense_features.items()
        ]
        return GraphLayer(graph), torch.cat([torch.zeros(count, 0, dtype=torch.float16), *blocks], 1)

    def _project(self, sparse: GraphLayer, dense: Tensor, items: Tensor | None) -> Tensor:
        if not self._dense_features:
            return sparse(self.weight, items)
        sparse_weight, dense_weight = self.weight.split([sparse.graph.shape[1], dense.shape[1]])
        if items is None:
            result = torch.cat([chunk.to(dense_weight.dtype) @ dense_weight for chunk in dense.split(_CHUNK_ROWS)])
        else:
            result = dense.index_select(0, items).to(dense_weight.dtype) @ dense_weight
        return result + sparse(sparse_weight, items) if self._sparse_features else result
