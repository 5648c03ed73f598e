"""The test examples and the metrics that every library's recommendations are scored with."""

from collections import Counter
from itertools import chain

CUTOFF = 20


def build_examples(sessions):
    """Return (prefixes, targets): every click after a session's first is a target."""
    examples = [(session[:end], session[end]) for session in sessions for end in range(1, len(session))]
    return [prefix for prefix, _ in examples], [target for _, target in examples]


def find_popular_items(sessions):
    return [item for item, _ in Counter(chain.from_iterable(sessions)).most_common(CUTOFF)]


def score_rankings(rankings, targets, popular_items):
    """HR and MRR at `CUTOFF`, as fractions of all targets. A short ranking is extended with `popular_items`."""
    reciprocal_ranks = []
    for ranking, target in zip(rankings, targets, strict=True):
        top_items = list(dict.fromkeys([*ranking, *popular_items]))[:CUTOFF]
        if target in top_items:
            reciprocal_ranks.append(1 / (top_items.index(target) + 1))
    return {"hr": len(reciprocal_ranks) / len(targets), "mrr": sum(reciprocal_ranks) / len(targets)}
