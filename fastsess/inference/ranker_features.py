"""The inputs of the ranker, for each entry of a `CalibrationFeatures`.

Stored rankers depend on the order and the definition of these features.
"""

import numpy as np
from numpy.typing import NDArray

from fastsess.data.click_counts import ClickCounts, Floats
from fastsess.data.ids import Indices
from fastsess.inference.calibration import ITEM_TERMS, PAIR_TERMS, CalibrationFeatures, compute_item_terms
from fastsess.inference.dense import compute_dot_product
from fastsess.utils.hash_table import EMPTY, SLOTS_PER_KEY, clear_slots, find_slot
from fastsess.utils.jit import compile_inner_loop, compile_loop

QUERY_ITEMS = 8  # a prefix's latest distinct items, whose sessions are its neighbors
SESSIONS_PER_ITEM = 100  # the n-th latest item contributes its newest SESSIONS_PER_ITEM // n sessions
_MAX_NEIGHBORS = sum(SESSIONS_PER_ITEM // (age + 1) for age in range(QUERY_ITEMS))
QUERY_ITEM_DECAY = 0.8  # of a query item's weight, per more recent distinct item
SESSION_DECAY_FRACTION = 0.05  # a session's recency weight decays by a factor e over this fraction of the history
TREND_FRACTION = 0.02  # likewise for the short-term trend
RATE_SMOOTHING = 5  # clicks at the mean rate, added to each item's

# The columns. The first PAIR_TERMS are the calibration's terms.
SCORE = PAIR_TERMS  # after the calibration
LOG_PROBABILITY = SCORE + 1  # under a softmax over the prefix's entries
NETWORK_SCORE = SCORE + 2
LAST_PRODUCT = SCORE + 3  # of the item's vector with that of the last item
PREVIOUS_PRODUCT = SCORE + 4  # with that of the latest other item
IS_FIRST, IS_SECOND_LAST, IS_THIRD_LAST = range(SCORE + 5, SCORE + 8)  # whether that click is on the item
# Of the prefix: its clicks, its nodes, its clicks that equal their predecessor, and whether the last one does.
LENGTH, NODE_COUNT, RUN_COUNT, ENDS_IN_RUN, LAST_POPULARITY, LAST_RUN_RATE = range(SCORE + 8, SCORE + 14)
ITEM_COLUMNS, ITEM_FEATURES = LAST_RUN_RATE + 1, ITEM_TERMS + 4  # see `_compute_item_features`
# The remaining columns are non-negative, and are compressed by a logarithm.
TOTAL_SIMILARITY = ITEM_COLUMNS + ITEM_FEATURES  # of all neighbor sessions
# Over the neighbor sessions that contain the item. An anchor is a session's first click on its latest query item.
MAX_SIMILARITY = TOTAL_SIMILARITY + 1
MULTIPLE_MATCHES = TOTAL_SIMILARITY + 2  # the number with two or more query items
VOTES = TOTAL_SIMILARITY + 3  # similarity / sqrt(session length)
RECENT_VOTES = VOTES + 1  # VOTES times the session's recency weight
NEAR_VOTES = VOTES + 2  # VOTES of each click, divided by its distance from the anchor
SHARP_VOTES = VOTES + 3  # similarity ** 3
FOLLOWING_VOTES = VOTES + 4  # SHARP_VOTES of each click after the anchor, divided by its distance
RECENT_TRANSITIONS = VOTES + 5  # from the last item, by recency weight
FEATURE_COUNT = RECENT_TRANSITIONS + 1
_RUN_RATE = ITEM_TERMS + 1  # among the item features


class RankerFeatureExtractor:
    """`vectors` [V, D] and `item_offset` [V] may end in cold items, which `counts` lacks."""

    def __init__(self, counts: ClickCounts, vectors: Floats, item_offset: Floats) -> None:
        assert counts.history is not None
        clicks, offsets = counts.history
        item_offsets, item_sessions = counts.history.build_inverted_index(len(vectors))
        item_features = _compute_item_features(counts, np.diff(item_offsets))
        recency = np.exp((offsets[1:] - len(clicks)) / (SESSION_DECAY_FRACTION * len(clicks))).astype(np.float32)
        self._item_tables = vectors, item_offset, item_features
        self._neighbor_tables = clicks, offsets, recency, item_offsets, item_sessions

    def compute_features(self, calibration: CalibrationFeatures, values: Floats, start: int, stop: int) -> Floats:
        """[entries, FEATURE_COUNT] for the prefixes [start, stop), whose calibration gives the offsets `values`."""
        graphs, x, offsets, items, terms = calibration
        offsets = offsets[start : stop + 1]
        entries = slice(offsets[0], offsets[-1])
        features = np.zeros((entries.stop - entries.start, FEATURE_COUNT), np.float32)
        arguments = features, offsets - offsets[0], items[entries]
        layout = graphs.click_offsets[start:], graphs.click_node, graphs.node_offsets[start:], graphs.node_age
        query_items = _fill_prefix_features(
            *arguments, terms[entries], values[entries], x[start:], *layout, *self._item_tables
        )
        _fill_neighbor_features(*arguments, query_items, *self._neighbor_tables)
        return features


def _compute_item_features(counts: ClickCounts, session_counts: Indices) -> Floats:
    """[V, ITEM_FEATURES]: the item terms, the short-term trend, and three rates as log ratios to their means.

    The rates are those of clicks that equal their predecessor, that repeat any earlier click, and that end a session.
    """
    assert counts.history is not None
    (clicks, offsets), item_count = counts.history, len(session_counts)
    click_counts = np.bincount(clicks, minlength=item_count)
    recency = np.exp(np.arange(-len(clicks), 0) / (TREND_FRACTION * len(clicks)))
    columns = [np.log((np.bincount(clicks, recency, item_count) + 0.3) / (click_counts * TREND_FRACTION + 0.3))]
    is_run = np.diff(clicks, prepend=-1) == 0
    is_run[offsets[:-1]] = False
    run_counts, end_counts = (np.bincount(clicks[rows], minlength=item_count) for rows in (is_run, offsets[1:] - 1))
    for event_counts in (run_counts, click_counts - session_counts, end_counts):
        mean_rate = max(1, event_counts.sum()) / len(clicks)
        columns.append(np.log((event_counts / mean_rate + RATE_SMOOTHING) / (click_counts + RATE_SMOOTHING)))
    item_terms = np.pad(compute_item_terms(counts), ((0, item_count - len(counts.clicks)), (0, 0)))
    return np.column_stack([item_terms, *columns]).astype(np.float32)


@compile_loop
def _fill_prefix_features(
    features: Floats,
    offsets: Indices,
    items: Indices,
    terms: Floats,
    values: Floats,
    x: Floats,
    click_offsets: Indices,
    click_node: Indices,
    node_offsets: Indices,
    node_age: Indices,
    vectors: Floats,
    item_offset: Floats,
    item_features: Floats,
) -> Indices:
    """Fill the columns before TOTAL_SIMILARITY. Return the query items [B, QUERY_ITEMS], latest first, then -1."""
    query_items = np.zeros((len(offsets) - 1, QUERY_ITEMS), np.int64)
    for prefix in range(len(query_items)):
        start, stop, click_stop = offsets[prefix], offsets[prefix + 1], click_offsets[prefix + 1]
        length, node_to_entry = click_stop - click_offsets[prefix], start - node_offsets[prefix]
        query_count, run_count, ends_in_run = 0, 0, False
        for age in range(length):
            node = click_node[click_stop - 1 - age]
            if node_age[node] == age and query_count < QUERY_ITEMS:
                query_items[prefix, query_count] = items[node + node_to_entry]
                query_count += 1
            if 0 < age < 3:
                features[node + node_to_entry, IS_SECOND_LAST - 1 + age] = 1
            if age > 0 and node == click_node[click_stop - age]:
                run_count, ends_in_run = run_count + 1, ends_in_run or age == 1
        for index in range(query_count, QUERY_ITEMS):
            query_items[prefix, index] = -1
        features[start, IS_FIRST] = 1
        last, previous, max_score = query_items[prefix, 0], query_items[prefix, 1], np.float32(-np.inf)
        for entry in range(start, stop):
            item = items[entry]
            features[entry, NETWORK_SCORE] = compute_dot_product(x, prefix, vectors, item)
            features[entry, LAST_PRODUCT] = compute_dot_product(vectors, last, vectors, item)
            if previous >= 0:
                features[entry, PREVIOUS_PRODUCT] = compute_dot_product(vectors, previous, vectors, item)
            features[entry, SCORE] = features[entry, NETWORK_SCORE] + item_offset[item] + values[entry]
            max_score = max(max_score, features[entry, SCORE])
        partition = 0.0
        for entry in range(start, stop):
            partition += np.exp(features[entry, SCORE] - max_score)
        log_partition, log_length, log_run_count = max_score + np.log(partition), np.log(length), np.log(1 + run_count)
        log_node_count = np.log(node_offsets[prefix + 1] - node_offsets[prefix])
        for entry in range(start, stop):
            row = features[entry]
            for column in range(PAIR_TERMS):
                row[column] = terms[entry, column]
            for column in range(ITEM_FEATURES):
                row[ITEM_COLUMNS + column] = item_features[items[entry], column]
            row[LOG_PROBABILITY] = row[SCORE] - log_partition
            row[LENGTH], row[NODE_COUNT], row[RUN_COUNT] = log_length, log_node_count, log_run_count
            row[ENDS_IN_RUN] = ends_in_run
            row[LAST_POPULARITY], row[LAST_RUN_RATE] = item_features[last, 0], item_features[last, _RUN_RATE]
    return query_items


@compile_loop
def _fill_neighbor_features(
    features: Floats,
    offsets: Indices,
    items: Indices,
    query_items: Indices,
    clicks: NDArray[np.int32],
    session_offsets: Indices,
    session_recency: Floats,
    item_offsets: Indices,
    item_sessions: NDArray[np.int32],
) -> None:
    """Fill the columns from TOTAL_SIMILARITY on."""
    max_entry_count, capacity = 0, _MAX_NEIGHBORS
    for prefix in range(len(query_items)):
        max_entry_count = max(max_entry_count, offsets[prefix + 1] - offsets[prefix])
    slots = np.zeros(SLOTS_PER_KEY * max(max_entry_count, capacity), np.int32)
    sessions, similarities = np.zeros((capacity, 4), np.int64), np.zeros(capacity, np.float32)
    session_ids, voted_sessions = np.zeros(capacity, np.int64), np.zeros(len(items), np.int64)
    scales = np.zeros(FEATURE_COUNT, np.float32)
    for prefix in range(len(query_items)):
        session_count = _find_neighbor_sessions(
            query_items[prefix], item_offsets, item_sessions, slots, session_ids, sessions, similarities
        )
        for index in range(session_count):  # in a loop of their own, these cache misses overlap
            start, stop = session_offsets[session_ids[index]], session_offsets[session_ids[index] + 1]
            sessions[index, 2], sessions[index, 3] = start, stop
        mask, last = clear_slots(slots, offsets[prefix + 1] - offsets[prefix]), query_items[prefix, 0]
        for entry in range(offsets[prefix], offsets[prefix + 1]):
            slots[find_slot(slots, mask, items, items[entry])] = entry

        # The initial values are additive smoothing.
        similarity_sum, vote_sum, recent_sum, sharp_sum, transition_sum = 0.0, 0.1, 0.05, 0.01, 1.0
        for index in range(session_count):
            start, stop, similarity = sessions[index, 2], sessions[index, 3], similarities[index]
            vote, sharp_vote = similarity / np.sqrt(np.float32(stop - start)), similarity * similarity * similarity
            recency, anchor = session_recency[session_ids[index]], start
            similarity_sum, vote_sum = similarity_sum + similarity, vote_sum + vote
            recent_sum, sharp_sum = recent_sum + vote * recency, sharp_sum + sharp_vote
            while clicks[anchor] != sessions[index, 0]:
                anchor += 1
            for click in range(start, stop):
                transition = recency if click > start and clicks[click - 1] == last else 0.0
                transition_sum += transition
                entry = slots[find_slot(slots, mask, items, np.int64(clicks[click]))]
                if entry == EMPTY:
                    continue
                if voted_sessions[entry] <= index:
                    voted_sessions[entry] = index + 1
                    features[entry, MAX_SIMILARITY] = max(features[entry, MAX_SIMILARITY], similarity)
                    features[entry, MULTIPLE_MATCHES] += sessions[index, 1] > 1
                    features[entry, VOTES] += vote
                    features[entry, RECENT_VOTES] += vote * recency
                    features[entry, SHARP_VOTES] += sharp_vote
                if click != anchor:
                    proximity = np.float32(1) / np.float32(abs(click - anchor))
                    features[entry, NEAR_VOTES] += vote * proximity
                    features[entry, FOLLOWING_VOTES] += sharp_vote * proximity * (click > anchor)
                features[entry, RECENT_TRANSITIONS] += transition

        # Frequencies become percentages, so that the logarithm's linear range ends at 1%.
        scales[TOTAL_SIMILARITY] = scales[MAX_SIMILARITY] = scales[MULTIPLE_MATCHES] = 1
        scales[VOTES] = scales[NEAR_VOTES] = 100 / vote_sum
        scales[SHARP_VOTES] = scales[FOLLOWING_VOTES] = 100 / sharp_sum
        scales[RECENT_VOTES], scales[RECENT_TRANSITIONS] = 100 / recent_sum, 100 / transition_sum
        for entry in range(offsets[prefix], offsets[prefix + 1]):
            features[entry, TOTAL_SIMILARITY] = similarity_sum
            for column in range(TOTAL_SIMILARITY, FEATURE_COUNT):
                # A float's bits are its base-2 logarithm, interpolated linearly between the powers of two.
                bits = np.float32(1 + features[entry, column] * scales[column]).view(np.int32)
                features[entry, column] = bits * 2.0**-23 - 127


@compile_inner_loop
def _find_neighbor_sessions(
    query_items: Indices,
    item_offsets: Indices,
    item_sessions: NDArray[np.int32],
    slots: NDArray[np.int32],
    session_ids: Indices,
    sessions: Indices,
    similarities: Floats,
) -> int:
    """Return the number of neighbors, and fill that many leading rows of the last three arrays.

    A row of `sessions` begins with the session's latest query item and its number of query items. A similarity is
    their share of the query's weight, which falls with an item's age and with its number of sessions.
    """
    query_count, capacity = 0, 0
    while query_count < QUERY_ITEMS and query_items[query_count] >= 0:
        item = query_items[query_count]
        capacity += min(SESSIONS_PER_ITEM // (query_count + 1), item_offsets[item + 1] - item_offsets[item])
        query_count += 1
    mask, session_count, decay, weight_sum = clear_slots(slots, capacity), 0, 1.0, 0.0
    for age in range(query_count):
        item = query_items[age]
        start, stop = item_offsets[item], item_offsets[item + 1]
        weight = decay / np.log(3 + stop - start)
        decay, weight_sum = decay * QUERY_ITEM_DECAY, weight_sum + weight
        for position in range(max(start, stop - SESSIONS_PER_ITEM // (age + 1)), stop):
            slot = find_slot(slots, mask, session_ids, np.int64(item_sessions[position]))
            if slots[slot] == EMPTY:
                slots[slot], session_ids[session_count] = session_count, item_sessions[position]
                sessions[session_count, 0], sessions[session_count, 1], similarities[session_count] = item, 0, 0
                session_count += 1
            sessions[slots[slot], 1] += 1
            similarities[slots[slot]] += weight
    for index in range(session_count):
        similarities[index] /= weight_sum
    return session_count
