"""The ranker's features against naive loops, and its fit on sessions that only it can predict."""

import functools
import itertools
import math
import shutil
from unittest import mock

import numpy as np
import pytest
import torch

import fastsess
from fastsess.batching.host import build_session_graphs
from fastsess.data import session_history
from fastsess.data.click_counts import ClickCounts
from fastsess.data.session_history import SessionHistory
from fastsess.inference import calibration
from fastsess.inference.ranker import WEIGHT_SHAPE, apply_perceptron
from fastsess.inference.ranker_features import FEATURE_COUNT, RankerFeatureExtractor
from fastsess.training.held_out import HeldOutBatch
from fastsess.training.ranker_fit import PADDING_SCORE, RankerExamples, compute_loss, find_top_entries, fit_perceptron
from tests.helpers import (
    ROOT,
    create_recommender,
    fit_ranker_on_few_examples,
    get_dataset,
    get_fitted_model,
    have_equal_weights,
)
from tests.training.random_sessions import generate_sessions, pack_sessions


def generate_revisits(session_count, seed):
    """Sessions a b c d x, where x is a if a is even and b otherwise. Calibration has no term for an item's revisits."""
    generator = np.random.default_rng(seed)
    sessions = [generator.choice(40, 4, replace=False).tolist() for _ in range(session_count)]
    return [[*session, session[session[0] % 2]] for session in sessions]


@functools.cache
def fit_on_revisits(**settings):
    recommender = create_recommender("pospool", repeat_score=False, batch_size=512, **settings)
    return recommender.fit(generate_revisits(6000, 0), progress=False)


def compress(value):
    """The base-2 logarithm of 1 + value, interpolated between the powers of two."""
    mantissa, exponent = math.frexp(1 + value)
    return exponent + 2 * mantissa - 2


def compute_neighbor_features_naively(sessions, prefix, item):
    """The columns from TOTAL_SIMILARITY on."""
    query = list(dict.fromkeys(reversed(prefix)))[:8]
    rows = {each: [row for row, session in enumerate(sessions) if each in session] for each in query}
    weights = {each: 0.8**age / math.log(3 + len(rows[each])) for age, each in enumerate(query)}
    ends, sums, totals = np.cumsum([len(session) for session in sessions]), np.zeros(6), [0.1, 0.05, 0.1, 0.01, 0.01, 1]
    similarity_sum = max_similarity = multiple_count = 0
    for row, session in enumerate(sessions):
        if not (matches := [each for age, each in enumerate(query) if row in rows[each][-(100 // (age + 1)) :]]):
            continue
        similarity = sum(weights[each] for each in matches) / sum(weights.values())
        vote, sharp, recency = (
            similarity / len(session) ** 0.5,
            similarity**3,
            math.exp((ends[row] / ends[-1] - 1) * 20),
        )
        successors = [after for before, after in itertools.pairwise(session) if before == prefix[-1]]
        totals = np.add(totals, [vote, vote * recency, vote, sharp, sharp, recency * len(successors)])
        similarity_sum += similarity
        if item in session:
            max_similarity, multiple_count = max(max_similarity, similarity), multiple_count + (len(matches) > 1)
            distances = np.flatnonzero(np.array(session) == item) - session.index(matches[0])
            near, following = (1 / abs(distances[distances != 0])).sum(), (1 / distances[distances > 0]).sum()
            sums += [vote, vote * recency, vote * near, sharp, sharp * following, recency * successors.count(item)]
    return [compress(value) for value in (similarity_sum, max_similarity, multiple_count, *(100 * sums / totals))]


def compute_prefix_features_naively(sessions, counts, vectors, prefix, item):
    """The columns from LAST_PRODUCT to the item features."""
    clicks, query = [click for session in sessions for click in session], list(dict.fromkeys(reversed(prefix)))

    def list_runs(session):
        return [after for before, after in itertools.pairwise(session) if before == after]

    runs = [click for session in sessions for click in list_runs(session)]
    repeats = [click for session in sessions for index, click in enumerate(session) if click in session[:index]]

    def describe_item(each):
        count = clicks.count(each)
        recent = sum(math.exp((index / len(clicks) - 1) * 50) for index, click in enumerate(clicks) if click == each)
        trends = [counts.compute_trend()[each] if count else 0, math.log((recent + 0.3) / (count / 50 + 0.3))]
        event_lists = runs, repeats, [session[-1] for session in sessions]
        rates = [(events.count(each) * len(clicks) / len(events) + 5) / (count + 5) for events in event_lists]
        return [math.log1p(count), *trends, *np.log(rates)]

    last, padding = describe_item(prefix[-1]), [0] * (len(query) == 1)
    return [
        *(vectors[query[:2]] @ vectors[item]),
        *padding,
        *(clicks == [item] for clicks in (prefix[:1], prefix[-2:-1], prefix[-3:-2])),
        *np.log([len(prefix), len(query), 1 + len(list_runs(prefix))]),
        prefix[-2:-1] == prefix[-1:],
        last[0],
        last[3],
        *describe_item(item),
    ]


@pytest.mark.parametrize(("item_count", "session_count"), [(12, 400), (60, 150)])
def test_ranker_features_match_naive_loops(item_count, session_count):
    sessions, generator = generate_sessions(0, item_count, session_count), np.random.default_rng(0)
    prefixes = [[0], [4], [1, item_count, 2, 1], [item_count], [3, 5, 5], [*range(11), 2, 2, 7]]  # one item is cold
    counts = ClickCounts.from_sessions(*pack_sessions(sessions), item_count, keep_history=True)
    clicks, offsets = pack_sessions(prefixes)
    graphs = build_session_graphs(clicks, offsets[:-1], offsets[1:])
    shapes = (item_count + 1, 9), (len(prefixes), 9), item_count + 1, len(graphs.node_item), 12
    vectors, x, item_offset, repeat_logits, weights = (generator.standard_normal(shape, np.float32) for shape in shapes)
    entries = calibration.compute_features(counts, vectors, graphs, x, repeat_logits)
    values = entries.compute_values(weights)
    extractor = RankerFeatureExtractor(counts, vectors, item_offset)
    actual = extractor.compute_features(entries, values, 1, len(prefixes))
    expected = []
    for row, prefix in list(enumerate(prefixes))[1:]:
        rows = slice(*entries.offsets[row : row + 2])
        items = entries.items[rows].tolist()
        products = vectors[items] @ x[row]
        scores = products + item_offset[items] + values[rows]
        leading = np.column_stack([entries.terms[rows], scores, scores - np.logaddexp.reduce(scores), products])
        for item, columns in zip(items, leading, strict=True):
            prefix_columns = compute_prefix_features_naively(sessions, counts, vectors, prefix, item)
            expected.append([*columns, *prefix_columns, *compute_neighbor_features_naively(sessions, prefix, item)])
    np.testing.assert_allclose(actual, expected, atol=2e-5)


def test_perceptron_matches_matrix_products():
    generator = np.random.default_rng(0)
    features, weights = (generator.standard_normal(shape, np.float32) for shape in ((7, FEATURE_COUNT), WEIGHT_SHAPE))
    expected = np.maximum(features.astype(float) @ weights[:-2] + weights[-2], 0) @ weights[-1]
    np.testing.assert_allclose(apply_perceptron(features, weights), expected, atol=1e-4)


def test_history_keeps_latest_clicks_of_newest_sessions():
    with mock.patch.multiple(session_history, MAX_CLICKS=8, MAX_SESSION_LENGTH=3):
        previous = SessionHistory.from_sessions(*pack_sessions([[0, 1], [2, 3]]))
        history = SessionHistory.from_sessions(np.array([9, 4, 2, 4, 1, 2]), np.array([0, 4, 4, 6]), previous)
    assert history.clicks.tolist() == [2, 3, 4, 2, 4, 1, 2] and history.offsets.tolist() == [0, 2, 5, 7]
    offsets, sessions = history.build_inverted_index(6)
    assert [part.tolist() for part in np.split(sessions, offsets[1:-1])] == [[], [2], [0, 1, 2], [0], [1], []]


def test_history_drops_previous_sessions_behind_a_dropped_one():
    with mock.patch.object(session_history, "MAX_CLICKS", 5):
        previous = SessionHistory.from_sessions(*pack_sessions([[0, 1]]))
        history = SessionHistory.from_sessions(*pack_sessions([[2, 3, 4], [5, 6, 7]]), previous)
    assert history.clicks.tolist() == [5, 6, 7] and history.offsets.tolist() == [0, 3]


def test_find_top_entries_pads_rows_and_drops_misses():
    features = mock.Mock(offsets=np.array([0, 1, 5, 9]), items=np.array([7, 1, 2, 3, 4, 1, 2, 3, 4]))
    scores = np.array([-5, 1, 4, 2, 3, 1, 4, 2, 3], np.float32)
    shortlists = find_top_entries(HeldOutBatch(None, features, np.array([7, 1, 4])), scores, 3)
    assert shortlists.items.tolist() == [[7, -1, -1], [2, 4, 3]]
    assert shortlists.entries.tolist() == [[0, -1, -1], [6, 8, 7]]
    assert shortlists.scores.tolist() == [[-5, PADDING_SCORE, PADDING_SCORE], [4, 3, 2]]
    assert shortlists.target_indices.tolist() == [0, 1]


def test_loss_approaches_cross_entropy_minus_reciprocal_rank():
    logits, targets = torch.tensor([[30.0, 20, 10, PADDING_SCORE]] * 2), torch.tensor([0, 2])
    expected = torch.nn.functional.cross_entropy(logits, targets) - 4 * (1 + 1 / 3) / 2
    torch.testing.assert_close(compute_loss(logits, targets), expected)


def test_fit_perceptron_learns_interaction_of_unscaled_features():
    torch.manual_seed(0)
    features = torch.zeros(8000, 6, FEATURE_COUNT)
    features[..., :2] = torch.randn(8000, 6, 2)
    targets = (features[..., 0] * features[..., 1]).argmax(1)
    features[..., 0] = 10 * features[..., 0] + 30
    examples = RankerExamples(features.half(), torch.ones(8000, 6, dtype=torch.bool), torch.zeros(8000, 6), targets)

    def compute_accuracy(weights):
        scores = apply_perceptron(features.flatten(0, 1).numpy(), weights.numpy())
        return (scores.reshape(-1, 6).argmax(1) == targets.numpy()).mean()

    weights = fit_perceptron(torch.zeros(WEIGHT_SHAPE), examples, 0)
    assert compute_accuracy(weights) > 0.85
    few_examples = RankerExamples(*(tensor[:200] for tensor in examples))
    assert compute_accuracy(fit_perceptron(weights, few_examples, 1)) > 0.85  # a warm start forgets nothing


def test_ranker_improves_on_linear_calibration():
    test = generate_revisits(300, 1)
    reranked, linear = (fit_on_revisits(rerank=rerank).evaluate(test, 1)["hr@1"] for rerank in (True, False))
    assert reranked > linear + 0.03


def test_ranker_scores_do_not_depend_on_batch_or_threads():
    model, sessions = fit_on_revisits(rerank=True), generate_revisits(150, 2)
    with mock.patch("torch.get_num_threads", return_value=3):
        scores = model.recommend(sessions).scores
    assert scores[::10] == [model.recommend([session]).scores[0] for session in sessions[::10]]


def test_explanation_assigns_residual_to_repeat_and_cooccurrence():
    model, session = fit_on_revisits(rerank=True), [2, 5, 8, 11]
    result = model.recommend([session], 40, explain=True)
    terms = {name: np.array(rows[0]) for name, rows in result.explanations.items()}
    products = dict(zip(model.item_ids, model.item_vectors() @ model.session_vectors([session])[0], strict=True))
    expected = [products[item] for item in result.items[0]]
    np.testing.assert_allclose(terms["network"] + terms["popularity"], expected, atol=1e-4)
    np.testing.assert_array_equal(terms["repeat"] != 0, np.isin(result.items[0], session))


def test_ranker_survives_save_and_load(tmp_path):
    model, sessions = get_fitted_model(), get_dataset()[1].to_lists()
    model.save(tmp_path)
    assert model.fitted_model.network.ranker.any()
    assert fastsess.load(tmp_path).recommend(sessions).scores == model.recommend(sessions).scores


@pytest.mark.parametrize("settings", [{"rerank": False}, {"calibrate": False}, {"recipe": "paper"}])
def test_model_without_ranker_stores_no_sessions(settings):
    model = create_recommender(**settings).fit(get_dataset()[0], max_steps=1, progress=False).fitted_model
    assert model.network.ranker is None and model.catalogue.counts.history is None


def test_ranker_is_not_fitted_on_few_examples():
    assert not create_recommender().fit(get_dataset()[0], progress=False).fitted_model.network.ranker.any()


def test_warm_start_on_few_sessions_keeps_ranker_and_extends_history(tmp_path):
    base = fit_on_revisits(rerank=True)
    base.save(tmp_path)
    model = fastsess.load(tmp_path).fit([["new", 1, 2]] * 20, progress=False).fitted_model
    assert torch.equal(model.network.ranker, base.fitted_model.network.ranker)
    assert len(model.catalogue.counts.history.offsets) - 1 == 6020


@pytest.mark.parametrize("max_steps", [3, 14])  # before and after the ranker's fit
def test_resumed_run_has_same_ranker(tmp_path, max_steps):
    with fit_ranker_on_few_examples():
        create_recommender().fit(get_dataset()[0], out=tmp_path, max_steps=max_steps, progress=False)
        assert fastsess.load(tmp_path).fitted_model.network.ranker.any() == (max_steps > 3)
        resumed = create_recommender().fit(get_dataset()[0], out=tmp_path, resume=True, progress=False)
    assert have_equal_weights(resumed, get_fitted_model())


def test_resuming_older_checkpoint_rejects_rerank(tmp_path):
    run = shutil.copytree(ROOT / "tests/product/released/v2/warm-start/run", tmp_path / "run")
    with pytest.raises(fastsess.InputError, match="rerank"):
        fastsess.Recommender("gcsan", rerank=True).fit([["hat", "new"], ["new", "belt"]] * 6, out=run, resume=True)
