"""DHCN's propagation matrix, which its padded reference reads from the model."""

from unittest import mock

import torch
from torch.nn.functional import normalize

import fastsess
from fastsess.models import dhcn
from fastsess.models.dhcn import DHCN
from tests.models.test_baselines import ITEM_COUNT, SESSIONS, create_prefixes


def build_matrix(*session_lists, k=ITEM_COUNT):
    backbone = DHCN(4, ITEM_COUNT, hypergraph_k=k)
    for sessions in session_lists:
        backbone.set_training_prefixes(create_prefixes(sessions))
    return backbone.hypergraph.graph.to_dense()


def test_propagation_matrix_matches_its_definition():
    incidence = torch.tensor([[float(item in session) for session in SESSIONS] for item in range(ITEM_COUNT)])
    expected = normalize(incidence, p=1) @ normalize(incidence.T, p=1)  # item 11 has degree 0
    torch.testing.assert_close(build_matrix(SESSIONS), expected)
    truncated = build_matrix(SESSIONS, k=3)
    torch.testing.assert_close(truncated.topk(3).values, normalize(expected.topk(3).values, p=1))
    torch.testing.assert_close(truncated, normalize(expected * (truncated > 0), p=1))


def test_new_prefixes_replace_only_the_rows_of_their_items():
    expected = build_matrix(SESSIONS)
    expected[[1, 11]] = build_matrix([[1, 11]])[[1, 11]]
    torch.testing.assert_close(build_matrix(SESSIONS, [[1, 11]]), expected)


def test_convolve_items_is_unchanged_by_reordering(monkeypatch):
    monkeypatch.setattr(dhcn, "MIN_REORDERED_BYTES", 0)
    monkeypatch.setattr(dhcn, "MIN_REORDERED_READS_PER_ROW", 0)
    backbone, generator = DHCN(4, ITEM_COUNT), torch.Generator().manual_seed(0)
    embeddings, output_gradient = torch.randn(2, ITEM_COUNT, 4, generator=generator)
    embeddings.requires_grad_()
    for sessions in (SESSIONS, [[1, 11]]):  # the second graph must replace the cached one
        backbone.set_training_prefixes(create_prefixes(sessions))
        matrix = backbone.hypergraph.graph.to_dense()
        polynomial = sum(matrix.matrix_power(power) for power in range(4)) / 4
        actual = backbone.convolve_items(embeddings)
        assert not torch.equal(backbone.hypergraph._reordered.permutation.to_dense(), torch.eye(ITEM_COUNT))
        torch.testing.assert_close(actual, polynomial @ embeddings)
        (gradient,) = torch.autograd.grad(actual, embeddings, output_gradient)
        torch.testing.assert_close(gradient, polynomial.T @ output_gradient)


def test_hypergraph_excludes_sessions_while_they_are_held_out():
    sessions = [[n % 6, (n + 1) % 6, 0] for n in range(300)]
    with mock.patch.object(DHCN, "set_training_prefixes") as spy:
        history = fastsess.Recommender("dhcn", width=4, epochs=2).fit(sessions, progress=False).run.history
    counts = [len(call.args[0]) for call in spy.call_args_list]
    assert counts[0] == history[0]["examples"] < counts[-1] == 2 * len(sessions)
