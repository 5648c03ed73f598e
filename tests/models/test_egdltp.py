"""EGDLTP-CCL's parts against their equations, and its use of time."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn.functional import normalize

import fastsess
from fastsess import models
from fastsess.models.egdltp.diffusion import energy
from fastsess.models.egdltp.time_code import CONSTANT_GAP
from fastsess.nn.gated_graph import FactorGatedGraph
from tests.helpers import get_dataset, get_fitted_model


@pytest.fixture(autouse=True)
def seed_generator():
    torch.manual_seed(0)


def compute_attention(q, k, v):
    weights = 1 + normalize(q) @ normalize(k).T
    return weights @ v / weights.sum(1, keepdim=True)


def test_diffusion_matches_equations_1_to_8():
    x, rows = torch.randn(12, 6).double(), torch.tensor([3, 3, 7])
    diffusion = models.Diffusion(12, 6, layers=2, heads=2, step=0.4, k=4).double()
    diffusion.set_neighbours(x, cooccurrence=None)
    nearest = torch.cdist(x, x).fill_diagonal_(torch.inf).topk(4, largest=False).indices
    adjacency, expected = torch.zeros(12, 12).double().scatter(1, nearest, 1 / 4), x
    for layer in diffusion.layers:
        heads = zip(layer.query.weight.chunk(2), layer.key.weight.chunk(2), layer.value.weight.chunk(2, 1), strict=True)
        projected = [[expected @ weight.T for weight in head] for head in heads]
        expected = (
            0.6 * expected + 0.4 * sum((compute_attention(q, k, v) + adjacency @ v) / 2 for q, k, v in projected) / 2
        )
    torch.testing.assert_close(diffusion(x, rows), expected[rows])


@pytest.mark.parametrize("layer_count", [1, 2, 3])
def test_sampled_diffusion_equals_dense_diffusion_on_the_same_keys(layer_count):
    x, rows = torch.randn(60, 6).double().requires_grad_(), torch.tensor([3, 3, 7, 0])
    diffusion = models.Diffusion(60, 6, layer_count, item_graph="cooccurrence", k=3, key_count=9).double()
    neighbors = torch.rand(60, 60).argsort(1)[:, :3]
    neighbors[3, 1:] = neighbors[7] = -1
    diffusion.set_neighbours(x, lambda k: neighbors)
    with torch.random.fork_rng():
        keys = torch.randint(60, (9,))
    adjacency, expected = normalize(diffusion.graph.graph.to_dense().double(), p=1), x
    for layer in diffusion.layers:
        q, k, v = (expected @ linear.weight.T for linear in (layer.query, layer.key, layer.value))
        expected = 0.5 * expected + 0.25 * (compute_attention(q, k[keys], v[keys]) + adjacency @ v)
    actual = diffusion(x, rows)
    torch.testing.assert_close(actual, expected[rows])
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in (actual, expected[rows])))


def test_diffusion_graph_uses_cooccurring_items():
    diffusion = models.Diffusion(3, 2, item_graph="cooccurrence", k=2)
    diffusion.set_neighbours(torch.randn(3, 2), lambda k: torch.tensor([[1, 2], [0, -1], [-1, -1]]))
    assert diffusion.graph.graph.to_dense().tolist() == [[0, 0.5, 0.5], [1, 0, 0], [0, 0, 0]]


def test_energy_matches_equation_6_and_decreases_without_projections():
    x, previous = normalize(torch.randn(40, 6).double()), torch.randn(40, 6).double()
    z = torch.cdist(x, x).square()
    torch.testing.assert_close(energy(x, previous, 0.5), (x - previous).square().sum() + 0.5 * (2 * z - z**2 / 4).sum())
    diffusion = models.Diffusion(40, 6, layers=5, step=0.05).double()  # identity projections, and no graph
    for weights in diffusion.parameters():
        weights.data = torch.eye(6).double()
    assert (np.diff(diffusion.compute_energies(x + 0.3)) < 0).all()


def test_factor_graph_step_matches_equations_10_and_11():
    step, batch = FactorGatedGraph(4).double(), models.Batch.from_lists([[0, 1, 2, 1], [5]])
    x, graph = torch.randn(4, 12).double(), batch.graph.to_dense().double()
    for h, result in zip(x.chunk(3, 1), step(x, batch).chunk(3, 1), strict=True):
        rho = torch.cat([step.incoming(graph[0::2] @ h), step.outgoing(graph[1::2] @ h)], 1)
        (w_z, w_r, w_o), (u_z, u_r) = step.from_messages.weight.chunk(3), step.gates_from_state.weight.chunk(2)
        theta, r = (rho @ w_z.T + h @ u_z.T).sigmoid(), (rho @ w_r.T + h @ u_r.T).sigmoid()
        torch.testing.assert_close(result, (1 - theta) * h + theta * (rho @ w_o.T + step.new_from_state(r * h)).tanh())


def test_time_code_assumes_constant_gaps_without_timestamps():
    code, starts, ends = models.TimeCode(8), np.array([0, 0, 2, 0]), np.array([1, 8, 5, 3])
    timed = models.Batch.build(np.arange(8), starts, ends, np.arange(8) * np.expm1(CONSTANT_GAP))
    torch.testing.assert_close(code(replace(timed, gaps=None)), code(timed))


def test_curriculum_orders_negatives_from_easy_to_hard():
    contrast, local = models.CurriculumContrast(16, 1.0), torch.randn(500, 10)
    assert [contrast.open_negatives(progress) for progress in (0, 0.01, 0.26, 1)] == [1, 1, 5, 16]
    assert models.CurriculumContrast(16, 0.0).open_negatives(0.01) == 16
    early, late = contrast.draw(local, 0.0), contrast.draw(local, 1.0)
    hardness = [torch.cosine_similarity(negatives, local).abs().mean() for negatives in (early, late)]
    assert hardness[0] < hardness[1] / 3
    assert (late.sort().values[:, None] == local.sort().values).all(2).any(1).all()  # each is a shuffled row


def test_contrast_matches_equations_21_and_22():
    contrast, (local, view) = models.CurriculumContrast(), torch.randn(2, 6, 4)
    with torch.random.fork_rng():
        negatives = contrast.draw(local, 0.5)
    expected = -(local * view).sum(1).sigmoid().log() - (1 - (negatives * view).sum(1).sigmoid()).log()
    torch.testing.assert_close(contrast(local, view, 0.5), expected.mean())


def test_energies_are_logged_per_layer():
    assert {"energy_0", "energy_1", "energy_2"} <= get_fitted_model("egdltp", "paper").run.history[-1].keys()


def test_times_improve_hit_rate_when_gaps_predict_the_target():
    """Two random clicks, then item 6 if they were 10 seconds apart and item 7 if they were 20 minutes apart."""
    rng, count = np.random.default_rng(0), 1000
    is_long_gap = rng.integers(2, size=count)
    clicks = np.column_stack([rng.integers(6, size=(count, 2)), 6 + is_long_gap])
    gaps = np.column_stack([np.full(count, 10_000), np.where(is_long_gap, 1200, 10), np.full(count, 10)])
    sessions = replace(fastsess.read_sessions(clicks.tolist()), times=gaps.cumsum().astype(np.float64))
    train, test = sessions.split(0.2)
    test = replace(test, first_target=test.lengths - 1, labelled=True)
    settings = {"width": 20, "epochs": 6, "max_clicks": 4, "batch_size": 64}
    with_times, without_times = (
        fastsess.Recommender("egdltp", times=times, **settings).fit(train, progress=False).evaluate(test, k=[1])
        for times in (True, False)
    )
    assert with_times["hr@1"] > 0.95 and without_times["hr@1"] < 0.6


@pytest.mark.parametrize("recipe", ["fast", "paper"])
def test_scores_ignore_the_target_timestamp(recipe):
    model, test = get_fitted_model("egdltp", recipe), get_dataset()[1]
    pairs = replace(test, first_target=test.lengths - 1, labelled=True)
    later, slower = pairs.times.copy(), pairs.times * 7
    later[pairs.offsets[1:] - 1] += 5000
    assert model.evaluate(replace(pairs, times=later)) == model.evaluate(pairs)
    assert model.recommend(replace(pairs, times=later)).scores == model.recommend(pairs).scores
    assert model.recommend(replace(pairs, times=slower)).scores != model.recommend(pairs).scores
