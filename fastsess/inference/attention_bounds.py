"""Candidates for an exact top-k search with target attention, from the quantized search.

Attention adds a convex combination of the products value_t · item to x · item. So an item's score is at most its best
score under the plain queries x + value_t, one per node of the session.
"""

import numpy as np

from fastsess.data.ids import Indices
from fastsess.data.prefixes import Prefixes
from fastsess.inference.host_query import Floats, select_rows, to_host_query
from fastsess.inference.quantized_search import Mask, QuantizedVectors
from fastsess.nn.next_item import Query

_RELATIVE_ERROR_PER_TERM = 2.0**-21  # covers the float32 rounding of both a bound and a score


def find_candidates(
    quantized: QuantizedVectors, query: Query, k: int, item_count: int, mask: Mask | None, seen: Prefixes | None
) -> tuple[Mask, Floats]:
    """Return a mask [item_count] of candidates for the top k of all rows, and cutoffs [rows].

    Every other item that passes a row's filters scores below its cutoff. A cutoff is NaN if an input is not finite, or
    if too few items pass. Each row of `query.attention` must have a node.
    """
    assert query.attention is not None
    offsets, values = query.attention.offsets.numpy(), query.attention.values.numpy()
    node_counts, first_nodes = np.diff(offsets), offsets[:-1]
    host_query, node_rows = to_host_query(query._replace(attention=None)), np.arange(len(query.x)).repeat(node_counts)
    is_candidate, node_cutoffs = np.zeros(item_count, bool), np.empty(len(values), np.float32)

    def add_candidates(nodes: Indices, depth: int, node_mask: Mask | None) -> None:
        node_query = to_host_query(select_rows(host_query, rows := node_rows[nodes]))
        node_query = node_query._replace(x=node_query.x + values[nodes])
        items, bounds = quantized.search(node_query, depth, item_count, node_mask, seen and seen.take(rows))
        is_candidate[items[bounds > -np.inf]] = True
        node_cutoffs[nodes] = bounds.min(1)  # unlike the last column, `min` propagates NaN

    with np.errstate(invalid="ignore", over="ignore"):
        # A session's queries rank the items similarly, so those after the first add few candidates.
        add_candidates(first_nodes, 2 * k + 8, mask)
        if len(other_nodes := np.delete(np.arange(len(values)), first_nodes)):
            add_candidates(other_nodes, k // 8 + 8, ~is_candidate if mask is None else mask & ~is_candidate)
        cutoffs = np.maximum.reduceat(node_cutoffs, first_nodes)
        value_norms = np.maximum.reduceat(np.linalg.norm(values, axis=1), first_nodes)
        max_products = (np.linalg.norm(host_query.x, axis=1) + 2 * value_norms) * quantized.max_norm
        magnitudes = max_products + quantized.max_offset + np.abs(cutoffs)
        margins = (values.shape[1] + node_counts + 16) * _RELATIVE_ERROR_PER_TERM * magnitudes
        return is_candidate, (cutoffs + margins).astype(np.float32)
