"""Inputs with the shape and skew of the public data sets."""

import torch

from fastsess import ops

DIGINETICA_ITEMS = 43_097
DRESSIPI_ITEMS, DRESSIPI_PARENTS, DRESSIPI_LEAVES, DRESSIPI_TRIPLES = 23_691, 73, 904, 471_751
MAX_TRIPLES = 2_000_000


def attribute_triples(n_items=DRESSIPI_ITEMS):
    """Distinct (item, parent, leaf) rows at Dressipi's density. Leaves follow Zipf's law, so a few touch most items."""
    triple_count = min(MAX_TRIPLES, n_items * DRESSIPI_TRIPLES // DRESSIPI_ITEMS)
    popularity = 1 / torch.arange(1.0, DRESSIPI_LEAVES + 1)
    leaves = torch.randperm(DRESSIPI_LEAVES)[torch.multinomial(popularity, 3 * triple_count // 2, replacement=True)]
    flat_indices = torch.unique(torch.randint(n_items, leaves.shape) * DRESSIPI_LEAVES + leaves)
    flat_indices = flat_indices[torch.randperm(len(flat_indices))[:triple_count]]
    leaf = flat_indices % DRESSIPI_LEAVES
    return torch.stack([flat_indices // DRESSIPI_LEAVES, leaf % DRESSIPI_PARENTS, leaf], 1)


def attribute_graph(n_items=DRESSIPI_ITEMS):
    return ops.attribute_graph(attribute_triples(n_items), n_items, DRESSIPI_PARENTS, DRESSIPI_LEAVES)


def session_lengths(sessions, mean=4):
    """Roughly geometric lengths, as Diginetica's prefixes have, that sum to exactly `sessions * mean`."""
    starts = torch.randperm(sessions * mean - 1)[: sessions - 1].sort().values + 1
    return starts.diff(prepend=torch.tensor([0]), append=torch.tensor([sessions * mean])).tolist()
