import numpy as np

from fastsess.data.synthetic import generate_shop


def test_generate_shop_is_deterministic():
    first, repeated, other = (generate_shop(200, 50, seed)[0].to_lists() for seed in (1, 1, 2))
    assert first == repeated != other


def test_generate_shop_matches_diginetica_shape():
    sessions, attributes = generate_shop(186_670, 43_097, n_categories=995)
    assert len(sessions.item_ids) == 43_097
    assert 710_000 < sessions.n_examples < 730_000
    assert sum(field == "category" for field, _ in attributes.leaves) == 995


def test_generate_shop_changes_category_after_a_time_gap():
    sessions, attributes = generate_shop()
    category = attributes.triples[attributes.triples[:, 1] == attributes.parents.index("category"), 2][sessions.clicks]
    starts, ends = sessions.get_example_ranges()
    ends = ends[ends - starts > 1]
    follows_gap = sessions.times[ends - 1] - sessions.times[ends - 2] > 300
    changed = category[ends] != category[ends - 1]
    assert changed[follows_gap].all() and changed[~follows_gap].mean() < 0.2
    assert (
        np.unique(category[ends[follows_gap] - 1] * 1000 + category[ends[follows_gap]]).size == np.unique(category).size
    )
