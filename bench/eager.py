"""Each op in optimized eager PyTorch: the baseline that speed-ups are measured against.

Work that depends only on a graph or on session lengths is precomputed outside the timed call.
"""

import functools
import math
import warnings

import torch
from torch.nn import functional


def get_baseline(op, inputs):
    """Return the eager implementation of `op`, with its layout precomputed for `inputs`."""
    function = globals()[op]
    if "graph" in inputs:
        return functools.partial(function, matrices=_create_sparse_matrices(inputs["graph"], inputs["x"].dtype))
    if "offsets" in inputs:
        return functools.partial(function, layout=_Layout(inputs["offsets"]))
    return function


def _create_sparse_matrices(graph, dtype):
    with warnings.catch_warnings(action="ignore"):  # torch calls its sparse layouts beta
        return [
            torch.sparse_csr_tensor(offsets.int(), columns.int(), values.to(dtype), graph.shape)
            for offsets, columns, values in (graph.matrix, graph.transposed)
        ]


class _Layout:
    """Ragged sessions grouped by length, and padded to the longest."""

    def __init__(self, offsets):
        lengths = offsets.diff()
        steps = torch.arange(int(lengths.max()), device=offsets.device)
        self.valid = steps < lengths[:, None]
        self.padded_rows = (offsets[:-1, None] + steps) * self.valid
        self.valid_indices = self.valid.flatten().nonzero()[:, 0]

        self.sessions = lengths.argsort(descending=True, stable=True)
        rows, valid = self.padded_rows[self.sessions], self.valid[self.sessions]
        self.by_length, self.by_position = rows[valid], rows.T[valid.T]
        self.from_length, self.from_position = self.by_length.argsort(), self.by_position.argsort()
        self.active_counts = valid.sum(0).tolist()
        distinct, counts = lengths[self.sessions].unique_consecutive(return_counts=True)
        self.groups = list(zip(counts.tolist(), distinct.tolist(), strict=True))

    def split_by_length(self, rows):
        """Rows in `by_length` order, as one [sessions, length, ...] tensor per length."""
        parts = rows.split([sessions * length for sessions, length in self.groups])
        return [part.unflatten(0, group) for part, group in zip(parts, self.groups, strict=True)]


class _Polynomial(torch.autograd.Function):
    @staticmethod
    def apply_horner(matrix, x, weights):
        y, alpha = x, weights[-1]
        for weight in reversed(weights[:-1]):
            y, alpha = torch.addmm(x, matrix, y, beta=weight, alpha=alpha), 1
        return y

    @staticmethod
    def forward(ctx, x, matrices, weights):
        ctx.transposed, ctx.weights = matrices[1], weights
        return _Polynomial.apply_horner(matrices[0], x, weights)

    @staticmethod
    def backward(ctx, grad):
        return _Polynomial.apply_horner(ctx.transposed, grad, ctx.weights), None, None


def propagate(graph, x, weights, *, matrices):
    return _Polynomial.apply(x, matrices, weights)


def normalize(x, scale):
    return x * (scale / torch.linalg.vector_norm(x, dim=-1, keepdim=True).clamp_min(1e-12))


def alignment(x, y):
    return functional.mse_loss(normalize(x, 1), normalize(y, 1), reduction="sum") / len(x)


def uniformity(x, t):
    normalized = normalize(x, 1)
    gram = ((2 * t) * normalized @ normalized.T).fill_diagonal_(-math.inf)
    return gram.logsumexp((0, 1)) - (2 * t + math.log(len(x) * (len(x) - 1)))


def info_nce(anchors, keys, positives, temperature):
    return linear_cross_entropy(normalize(anchors, 1 / temperature), normalize(keys, 1), positives)


def linear_cross_entropy(x, items, targets):
    return functional.cross_entropy(x @ items.T, targets)


def target_attention_cross_entropy(x, keys, values, offsets, items, targets, counts, *, layout):
    # Attention sums to 1, so x can join the values and needs no product of its own.
    values = values + x.repeat_interleave(offsets.diff(), 0, output_size=len(values))
    key_logits, terms = (layout.split_by_length(rows[layout.by_length] @ items.T) for rows in (keys, values))
    logits = [(logit.softmax(1) * term).sum(1) for logit, term in zip(key_logits, terms, strict=True)]
    return functional.cross_entropy(torch.cat(logits), targets[layout.sessions])


def topk(x, items, k):
    return tuple((x.detach() @ items.detach().T).topk(k))


def rank(x, items, targets):
    scores = x.detach() @ items.detach().T
    return 1 + (scores > scores.gather(1, targets[:, None])).sum(1, dtype=torch.int32)


def nearest_neighbours(x, k):
    x = x.detach()
    similarity = torch.addmm(x.square().sum(1), x, x.T, beta=-0.5)
    return similarity.fill_diagonal_(-math.inf).topk(k).indices


def diffusion_attention(q, k, v):
    q, k, v = normalize(q, 1).transpose(0, 1), normalize(k, 1).transpose(0, 1), v.transpose(0, 1)
    numerator = torch.baddbmm(v.sum(1, keepdim=True), q, k.mT @ v)
    return (numerator / (q @ k.sum(1).unsqueeze(2) + k.shape[1])).transpose(0, 1)


def patch_transformer(series, embed, position, wq, wk, wv, head, stride, heads):
    patches = functional.pad(series, (0, stride), mode="replicate").unfold(1, len(embed), stride)
    tokens = patches @ embed + position
    q, k, v = ((tokens @ w).unflatten(2, (heads, -1)).transpose(1, 2) for w in (wq * (heads / len(wq)) ** 0.5, wk, wv))
    if series.is_cuda:
        attended = functional.scaled_dot_product_attention(q, k, v, scale=1)
    else:  # on so few patches, a softmax along the outer dimension beats the fused attention
        attended = (k @ q.mT).softmax(2).mT @ v
    return attended.transpose(1, 2).flatten(1) @ head


def session_attention(qkv, offsets, *, layout):
    if qkv.is_cuda:  # one padded call beats a launch per length
        q, k, v = qkv[layout.padded_rows].transpose(1, 2).chunk(3, 1)
        attended = functional.scaled_dot_product_attention(q, k, v, layout.valid[:, None, None])
        return attended.flatten(0, 2).index_select(0, layout.valid_indices)
    groups = (group.unbind(2) for group in layout.split_by_length(qkv.index_select(0, layout.by_length)))
    attended = [((q @ k.mT * q.shape[2] ** -0.5).softmax(2) @ v).flatten(0, 1) for q, k, v in groups]
    return torch.cat(attended).index_select(0, layout.from_length)


def gru_gates(from_input, from_state, state):
    if state.is_cuda:  # what nn.GRUCell calls there
        return torch.ops.aten._thnn_fused_gru_cell(from_input, from_state, state)[0]
    sizes = [2 * state.shape[1], state.shape[1]]
    (input_gates, input_new), (state_gates, state_new) = from_input.split(sizes, 1), from_state.split(sizes, 1)
    reset, update = (input_gates + state_gates).sigmoid().chunk(2, 1)
    return torch.lerp(torch.addcmul(input_new, reset, state_new).tanh(), state, update)


def click_lstm(from_input, recurrent, shift, offsets, *, layout):
    shifted = torch.addcmul(from_input, shift[:, None, None], recurrent.sum(0))
    states = [from_input.new_zeros(layout.active_counts[0], from_input.shape[1], len(recurrent))]
    for clicks in shifted.index_select(0, layout.by_position).split(layout.active_counts):
        state = states[-1][: len(clicks)]
        forget_gate, input_gate, candidate_state = (clicks + state @ recurrent).chunk(3, 2)
        states.append(torch.addcmul(forget_gate.sigmoid() * state, input_gate.sigmoid(), candidate_state.tanh()))
    return torch.cat(states[1:]).index_select(0, layout.from_position)
