"""Prefixes of sessions as packed session graphs."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastsess.utils.jit import compile_loop

Indices = NDArray[np.int64]


class SessionGraphs(NamedTuple):
    """B prefixes with T clicks and N nodes. A node is one distinct item of one prefix."""

    click_offsets: Indices  # [B + 1]
    click_session: Indices  # [T]
    click_node: Indices  # [T]
    click_age: Indices  # [T] clicks that follow it in its prefix
    node_offsets: Indices  # [B + 1]
    node_session: Indices  # [N]
    node_item: Indices  # [N]
    node_count: Indices  # [N] its number of clicks
    node_age: Indices  # [N] of its latest click
    last_node: Indices  # [B]
    edge_rows: Indices  # [edges] 2·edge_nodes, plus 1 for a successor
    edge_offsets: Indices  # [2N + 1]: row 2n lists the predecessors of node n, row 2n + 1 its successors
    edge_nodes: Indices  # [edges]
    edge_weights: NDArray[np.float32]  # [edges] 1 / the row's length


def build_session_graphs(clicks: Indices, starts: Indices, ends: Indices) -> SessionGraphs:
    """The graphs of the prefixes `clicks[starts[b]:ends[b]]`, none of them empty."""
    return SessionGraphs(*_fill_graph_arrays(clicks, starts, ends))


@compile_loop
def _fill_graph_arrays(clicks: Indices, starts: Indices, ends: Indices) -> tuple[NDArray, ...]:
    # Prefixes are short, so linear search is faster than hashing. Plain loops also keep the first compilation quick.
    session_count, size = len(starts), 0
    for b in range(session_count):
        size += ends[b] - starts[b]
    click_offsets, node_offsets, last_node = np.zeros((3, session_count + 1), np.int64)
    click_session, click_node, click_age, node_session, node_item, node_count, node_age = np.zeros((7, size), np.int64)
    edge_rows, edge_offsets, edge_nodes = np.zeros((3, 2 * size + 1), np.int64)
    edge_weights = np.zeros(2 * size, np.float32)
    click = node_total = edge_total = 0
    for b in range(session_count):
        for position in range(starts[b], ends[b]):
            node = node_offsets[b]
            while node < node_total and node_item[node] != clicks[position]:
                node += 1
            if node == node_total:
                node_session[node], node_item[node] = b, clicks[position]
                node_total += 1
            node_count[node] += 1
            click_age[click] = node_age[node] = ends[b] - 1 - position
            click_session[click], click_node[click], last_node[b] = b, node, node
            click += 1
        click_offsets[b + 1], node_offsets[b + 1] = click, node_total

        for row in range(2 * node_offsets[b], 2 * node_total):
            outgoing = row % 2
            for t in range(click_offsets[b], click - 1):
                if click_node[t + 1 - outgoing] == row // 2:
                    edge, edge_nodes[edge_total] = edge_offsets[row], click_node[t + outgoing]
                    while edge_nodes[edge] != edge_nodes[edge_total]:
                        edge += 1
                    edge_total += edge == edge_total
            edge_offsets[row + 1] = edge_total
            for edge in range(edge_offsets[row], edge_total):
                edge_rows[edge] = 2 * edge_nodes[edge] + outgoing
                edge_weights[edge] = 1 / (edge_total - edge_offsets[row])
    return (
        click_offsets,
        click_session,
        click_node,
        click_age,
        node_offsets,
        node_session[:node_total],
        node_item[:node_total],
        node_count[:node_total],
        node_age[:node_total],
        last_node[:session_count],
        edge_rows[:edge_total],
        edge_offsets[: 2 * node_total + 1],
        edge_nodes[:edge_total],
        edge_weights[:edge_total],
    )


def compute_log_gaps(times: NDArray[np.float64], ends: Indices, graphs: SessionGraphs) -> NDArray[np.float32]:
    """[T]: log(1 + seconds since the previous click), and 0 for the first click of a prefix."""
    positions = ends[graphs.click_session] - 1 - graphs.click_age
    gaps = times[positions] - times[positions - 1]
    gaps[graphs.click_offsets[:-1]] = 0
    return np.log1p(np.maximum(gaps, 0)).astype(np.float32)
