"""Reference implementations: every op transcribed from its equation, unoptimized for speed or memory.

The functions have the names and arguments of those in `fastsess.ops`, compute in the dtype of their inputs and leave
gradients to autograd. They share no arithmetic with the fallbacks, so tests and benchmarks use them as ground truth.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from fastsess.ops.diffusion_attention import MIN_MEAN_WEIGHT
from fastsess.ops.graph import SparseGraph
from fastsess.ops.normalize import MIN_NORM
from fastsess.ops.scores import Pairs, TargetAttention


def _get_segment_slices(offsets: Tensor) -> list[slice]:
    return [slice(start, stop) for start, stop in itertools.pairwise(offsets.tolist())]


def _get_segment_ids(offsets: Tensor) -> Tensor:
    rows = torch.arange(int(offsets[-1]), device=offsets.device)
    return torch.bucketize(rows, offsets.contiguous(), right=True) - 1


def attribute_graph(
    triples: Any, n_items: int, n_parents: int, n_leaves: int, dtype: torch.dtype = torch.float64
) -> Tensor:
    """The dense Ã of AttrGAU's eq. 9–11."""
    nodes = n_items + n_parents + n_leaves
    items, parents, leaves = slice(0, n_items), slice(n_items, n_items + n_parents), slice(n_items + n_parents, nodes)
    incidence = torch.zeros(n_items, n_parents, n_leaves, dtype=dtype)
    incidence[torch.as_tensor(triples).long().reshape(-1, 3).unbind(1)] = 1
    r, h, b = incidence.sum(2), incidence.sum(1), incidence.sum(0)
    identity = torch.eye(n_parents, dtype=dtype)

    a, m1, m2 = torch.zeros(3, nodes, nodes, dtype=dtype)
    a[items, parents], a[items, leaves], a[parents, parents] = r, h, identity
    a[leaves, items], a[leaves, parents] = h.T, b.T
    m1[items, leaves], m1[leaves, items] = h != 0, h.T != 0
    m2[items, parents], m2[parents, parents], m2[leaves, parents] = r != 0, identity, b.T != 0

    degree = a.sum(1)
    degree[items] /= 2
    degree[leaves] /= 2
    inverse_root = torch.diag(torch.where(degree > 0, degree.rsqrt(), 0))
    return inverse_root @ ((a @ inverse_root) * m1 + (inverse_root @ a) * m2)


def propagate(graph: SparseGraph, x: Tensor, weights: Sequence[float] | Tensor, rows: Tensor | None = None) -> Tensor:
    """One message per edge and layer, as in AttrGAU's eq. 7 and 8."""
    offsets, senders, values = graph.matrix
    receivers = _get_segment_ids(offsets)
    layers = [x]
    for _ in weights[1:]:
        messages = values.to(x.dtype)[:, None] * layers[-1].index_select(0, senders)
        layers.append(x.new_zeros(graph.shape[0], x.shape[1]).index_add(0, receivers, messages))
    terms = [float(weight) * layer for weight, layer in zip(weights, layers, strict=True)]
    total = sum(terms[1:], terms[0]) if graph.shape[0] == graph.shape[1] else terms[1]
    return total if rows is None else total[rows]


def normalize(x: Tensor, scale: float = 1.0) -> Tensor:
    min_norm = max(MIN_NORM, torch.finfo(x.dtype).tiny)  # float16 rounds MIN_NORM to 0
    return scale * x / torch.linalg.vector_norm(x, dim=-1, keepdim=True).clamp_min(min_norm)


def alignment(x: Tensor, y: Tensor) -> Tensor:
    return (normalize(x) - normalize(y)).square().sum() / max(1, len(x))


def _compute_squared_distances(x: Tensor) -> Tensor:
    return (x[:, None] - x[None, :]).square().sum(2)


def uniformity(x: Tensor, t: float = 2.0) -> Tensor:
    if len(x) < 2:
        return (0 * x).sum()
    distinct = ~torch.eye(len(x), dtype=torch.bool, device=x.device)
    exponents = -t * _compute_squared_distances(normalize(x))[distinct]
    # The sum of many exponentials overflows float16 where their mean does not.
    max_exponent = exponents.max().detach()
    return (exponents - max_exponent).exp().mean().log() + max_exponent


def info_nce(anchors: Tensor, keys: Tensor, positives: Tensor, temperature: float = 0.2) -> Tensor:
    return _reduce_cross_entropy(normalize(anchors) @ normalize(keys).T / temperature, positives)


def scores(
    x: Tensor,
    items: Tensor,
    *,
    item_offset: Tensor | None = None,
    pairs: Pairs | None = None,
    attention: TargetAttention | None = None,
) -> Tensor:
    """The full [B, V] matrix that cross-entropy, top-k and rank reduce."""
    total = x @ items.T
    if attention is not None and len(x):
        total = total + torch.stack(
            [_compute_target_attention(attention, rows, items) for rows in _get_segment_slices(attention.offsets)]
        )
    if item_offset is not None:
        total = total + item_offset.to(x.dtype)
    if pairs is not None:
        indices = (_get_segment_ids(pairs.offsets), pairs.items)
        total = total.index_put(indices, pairs.values.to(x.dtype), accumulate=True)
    return total


def _compute_target_attention(attention: TargetAttention, rows: slice, items: Tensor) -> Tensor:
    """TAGNN: each item sums the session's values under its own attention, and is scored against that sum."""
    key_logits = items @ attention.keys[rows].T
    if attention.counts is not None:
        key_logits = key_logits + attention.counts[rows].to(items.dtype).log()
    return ((key_logits.softmax(1) @ attention.values[rows]) * items).sum(1)


def _reduce_cross_entropy(logits: Tensor, targets: Tensor, reduction: str = "mean", ignore_index: int = -100) -> Tensor:
    losses = (
        cross_entropy(logits, targets, reduction="none", ignore_index=ignore_index) if len(targets) else logits.sum(1)
    )
    if reduction == "none":
        return losses
    counted = losses[targets != ignore_index]
    return counted.mean() if reduction == "mean" and len(counted) else counted.sum()


def linear_cross_entropy(
    x: Tensor, items: Tensor, targets: Tensor, *, reduction: str = "mean", ignore_index: int = -100, **terms: Any
) -> Tensor:
    return _reduce_cross_entropy(scores(x, items, **terms), targets, reduction, ignore_index)


def target_attention_cross_entropy(
    x: Tensor,
    keys: Tensor,
    values: Tensor,
    offsets: Tensor,
    items: Tensor,
    targets: Tensor,
    *,
    counts: Tensor | None = None,
    **options: Any,
) -> Tensor:
    return linear_cross_entropy(x, items, targets, attention=TargetAttention(keys, values, offsets, counts), **options)


def topk(x: Tensor, items: Tensor, k: int, **terms: Any) -> tuple[Tensor, Tensor]:
    top_scores, indices = scores(x, items, **terms).detach().sort(dim=1, descending=True, stable=True)
    return top_scores[:, :k], indices[:, :k]


def rank(x: Tensor, items: Tensor, targets: Tensor, **terms: Any) -> Tensor:
    order = topk(x, items, len(items), **terms)[1]
    return (order == targets[:, None]).nonzero()[:, 1] + 1


def nearest_neighbours(x: Tensor, k: int) -> Tensor:
    distances = _compute_squared_distances(x.detach()).fill_diagonal_(math.inf)
    return distances.argsort(dim=1, stable=True)[:, :-1][:, :k]


def diffusion_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    weights = 1 + torch.einsum("mhd,nhd->hmn", normalize(q), normalize(k))
    totals = weights.sum(2, keepdim=True).clamp_min(MIN_MEAN_WEIGHT * max(1, len(k)))
    return torch.einsum("hmn,nhe->mhe", weights / totals, v)


def _compute_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return (q @ k.mT / math.sqrt(max(1, q.shape[-1]))).softmax(-1) @ v


def patch_transformer(
    series: Tensor,
    embed: Tensor,
    position: Tensor,
    wq: Tensor,
    wk: Tensor,
    wv: Tensor,
    head: Tensor,
    *,
    stride: int,
    heads: int,
) -> Tensor:
    padded = torch.cat([series, series[:, -1:].repeat(1, stride)], 1)
    patches = [padded[:, p * stride : p * stride + len(embed)] for p in range(len(position))]
    tokens = torch.stack(patches, 1) @ embed + position
    per_head = zip(*((tokens @ w).chunk(heads, 2) for w in (wq, wk, wv)), strict=True)
    return torch.cat([_compute_attention(q, k, v) for q, k, v in per_head], 2).flatten(1) @ head


def session_attention(qkv: Tensor, offsets: Tensor) -> Tensor:
    return torch.cat([qkv[:0, 2], *(_compute_attention(*qkv[rows].unbind(1)) for rows in _get_segment_slices(offsets))])


def gru_gates(from_input: Tensor, from_state: Tensor, state: Tensor) -> Tensor:
    input_reset, input_update, input_new = from_input.tensor_split(3, 1)
    state_reset, state_update, state_new = from_state.tensor_split(3, 1)
    reset, update = torch.sigmoid(input_reset + state_reset), torch.sigmoid(input_update + state_update)
    return (1 - update) * torch.tanh(input_new + reset * state_new) + update * state


def click_lstm(from_input: Tensor, recurrent: Tensor, shift: Tensor, offsets: Tensor) -> Tensor:
    states = [from_input[:0, :, : len(recurrent)]]
    clicks = list(zip(from_input, shift, strict=True))
    for session in _get_segment_slices(offsets):
        state = from_input.new_zeros(from_input.shape[1], len(recurrent))
        for click, gamma in clicks[session]:
            forget_gate, input_gate, candidate_state = (click + (state + gamma) @ recurrent).tensor_split(3, 1)
            state = torch.sigmoid(forget_gate) * state + torch.sigmoid(input_gate) * torch.tanh(candidate_state)
            states.append(state[None])
    return torch.cat(states)
